"""Ordinal classification, with a continuation-ratio model."""

from typing import override

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trajdist.cohort.target import Labels
from trajdist.registry import TASKS
from trajdist.tasks.base import Task, TaskOutputs
from trajdist.tasks.classification import MultiClassTask
from trajdist.tasks.hazards import compute_hazard_loss, compute_log_survival
from trajdist.tasks.weighted_metrics import (
    MetricFunctions,
    NumericArray,
    build_mean_metric,
    divide_or_nan,
)


@TASKS.register("ordinal")
class OrdinalTask(MultiClassTask):
    """Classification into ordered grades.

    Logit k is the log-odds of grade k, given a grade of at least k. The highest grade has no logit.
    """

    label_format = "ordinal"
    compute_divergence = Task.compute_divergence  # each logit is a Bernoulli distribution
    metric_names = ("quadratic_kappa", "mae", *MultiClassTask.metric_names)
    decision_rule = "most probable grade"
    decision_metric_names = ("quadratic_kappa", "mae", *MultiClassTask.decision_metric_names)

    @property
    @override
    def logit_count(self) -> int:
        return len(self.output_names) - 1

    @override
    def compute_cross_entropy(self, logits: Tensor, class_indices: Tensor) -> Tensor:
        has_event = torch.ones_like(class_indices, dtype=torch.bool)
        return compute_hazard_loss(logits, class_indices, has_event)

    @override
    def compute_attribution_scores(self, logits: Tensor) -> Tensor:
        """Return the negated sum [n] of the logits, which increases with the predicted grade."""
        return -logits.sum(dim=1)

    @override
    def compute_logit_offsets(self) -> Tensor:
        """Return log(weight of grade k / harmonic mean weight of higher grades) for logit k.

        That mean is their average over patients when the weights are balanced.
        """
        log_weights = self.compute_log_class_weights()
        log_mean_inverse_weights = [
            (-log_weights[grade + 1 :]).exp().mean().log() for grade in range(self.logit_count)
        ]
        return log_weights[:-1] + torch.stack(log_mean_inverse_weights)

    @override
    def compute_outputs(self, logits: Tensor) -> Tensor:
        log_survival = functional.pad(compute_log_survival(logits), (1, 0))
        log_hazards = functional.pad(functional.logsigmoid(logits), (0, 1))
        return (log_survival + log_hazards).exp()

    @override
    def build_labelled_metric_functions(
        self, labels: Labels, outputs: TaskOutputs
    ) -> MetricFunctions:
        true_grades = labels[:, 0].astype(float)
        predicted_grades = outputs.argmax(axis=1)
        errors = predicted_grades - true_grades
        terms = (true_grades, predicted_grades, true_grades**2, predicted_grades**2, errors**2)
        mean_functions = [build_mean_metric(values) for values in terms]

        def compute_quadratic_kappa(weights: NumericArray) -> NumericArray:
            true_mean, predicted_mean, true_mean_square, predicted_mean_square, observed_error = (
                compute_mean(weights) for compute_mean in mean_functions
            )
            # The mean squared error that independent labels and predictions would have.
            chance_error = true_mean_square + predicted_mean_square - 2 * true_mean * predicted_mean
            has_label_variance = true_mean_square - true_mean * true_mean > 1e-12
            return 1 - divide_or_nan(observed_error, chance_error * has_label_variance)

        ordinal_functions = {
            "quadratic_kappa": compute_quadratic_kappa,
            "mae": build_mean_metric(np.abs(errors)),
        }
        return ordinal_functions | super().build_labelled_metric_functions(labels, outputs)
