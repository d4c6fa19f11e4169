"""Build the index from a manifest's valid rows: assign splits, sort, and number the patients."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from trajdist.cohort.format import NO_FOLD, SIDES, SPLITS, UNDATED_VISIT, CohortSchema
from trajdist.cohort.target import TargetSpec
from trajdist.errors import TrajdistError
from trajdist.ingest.manifest.label_scope import resolve_label_scope
from trajdist.ingest.manifest.parser import Manifest
from trajdist.ingest.options import PackOptions
from trajdist.ingest.splits import (
    assign_folds,
    assign_splits,
    compute_shuffle_keys,
    merge_linked_patients,
    move_missing_classes_to_train,
)
from trajdist.ingest.tables.text import Cells
from trajdist.ingest.tables.times import TIME_DECIMALS

REGRESSION_STRATUM_COUNT = 5


class IndexData(NamedTuple):
    """The contents of an index, before the storage location of the pixels is known."""

    row_indices: "pd.Index[int]"  # the manifest's rows, in index order, repeated for each sample
    schema: CohortSchema
    image_columns: dict[str, NDArray[Any]]
    patient_columns: dict[str, NDArray[Any]]


def build_index_data(
    manifest: Manifest,
    options: PackOptions,
    image_files: Cells,
    checksums: Cells,
    duplicate_group_ids: Cells | None = None,
    sample_counts: Cells | None = None,
) -> IndexData:
    """Assign splits to the valid rows of `manifest`, sort them, and build the index columns.

    Args:
        manifest: The parsed table.
        options: The sizes and the seed of the splits.
        image_files: Each row's image path, which orders the images within a visit. It has no entry
            for a row without an image.
        checksums: Equal for identical images or histories.
        duplicate_group_ids: Like `checksums`, which is the default, but also equal for re-encoded
            copies.
        sample_counts: The number of index rows for each row with an image. The default is 1.
    """
    rows = manifest.table.row_indices.difference(manifest.table.report.get_invalid_rows())
    if rows.empty:
        raise TrajdistError(f"{manifest.table.report.source_name} has no valid rows")
    frame = manifest.identifiers.loc[rows, ["patient", "series"]].assign(
        time=manifest.time, file=image_files
    )
    if duplicate_group_ids is None:
        duplicate_group_ids = checksums
    assignments = _assign_splits_and_folds(
        manifest, options, frame["patient"], checksums, duplicate_group_ids
    )
    frame = frame.join(assignments)
    frame["key"] = compute_shuffle_keys(frame["patient"], options.seed)
    frame["region"] = (
        manifest.regions.map(repr) if options.preprocessing.get_required_columns() else ""
    )
    frame = frame.sort_values(["split", "key", "series", "time", "file", "region"])
    counts = np.ones(len(frame), np.int64)
    if sample_counts is not None:
        counts = sample_counts.reindex(frame.index, fill_value=1).to_numpy(np.int64)
    frame = frame.iloc[np.repeat(np.arange(len(frame)), counts)]
    rows = frame.index

    patient_indices = pd.factorize(frame["patient"])[0]
    series_indices = pd.factorize(manifest.series.loc[rows])[0]
    times_by_series = frame["time"].groupby(series_indices)
    visit_indices = (times_by_series.rank(method="dense") - 1).fillna(UNDATED_VISIT)
    # Times are stored relative to the first visit, because dates can identify a patient.
    times = (frame["time"] - times_by_series.transform("min")).round(TIME_DECIMALS)
    labels = manifest.labels.values.loc[rows]
    image_columns = {
        "patient": patient_indices.astype(np.int32),
        "series": series_indices.astype(np.int32),
        "visit": visit_indices.to_numpy(np.int32),
        "time": times.to_numpy(np.float64),
        "label": labels.to_numpy(np.float32),
    }
    if options.preprocessing.volume and sample_counts is not None:
        slice_indices = np.arange(len(rows)) - np.repeat(counts.cumsum() - counts, counts)
        positions = (slice_indices + 0.5) / np.repeat(counts, counts)
        image_columns["position"] = positions.astype(np.float32)
    if options.preprocessing.side:
        sides = [region.side for region in manifest.regions.loc[rows]]
        image_columns["side"] = pd.Index(SIDES).get_indexer(pd.Index(sides)).astype(np.int8)
    is_labelled = labels.notna().any(axis=1).to_numpy()
    if manifest.time_to_event is not None:
        image_columns["time_to_event"] = manifest.time_to_event.loc[rows].to_numpy(np.float32)
        is_labelled = is_labelled & (image_columns["time_to_event"] > 0)
    input_values, input_ages = manifest.inputs or (None, None)
    matrices = {
        "until_events": manifest.times_until_events,
        "inputs": input_values,
        "input_ages": input_ages,
    }
    for name, matrix in matrices.items():
        if matrix is not None:
            image_columns[name] = matrix.loc[rows].to_numpy(np.float32)
    # This flags the rows with an image. `write_index` replaces it with the channel counts.
    image_columns["channels"] = rows.isin(image_files.index).astype(np.int8)
    first_rows = np.flatnonzero(np.diff(patient_indices, prepend=-1))
    visits = image_columns["visit"]
    starts_second_visit = (visits == 1) & (np.diff(visits, prepend=0) == 1)
    patient_columns = {
        "images": np.bincount(patient_indices).astype(np.int32),
        "labelled": np.bincount(patient_indices, is_labelled).astype(np.int32),
        "trajectories": np.bincount(patient_indices, starts_second_visit).astype(np.int32),
        "split": frame["split"].to_numpy(np.int8)[first_rows],
        "fold": frame["fold"].to_numpy(np.int8)[first_rows],
    }
    schema = CohortSchema(
        task=manifest.labels.task,
        classes=manifest.labels.classes,
        finding=manifest.labels.finding,
        label_scope=resolve_label_scope(manifest, options),
        label_name=manifest.labels.name if is_labelled.any() else None,
        times_are_days=manifest.times_are_days,
        folds=options.folds,
        inputs=[] if input_values is None else list(input_values.columns),
        reading=options.get_reading_options(),
    )
    return IndexData(rows, schema, image_columns, patient_columns)


def _assign_splits_and_folds(
    manifest: Manifest,
    options: PackOptions,
    patient_ids: Cells,
    checksums: Cells,
    duplicate_group_ids: Cells,
) -> pd.DataFrame:
    """Return each row's `split`, as an index into `SPLITS`, and its `fold` (`NO_FOLD` in `test`).

    If the manifest has a split column, only its `train` rows are divided, by --val and --test.
    Patients with an equal value in `duplicate_group_ids` are assigned together, and are checked by
    `_check_linked_patients`.
    """
    rows = patient_ids.index
    if options.is_all_test:
        return pd.DataFrame({"split": SPLITS.index("test"), "fold": NO_FOLD}, rows)
    checksums = checksums[checksums.index.isin(rows)]
    duplicate_group_ids = duplicate_group_ids[duplicate_group_ids.index.isin(rows)]
    images = pd.DataFrame(
        {
            "patient": merge_linked_patients(patient_ids, duplicate_group_ids),
            "label": _compute_strata(manifest, rows),
        }
    )
    splits = pd.Series("train", rows) if manifest.split is None else manifest.split.loc[rows]
    val_fraction, test_fraction = options.get_split_fractions(manifest.split is not None)
    assignable_images = images[splits == "train"]
    assigned_splits = move_missing_classes_to_train(
        assign_splits(assignable_images, val_fraction, test_fraction, options.seed),
        assignable_images["patient"],
        _compute_class_membership(manifest, assignable_images.index),
        options.seed,
    )
    splits = splits.mask(splits == "train", assigned_splits)
    train_fraction = 1 - val_fraction - test_fraction
    _check_linked_patients(manifest, patient_ids, images["patient"], checksums, train_fraction)
    folds = assign_folds(images[splits != "test"], options.folds, options.seed)
    return pd.DataFrame(
        {
            "split": splits.map(SPLITS.index),
            "fold": folds.astype(float).reindex(rows, fill_value=NO_FOLD),
        }
    )


def _compute_class_membership(manifest: Manifest, row_indices: "pd.Index[int]") -> pd.DataFrame:
    """Return a boolean column per class or finding: whether each row has that label.

    Rows at or after their event are False in every column.
    """
    labels = manifest.labels
    membership = TargetSpec(labels.task, labels.classes).compute_class_mask(
        labels.values.loc[row_indices].to_numpy()
    )
    if manifest.time_to_event is not None:
        membership &= (manifest.time_to_event.loc[row_indices] > 0).to_numpy()[:, None]
    return pd.DataFrame(membership, row_indices)


def _compute_strata(manifest: Manifest, row_indices: "pd.Index[int]") -> Cells:
    """Return each row's stratum: its class, its quantile bin, or its rarest finding.

    A row with no finding is -1, and an unlabelled row is NaN.
    """
    labels = manifest.labels.values.loc[row_indices]
    if manifest.labels.task == "regression":
        return labels.iloc[:, 0].rank(pct=True).mul(REGRESSION_STRATUM_COUNT).apply(np.ceil)
    if manifest.labels.task not in ("multilabel", "early_warning"):
        return labels.iloc[:, 0]
    has_finding = (labels == 1).to_numpy()
    rarest_first = has_finding[:, has_finding.sum(axis=0).argsort(kind="stable")]
    rarest_indices = np.where(has_finding.any(axis=1), rarest_first.argmax(axis=1), -1)
    return pd.Series(rarest_indices, row_indices).where(labels.notna().any(axis=1))


def _check_linked_patients(
    manifest: Manifest,
    patient_ids: Cells,
    group_ids: Cells,
    checksums: Cells,
    train_fraction: float,
) -> None:
    """Add a note if patients share images, or raise if their group cannot fit in `train`.

    Args:
        manifest: Its report receives the note.
        patient_ids: Each row's patient.
        group_ids: Each row's group of patients, from `merge_linked_patients`.
        checksums: Distinguishes identical images from re-encoded copies in the error message.
        train_fraction: The maximum fraction of all patients that one group may contain.
    """
    group_sizes = patient_ids.groupby(group_ids).nunique()
    if group_sizes.max() == 1:
        return
    description = (
        f"{_describe_linked_patients(patient_ids, group_ids)} share identical images or copies"
    )
    max_size = train_fraction * group_sizes.sum()
    if group_sizes.max() <= max_size:
        manifest.table.report.notes.append(
            f"{description}. Linked patients are kept in one split and fold."
        )
        return
    exact_group_ids = merge_linked_patients(patient_ids, checksums)
    if patient_ids.groupby(exact_group_ids).nunique().max() > max(max_size, 1):
        patients = _describe_linked_patients(patient_ids, exact_group_ids)
        raise TrajdistError(
            f"{patients} share identical images, so some would be in more than one split. Remove "
            "the duplicates or pack one split, with --test 1 or with --val 0 --test 0."
        )
    raise TrajdistError(
        f"{description}, so some would be in more than one split. If the images are distinct, add "
        "--no-detect-copies."
    )


def _describe_linked_patients(patient_ids: Cells, group_ids: Cells) -> str:
    """Return `N patients, such as A and B,` for the groups that have more than one patient."""
    group_sizes = patient_ids.groupby(group_ids).nunique()
    example = " and ".join(sorted(set(patient_ids[group_ids == group_sizes.idxmax()]))[:2])
    return f"{group_sizes[group_sizes > 1].sum()} patients, such as {example},"
