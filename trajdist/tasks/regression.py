"""Regression of one continuous value."""

from typing import override

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from trajdist.cohort.index import IntArray
from trajdist.cohort.target import Labels
from trajdist.registry import TASKS
from trajdist.tasks.base import Task, TaskOutputs
from trajdist.tasks.disclosure import has_min_patient_count, round_to_power_of_ten
from trajdist.tasks.weighted_metrics import (
    MetricFunctions,
    NumericArray,
    build_mean_metric,
    divide_or_nan,
)


@TASKS.register("regression")
class RegressionTask(Task):
    """Regression with a squared error on standardized labels, which is independent of their unit.

    `fitted_parameters` holds the mean and the standard deviation of the training labels.
    """

    label_format = "regression"
    has_scalar_output = True
    is_calibrated = False
    metric_names = ("mae", "r2", "rmse")

    @staticmethod
    @override
    def fit_parameters(labels: Labels) -> list[float]:
        """Return the mean and the standard deviation of `labels`. A deviation of 0 becomes 1."""
        return [float(labels.mean(dtype=float)), float(labels.std(dtype=float)) or 1]

    @classmethod
    @override
    def fit_exportable_parameters(cls, labels: Labels, patients: IntArray) -> list[float]:
        """Return `fit_parameters` or, below five patients, 0 and the order of label magnitude."""
        if has_min_patient_count(patients):
            return cls.fit_parameters(labels)
        return [0, round_to_power_of_ten(np.abs(labels).mean(dtype=float))]

    @property
    @override
    def output_names(self) -> list[str]:
        return ["prediction"]

    @override
    def compute_losses_and_weights(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        mean, std = self.fitted_parameters
        targets = ((labels - mean) / std).nan_to_num()
        return (logits - targets).square(), 1.0 * ~labels.isnan()

    @override
    def compute_divergence(self, teacher_logits: Tensor, student_logits: Tensor) -> Tensor:
        return (teacher_logits - student_logits).square()[:, 0]

    @override
    def compute_group_mask(self, labels: Tensor) -> Tensor:
        """Return a mask [n, 2] of the labels below the training mean, and at or above it."""
        mean = self.fitted_parameters[0]
        return torch.cat([labels < mean, labels >= mean], dim=1)

    @override
    def compute_outputs(self, logits: Tensor) -> Tensor:
        mean, std = self.fitted_parameters
        return mean + std * logits

    @override
    def build_output_table(self, outputs: TaskOutputs) -> pd.DataFrame:
        return pd.DataFrame(outputs, columns=self.output_names)

    @override
    def build_label_table(self, labels: Labels) -> pd.DataFrame:
        # Converting through str restores the decimal value: 0.1, not 0.10000000149.
        return pd.DataFrame({"label": labels[:, 0].astype(str).astype(float)})

    @override
    def build_labelled_metric_functions(
        self, labels: Labels, outputs: TaskOutputs
    ) -> MetricFunctions:
        errors = (outputs - labels)[:, 0]
        # Subtracting one label avoids cancellation in the variance, and does not change it.
        shifted_labels = (labels - labels[:1].astype(float))[:, 0]
        compute_mse = build_mean_metric(errors**2)
        compute_label_mean = build_mean_metric(shifted_labels)
        compute_label_mean_square = build_mean_metric(shifted_labels**2)

        def compute_r2(weights: NumericArray) -> NumericArray:
            mean_square = compute_label_mean_square(weights)
            variance = mean_square - compute_label_mean(weights) ** 2
            has_variance = variance > 1e-12 * mean_square
            return 1 - divide_or_nan(compute_mse(weights), variance * has_variance)

        return {
            "mae": build_mean_metric(np.abs(errors)),
            "r2": compute_r2,
            "rmse": lambda weights: np.sqrt(compute_mse(weights)),
        }
