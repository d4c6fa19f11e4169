"""Multi-label classification, and early warning as a special case of it."""

from collections.abc import Sequence
from typing import ClassVar, override

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from trajdist.cohort.target import Labels
from trajdist.registry import TASKS
from trajdist.tasks.base import BinaryProblem, Task, TaskOutputs
from trajdist.tasks.classification import BinaryTask, MultiClassTask, build_classification_metrics
from trajdist.tasks.weighted_metrics import MetricFunctions, WeightedSums, build_macro_average


@TASKS.register("multilabel")
class MultiLabelTask(Task):
    """Classification with one logit per finding. Each finding's label is 1, 0 or NaN."""

    label_format = "multilabel"
    metric_names: ClassVar[Sequence[str]] = MultiClassTask.metric_names
    decision_rule = BinaryTask.decision_rule
    decision_metric_names = MultiClassTask.decision_metric_names

    @override
    def compute_losses_and_weights(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        targets = labels.nan_to_num()
        losses = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        return losses, torch.where(targets > 0, self.class_weights, 1) * ~labels.isnan()

    @override
    def compute_group_mask(self, labels: Tensor) -> Tensor:
        """Return a mask [n, 2 * findings] of every finding's negatives, and then positives."""
        return torch.cat([labels == 0, labels == 1], dim=1)

    @override
    def compute_attribution_scores(self, logits: Tensor) -> Tensor:
        """Return the highest logit [n] among the findings."""
        return logits.amax(dim=1)

    @override
    def compute_logit_offsets(self) -> Tensor:
        return self.compute_log_class_weights()

    @override
    def compute_outputs(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    @override
    def build_output_table(self, outputs: TaskOutputs) -> pd.DataFrame:
        return pd.DataFrame(outputs, columns=self.output_names).add_prefix("probability_")

    @override
    def build_label_table(self, labels: Labels) -> pd.DataFrame:
        table = pd.DataFrame(labels, columns=self.output_names).astype("Int8").astype(object)
        return table.add_prefix("label_")

    @override
    def build_labelled_metric_functions(
        self, labels: Labels, outputs: TaskOutputs
    ) -> MetricFunctions:
        """Return each metric's macro average, and each finding's ranking metrics.

        An average is over the findings for which the metric is defined.
        """
        sums = WeightedSums()
        functions_by_finding = {
            finding: _build_finding_metrics(problem, sums)
            for finding, problem in self.build_binary_problems(labels, outputs).items()
        }
        metric_functions = {
            name: build_macro_average(
                (functions[name] for functions in functions_by_finding.values()), len(labels)
            )
            for name in self.metric_names
        }
        for name in dict.fromkeys([self.metric_names[0], "auroc", "average_precision"]):
            for finding, functions in functions_by_finding.items():
                metric_functions[f"{name}/{finding}"] = functions[name]
        return metric_functions

    @override
    def build_binary_problems(
        self, labels: Labels, outputs: TaskOutputs
    ) -> dict[str, BinaryProblem]:
        return dict(zip(self.output_names, map(BinaryProblem, labels.T, outputs.T), strict=True))


@TASKS.register("early_warning")
class EarlyWarningTask(MultiLabelTask):
    """Prediction of the events that follow within the horizon.

    Events are rare, so the default metric is average precision.
    """

    label_format = "early_warning"
    metric_names = ("average_precision", "auroc", "brier", "log_loss")

    @override
    def build_output_table(self, outputs: TaskOutputs) -> pd.DataFrame:
        return pd.DataFrame(outputs, columns=self.output_names).add_prefix("risk_")


def _build_finding_metrics(problem: BinaryProblem, sums: WeightedSums) -> MetricFunctions:
    """Build one finding's binary metric functions, which ignore the rows without its label."""
    class_probabilities = np.column_stack([1 - problem.probabilities, problem.probabilities])
    return build_classification_metrics(problem.labels, class_probabilities, sums)
