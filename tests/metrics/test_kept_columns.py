import re
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from trajdist.cohort.target import TargetSpec
from trajdist.config.schema import ValidationConfig
from trajdist.metrics.baseline import _encode_column
from trajdist.metrics.kept_columns import assign_subgroups
from trajdist.metrics.populations import Population
from trajdist.metrics.subgroups import compute_subgroup_metrics
from trajdist.registry import TASKS


@pytest.mark.parametrize(
    ("cells", "expected_counts"),
    [
        ([0] * 80 + list(range(1, 21)), {"up to 0": 80, "over 0": 20}),
        (
            [*range(74, 89), ">89", "", "unknown"],
            {
                "up to 78": 5,
                "over 78": 11,
                "(blank)": 1,
                "(other)": 1,
            },
        ),
        (["AP"] * 3 + ["ap"] * 2 + ["MRN-1", "MRN-2"], {"AP": 5, "(other)": 2}),
    ],
)
def test_assign_subgroups_bins_numbers_and_merges_rare_categories(cells, expected_counts):
    column = pd.Series(list(map(str, cells)), dtype="string")
    subgroups = assign_subgroups(column, np.arange(len(cells)))
    assert subgroups.value_counts().to_dict() == expected_counts


@pytest.mark.parametrize(("patient_count", "bin_count"), [(4, 0), (7, 1), (14, 2), (40, 4)])
def test_subgroup_results_disclose_no_individual_value_or_small_group(patient_count, bin_count):
    patients = np.arange(patient_count).repeat(4)
    accessions = 500_001 + 7919 * np.arange(len(patients))
    table = pd.DataFrame({"accession": accessions}).astype("string")
    table.iloc[0] = ""
    cohort = SimpleNamespace(patient_indices=patients, read_kept_columns=lambda _: table)
    labels = (patients % 2)[:, None].astype(np.float32)
    population = Population(np.arange(len(patients)), labels, np.full((len(patients), 2), 0.5))
    task = TASKS["binary"](TargetSpec("binary", ["0", "1"]))
    results = compute_subgroup_metrics(cohort, task, population, ValidationConfig())
    bins = results.get("accession", {})
    assert len(bins) == bin_count
    assert all(bin_metrics["patients"] >= 5 for bin_metrics in bins.values())
    edges = set(map(int, re.findall(r"\d+", " ".join(bins))))
    assert len(edges) == max(bin_count - 1, 0) and edges.isdisjoint(accessions)


def test_baseline_features_are_fitted_to_the_training_cells():
    training = pd.Series(["1", "1.0", "0", "0", "0"] * 5 + ["rare"], dtype="string")
    other = pd.Series(["1.00", "rare", "unseen"], dtype="string")
    features = _encode_column(training, other, np.arange(26))
    np.testing.assert_allclose(features[26:], [[1, 0], [0, 0], [10 / 26, 15 / 26]])

    training = pd.Series([*map(str, range(101)), ""], dtype="string")
    other = pd.Series(["414", "unknown", "2,5"], dtype="string")
    features = _encode_column(training, other, np.arange(102))
    np.testing.assert_allclose(features[102:], [[99, 0], [50, 1], [2.5, 0]])
