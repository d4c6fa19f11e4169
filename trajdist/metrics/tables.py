"""Formatting of predictions as tables, and of estimates as text."""

from typing import Any

import numpy as np
import pandas as pd

from trajdist.cohort.reader import Cohort
from trajdist.cohort.target import Labels, is_labelled
from trajdist.metrics.bootstrap import ConfidenceInterval
from trajdist.metrics.populations import Population, format_metric
from trajdist.metrics.predictions import EvaluationOutput, ImageAttention
from trajdist.tasks.base import Task

LABEL_COLUMNS = ("label_name", "positive_class")
IDENTIFIER_COLUMNS = ["patient", "series", "time", "image"]
EMBEDDING_COLUMNS = ("branch", "group", "component_1", "component_2")


def build_prediction_table(
    cohort: Cohort, task: Task, population: Population, output: EvaluationOutput | None = None
) -> pd.DataFrame:
    """Build a table of each prediction's identifiers, labels, outputs and kept columns.

    The `series` column is omitted if the cohort does not use series. A cohort with event times also
    has the column `before_event`, which is 0 or 1. With the `output` of pooled visits, a row
    has the identifiers and kept columns of its visit's first image, and the visit's `image_count`.
    """
    metadata = cohort.read_row_metadata(population.rows)
    if output and (attention := output.image_attention):
        visit_rows = output.snapshots.rows
        starts = np.searchsorted(visit_rows, population.rows)
        boundaries = np.searchsorted(attention.rows, visit_rows)
        image_counts = np.diff(boundaries, append=len(attention.rows))[starts]
        metadata.insert(len(IDENTIFIER_COLUMNS), "image_count", image_counts, allow_duplicates=True)
    if cohort.time_to_event is not None:
        is_before_event = cohort.is_before_event(population.rows).astype(int)
        metadata.insert(len(IDENTIFIER_COLUMNS), "before_event", is_before_event)
    labels = np.broadcast_to(population.labels, (len(metadata), task.target.label_width))
    tables = [
        _select_identifiers(cohort, metadata),
        task.build_label_table(labels),
        task.build_output_table(population.outputs),
        metadata.drop(columns=IDENTIFIER_COLUMNS),
    ]
    return pd.concat(tables, axis=1)


def build_attention_table(cohort: Cohort, attention: ImageAttention) -> pd.DataFrame:
    """Build a table of each image's identifiers and its `attention`, which sums to 1 per visit."""
    identifiers = _select_identifiers(cohort, cohort.read_row_metadata(attention.rows))
    return identifiers.assign(attention=attention.weights)


def build_embedding_table(
    cohort: Cohort, task: Task, output: EvaluationOutput
) -> pd.DataFrame | None:
    """Project the sampled embeddings of both branches on their first two principal components.

    Returns:
        The identifiers and `EMBEDDING_COLUMNS` of each sample, or None unless both branches have
        samples. A `group` is a label or, for a regression, its side of the mean.
    """
    snapshots, trajectories = output.snapshot_samples, output.trajectory_samples
    if not (len(snapshots.rows) and len(trajectories.rows)):
        return None
    pairs: list[Any] = list(zip(snapshots, trajectories, strict=True))
    rows, labels, embeddings = (np.concatenate(pair) for pair in pairs)
    centered = embeddings - embeddings.mean(axis=0)
    _, eigenvectors = np.linalg.eigh(centered.T @ centered)
    points = centered @ eigenvectors[:, [-1, -2 % centered.shape[1]]]
    branch_names = ["visits" if output.image_attention else "images", "histories"]
    branches = np.repeat(branch_names, [len(snapshots.rows), len(trajectories.rows)])
    values: list[Any] = [branches, format_group_names(task, labels), *points.T]
    identifiers = _select_identifiers(cohort, cohort.read_row_metadata(rows))
    return identifiers.assign(**dict(zip(EMBEDDING_COLUMNS, values, strict=True)))


def format_group_names(task: Task, labels: Labels) -> list[str]:
    """Return the legend entry of each label. Regression labels are split at their mean."""
    has_label = is_labelled(labels)
    if not task.target.is_regression or not has_label.any():
        return task.target.format_labels(labels)
    mean = labels[has_label].mean()
    group_names = np.where(labels[:, 0] < mean, "below the mean", "above the mean")
    return [str(name) for name in np.where(has_label, group_names, "blank")]


def _select_identifiers(cohort: Cohort, metadata: pd.DataFrame) -> pd.DataFrame:
    """Return the identifier columns of `metadata`, without `series` if the cohort uses none."""
    identifiers = metadata[IDENTIFIER_COLUMNS]
    has_multiple_series = cohort.series_indices[-1] > cohort.patient_indices[-1]
    if has_multiple_series or metadata["series"].astype(bool).all():
        return identifiers
    return identifiers.drop(columns="series")


def append_label_columns(
    table: pd.DataFrame, label_name: str | None, positive_class: str | None
) -> pd.DataFrame:
    """Return a copy of `table` with the constant columns `label_name` and `positive_class`.

    A column is omitted if its value is None, and gets the prefix `model_` if `table` already has a
    column of that name.
    """
    values = dict(zip(LABEL_COLUMNS, (label_name, positive_class), strict=True))
    return table.assign(
        **{
            f"model_{name}" if name in table else name: value  # a --keep column has that name
            for name, value in values.items()
            if value is not None
        }
    )


def format_estimate(
    value: float | None, interval: ConfidenceInterval, sign_format: str = ""
) -> str:
    """Format an estimate as `0.800 (0.700 to 0.900)`. With `sign_format` "+", show every sign."""
    if value is None:
        return format_metric(value)
    number_format = f"{sign_format}z.3f"
    if not interval:
        return f"{value:{number_format}}"
    low, high = interval
    return f"{value:{number_format}} ({low:{number_format}} to {high:{number_format}})"
