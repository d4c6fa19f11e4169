"""Seeded, stratified splits and folds by patient, independent of the manifest's row order."""

import hashlib
import re

import numpy as np
import pandas as pd

from trajdist.cohort.format import SPLITS
from trajdist.ingest.tables.text import Cells, map_unique_values, normalize_cell

SPLIT_ALIASES = {
    **dict.fromkeys(["train", "training", "trn", "tr"], "train"),
    **dict.fromkeys(["val", "valid", "validate", "validation", "va", "tune", "tuning"], "val"),
    **dict.fromkeys(["test", "testing", "tst", "te", "ts"], "test"),
}
# These aliases are ambiguous: a clinical study's development set is its training set.
CONTEXTUAL_SPLIT_ALIASES = {
    **dict.fromkeys(["dev", "devel", "development"], "val"),
    **dict.fromkeys(["holdout", "heldout"], "test"),
}


def parse_split_names(cells: Cells) -> Cells:
    """Map each cell to `train`, `val` or `test`, or to NaN if it does not determine a split.

    Case, punctuation and a suffix such as `set` are ignored. `dev` and `holdout` count only if
    the column has training rows, and no other name for the same split.
    """
    names = map_unique_values(
        cells, lambda text: re.sub(r"[\W_]|(set|split|data)$", "", normalize_cell(text))
    )
    splits = set(names.map(SPLIT_ALIASES).dropna())
    contextual = {
        name: split
        for name, split in CONTEXTUAL_SPLIT_ALIASES.items()
        if "train" in splits and split not in splits
    }
    return names.map(SPLIT_ALIASES | contextual).astype(object)


def compute_shuffle_keys(patients: Cells, seed: int) -> Cells:
    """Hash each patient ID with `seed`. Sorting by the result shuffles the patients."""

    def hash_patient(patient: str) -> int:
        return int.from_bytes(hashlib.sha256(f"{seed} {patient}".encode()).digest()[:8]) >> 1

    return map_unique_values(patients, hash_patient)


def merge_linked_patients(patients: Cells, image_keys: Cells) -> Cells:
    """Return `patients`, with one ID for each group of patients who share an image.

    Such patients may be one person under two IDs. The groups are found by union-find over the
    equal values of `image_keys`.
    """
    pairs = pd.DataFrame({"patient": patients.loc[image_keys.index], "image": image_keys})
    pairs = pairs.drop_duplicates()
    parents: dict[str, str] = {}

    def find_root(patient: str) -> str:
        while patient in parents:
            patient = parents[patient]
        return patient

    shared_images = pairs[pairs.duplicated("image", keep=False)]
    for _, linked_patients in shared_images.groupby("image")["patient"]:
        root, *other_roots = sorted(set(map(find_root, linked_patients)))
        parents.update(dict.fromkeys(other_roots, root))
    return map_unique_values(patients, find_root) if parents else patients


def assign_splits(
    images: pd.DataFrame, val_fraction: float, test_fraction: float, seed: int
) -> Cells:
    """Return each row's split name, assigned by patient and stratified by label.

    Args:
        images: One row per image, with the columns `patient` and `label` (the stratum).
        val_fraction: The fraction of patients in `val`.
        test_fraction: The fraction of patients in `test`.
        seed: Shuffles the patients within a stratum.
    """
    patients = _sort_patients_by_stratum(images, seed)
    fractions = [1 - val_fraction - test_fraction, val_fraction, test_fraction]
    splits = pd.Series(_interleave_splits(len(patients), fractions), patients)
    return images["patient"].map(splits)


def move_missing_classes_to_train(
    splits: Cells, patients: Cells, class_membership: pd.DataFrame, seed: int
) -> Cells:
    """Return `splits`, with a training patient for each class that had only held-out ones.

    The patient is exchanged for a training patient whose classes all remain in `train`, if there
    is one, so that the sizes of the splits stay the same.

    Args:
        splits: Each row's split.
        patients: Each row's patient.
        class_membership: Whether each row has each class or finding, with a column for each.
        seed: Chooses among the candidates.
    """
    is_missing = class_membership.any() & ~class_membership[splits == "train"].any()
    if not is_missing.any():
        return splits
    patient_ids = pd.Series(patients.unique(), patients.unique())
    shuffled_patients = compute_shuffle_keys(patient_ids, seed).sort_values().index
    has_class = class_membership.groupby(patients).any().loc[shuffled_patients]
    patient_splits = splits.groupby(patients).first().loc[shuffled_patients]
    for column in class_membership.columns[is_missing]:
        train_membership = has_class[patient_splits == "train"]
        if train_membership[column].any():  # an earlier exchange added it
            continue
        incoming_patient = str(has_class[column].idxmax())
        class_counts = (
            train_membership.to_numpy().sum(axis=0) + has_class.loc[incoming_patient].to_numpy()
        )
        # Select the patient whose rarest class is most common. A count of 1 would empty a class,
        # so patients without a class get 1.5: eligible, but after all other eligible patients.
        rarest_counts = np.where(train_membership, class_counts, np.inf).min(axis=1)
        priorities = np.where(np.isinf(rarest_counts), 1.5, rarest_counts)
        if priorities.max(initial=0) > 1:
            outgoing_patient = train_membership.index[priorities.argmax()]
            patient_splits[outgoing_patient] = patient_splits[incoming_patient]
        patient_splits[incoming_patient] = "train"
    return patients.map(patient_splits)


def assign_folds(images: pd.DataFrame, fold_count: int, seed: int) -> Cells:
    """Return each row's fold index. `images` has the same columns as for `assign_splits`."""
    patients = _sort_patients_by_stratum(images, seed)
    return images["patient"].map(pd.Series(np.arange(len(patients)) % fold_count, patients))


def _sort_patients_by_stratum(images: pd.DataFrame, seed: int) -> "pd.Index[str]":
    """Sort the patients by their rarest class, then by image count, then randomly.

    Image counts per patient are heavy-tailed. Binning the count by powers of two gives each
    split its fraction of the images too, while `seed` still affects the order within a bin.
    """
    class_ranks = images.groupby("label")["patient"].nunique().rank(method="first")
    ranks_by_patient = images["label"].map(class_ranks).groupby(images["patient"])
    image_count_bins = np.log2(ranks_by_patient.size()).astype(int)
    patients = pd.DataFrame({"rarity": ranks_by_patient.min(), "images": image_count_bins})
    patients["key"] = compute_shuffle_keys(patients.index.to_series(), seed)
    return patients.sort_values(["rarity", "images", "key"]).index


def _interleave_splits(patient_count: int, split_fractions: list[float]) -> list[str]:
    """Return `patient_count` split names, such that any slice approximates `split_fractions`.

    `split_fractions` is in the order of `SPLITS`.
    """
    positions = [
        ((index + 0.5) / fraction, split)
        for split, fraction in zip(SPLITS, split_fractions, strict=True)
        for index in range(int(np.ceil(patient_count * fraction)))
    ]
    return [split for _, split in sorted(positions)[:patient_count]]
