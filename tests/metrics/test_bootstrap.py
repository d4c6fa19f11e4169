import re

import numpy as np
import pytest

from trajdist.cohort.target import TargetSpec
from trajdist.metrics.bootstrap import compute_bootstrap_estimates, compute_bootstrap_replicates
from trajdist.metrics.calibration import fit_calibration
from trajdist.metrics.classes import build_operating_point_statistics
from trajdist.metrics.predictions import Predictions
from trajdist.registry import TASKS
from trajdist.tasks.base import evaluate_metric_functions

BINARY_TASK = TASKS["binary"](TargetSpec("binary", ["0", "1"]))


@pytest.mark.parametrize("name", TASKS.list_names())
def test_integer_weights_are_equivalent_to_repeated_rows(name):
    generator = np.random.default_rng(0)
    task = TASKS[name](TargetSpec(name, list("ab" if name == "binary" else "abc")), [2, 5])
    class_count = 2 if task.target.is_multilabel else len(task.target.classes)
    labels = np.float32(generator.integers(class_count, size=(60, task.target.label_width)))
    if name == "survival":
        labels = np.float32(generator.integers([0, 1], [2, 8], (60, 2)))
    labels[:5] = np.nan
    outputs = task.compute_calibrated_outputs(generator.integers(3, size=(60, task.logit_count)))
    weights = generator.integers(3, size=(60, 4))
    statistics = task.build_metric_functions(labels, outputs)
    for column, repeat_counts in enumerate(weights.T):
        expected = task.compute_metrics(
            labels.repeat(repeat_counts, axis=0), outputs.repeat(repeat_counts, axis=0)
        )
        for metric, statistic in statistics.items():
            actual = statistic(weights.astype(float))[column]
            assert actual == pytest.approx(expected[metric]), metric


def compute_estimates(is_correct, patients):
    outputs = np.column_stack([1.0 - is_correct, is_correct])
    statistics = BINARY_TASK.build_metric_functions(
        np.ones((len(is_correct), 1), np.float32), outputs
    )
    return compute_bootstrap_estimates(statistics, patients)


def test_interval_width_depends_on_patient_count_and_not_row_count():
    is_correct = np.arange(400) % 2
    estimates = compute_estimates(is_correct, np.arange(400))
    assert estimates["accuracy"]["interval"] == pytest.approx((0.451, 0.549), abs=0.006)
    assert estimates["auroc"] == {"value": None, "interval": None}
    repeated_estimates = compute_estimates(is_correct.repeat(5), np.arange(400).repeat(5))
    assert repeated_estimates["accuracy"] == estimates["accuracy"]
    assert compute_estimates(is_correct, np.zeros(400))["accuracy"] == {
        "value": 0.5,
        "interval": None,
        "missing_interval": "the resamples agree",
    }


def test_a_rare_class_gives_the_reason_for_a_missing_interval():
    labels = np.float32(np.arange(50) == 0)[:, None]
    outputs = BINARY_TASK.compute_calibrated_outputs(np.random.default_rng(0).random((50, 2)))
    statistics = BINARY_TASK.build_metric_functions(labels, outputs)
    estimate = compute_bootstrap_estimates(statistics, np.arange(50))["auroc"]
    # A resample lacks the one positive patient with a probability of 0.98 ** 50 = 36%.
    assert re.fullmatch(r"undefined in 3[2-9]% of resamples", estimate["missing_interval"])


def test_replicates_do_not_depend_on_chunks_or_threads(monkeypatch):
    generator = np.random.default_rng(0)
    task = TASKS["multilabel"](TargetSpec("multilabel", list("abc")))
    labels = generator.choice(np.float32([0, 1, np.nan]), (301, 3))
    functions = task.build_metric_functions(labels, generator.random((301, 3)))
    arguments = [*functions.values()], np.arange(301) // 3
    expected = compute_bootstrap_replicates(*arguments)
    monkeypatch.setattr("trajdist.metrics.bootstrap.MAX_WEIGHTS_PER_CHUNK", 301 * 7)
    monkeypatch.setattr("trajdist.metrics.bootstrap.count_rank_cores", lambda: 4)
    np.testing.assert_allclose(compute_bootstrap_replicates(*arguments), expected, rtol=1e-12)


def simulate_predictions(count, logit_scale):
    generator = np.random.default_rng(0)
    true_logits = generator.normal(0, 2, count)
    labels = np.float32(generator.random(count) < 1 / (1 + np.exp(-true_logits)))[:, None]
    return Predictions(
        np.arange(count), labels, np.float32(np.outer(true_logits, [0, logit_scale]))
    )


def test_temperature_recovers_the_logit_scale():
    calibration = fit_calibration(
        BINARY_TASK, simulate_predictions(5000, 3), 5000, None, np.arange(5000)
    )
    assert calibration.temperature == pytest.approx(3, rel=0.1)


def test_prior_bounds_the_temperature_on_few_separable_patients():
    labels = np.float32([[0], [0], [1], [1]])
    predictions = Predictions(np.arange(4), labels, np.float32(np.outer([-2, -1, 1, 3], [0, 1])))
    calibration = fit_calibration(BINARY_TASK, predictions, 4, None, predictions.rows)
    assert calibration.temperature > 0.7
    assert calibration.thresholds == {}


def test_threshold_reaches_the_target_sensitivity():
    validation = simulate_predictions(2000, 1)
    calibration = fit_calibration(BINARY_TASK, validation, 2000, 0.95, validation.rows)
    outputs = BINARY_TASK.compute_calibrated_outputs(validation.logits, calibration)
    (problem,) = BINARY_TASK.build_binary_problems(validation.labels, outputs).values()
    statistics = build_operating_point_statistics(problem, calibration.thresholds["1"])
    rates = evaluate_metric_functions(statistics, 2000)
    is_flagged = problem.probabilities >= calibration.thresholds["1"]
    assert 0.95 <= rates["sensitivity"] < 0.952
    assert rates["ppv"] == pytest.approx(problem.labels[is_flagged].mean())
    assert rates["specificity"] == pytest.approx(1 - is_flagged[problem.labels == 0].mean())


def test_macro_average_is_undefined_if_a_resample_lacks_a_class():
    task = TASKS["multiclass"](TargetSpec("multiclass", list("abc")))
    labels, outputs = np.float32([[0], [1], [2]]), np.eye(3)[[0, 0, 0]]
    statistics = task.build_metric_functions(labels, outputs)
    weights = np.array([[1.0, 1], [1, 2], [1, 0]])
    for metric, value in {"balanced_accuracy": 1 / 3, "auroc": 0.5}.items():
        np.testing.assert_allclose(statistics[metric](weights), [value, np.nan])
