"""A baseline that predicts from the kept columns alone, without any image."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from trajdist.cohort.index import IntArray
from trajdist.cohort.reader import Cohort
from trajdist.cohort.target import is_labelled
from trajdist.errors import TrajdistError
from trajdist.metrics.kept_columns import (
    OTHER_GROUP,
    assign_subgroups,
    match_column_names,
    normalize_categories,
    parse_numbers,
    parse_numeric_column,
)
from trajdist.metrics.linear_probe import run_linear_probe
from trajdist.metrics.populations import Population
from trajdist.metrics.predictions import Predictions
from trajdist.tasks.base import Task
from trajdist.tasks.weighted_metrics import NumericArray

L2_PENALTY = 1  # for two classes, scikit-learn's C = 1
CLIP_QUANTILES = (0.01, 0.99)  # a typing error such as an age of 414 must not dominate the fit
NO_BASELINE = "none"


class Baseline(NamedTuple):
    """A baseline's inputs and predictions.

    Attributes:
        columns: The kept columns that it reads.
        unrecognized_columns: Those in which most scored values are unknown to it, for example
            `female` after training on `F`.
        population: Its predictions.
    """

    columns: list[str]
    unrecognized_columns: list[str]
    population: Population


def select_baseline_columns(
    training_cohort: Cohort | None, cohort: Cohort, requested_columns: Sequence[str]
) -> list[str]:
    """Return `requested_columns` or, by default, all kept columns that both cohorts have.

    Names are compared without regard to case and spacing, and returned as `cohort` spells them.

    Raises:
        TrajdistError: If a requested column is not a readable kept column of both cohorts.
    """
    if list(requested_columns) == [NO_BASELINE]:
        return []
    no_rows = np.arange(0)
    names = cohort.read_kept_columns(no_rows).columns
    training_table = (
        training_cohort.read_kept_columns(no_rows) if training_cohort else pd.DataFrame()
    )
    shared_names = list(match_column_names(names, training_table.columns))
    selected_names = []
    for name in requested_columns:
        if not (matches := match_column_names([name], shared_names)):
            raise TrajdistError(
                f"--baseline {name!r} must be a --keep column of both the training cohort and the "
                f"scored one. They share {shared_names or 'no readable column'}."
            )
        selected_names.append(matches[name])
    return list(dict.fromkeys(selected_names or shared_names))


def predict_baseline(
    task: Task,
    columns: list[str],
    training_cohort: Cohort,
    cohort: Cohort,
    population: Population,
    pools_visits: bool,
) -> Baseline | None:
    """Fit a linear model on the train split of `training_cohort`, and apply it to `population`.

    Args:
        task: The task, which defines the loss.
        columns: The kept columns to read, which both cohorts have.
        training_cohort: The cohort to fit on, with the run's splits and labels.
        cohort: The cohort that `population` indexes.
        population: The rows to predict.
        pools_visits: Whether to fit on one row for each visit, instead of each image.

    Returns:
        The baseline, or None if the train split has no labels or `columns` are constant in it.
    """
    rows = training_cohort.get_used_rows(training_cohort.get_split_patients("train"))
    rows = rows[is_labelled(training_cohort.get_snapshot_labels(rows))]
    if pools_visits:
        visits = [training_cohort.series_indices[rows], training_cohort.visit_indices[rows]]
        rows = rows[~pd.MultiIndex.from_arrays(visits).duplicated()]
    if len(rows) == 0:
        return None
    training_table = _read_columns(training_cohort, rows, columns)
    table = _read_columns(cohort, population.rows, columns)
    patient_ids = training_cohort.patient_indices[rows]
    encoded = {
        name: _encode_column(training_table[name], table[name], patient_ids) for name in table
    }
    encoded = {name: features for name, features in encoded.items() if features.shape[1]}
    if not encoded:
        return None
    training_features, features = np.split(np.hstack(list(encoded.values())), [len(rows)])
    predictions = run_linear_probe(
        task,
        Predictions(rows, training_cohort.get_snapshot_labels(rows), training_features),
        Predictions(population.rows, population.labels, features),
        L2_PENALTY,
    )
    outputs = task.compute_calibrated_outputs(predictions.logits)
    names = list(map(str, encoded))
    unrecognized = [
        name for name in names if _has_unknown_coding(training_table[name], table[name])
    ]
    return Baseline(names, unrecognized, population._replace(outputs=outputs))


def _read_columns(cohort: Cohort, rows: IntArray, columns: list[str]) -> pd.DataFrame:
    table = cohort.read_kept_columns(rows)
    matches = match_column_names(columns, table.columns)
    return table[[matches[name] for name in columns]].set_axis(columns, axis=1)


def _has_unknown_coding(training_column: "pd.Series[str]", column: "pd.Series[str]") -> bool:
    """Return whether most non-blank cells of `column` mean nothing to `_encode_column`."""
    cells = column[column != ""]
    if parse_numeric_column(training_column) is not None:
        is_known = parse_numbers(cells).notna()
    else:
        is_known = normalize_categories(cells).isin(normalize_categories(training_column))
    return bool(2 * is_known.sum() < len(cells))


def _encode_column(
    training_column: "pd.Series[str]", column: "pd.Series[str]", patient_ids: IntArray
) -> NumericArray:
    """Return features for the training cells and then the other cells, fitted to the former.

    A number is clipped, and a missing one gets the median and an indicator. A category has an
    indicator for each frequent value. Features that are constant in training are omitted.
    """
    cells = pd.concat([training_column, column], ignore_index=True)
    if (training_numbers := parse_numeric_column(training_column)) is not None:
        numbers = parse_numbers(cells).clip(*training_numbers.quantile(CLIP_QUANTILES))
        features = np.column_stack([numbers.fillna(training_numbers.median()), numbers.isna()])
    else:
        training_categories = normalize_categories(training_column)
        is_frequent = assign_subgroups(training_column, patient_ids) != OTHER_GROUP
        categories = pd.Index(training_categories[is_frequent].unique())
        indices = categories.get_indexer(pd.Index(normalize_categories(cells)))
        features = indices[:, None] == np.arange(len(categories))
        # A value that training lacks gets the average, which predicts like an unknown value.
        is_unseen = ~normalize_categories(cells).isin(training_categories).to_numpy()
        training_means = features[: len(patient_ids)].mean(axis=0)
        features = np.where(is_unseen[:, None], training_means, features)
    training_features = features[: len(patient_ids)]
    is_varying = np.ptp(training_features, axis=0) > 0
    varying_features = features[:, is_varying]
    return varying_features.astype(np.float64)
