"""The index of a cohort's patients and images, stored as one array per column."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trajdist.cohort.format import NO_FOLD, SPLITS, CohortSchema
from trajdist.cohort.inputs import TabularInputs
from trajdist.cohort.target import Labels, TargetSpec, is_labelled
from trajdist.errors import TrajdistError

IntArray = NDArray[np.int64]
ColumnArrays = Mapping[str, NDArray[Any]]


class CohortIndex:
    """The patient, series, visit, time and label of each row of a cohort, without pixels.

    A row is an image, except that for early warning a row may have no image. Rows are sorted by
    patient, series and visit, and the undated rows of a series are last. Patient and series indices
    are unique in the cohort, and visit indices start at 0 in each series.

    Args:
        schema: The interpretation of the labels, times and tabular inputs.
        image_columns: The columns of `images.arrow`, with one element per row.
        patient_columns: The columns of `patients.arrow`, with one element per patient.

    Attributes:
        horizon: The value of `data.horizon`, if it has replaced the stored labels.
        visit_limit: The value of `data.first_visits`, if `limit_visits` has applied it.
    """

    horizon: float | None = None
    visit_limit: int | None = None

    def __init__(
        self, schema: CohortSchema, image_columns: ColumnArrays, patient_columns: ColumnArrays
    ) -> None:
        self.schema = schema
        self.target = TargetSpec(schema.task, schema.classes, schema.finding)
        self.patient_indices: IntArray = image_columns["patient"]
        self.series_indices: IntArray = image_columns["series"]
        self.visit_indices: IntArray = image_columns["visit"]
        self.times: NDArray[np.float64] = image_columns["time"]
        self.labels: Labels = image_columns["label"]
        self.time_to_event: NDArray[np.float32] | None = image_columns.get("time_to_event")
        self.times_until_events: NDArray[np.float32] | None = image_columns.get("until_events")
        # Slice i of n is at (i + 0.5) / n. None unless the rows are the slices of volumes.
        self.slice_positions: NDArray[np.float32] | None = image_columns.get("position")
        self.side_indices: NDArray[np.int8] | None = image_columns.get("side")  # into `SIDES`
        no_inputs = np.empty((len(self.patient_indices), 0), np.float32)
        self.inputs = TabularInputs(
            schema.inputs,
            image_columns.get("inputs", no_inputs),
            image_columns.get("input_ages", no_inputs),
        )
        self.channel_counts: IntArray = image_columns["channels"]  # 0 without an image
        patient_row_ends = patient_columns["images"].cumsum(dtype=np.int64)
        self.patient_row_offsets: IntArray = np.append(0, patient_row_ends)
        self.split_indices: NDArray[np.int8] = patient_columns["split"]
        self.fold_indices: NDArray[np.int8] = patient_columns["fold"]
        self.has_label: NDArray[np.bool_] = patient_columns["labelled"] > 0
        self.has_trajectory: NDArray[np.bool_] = patient_columns["trajectories"] > 0
        if self.time_to_event is not None:  # the stored count can include post-event visits
            self._update_trajectory_mask()

    @property
    def label_name(self) -> str | None:
        """The label's name: the normalized finding, label column, event column or --label-name.

        It is None if there are no labels, if the classes name the targets (several findings, early
        warning), or if the cohort does not store it. It is not part of the fingerprint.
        """
        return self.schema.label_name or self.schema.finding

    @property
    def label_scope(self) -> str:
        """What a label describes: an "outcome", a "visit", or the "horizon" after a visit."""
        return "horizon" if self.horizon else self.schema.label_scope

    @cached_property
    def volume_indices(self) -> IntArray | None:
        """The index of each row's volume, or None without volumes. A volume's rows are adjacent."""
        if self.slice_positions is None:
            return None
        # A volume ends at a position of at least 0.5, and the next one starts at 0.5 or below.
        return np.cumsum(np.diff(self.slice_positions, prepend=1) <= 0) - 1

    def count_labels(self, row_indices: IntArray) -> IntArray:
        """Count, for each class or finding, the given rows that have it as their snapshot label."""
        class_mask = self.target.compute_class_mask(self.get_snapshot_labels(row_indices))
        return np.asarray(class_mask.sum(axis=0))

    def hold_out_fold(self, fold: int) -> None:
        """Assign the patients of `fold` to the `val` split, and those of other folds to `train`.

        Patients without a fold keep their split. The stored cohort is unchanged.

        Raises:
            TrajdistError: If the cohort has no such fold.
        """
        if fold >= self.schema.folds:
            raise TrajdistError(
                f"data.fold must be below the cohort's {self.schema.folds} folds, but is {fold}"
            )
        fold_splits = np.where(
            self.fold_indices == fold, SPLITS.index("val"), SPLITS.index("train")
        )
        split_indices = np.where(self.fold_indices == NO_FOLD, self.split_indices, fold_splits)
        self.split_indices = split_indices.astype(np.int8)

    def exclude_patients(self, patient_indices: IntArray) -> None:
        """Remove the given patients from all splits. The stored cohort is unchanged."""
        self.split_indices = self.split_indices.copy()
        self.split_indices[patient_indices] = -1

    def replace_labels(self, labels: Labels) -> None:
        """Set `labels`, and update `has_label`. The stored cohort is unchanged."""
        self.labels = labels
        has_label = is_labelled(self.get_snapshot_labels(np.arange(len(labels))))
        self.has_label = np.logical_or.reduceat(has_label, self.patient_row_offsets[:-1])

    def hide_labels(self, patient_indices: IntArray) -> None:
        """Blank the given patients' labels, and their event times, which would reveal them."""
        is_hidden = np.isin(self.patient_indices, patient_indices)
        if self.time_to_event is not None:
            self.time_to_event = np.where(is_hidden, np.float32("inf"), self.time_to_event)
            self._update_trajectory_mask()
        self.replace_labels(np.where(is_hidden[:, None], np.float32("nan"), self.labels))

    def limit_visits(self, visit_count: int) -> None:
        """Omit all but each series' first visits from `get_used_rows`, and blank their labels."""
        self.visit_limit = visit_count
        is_omitted = self.visit_indices >= visit_count
        self.replace_labels(np.where(is_omitted[:, None], np.float32("nan"), self.labels))
        self._update_trajectory_mask()

    def get_used_rows(self, patient_indices: IntArray) -> IntArray:
        """Return `get_patient_rows`, without the visits beyond `visit_limit`."""
        rows = self.get_patient_rows(patient_indices)
        return rows[self.visit_indices[rows] < self.visit_limit] if self.visit_limit else rows

    def list_splits(self) -> list[str]:
        """Return the names of the splits that have patients, in the order of `SPLITS`."""
        return [split for split in SPLITS if len(self.get_split_patients(split))]

    def get_split_patients(self, split: str) -> IntArray:
        """Return the sorted indices of the patients in `split`, which may be "all"."""
        return np.flatnonzero(self._get_split_patient_mask(split))

    def get_split_row_mask(self, split: str) -> NDArray[np.bool_]:
        """Return a mask of shape [row_count] that selects the rows of the patients in `split`."""
        return np.repeat(self._get_split_patient_mask(split), np.diff(self.patient_row_offsets))

    def get_patient_rows(self, patient_indices: IntArray) -> IntArray:
        """Return the indices of the given patients' rows, concatenated in the given order."""
        first_rows = self.patient_row_offsets[patient_indices]
        row_counts = self.patient_row_offsets[patient_indices + 1] - first_rows
        output_offsets = row_counts.cumsum() - row_counts
        shifts = np.repeat(first_rows - output_offsets, row_counts)
        row_indices: IntArray = shifts + np.arange(row_counts.sum())
        return row_indices

    def compute_visit_gaps(self, row_indices: IntArray) -> NDArray[np.float64]:
        """Return the times between consecutive visits. `row_indices` must cover whole series."""
        later_rows = self.find_follow_up_visit_rows(row_indices)
        return np.asarray(self.times[later_rows] - self.times[later_rows - 1])

    def find_follow_up_visit_rows(self, row_indices: IntArray) -> IntArray:
        """Return the first row of each visit, except for the first visit of each series.

        `row_indices` must cover whole series.
        """
        is_same_series = np.diff(self.series_indices[row_indices]) == 0
        is_later = np.diff(self.times[row_indices]) > 0
        return np.asarray(row_indices[1:][is_same_series & is_later])

    def has_image(self, row_indices: IntArray) -> NDArray[np.bool_]:
        """Return whether each of the given rows has an image."""
        return self.channel_counts[row_indices] > 0

    def is_before_event(self, row_indices: IntArray) -> NDArray[np.bool_]:
        """Return whether each of the given rows precedes the event. Without event times, all do."""
        if self.time_to_event is None:
            return np.ones(len(row_indices), dtype=bool)
        return self.time_to_event[row_indices] > 0

    def get_snapshot_labels(self, row_indices: IntArray) -> Labels:
        """Return the labels of the given rows, with NaN for rows that do not precede the event.

        Such an image may show the event, so its label would not be a prediction.
        """
        return np.where(
            self.is_before_event(row_indices)[:, None], self.labels[row_indices], np.float32("nan")
        )

    def _update_trajectory_mask(self) -> None:
        """Set `has_trajectory` to whether a patient has a used follow-up visit before any event."""
        rows = self.get_used_rows(np.arange(len(self.split_indices)))
        follow_up_rows = rows[(self.visit_indices[rows] > 0) & self.is_before_event(rows)]
        counts = np.bincount(self.patient_indices[follow_up_rows], minlength=len(self.has_label))
        self.has_trajectory = counts > 0

    def _get_split_patient_mask(self, split: str) -> NDArray[np.bool_]:
        if split == "all":
            return np.asarray(self.split_indices >= 0)
        return np.asarray(self.split_indices == SPLITS.index(split))
