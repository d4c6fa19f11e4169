"""No statistic in a model file describes fewer than five patients."""

import numpy as np
import pytest

from trajdist.cohort.target import TargetSpec
from trajdist.metrics.calibration import fit_calibration
from trajdist.metrics.predictions import Predictions
from trajdist.registry import TASKS
from trajdist.tasks.disclosure import generalize_quantile


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ([10, 20, 30, 40, 50, 600, 700, 800, 900, 7000], [30, 2000]),
        (np.repeat([1, 2, 3], 20), [1, 2, 3]),
        ([365, 730, 1825], [1000]),
    ],
)
def test_an_interval_end_is_shared_by_five_patients_or_is_their_mean(times, expected):
    labels = np.float32([[1, time] for time in times])
    assert TASKS["survival"].fit_exportable_parameters(labels, np.arange(len(labels))) == expected


def test_a_patient_counts_once_however_many_values_they_have():
    values = np.array([70.0] * 9 + [10, 20, 30, 40])
    assert generalize_quantile(70, values, np.array([0] * 9 + [1, 2, 3, 4])) == 34
    assert generalize_quantile(70, values, np.array([0] * 9 + [1, 2, 3, 3])) == 100


def test_a_regression_on_few_patients_stores_only_an_order_of_magnitude():
    labels = np.float32([[61], [62], [63], [64], [65]])
    fit = TASKS["regression"].fit_exportable_parameters
    assert fit(labels, np.arange(5)) == pytest.approx([63, 2**0.5])
    assert fit(labels, np.array([0, 1, 2, 3, 3])) == [0, 100]


def test_a_calibration_does_not_reveal_the_labels_of_few_patients():
    task = TASKS["binary"](TargetSpec("binary", ["0", "1"]))
    validation = Predictions(np.arange(4), np.ones((4, 1), np.float32), np.eye(4, 2, dtype="f"))
    calibration = fit_calibration(task, validation, 4, None, validation.rows)
    assert (calibration.temperature, calibration.intercepts) == (1, [0, 0])
