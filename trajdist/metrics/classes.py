"""The results for each class or finding: ranking, calibration, and decisions at a threshold."""

from functools import partial
from typing import Any

import numpy as np

from trajdist.cohort.index import IntArray
from trajdist.metrics.bootstrap import (
    Estimate,
    compute_bootstrap_estimates,
    count_statistics_threads,
)
from trajdist.metrics.calibration_line import fit_linear_calibration, fit_logistic_calibration
from trajdist.metrics.populations import Population
from trajdist.metrics.risk_curves import build_horizon_problem, select_survival_output
from trajdist.tasks.base import BinaryProblem, Task
from trajdist.tasks.weighted_metrics import (
    MetricFunction,
    MetricFunctions,
    NumericArray,
    RankingMetrics,
    build_histogram_matrix,
    cache_last_result,
    divide_or_nan,
)
from trajdist.utils.parallel import map_with_prefetch

DEFAULT_THRESHOLD = 0.5
OUTCOME_NAMES = ("true_negatives", "false_positives", "false_negatives", "true_positives")
# The coefficients of `OUTCOME_NAMES` in the numerator and the denominator of each rate.
RATE_COEFFICIENTS = {
    "sensitivity": [[0, 0, 0, 1], [0, 0, 1, 1]],
    "specificity": [[1, 0, 0, 0], [1, 1, 0, 0]],
    "ppv": [[0, 0, 0, 1], [0, 1, 0, 1]],
    "npv": [[1, 0, 0, 0], [1, 0, 1, 0]],
    "f1": [[0, 0, 0, 2], [0, 1, 1, 2]],
}


def build_operating_point_statistics(problem: BinaryProblem, threshold: float) -> MetricFunctions:
    """Build the sensitivity, specificity, PPV, NPV and F1 functions at `threshold`."""
    outcome_matrix = _build_outcome_matrix(problem, threshold)
    count_outcomes = cache_last_result(lambda weights: outcome_matrix @ weights)

    def build_rate(coefficients: NumericArray) -> MetricFunction:
        return lambda weights: divide_or_nan(*coefficients @ count_outcomes(weights))

    return {name: build_rate(np.array(rows)) for name, rows in RATE_COEFFICIENTS.items()}


def compute_operating_points(
    problems: dict[str, BinaryProblem], thresholds: dict[str, float], patient_ids: IntArray
) -> dict[str, dict[str, Any]]:
    """Return the `threshold` and the estimate of each rate, for each name in `thresholds`."""
    statistics = {
        name: build_operating_point_statistics(problems[name], threshold)
        for name, threshold in thresholds.items()
    }
    estimates = _compute_nested_estimates(statistics, patient_ids)
    return {name: {"threshold": thresholds[name], **estimates[name]} for name in thresholds}


def compute_class_rankings(
    problems: dict[str, BinaryProblem], patient_ids: IntArray, task_estimates: dict[str, Estimate]
) -> dict[str, dict[str, Estimate]]:
    """Return each problem's `auroc` and `average_precision`, if there are several problems.

    They are computed unless `task_estimates` has them as `METRIC/NAME`, as it does for findings.
    """
    if len(problems) < 2:
        return {}
    metrics = ("auroc", "average_precision")
    if all(f"{metric}/{name}" in task_estimates for metric in metrics for name in problems):
        return {
            name: {metric: task_estimates[f"{metric}/{name}"] for metric in metrics}
            for name in problems
        }
    statistics: dict[str, MetricFunctions] = {}
    for name, (labels, probabilities) in problems.items():
        ranking = RankingMetrics(labels == 1, probabilities, ~np.isnan(labels))
        statistics[name] = {
            "auroc": ranking.compute_auroc,
            "average_precision": ranking.compute_average_precision,
        }
    return _compute_nested_estimates(statistics, patient_ids)


def count_decisions(
    problems: dict[str, BinaryProblem], thresholds: dict[str, float]
) -> dict[str, dict[str, float]]:
    """Return each problem's `threshold` and `OUTCOME_NAMES`. The default threshold is 0.5."""
    counts: dict[str, dict[str, float]] = {}
    for name, problem in problems.items():
        threshold = thresholds.get(name, DEFAULT_THRESHOLD)
        totals = _build_outcome_matrix(problem, threshold).sum(axis=1).astype(int).tolist()
        counts[name] = {"threshold": threshold, **dict(zip(OUTCOME_NAMES, totals, strict=True))}
    return counts


def compute_confusion_matrix(task: Task, labelled: Population) -> list[list[int]] | None:
    """Count the samples by true and most probable class, for a multiclass or ordinal task."""
    if task.target.task not in ("multiclass", "ordinal"):
        return None
    class_count = len(task.target.classes)
    if list(task.output_names) != task.target.classes:  # a plugin's outputs may be anything
        return None
    cells = labelled.labels[:, 0].astype(int) * class_count + labelled.outputs.argmax(axis=1)
    counts = np.bincount(cells, minlength=class_count**2).reshape(class_count, class_count)
    return list(counts.tolist())


def compute_calibration_lines(
    task: Task, labelled: Population, patient_ids: IntArray
) -> dict[str, dict[str, Estimate]]:
    """Return the calibration `intercept` and `slope` of each class, finding, value or risk."""
    _, labels, outputs = labelled
    if task.target.is_regression and task.has_scalar_output:
        line = fit_linear_calibration(labels[:, 0].astype(float), outputs[:, -1], patient_ids)
        return {task.output_names[-1]: line}
    if (index := select_survival_output(task, labels)) is not None:
        horizon = np.float32(task.fitted_parameters[index])
        problem, weights = build_horizon_problem(labels, outputs[:, index], horizon)
        return {task.output_names[index]: fit_logistic_calibration(problem, patient_ids, weights)}
    problems = task.build_binary_problems(labels, outputs)
    fit_line = partial(fit_logistic_calibration, patient_ids=patient_ids)
    lines = map_with_prefetch(fit_line, problems.values(), count_statistics_threads())
    return dict(zip(problems, lines, strict=True))


def _build_outcome_matrix(problem: BinaryProblem, threshold: float) -> Any:
    """Return a histogram matrix [4, n] of the labelled samples, with the bins `OUTCOME_NAMES`."""
    outcomes = 2 * (problem.labels == 1) + (problem.probabilities >= threshold)
    return build_histogram_matrix(outcomes, len(OUTCOME_NAMES), ~np.isnan(problem.labels))


def _compute_nested_estimates(
    statistics: dict[str, MetricFunctions], patient_ids: IntArray
) -> dict[str, dict[str, Estimate]]:
    """Estimate the metrics of all names on one set of resamples."""
    flat_statistics = {
        (name, metric): function
        for name, functions in statistics.items()
        for metric, function in functions.items()
    }
    estimates = compute_bootstrap_estimates(flat_statistics, patient_ids)
    return {
        name: {metric: estimates[name, metric] for metric in functions}
        for name, functions in statistics.items()
    }
