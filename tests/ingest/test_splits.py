import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trajdist.cohort.format import SPLITS
from trajdist.cohort.summary import format_cohort_summary, summarize_cohort
from trajdist.ingest.splits import assign_folds, assign_splits, parse_split_names


def build_images(class_sizes):
    return pd.DataFrame(
        {"patient": f"{label}-{number}", "label": float(label), "visit": visit}
        for label, size in enumerate(class_sizes)
        for number in range(size)
        for visit in range(1 + number % 3)
    )


@given(st.lists(st.integers(1, 60), min_size=1, max_size=4), st.integers(0, 99))
def test_splits_are_by_patient_stratified_and_independent_of_row_order(class_sizes, seed):
    images = build_images(class_sizes)
    images["split"] = assign_splits(images, val_fraction=0.1, test_fraction=0.2, seed=seed)
    assert images.groupby("patient")["split"].nunique().max() == 1
    for label, size in enumerate(class_sizes):
        splits = images[images["label"] == label].drop_duplicates("patient")["split"]
        for split, fraction in {"train": 0.7, "val": 0.1, "test": 0.2}.items():
            assert abs((splits == split).sum() - fraction * size) < 1.5
    shuffled = images.sample(frac=1, random_state=0)
    assert assign_splits(shuffled, 0.1, 0.2, seed).sort_index().equals(images["split"])


@given(st.integers(0, 99))
def test_image_fractions_match_split_fractions_despite_skewed_image_counts(seed):
    counts = [1] * 60 + [3] * 20 + [20] * 10
    names = [str(patient) for patient, count in enumerate(counts) for _ in range(count)]
    splits = assign_splits(pd.DataFrame({"patient": names, "label": 1.0}), 0.2, 0.2, seed)
    assert splits.value_counts(normalize=True).to_dict() == {"train": 0.6, "val": 0.2, "test": 0.2}


def test_the_seed_changes_the_split():
    images = build_images([30, 30])
    assert not assign_splits(images, 0.2, 0.2, 0).equals(assign_splits(images, 0.2, 0.2, 1))


@given(st.lists(st.integers(1, 60), min_size=1, max_size=4), st.integers(2, 10))
def test_folds_are_by_patient_stratified_and_independent_of_row_order(class_sizes, fold_count):
    images = build_images(class_sizes)
    images["fold"] = assign_folds(images, fold_count, seed=0)
    assert images.groupby("patient")["fold"].nunique().max() == 1
    for _, patients in images.drop_duplicates("patient").groupby("label"):
        assert np.ptp(np.bincount(patients["fold"], minlength=fold_count)) <= 1
    shuffled = images.sample(frac=1, random_state=0)
    assert assign_folds(shuffled, fold_count, seed=0).sort_index().equals(images["fold"])


@pytest.mark.parametrize("seed", range(3))
def test_every_class_has_a_training_patient(preview_columns, seed):
    labels = [*"aabb", *"c" * 36]
    index = preview_columns({"patient": range(40), "label": labels}, seed=seed)
    assert set(index.labels[index.get_split_row_mask("train"), 0]) == {0, 1, 2}
    assert np.bincount(index.split_indices).tolist() == [28, 6, 6]


def test_every_finding_has_a_training_patient(preview_columns):
    labels = [*"abcdef", *["y|z"] * 14]
    index = preview_columns({"patient": range(20), "label": labels}, val=0.3, test=0.3)
    assert index.labels[index.get_split_row_mask("train")].any(axis=0).all()
    assert np.bincount(index.split_indices).tolist() == [8, 6, 6]


def test_summary_reports_class_missing_from_explicit_train_split(preview_columns):
    columns = {"patient": "pqr", "label": "abc", "split": ["train", "train", "test"]}
    summary = format_cohort_summary(summarize_cohort(preview_columns(columns)))
    assert "No training patient has ['c']" in summary


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["TRAIN", "validate", "Testing"], SPLITS),
        (["Training set", "validation_set", "test-set"], SPLITS),
        (["train", "dev", "held-out"], SPLITS),
        (["tr", "tune", "ts"], SPLITS),
        (["development", "validation", "trainval"], ["", "val", ""]),
        (["train", "holdout", "test"], ["train", "", "test"]),
    ],
)
def test_split_aliases_are_parsed(names, expected):
    assert parse_split_names(pd.Series(names)).fillna("").tolist() == list(expected)
