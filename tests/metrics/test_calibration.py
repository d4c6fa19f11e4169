"""Calibration intercepts, and the validation size that a threshold needs."""

import numpy as np
import pytest
import torch

from trajdist.cohort.target import TargetSpec
from trajdist.metrics.calibration import fit_calibration
from trajdist.metrics.predictions import Predictions
from trajdist.registry import TASKS

BINARY_TASK = TASKS["binary"](TargetSpec("binary", ["0", "1"]))


def simulate_predictions(task, true_logits, shift):
    """Draw labels from `true_logits`, and return them with the logits moved by `shift`."""
    generator = np.random.default_rng(1)
    probabilities = task.compute_calibrated_outputs(true_logits)
    if task.target.is_multilabel:
        labels = generator.random(probabilities.shape) < probabilities
    elif task.target.task == "survival":
        interval = (generator.random((len(probabilities), 1)) > probabilities).sum(axis=1)
        labels = np.column_stack([interval < len(task.fitted_parameters), interval + 1])
    else:
        random_values = generator.random((len(probabilities), 1))
        labels = (random_values > probabilities.cumsum(axis=1)).sum(axis=1)
    labels = np.float32(labels).reshape(len(labels), -1)
    return Predictions(np.arange(len(labels)), labels, np.float32(true_logits + shift))


@pytest.mark.parametrize("name", [name for name in TASKS.list_names() if name != "regression"])
def test_intercepts_recover_the_true_probabilities_from_shifted_logits(name):
    task = TASKS[name](TargetSpec(name, list("ab" if name == "binary" else "abc")), [1, 2])
    true_logits = np.random.default_rng(0).normal(-1, 1, (5000, task.logit_count))
    validation = simulate_predictions(task, true_logits, shift=np.linspace(2, 0, task.logit_count))
    expected = task.compute_calibrated_outputs(true_logits)
    assert np.abs(task.compute_calibrated_outputs(validation.logits) - expected).mean() > 0.1

    calibration = fit_calibration(task, validation, 5000, None, validation.rows)

    actual = task.compute_calibrated_outputs(validation.logits, calibration)
    assert np.abs(actual - expected).mean() < 0.015


def test_balanced_class_weights_are_cancelled_on_a_small_split():
    labels = np.float32(np.arange(46) < 6)[:, None]
    prevalence = labels.mean()
    task = TASKS["binary"](BINARY_TASK.target, class_weights=0.5 / torch.tensor([40 / 46, 6 / 46]))
    validation = Predictions(np.arange(46), labels, np.zeros((46, 2), np.float32))
    calibration = fit_calibration(task, validation, 46, None, validation.rows)
    probabilities = task.compute_calibrated_outputs(validation.logits, calibration)[:, 1]
    assert probabilities == pytest.approx(prevalence, abs=1e-3)


@pytest.mark.parametrize("name", ["multiclass", "ordinal"])
def test_logit_offsets_turn_balanced_predictions_into_the_prevalences(name):
    prevalences = torch.tensor([0.7, 0.2, 0.1])
    task = TASKS[name](TargetSpec(name, list("abc")), class_weights=1 / prevalences)
    uniform = torch.tensor([[1 / 3, 1 / 2]]).logit() if name == "ordinal" else torch.zeros(1, 3)
    torch.testing.assert_close(
        task.compute_outputs(uniform - task.compute_logit_offsets())[0], prevalences
    )


@pytest.mark.parametrize(
    ("positive_count", "negative_count", "sensitivity", "has_threshold"),
    [
        (10, 10, None, True),
        (9, 500, None, False),
        (500, 9, None, False),
        (10, 10, 0.9, True),
        (19, 50, 0.95, False),
        (20, 50, 0.95, True),
        (10, 10, 1, True),
    ],
)
def test_threshold_requires_a_minimum_patient_count_regardless_of_image_count(
    positive_count, negative_count, sensitivity, has_threshold
):
    patient_count = positive_count + negative_count
    patient_by_row = np.arange(patient_count).repeat(5)
    labels = np.float32(patient_by_row < positive_count)[:, None]
    validation = Predictions(np.arange(len(labels)), labels, np.float32(labels * [-1, 1]))
    calibration = fit_calibration(
        BINARY_TASK, validation, patient_count, sensitivity, patient_by_row
    )
    assert list(calibration.thresholds) == ["1"] * has_threshold
    if has_threshold:
        probabilities = BINARY_TASK.compute_calibrated_outputs(validation.logits, calibration)[:, 1]
        midpoint = (probabilities.min() + probabilities.max()) / 2
        assert calibration.thresholds["1"] == pytest.approx(midpoint)
