"""Calibration and decision curves, which compare predicted risks with observed ones."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from trajdist.metrics.populations import Population
from trajdist.tasks.base import BinaryProblem, Task
from trajdist.tasks.weighted_metrics import NumericArray

MAX_CALIBRATION_BIN_COUNT = 10
MIN_SAMPLES_PER_BIN = 10
MIN_FOLLOWED_SAMPLE_COUNT = 10
DECISION_THRESHOLDS = np.concatenate([np.arange(1, 10) / 1000, np.arange(1, 100) / 100])


class RiskProblem(NamedTuple):
    """The predicted risks of one event.

    Attributes:
        probabilities: [n], for the samples whose label is known.
        compute_observed_risk: Returns the observed risk among the samples with the given indices.
    """

    probabilities: NumericArray
    compute_observed_risk: Callable[[NumericArray], float]

    @property
    def prevalence(self) -> float:
        """The observed risk among all samples."""
        return self.compute_observed_risk(np.arange(len(self.probabilities)))


def build_risk_problems(task: Task, population: Population) -> dict[str, RiskProblem]:
    """Return the problem of each class or finding that has both positive and negative labels.

    A survival task has one, named after the output that `select_survival_output` returns.
    """
    _, labels, outputs = population.select_labelled()
    problems = {}
    for name, problem in task.build_binary_problems(labels, outputs).items():
        binary_labels, probabilities = problem.select_labelled_rows()
        if len(np.unique(binary_labels)) > 1:
            problems[name] = RiskProblem(probabilities, _build_frequency_function(binary_labels))
    if (index := select_survival_output(task, labels)) is not None:
        horizon = np.float32(task.fitted_parameters[index])
        problems[task.output_names[index]] = RiskProblem(
            outputs[:, index], lambda indices: _compute_kaplan_meier_risk(labels[indices], horizon)
        )
    return problems


def select_survival_output(task: Task, labels: NumericArray) -> int | None:
    """Return the index of the interval at whose end a survival task's risks are assessed.

    It is the middle interval or, if fewer than `MIN_FOLLOWED_SAMPLE_COUNT` of the `labels` [n, 2]
    are followed beyond it, the latest earlier one that has that many. It is None without such an
    interval or any event, for another task, and for outputs that are not one per interval.
    """
    ends = np.array(task.fitted_parameters if task.target.is_survival else [], np.float32)
    if not (len(ends) == len(task.output_names) and labels[:, 0].any()):
        return None
    followed_counts = (labels[:, 1:] > ends[: (len(ends) + 1) // 2]).sum(axis=0)
    indices = np.flatnonzero(followed_counts >= MIN_FOLLOWED_SAMPLE_COUNT)
    return int(indices[-1]) if len(indices) else None


def build_horizon_problem(
    labels: NumericArray, probabilities: NumericArray, horizon: np.float32
) -> tuple[BinaryProblem, NumericArray]:
    """Convert survival `labels` [n, 2] to the binary outcome of an event by `horizon`.

    Returns:
        The problem, whose label is NaN if the sample is censored by `horizon`, and each sample's
        inverse probability [n] of not being censored. With those weights, the mean label is the
        Kaplan–Meier risk.
    """
    times, at_risk_counts, survival = _fit_kaplan_meier(labels)
    time_indices = np.searchsorted(times, labels[:, 1])
    time_indices = time_indices.clip(max=np.searchsorted(times, horizon, side="right"))
    weights = len(labels) * survival[time_indices] / at_risk_counts[time_indices]
    outcomes = np.full(len(labels), np.nan)
    outcomes[labels[:, 0] == 1] = 1
    outcomes[labels[:, 1] > horizon] = 0
    return BinaryProblem(outcomes, probabilities), weights


def compute_calibration_curve(problem: RiskProblem) -> pd.DataFrame:
    """Return the `count`, mean `predicted` risk and `observed` risk in bins of equal size."""
    sample_count = len(problem.probabilities)
    bin_count = min(max(sample_count // MIN_SAMPLES_PER_BIN, 2), MAX_CALIBRATION_BIN_COUNT)
    bins = np.array_split(problem.probabilities.argsort(kind="stable"), bin_count)
    rows = [
        (
            len(indices),
            problem.probabilities[indices].mean(),
            problem.compute_observed_risk(indices),
        )
        for indices in bins
        if len(indices)
    ]
    return pd.DataFrame(rows, columns=["count", "predicted", "observed"])


def compute_net_benefit(problem: RiskProblem) -> NumericArray:
    """Return the net benefit of treating the samples at or above each of `DECISION_THRESHOLDS`.

    At the threshold t, it is (true positives − false positives · t / (1 − t)) / samples.
    """
    order = np.argsort(-problem.probabilities, kind="stable")
    counts = np.searchsorted(-problem.probabilities[order], -DECISION_THRESHOLDS, side="right")
    risks = [problem.compute_observed_risk(order[:count]) if count else 0 for count in counts]
    return np.asarray(counts / len(order) * compute_treat_all_benefit(np.array(risks)))


def compute_treat_all_benefit(risk: NumericArray | float) -> NumericArray:
    """Return the net benefit at `DECISION_THRESHOLDS` of treating a whole group that has `risk`."""
    threshold_odds = DECISION_THRESHOLDS / (1 - DECISION_THRESHOLDS)
    harms: NumericArray = (1 - risk) * threshold_odds
    return np.asarray(risk - harms)


def _build_frequency_function(labels: NumericArray) -> Callable[[NumericArray], float]:
    return lambda indices: float(labels[indices].mean(dtype=float))


def _compute_kaplan_meier_risk(labels: NumericArray, horizon: np.float32) -> float:
    """Return the risk of the event by `horizon`, from survival `labels` [n, 2]."""
    times, _, survival = _fit_kaplan_meier(labels)
    return float(1 - survival[np.searchsorted(times, horizon, side="right")])


def _fit_kaplan_meier(labels: NumericArray) -> tuple[NumericArray, NumericArray, NumericArray]:
    """Return the distinct times, the count at risk at each, and the survival just before each.

    The survival has one more element, which is its value after the last time.
    """
    times, time_indices = np.unique(labels[:, 1], return_inverse=True)
    at_risk_counts = np.bincount(time_indices)[::-1].cumsum()[::-1]
    hazards = np.bincount(time_indices, labels[:, 0]) / at_risk_counts
    return times, at_risk_counts, np.cumprod(np.r_[1, 1 - hazards])
