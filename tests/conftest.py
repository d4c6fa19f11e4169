"""Fixtures and settings for the whole test suite."""

import atexit
import gc
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from accelerate.state import AcceleratorState
from hypothesis import settings

from tests.forking import FORK_SERVER_CONTEXT
from tests.support import (
    REPOSITORY_ROOT,
    build_smoke_config,
    pack_rows,
    run_process,
    train_in_process,
)
from tests.volumes import write_tiff
from trajdist.imaging.preprocessing import Preprocessing
from trajdist.ingest.options import PackOptions
from trajdist.ingest.pack import pack_cohort
from trajdist.synthetic.progression import sample_visit_counts, write_synthetic_cohort

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # test processes run in parallel
gc.freeze()  # as the CLI does, so that collections skip the imported modules
atexit.register(gc.unfreeze)

# Each takes over half a minute. They start first, so that no worker is left with one at the end.
LONGEST_TEST_FILES = [
    "tests/training/test_equivalence.py",
    "tests/cluster/test_slurm.py",
    "tests/training/test_faults.py",
    "tests/distributed/test_launchers.py",
    "tests/docs/test_examples.py",
    "tests/cli/test_commands.py",
    "tests/tasks/test_learning.py",
    "tests/training/test_check_equivalence.py",
]


@pytest.hookimpl(trylast=True)  # after pytest has grouped the tests by fixture
def pytest_collection_modifyitems(items):
    """Order the files: `LONGEST_TEST_FILES`, then the others with a slow test, then the rest."""
    slow_paths = [item.path for item in items if item.get_closest_marker("slow")]
    first_paths = dict.fromkeys([*map(REPOSITORY_ROOT.joinpath, LONGEST_TEST_FILES), *slow_paths])
    positions = {path: position for position, path in enumerate(first_paths)}
    items.sort(key=lambda item: positions.get(item.path, len(positions)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def cpu_environment():
    """Select the CPU. CUDA tests override the variable, or start subprocesses."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCELERATE_USE_CPU", "true")
        yield


@pytest.fixture(scope="session", autouse=True)
def use_fork_server():
    """Fork the workers of this process's pools. Commands in subprocesses still spawn theirs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trajdist.utils.parallel._WorkerContext", lambda: FORK_SERVER_CONTEXT)
        yield


@pytest.fixture(autouse=True)
def clean_accelerator_state():
    """Reset Accelerate's singleton, also after the test: a session fixture may use it next."""
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(scope="module")
def use_threads():
    """Replace worker processes with threads, so that the fork server need not start."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "trajdist.utils.parallel.ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1)
        )
        yield


@pytest.fixture(scope="session")
def manifest(tmp_path_factory):
    directory = tmp_path_factory.mktemp("synthetic")
    return write_synthetic_cohort(directory, sample_visit_counts(40, seed=1), image_size=80, seed=1)


@pytest.fixture(scope="session")
def cohort(manifest, tmp_path_factory):
    """A cohort whose image size differs from the smoke model's, so that images are resized."""
    return pack_cohort(
        manifest, tmp_path_factory.mktemp("packed") / "cohort", PackOptions(), image_size=72
    )


@pytest.fixture(scope="session")
def finished_run(cohort, tmp_path_factory):
    """A run of 20 smoke steps in one process. Tests must not modify its weights or config."""
    return train_in_process(build_smoke_config(cohort, tmp_path_factory.mktemp("finished") / "run"))


@pytest.fixture(scope="session")
def edge_case_cohort(tmp_path_factory):
    """Nine training patients in one shard, with long, multi-view and unlabelled series."""
    rows = [
        *[("long", "", day, day % 3 or "") for day in range(9)],
        *[("knees", side, day, day) for side in "LR" for day in range(2)],
        *[("views", "", day, 2) for day in (0, 0, 0, 5)],
        *[("unlabelled", "", day, "") for day in range(3)],
        *[(f"single{number}", "", 0, label) for number, label in enumerate([0, 1, 2, 0, ""])],
    ]
    rows = [(patient, side or "-", day, label, "train") for patient, side, day, label in rows]
    rows += [("held", "-", day, day, "val") for day in range(3)] + [("out", "-", 0, 1, "val")]
    columns = ("patient", "side", "time", "label", "split")
    return pack_rows(tmp_path_factory.mktemp("edge_cases"), rows, columns, series="side")


@pytest.fixture(scope="session")
def bag_cohort(tmp_path_factory):
    """Visits of 1 to 7 images, some of them undated, unlabelled or labelled on one image only."""
    visits = [
        *[("serial", day, day % 2, 2 + day, "train") for day in range(3)],
        *[("pair", day, 1 - day, 4 - 3 * day, "train") for day in range(2)],
        *[("pair", "", 0, 2, "train"), ("undated", "", 1, 5, "train")],
        *[("slide", 0, 0, 7, "train"), ("single", 0, 1, 1, "train")],
        *[("unlabelled", day, "", 2, "train") for day in range(2)],
        *[("partial", 0, "", 4, "train"), ("partial", 0, 1, 1, "train")],
        *[("held", day, day, 4 + day, "val") for day in range(2)],
        ("out", 0, 1, 3, "val"),
    ]
    rows = [(*visit, split) for *visit, image_count, split in visits for _ in range(image_count)]
    columns = ("patient", "time", "label", "split")
    return pack_rows(tmp_path_factory.mktemp("bags"), rows, columns, image_seed=7)


@pytest.fixture(scope="session")
def volume_cohort(tmp_path_factory):
    """Volumes of 2 to 6 slices. Some patients have two visits, and one visit has two volumes."""
    directory = tmp_path_factory.mktemp("volumes")
    visits = [("a", 0), ("a", 0), ("a", 3), ("b", 0), ("b", 1), ("c", 0), ("d", 0), ("e", 0)]
    table = pd.DataFrame([*visits, ("held", 0), ("out", 0)], columns=["patient", "time"])
    table["label"] = pd.factorize(table["patient"])[0] % 2
    table["split"] = np.where(table.index < len(visits), "train", "val")
    table["image"] = table.index.map("{}.tiff".format)
    for index, name in enumerate(table["image"]):
        pages = np.random.default_rng(index).integers(0, 256, (2 + index % 5, 32, 32), np.uint8)
        write_tiff(directory / name, pages)
    table.to_csv(directory / "manifest.csv", index=False)
    options = PackOptions(preprocessing=Preprocessing(volume="axial"))
    return pack_cohort(directory / "manifest.csv", directory / "cohort", options, 32)


@pytest.fixture(scope="session")
def mixture_overrides(tmp_path_factory):
    """Overrides that mix a multi-label cohort with snapshot, trajectory and unlabelled cohorts."""
    label_sets = ["a", "a|b", "b", "none", ""]
    shapes = {"main": (7, 2), "singles": (5, 2), "serial": (3, 3), "unlabelled": (2, 2)}
    paths = {}
    for seed, (name, (patient_count, visit_count)) in enumerate(shapes.items(), 1):
        rows = [
            (patient, day, label_sets[(patient + day) % 5])
            for patient in range(patient_count)
            for day in range(visit_count)
        ]
        rows.append(("lone", 0, "a"))
        pack_options = {"label": ["none"]} if name == "unlabelled" else {}
        directory = tmp_path_factory.mktemp(name)
        paths[name] = pack_rows(directory, rows, image_seed=seed, **pack_options).location
    extra_cohorts = [
        {"path": paths["singles"], "share": 0.25, "use": "snapshots"},
        {"path": paths["serial"], "share": 0.25, "use": "trajectories"},
        {"path": paths["unlabelled"], "share": 0.125},
    ]
    return {
        "data.path": paths["main"],
        "data.extra": json.dumps(extra_cohorts),
        "train.batch_size": 8,
    }


@pytest.fixture(scope="session")
def wheel_site_directory(tmp_path_factory):
    """A directory outside the checkout, into which a wheel of the checkout is installed."""
    directory = tmp_path_factory.mktemp("wheel")
    source, site = directory / "source", directory / "site"  # a build writes into its source
    ignore = shutil.ignore_patterns("__pycache__")
    for name in ("trajdist", "configs", "slurm"):
        shutil.copytree(REPOSITORY_ROOT / name, source / name, symlinks=True, ignore=ignore)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY_ROOT / name, source)
    pip = [sys.executable, "-m", "pip"]
    run_process(*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", directory, source)
    run_process(*pip, "install", "--no-deps", "--target", site, *directory.glob("*.whl"))
    shutil.rmtree(source)
    return site
