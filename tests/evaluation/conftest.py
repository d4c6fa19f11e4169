"""A development cohort with clinical columns, another hospital's cohort, and runs on the first."""

import numpy as np
import pytest

from tests.support import build_smoke_config, pack_rows, train_in_process

COLUMNS = ("patient", "time", "died", "Age", "sex")


def pack_hospital(
    directory, patient_count, seed, columns=COLUMNS, classes=("no", "yes"), **pack_options
):
    """Pack patients whose outcome depends on their age. Every fifth patient has no label."""
    generator = np.random.default_rng(seed)
    rows = []
    for patient in range(patient_count):
        age = generator.integers(30, 90)
        label = "" if patient % 5 == 0 else classes[int(age + generator.normal(0, 12) > 60)]
        sex = generator.choice(["F", "M", ""], p=[0.45, 0.45, 0.1])
        visits = range(1 + patient % 2)
        rows += [(f"id{seed}x{patient}", day, label, age, sex) for day in visits]
    options = {"label": ["died"], "keep": list(columns[3:]), **pack_options}
    return pack_rows(directory, rows, columns, image_seed=seed, **options)


@pytest.fixture(scope="session")
def development_cohort(tmp_path_factory):
    return pack_hospital(tmp_path_factory.mktemp("hospital"), 200, 1, val=0.3, test=0.3, folds=2)


@pytest.fixture(scope="session")
def external_cohort(tmp_path_factory):
    """A cohort with all three splits, which spells the kept columns differently."""
    directory = tmp_path_factory.mktemp("clinic")
    cohort = pack_hospital(directory, 60, 2, (*COLUMNS[:3], "age", "Sex"), val=0.2, test=0.2)
    return directory.joinpath(cohort.location).rename(directory / "clinic")


@pytest.fixture(scope="session")
def train_run(development_cohort, tmp_path_factory):
    """Return a function that trains a run of two steps, once for each name."""
    directory = tmp_path_factory.mktemp("runs")

    def get_or_train(name, overrides=None):
        if not (directory / name).exists():
            settings = {"data.image_size": 32, "train.steps": 2, **(overrides or {})}
            train_in_process(build_smoke_config(development_cohort, directory / name, settings))
        return directory / name

    return get_or_train
