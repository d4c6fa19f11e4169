"""The calibration intercept and slope of predictions, with intervals that are robust to clustering.

A bootstrap would refit both models in every resample, so the intervals use the sandwich estimator
of the variance, with patients as the clusters.
"""

from functools import partial

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit, stdtrit

from trajdist.cohort.index import IntArray
from trajdist.metrics.bootstrap import MIN_INTERVAL_WIDTH, Estimate
from trajdist.tasks.base import BinaryProblem
from trajdist.tasks.weighted_metrics import NumericArray, build_histogram_matrix

MIN_PROBABILITY = 1e-15
MIN_CLUSTER_COUNT = 10  # with fewer, the sandwich estimator is much too small


def fit_logistic_calibration(
    problem: BinaryProblem, patient_ids: IntArray, weights: NumericArray | None = None
) -> dict[str, Estimate]:
    """Regress the labels on the log-odds of the probabilities, with optional sample `weights` [n].

    Returns:
        The `intercept` with the slope fixed at 1, which is calibration-in-the-large, and the
        `slope` with a free intercept. Both are undefined without positives or negatives, and the
        slope also if the probabilities separate them.
    """
    has_label = ~np.isnan(problem.labels)
    labels, probabilities = problem.select_labelled_rows()
    weights = np.ones(len(labels)) if weights is None else weights[has_label]
    fit_last_coefficient = partial(
        _fit_logistic, labels=labels, weights=weights, patient_ids=patient_ids[has_label]
    )
    log_odds = logit(probabilities.astype(float).clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY))
    positives, negatives = log_odds[labels == 1], log_odds[labels == 0]
    estimates = {name: Estimate(value=None, interval=None) for name in ("intercept", "slope")}
    if len(positives) and len(negatives):
        design = _build_design(log_odds)
        estimates["intercept"] = fit_last_coefficient(design[:, :1], log_odds)
        if positives.min() < negatives.max() and negatives.min() < positives.max():
            estimates["slope"] = fit_last_coefficient(design, np.zeros(1))
    return estimates


def fit_linear_calibration(
    labels: NumericArray, predictions: NumericArray, patient_ids: IntArray
) -> dict[str, Estimate]:
    """Regress `labels` [n] on `predictions` [n], as `fit_logistic_calibration` does for classes.

    The `intercept` is the mean of the labels minus the predictions.
    """
    estimates = {name: Estimate(value=None, interval=None) for name in ("intercept", "slope")}
    if len(labels):
        design = _build_design(predictions)
        estimates["intercept"] = _fit_linear(design[:, :1], labels - predictions, patient_ids)
        if np.ptp(predictions) > 0:
            estimates["slope"] = _fit_linear(design, labels, patient_ids)
    return estimates


def _build_design(values: NumericArray) -> NumericArray:
    """Return the columns [n, 2] of an intercept and a slope. Centring leaves the slope as it is."""
    return np.column_stack([np.ones(len(values)), values - values.mean()])


def _fit_linear(design: NumericArray, targets: NumericArray, patient_ids: IntArray) -> Estimate:
    """Estimate the last coefficient of a least-squares regression."""
    hessian = design.T @ design
    coefficients = np.linalg.solve(hessian, design.T @ targets)
    scores = design * (targets - design @ coefficients)[:, None]
    return _build_robust_estimate(coefficients[-1], scores, hessian, patient_ids)


def _fit_logistic(
    design: NumericArray,
    offsets: NumericArray,
    labels: NumericArray,
    weights: NumericArray,
    patient_ids: IntArray,
) -> Estimate:
    """Estimate the last coefficient of an unpenalized logistic regression."""
    scales = np.sqrt(np.square(design).mean(axis=0))
    design = design / scales
    weighted_design = design * weights[:, None]

    def compute_loss(coefficients: NumericArray) -> tuple[float, NumericArray]:
        log_odds = design @ coefficients + offsets
        loss = weights @ (np.logaddexp(0, log_odds) - labels * log_odds)
        return float(loss), (expit(log_odds) - labels) @ weighted_design

    def compute_hessian(coefficients: NumericArray) -> NumericArray:
        probabilities = expit(design @ coefficients + offsets)
        return np.asarray(design.T * (probabilities * (1 - probabilities)) @ weighted_design)

    optimum = minimize(
        compute_loss,
        np.zeros(design.shape[1]),
        method="trust-exact",
        jac=True,
        hess=compute_hessian,
        options={"gtol": 1e-9 * len(labels)},
    ).x
    scores = weighted_design * scales * (labels - expit(design @ optimum + offsets))[:, None]
    hessian = compute_hessian(optimum) * np.outer(scales, scales)
    return _build_robust_estimate(optimum[-1] / scales[-1], scores, hessian, patient_ids)


def _build_robust_estimate(
    value: float, scores: NumericArray, hessian: NumericArray, patient_ids: IntArray
) -> Estimate:
    """Add a t interval to `value`, the last coefficient of a regression.

    Args:
        value: The coefficient.
        scores: [n, coefficients], each sample's gradient of the log-likelihood.
        hessian: [coefficients, coefficients], of the negative log-likelihood.
        patient_ids: [n], the cluster of each sample.
    """
    value, (sample_count, coefficient_count) = float(value), scores.shape
    unique_ids, clusters = np.unique(patient_ids, return_inverse=True)
    cluster_count = len(unique_ids)
    if cluster_count < MIN_CLUSTER_COUNT:
        reason = f"fewer than {MIN_CLUSTER_COUNT} patients"
        return Estimate(value=value, interval=None, missing_interval=reason)
    cluster_scores = build_histogram_matrix(clusters, cluster_count) @ scores
    influences = cluster_scores @ np.linalg.pinv(hessian, hermitian=True)[-1]
    correction = cluster_count / (cluster_count - 1)
    correction *= (sample_count - 1) / (sample_count - coefficient_count)
    standard_error = np.sqrt(correction * influences @ influences)
    margin = float(stdtrit(cluster_count - 1, 0.975) * standard_error)
    if margin <= MIN_INTERVAL_WIDTH:
        return Estimate(value=value, interval=None, missing_interval="the fit is exact")
    return Estimate(value=value, interval=(value - margin, value + margin))
