"""Fitting a temperature, intercepts and decision thresholds on the validation split."""

import numpy as np
import torch
from scipy.optimize import minimize

from trajdist.cohort.index import IntArray
from trajdist.cohort.target import Labels, is_labelled
from trajdist.metrics.predictions import Predictions
from trajdist.models.spec import Calibration
from trajdist.tasks.base import BinaryProblem, Task, TaskOutputs
from trajdist.tasks.disclosure import has_min_patient_count
from trajdist.tasks.weighted_metrics import NumericArray

MAX_LOG_TEMPERATURE = 2.5
# Without the priors, a few separable patients would drive the probabilities to 0 and 1.
LOG_TEMPERATURE_PRIOR_STD = 0.5
INTERCEPT_PRIOR_STD = 1.5
MIN_THRESHOLD_PATIENTS = 10  # required of both the positive and the negative class


def fit_calibration(
    task: Task,
    validation_predictions: Predictions,
    patient_count: int,
    target_sensitivity: float | None,
    patient_by_row: IntArray,
) -> Calibration:
    """Fit a temperature, intercepts, and a decision threshold for each class or finding.

    A threshold is omitted unless `_can_fit_threshold` holds. With fewer than
    `MIN_PATIENTS_PER_VALUE` labelled patients, the transform only cancels the class weights. With
    no labels, or unless `task.is_calibrated`, the result is the identity.

    Args:
        task: The task, with the class weights that the model was trained with.
        validation_predictions: Uncalibrated predictions on the validation split.
        patient_count: The number of labelled patients, which is the likelihood's sample size.
        target_sensitivity: The sensitivity that each threshold must reach. With None, thresholds
            maximize sensitivity + specificity.
        patient_by_row: The cohort's `patient_indices`.
    """
    has_label = is_labelled(validation_predictions.labels)
    rows, labels, logits = validation_predictions.select_rows(has_label)
    if len(labels) == 0 or not task.is_calibrated:
        return Calibration()
    patient_ids = patient_by_row[rows]
    # Intercepts that were fitted to very few patients would reveal their labels.
    sample_size = patient_count if has_min_patient_count(patient_ids) else 0
    calibration = _fit_logit_transform(task, logits, labels, sample_size)
    outputs = task.compute_calibrated_outputs(logits, calibration)
    thresholds = select_thresholds(task, labels, outputs, patient_ids, target_sensitivity)
    return calibration.model_copy(update={"thresholds": thresholds})


def select_thresholds(
    task: Task,
    labels: Labels,
    outputs: TaskOutputs,
    patient_ids: IntArray,
    target_sensitivity: float | None,
) -> dict[str, float]:
    """Select a threshold on the calibrated `outputs` for each class that has enough patients."""
    return {
        name: _select_threshold(problem.select_labelled_rows(), target_sensitivity)
        for name, problem in task.build_binary_problems(labels, outputs).items()
        if _can_fit_threshold(problem, patient_ids, target_sensitivity)
    }


@torch.inference_mode(False)
@torch.enable_grad()
def _fit_logit_transform(
    task: Task, logits: NumericArray, labels: Labels, patient_count: int
) -> Calibration:
    """Find the maximum a posteriori temperature and intercepts under the unweighted loss.

    The intercepts' prior is centred on the values that cancel the class weights, so that a small
    split, or a finding that it lacks, is corrected too.

    The likelihood is scaled to `patient_count` samples, so a count of 0 gives the prior's mode.
    """
    offsets = task.compute_logit_offsets().double()
    unweighted_task = task.copy_without_class_weights()
    corrected_logits = torch.tensor(logits, dtype=torch.float64) - offsets
    targets = torch.tensor(labels, dtype=torch.float64)

    def compute_negative_log_posterior(values: NumericArray) -> tuple[float, NumericArray]:
        parameters = torch.tensor(values, requires_grad=True)
        log_temperature, intercepts = parameters[0], parameters[1:]
        losses, weights = unweighted_task.compute_losses_and_weights(
            corrected_logits / log_temperature.exp() + intercepts, targets
        )
        total = (
            (losses * weights).sum() * patient_count / len(targets)
            + (log_temperature / LOG_TEMPERATURE_PRIOR_STD).square() / 2
            + (intercepts / INTERCEPT_PRIOR_STD).square().sum() / 2
        )
        return total.item(), torch.autograd.grad(total, parameters)[0].numpy()

    bounds = [(-MAX_LOG_TEMPERATURE, MAX_LOG_TEMPERATURE), *[(None, None)] * len(offsets)]
    initial_values = np.zeros(len(bounds))
    optimum = minimize(compute_negative_log_posterior, initial_values, jac=True, bounds=bounds).x
    temperature = float(np.exp(optimum[0]))
    intercepts = optimum[1:] - offsets.numpy() / temperature
    return Calibration(temperature=temperature, intercepts=intercepts.tolist())


def _can_fit_threshold(
    problem: BinaryProblem, patient_ids: IntArray, target_sensitivity: float | None
) -> bool:
    """Return whether `MIN_THRESHOLD_PATIENTS` or more patients are positive, and as many negative.

    A `target_sensitivity` below 1 also requires 1 / (1 - `target_sensitivity`) positive patients.
    """
    positive_count, negative_count = (
        len(np.unique(patient_ids[problem.labels == label])) for label in (1, 0)
    )
    # With fewer than 1 / (1 - sensitivity) positives, the quantile lies below the lowest of them.
    if (
        target_sensitivity
        and target_sensitivity < 1
        and round(positive_count * (1 - target_sensitivity), 9) < 1
    ):
        return False
    return min(positive_count, negative_count) >= MIN_THRESHOLD_PATIENTS


def sweep_thresholds(problem: BinaryProblem) -> tuple[NumericArray, NumericArray, NumericArray]:
    """Count the positives and negatives that each candidate threshold would flag.

    Returns:
        The distinct probabilities in descending order, the number of true positives at or above
        each, and the number of false positives at or above each.
    """
    negated_thresholds, indices = np.unique(-problem.probabilities, return_inverse=True)
    true_positives = np.bincount(indices, problem.labels == 1).cumsum()
    false_positives = np.bincount(indices, problem.labels == 0).cumsum()
    return -negated_thresholds, true_positives, false_positives


def _select_threshold(problem: BinaryProblem, target_sensitivity: float | None) -> float:
    """Select the highest threshold that reaches `target_sensitivity`, or the best by Youden's J.

    Youden's J is used if `target_sensitivity` is None. The result is the midpoint between the
    selected probability and the next lower one, if there is one.
    """
    thresholds, true_positives, false_positives = sweep_thresholds(problem)
    sensitivities = true_positives / true_positives[-1]
    false_positive_rates = false_positives / false_positives[-1]
    if target_sensitivity:
        index = np.argmax(sensitivities >= target_sensitivity)
    else:
        index = np.argmax(sensitivities - false_positive_rates)
    # Use the midpoint to the next probability, so that rounding errors change no decision.
    return float(thresholds[index : index + 2].mean())
