"""Shards that users wrote with stock WebDataset."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import webdataset

from tests.support import (
    build_image_table,
    build_smoke_config,
    invoke_cli,
    read_files,
    read_training_metrics,
    train_in_process,
)
from trajdist.cohort.reader import Cohort
from trajdist.errors import TrajdistError


def generate_pixels(seed, shape=(32, 32)):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def build_sample(number, **overrides):
    label = ["sick", "healthy"][number % 2]
    records = [
        {"field": "late.npy", "time": "2020-01-09", "label": label},
        {"field": "early.npy", "time": "2020-01-02", "label": label},
    ]
    images = {
        "late.npy": generate_pixels(2 * number),
        "early.npy": generate_pixels(2 * number + 1, (3, 32, 32)),
    }
    return {"__key__": f"p{number}", **images, "json": {"images": records}} | overrides


def write_shard(path, samples):
    with path.open("wb") as file, webdataset.TarWriter(file) as tar:
        for sample in samples:
            tar.write(sample)


def test_user_shards_can_be_indexed_and_trained_on(tmp_path):
    (directory := tmp_path / "shards").mkdir()
    for shard in range(2):
        write_shard(
            directory / f"part-{shard}.tar", map(build_sample, range(10 * shard, 10 * shard + 10))
        )
    original_files = read_files(directory)
    assert "the positive class is 'sick'" in invoke_cli("index", directory)
    assert original_files.items() <= read_files(directory).items()

    cohort = Cohort(directory)
    assert [len(cohort.get_split_patients(split)) for split in cohort.list_splits()] == [14, 3, 3]
    for patient in range(20):
        rows = cohort.get_patient_rows(np.array([patient]))
        number = int(cohort.read_row_metadata(rows)["patient"][0][1:])
        early, late = cohort.read_images(rows)
        assert np.array_equal(early, build_sample(number)["early.npy"])
        assert np.array_equal(late[0], build_sample(number)["late.npy"])
        assert (cohort.times[rows].tolist(), cohort.labels[rows[0]]) == ([0, 7], 1 - number % 2)
    run = train_in_process(
        build_smoke_config(cohort, tmp_path / "run", {"train.steps": 1, "train.batch_size": 4})
    )
    metrics = read_training_metrics(run)[0]
    assert (metrics["n_snapshots"], metrics["m_trajectories"]) == (8, 4)


def test_shards_written_by_pack_can_be_reindexed(edge_case_cohort, mixture_overrides, tmp_path):
    for number, packed_cohort in enumerate(
        [edge_case_cohort, Cohort(mixture_overrides["data.path"])]
    ):
        directory = shutil.copytree(Path(packed_cohort.location, "shards"), tmp_path / str(number))
        invoke_cli("index", directory)
        actual, expected = (
            build_image_table(cohort)
            .set_index("checksum")[["time", "visit", "label", "split"]]
            .sort_index()
            for cohort in (Cohort(directory), packed_cohort)
        )
        assert actual.equals(expected)


@pytest.mark.parametrize(
    ("second_sample", "message"),
    [
        (
            build_sample(1, **{"late.npy": generate_pixels(9).astype(float)}),
            "sample p1: late.npy is not a .npy array",
        ),
        (
            build_sample(1, **{"late.npy": generate_pixels(9, (16, 16))}),
            "most images are 32 px.*p1.late.npy",
        ),
        (build_sample(1, **{"other.npy": generate_pixels(9)}), "does not list other.npy"),
        ({"__key__": "p1", "late.npy": generate_pixels(9)}, "'json' is missing"),
        ({"__key__": "p1", "json": {"images": []}}, "lists no image"),
        (build_sample(0), "1 patients are in more than one split"),
        (build_sample(1, **{"late.npy": generate_pixels(0)}), "1 identical images"),
    ],
)
def test_invalid_samples_raise_descriptive_errors(tmp_path, second_sample, message):
    write_shard(tmp_path / "nih-train-0.tar", [build_sample(0)])
    write_shard(tmp_path / "nih_test.tar", [second_sample])
    with pytest.raises(TrajdistError, match=f"(?s){message}"):
        invoke_cli("index", tmp_path)
    assert not (tmp_path / "index.json").exists()


def test_shard_truncated_between_samples_is_rejected(tmp_path):
    write_shard(path := tmp_path / "a.tar", [build_sample(0), build_sample(1)])
    os.truncate(path, path.read_bytes().index(b"p1.") - 1024)
    with pytest.raises(TrajdistError, match="not a complete"):
        invoke_cli("index", tmp_path)
