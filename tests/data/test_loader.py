import shutil

import pytest
import torch

from tests.support import build_smoke_config, get_shard_path
from trajdist.cohort.reader import Cohort
from trajdist.data.loader import load_batches
from trajdist.data.planner import BatchPlanner
from trajdist.errors import TrajdistError
from trajdist.imaging.images import read_image
from trajdist.training.setup import resolve_training_data


def load_first_batches(cohort, workers=0, device="cpu"):
    config = build_smoke_config(cohort, overrides={"data.workers": workers})
    planner = BatchPlanner(resolve_training_data(config, [cohort]), config, 0, 1)
    return list(load_batches(planner.plan_training_steps, range(7), config, torch.device(device)))


def assert_batches_equal(actual, expected):
    for batch, reference in zip(actual, expected, strict=True):
        torch.testing.assert_close(
            batch, reference, rtol=0, atol=0, check_device=False, equal_nan=True
        )


def test_batches_contain_the_source_pixels_as_uint8(cohort, manifest):
    batch = load_first_batches(cohort)[0]
    names = cohort.read_row_metadata(batch.rows.numpy())["image"]
    assert batch.images.dtype == torch.uint8
    for image, name in zip(batch.images, names, strict=True):
        assert (image.numpy() == read_image(manifest.parent / name, 72)).all()


def test_shared_memory_exhaustion_raises_instead_of_hanging(cohort, monkeypatch):
    def fail_allocation(_):
        raise RuntimeError("unable to allocate shared memory")

    monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", fail_allocation)
    with pytest.raises(TrajdistError, match="/dev/shm is too small"):
        load_first_batches(cohort, workers=1)


def test_batches_are_independent_of_worker_count(cohort):
    assert_batches_equal(load_first_batches(cohort, workers=2), load_first_batches(cohort))


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [0, 2])
def test_batches_prefetched_to_the_gpu_equal_cpu_batches(cohort, workers):
    gpu_batches = load_first_batches(cohort, workers=workers, device="cuda")
    assert all(
        batch.images.is_cuda and batch.trajectories.visit_mask.is_cuda for batch in gpu_batches
    )
    assert_batches_equal(gpu_batches, load_first_batches(cohort))


@pytest.mark.parametrize("workers", [0, 1])
def test_corrupt_pixels_raise_a_single_line_error(cohort, tmp_path, workers):
    corrupt_cohort = Cohort(shutil.copytree(cohort.location, tmp_path / "copy"))
    with get_shard_path(corrupt_cohort).open("r+b") as shard:
        shard.seek(corrupt_cohort.byte_offsets[0] + 1000)
        shard.write(b"corrupt")
    with pytest.raises(TrajdistError, match=r"\Athe shard .*train-000000.tar is corrupt.*\Z"):
        load_first_batches(corrupt_cohort, workers)
