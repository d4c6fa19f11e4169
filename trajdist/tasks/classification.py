"""Binary and multiclass classification, and their metrics."""

from collections.abc import Sequence
from typing import ClassVar, override

import numpy as np
import pandas as pd
from torch import Tensor
from torch.nn import functional

from trajdist.cohort.target import Labels
from trajdist.registry import TASKS
from trajdist.tasks.base import BinaryProblem, Task, TaskOutputs, compute_kl_divergence
from trajdist.tasks.weighted_metrics import (
    MetricFunction,
    MetricFunctions,
    NumericArray,
    RankingMetrics,
    WeightedSums,
    build_macro_average,
    compute_nan_mean,
    divide_or_nan,
)


@TASKS.register("multiclass")
class MultiClassTask(Task):
    """Classification with one logit per class. A label is a class index."""

    label_format = "multiclass"
    metric_names: ClassVar[Sequence[str]] = [
        "auroc",
        "average_precision",
        "balanced_accuracy",
        "accuracy",
        "f1",
        "brier",
        "log_loss",
    ]
    decision_rule: ClassVar[str] = "most probable class"
    decision_metric_names: ClassVar[Sequence[str]] = ("balanced_accuracy", "accuracy", "f1")

    @override
    def compute_losses_and_weights(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        class_indices = labels.nan_to_num().long()
        losses = self.compute_cross_entropy(logits, class_indices[:, 0])
        return losses[:, None], self.class_weights[class_indices] * ~labels.isnan()

    def compute_cross_entropy(self, logits: Tensor, class_indices: Tensor) -> Tensor:
        """Return the negative log-probability [n] of the classes `class_indices` [n]."""
        return functional.cross_entropy(logits, class_indices, reduction="none")

    @override
    def compute_divergence(self, teacher_logits: Tensor, student_logits: Tensor) -> Tensor:
        return compute_kl_divergence(teacher_logits, student_logits)

    @override
    def compute_logit_offsets(self) -> Tensor:
        return self.compute_log_class_weights()

    @override
    def compute_outputs(self, logits: Tensor) -> Tensor:
        return logits.softmax(dim=-1)

    @override
    def compute_attribution_scores(self, logits: Tensor) -> Tensor:
        """Return the highest logit minus the mean logit, as [n]."""
        return logits.amax(dim=1) - logits.mean(dim=1)

    @override
    def build_output_table(self, outputs: TaskOutputs) -> pd.DataFrame:
        table = pd.DataFrame(outputs, columns=self.output_names).add_prefix("probability_")
        table.insert(0, "prediction", np.array(self.output_names)[outputs.argmax(axis=1)])
        return table

    @override
    def build_label_table(self, labels: Labels) -> pd.DataFrame:
        return pd.Series(labels[:, 0]).map(dict(enumerate(self.output_names))).to_frame("label")

    @override
    def build_labelled_metric_functions(
        self, labels: Labels, outputs: TaskOutputs
    ) -> MetricFunctions:
        return build_classification_metrics(labels[:, 0], outputs)

    @override
    def build_binary_problems(
        self, labels: Labels, outputs: TaskOutputs
    ) -> dict[str, BinaryProblem]:
        """Return each class against the rest or, with two classes, only the positive one."""
        one_or_nan = np.where(np.isnan(labels[:, 0]), np.nan, 1)
        return {
            name: BinaryProblem(one_or_nan * (labels[:, 0] == index), outputs[:, index])
            for index, name in enumerate(self.output_names)
            if index > 0 or len(self.output_names) > 2
        }


@TASKS.register("binary")
class BinaryTask(MultiClassTask):
    """Classification with two classes, of which the second is the positive one."""

    label_format = "binary"
    has_scalar_output = True
    decision_rule = "threshold 0.5"

    @override
    def compute_attribution_scores(self, logits: Tensor) -> Tensor:
        """Return the log-odds [n] of the positive class."""
        return logits[:, 1] - logits[:, 0]

    @override
    def build_output_table(self, outputs: TaskOutputs) -> pd.DataFrame:
        return pd.DataFrame({"probability": outputs[:, 1]})


def build_classification_metrics(
    labels: NumericArray, probabilities: TaskOutputs, sums: WeightedSums | None = None
) -> MetricFunctions:
    """Build the metric functions of a classification.

    With two classes, the per-class metrics are those of the positive class. With more, they are
    macro averages over the classes that occur in `labels`.

    Args:
        labels: [n], class indices. Samples with NaN are ignored.
        probabilities: [n, classes].
        sums: The sums to share with other classifications of the same samples, if any.
    """
    sample_count, class_count = probabilities.shape
    has_label = ~np.isnan(labels)
    true_classes = np.nan_to_num(labels).astype(int)
    predicted_classes = probabilities.argmax(axis=1)
    one_hot_labels = true_classes[:, None] == np.arange(class_count)
    reported_classes = slice(1 if class_count == 2 else 0, None)
    rankings = [
        RankingMetrics(one_hot_labels[:, index], probabilities[:, index], has_label)
        for index in range(class_count)[reported_classes]
    ]
    required_class_count = max(len(np.unique(true_classes[has_label])), 2)
    is_predicted = predicted_classes[:, None] == np.arange(class_count)
    squared_errors = np.square(probabilities - one_hot_labels)[:, reported_classes].sum(axis=1)
    likelihoods = probabilities[one_hot_labels].clip(min=np.finfo(float).eps)
    sums = sums or WeightedSums()
    sum_labels, sum_predictions, sum_true_positives, sum_squared_errors, sum_losses = (
        sums.add_terms(np.atleast_2d(terms.T) * has_label)
        for terms in (
            one_hot_labels,
            is_predicted,
            one_hot_labels & is_predicted,
            squared_errors,
            -np.log(likelihoods),
        )
    )

    def average_classes(class_values: NumericArray, supports: NumericArray) -> NumericArray:
        """Average over classes. A resample that lacks a class of `labels` gives NaN."""
        has_all_classes = (supports > 0).sum(axis=0) == required_class_count
        return np.where(has_all_classes, compute_nan_mean(class_values), np.nan)

    def compute_balanced_accuracy(weights: NumericArray) -> NumericArray:
        supports = sum_labels(weights)
        return average_classes(divide_or_nan(sum_true_positives(weights), supports), supports)

    def compute_f1(weights: NumericArray) -> NumericArray:
        supports = sum_labels(weights)
        denominators = (supports + sum_predictions(weights)) * (supports > 0)
        class_scores = divide_or_nan(2 * sum_true_positives(weights), denominators)
        return average_classes(class_scores[reported_classes], supports)

    def build_sample_mean(sum_terms: MetricFunction) -> MetricFunction:
        return lambda weights: divide_or_nan(
            sum_terms(weights).sum(axis=0), sum_labels(weights).sum(axis=0)
        )

    return {
        "auroc": build_macro_average((ranking.compute_auroc for ranking in rankings), sample_count),
        "average_precision": build_macro_average(
            (ranking.compute_average_precision for ranking in rankings), sample_count
        ),
        "balanced_accuracy": compute_balanced_accuracy,
        "accuracy": build_sample_mean(sum_true_positives),
        "f1": compute_f1,
        "brier": build_sample_mean(sum_squared_errors),
        "log_loss": build_sample_mean(sum_losses),
    }
