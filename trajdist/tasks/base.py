"""The base class of prediction tasks, and the functions that they share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from trajdist.cohort.index import IntArray
from trajdist.cohort.target import Labels, TargetSpec, is_labelled
from trajdist.models.spec import Calibration
from trajdist.tasks.weighted_metrics import MetricFunctions, NumericArray, restrict_metrics

TaskOutputs = NDArray[np.float64]  # [n, len(task.output_names)]
Metrics = dict[str, float | None]

METRIC_TITLES = {
    "accuracy": "Accuracy",
    "auroc": "AUROC",
    "average_precision": "Average precision",
    "balanced_accuracy": "Balanced accuracy",
    "brier": "Brier score",
    "concordance": "Concordance index",
    "f1": "F1",
    "log_loss": "Log loss",
    "mae": "MAE",
    "quadratic_kappa": "Quadratic kappa",
    "r2": "R²",
    "rmse": "RMSE",
}


class BinaryProblem(NamedTuple):
    """The labels and predictions of one class or finding, as a binary classification."""

    labels: NumericArray  # [n]: 1, 0, or NaN where the label is missing
    probabilities: NumericArray  # [n]

    def select_labelled_rows(self) -> "BinaryProblem":
        """Return the rows whose label is not NaN."""
        has_label = ~np.isnan(self.labels)
        return BinaryProblem(self.labels[has_label], self.probabilities[has_label])


class Task(ABC):
    """The loss, outputs and metrics for one format of labels.

    Register a subclass with `trajdist.register_task`, and select it with the config key `task`. To
    change only a loss or a metric, subclass the built-in task for that `label_format`.

    Labels are float arrays [n, label width], with NaN where a label is missing. Logits are
    [n, logit_count], and outputs are [n, len(output_names)]. n can be 0.

    A training step calls `compute_losses_and_weights`, and may call `compute_divergence`,
    `compute_group_mask` and `compute_attribution_scores`. To keep the reproducibility guarantee,
    these methods follow three rules:

    - Compute each row independently of the others. The objective does the masked sums over ranks.
    - Use no random generator, and keep no state between calls.
    - Read no tensor's value on the host: no `item()`, boolean indexing or branch on a tensor. The
      step may be captured in a CUDA graph, so a constant tensor must also be cached on its device.

    A task is rebuilt from a model file by calling its constructor with the arguments below.

    Args:
        target: The cohort's classes and label format.
        fitted_parameters: The result of `fit_parameters` on the training labels.
        class_weights: One weight for each class. The default is 1.

    Attributes:
        label_format: The value of `pack --task` whose labels this task reads.
        metric_names: The metrics that can select the best weights. The first is the default, and
            the last breaks ties.
        decision_metric_names: The metrics that score a predicted class instead of probabilities.
        decision_rule: How those metrics choose the class. Reports show it beside their names.
        has_scalar_output: Whether a predictor returns the last output alone, instead of a dict.
        is_calibrated: Whether validation fits a temperature and intercepts to the logits.
    """

    label_format: ClassVar[str]
    metric_names: ClassVar[Sequence[str]]
    decision_metric_names: ClassVar[Sequence[str]] = ()
    decision_rule: ClassVar[str] = ""
    has_scalar_output: ClassVar[bool] = False
    is_calibrated: ClassVar[bool] = True

    def __init__(
        self,
        target: TargetSpec,
        fitted_parameters: Sequence[float] = (),
        class_weights: Tensor | None = None,
    ) -> None:
        self.target = target
        self.fitted_parameters = list(fitted_parameters)
        if class_weights is None:
            class_weights = torch.ones(len(target.classes))
        self.class_weights = class_weights

    def copy_without_class_weights(self) -> "Task":
        """Return a copy whose class weights are all 1, and are on the CPU."""
        return type(self)(self.target, self.fitted_parameters)

    @staticmethod
    def fit_parameters(labels: Labels) -> list[float]:
        """Return the statistics that the task needs of the training split's labelled rows.

        The constructor receives them as `fitted_parameters`. By default there are none.
        """
        return []

    @classmethod
    def fit_exportable_parameters(cls, labels: Labels, patients: IntArray) -> list[float]:
        """Return the `fitted_parameters` to store in a model file, which may be shared.

        No value may describe fewer than five patients. The default returns `fit_parameters`
        unchanged, so override this method if that can reveal a label.

        Args:
            labels: The labelled rows of the training split.
            patients: [n], the patient of each row.
        """
        return cls.fit_parameters(labels)

    @property
    def logit_count(self) -> int:
        """The number of logits of a prediction head: by default, one for each output."""
        return len(self.output_names)

    @property
    def output_names(self) -> list[str]:
        """The name of each column of `compute_outputs`: by default, the classes."""
        return self.target.classes

    @abstractmethod
    def compute_losses_and_weights(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return unreduced losses and their weights, both [n, k] for any k.

        The objective minimizes Σ weights·losses / Σ weights, with both sums over all ranks. A NaN
        label, which padding also has, must give a weight of 0, and a finite loss and gradient.
        Calibration calls this method too, with fp64 tensors on the CPU.
        """

    def compute_divergence(self, teacher_logits: Tensor, student_logits: Tensor) -> Tensor:
        """Return the divergence [n] of each student's prediction from its teacher's.

        `align.method=paired` minimizes it. The default treats each logit as a Bernoulli
        distribution, and averages their KL divergences.
        """
        teacher_pairs = torch.stack([teacher_logits, torch.zeros_like(teacher_logits)], -1)
        student_pairs = torch.stack([student_logits, torch.zeros_like(student_logits)], -1)
        return compute_kl_divergence(teacher_pairs, student_pairs).mean(dim=1)

    def compute_group_mask(self, labels: Tensor) -> Tensor:
        """Return a bool mask [n, groups] of the groups within which to align embeddings.

        `align.method=conditional` uses it. By default there is one group for each class. A row
        without a label belongs to no group.
        """
        return labels[:, :1] == torch.arange(len(self.target.classes), device=labels.device)

    @abstractmethod
    def compute_outputs(self, logits: Tensor) -> Tensor:
        """Convert logits to outputs [n, len(output_names)], such as probabilities.

        Evaluation passes fp64 logits, because in fp32 confident predictions would round to 1 and
        tie in a ranking.
        """

    @abstractmethod
    def build_output_table(self, outputs: TaskOutputs) -> pd.DataFrame:
        """Return the prediction columns of a predictions file, with one row per output row."""

    @abstractmethod
    def build_label_table(self, labels: Labels) -> pd.DataFrame:
        """Return the label columns of a predictions file, with one row per label row."""

    @abstractmethod
    def build_labelled_metric_functions(
        self, labels: Labels, outputs: TaskOutputs
    ) -> MetricFunctions:
        """Return a function for each of `metric_names`, and for any further metrics, by name.

        Each function maps sample weights [n, resamples] to values [resamples], with NaN where the
        metric is undefined. `trajdist.tasks.weighted_metrics` has builders for them.

        Args:
            labels: Only rows that have a label. A row with several columns can still have NaNs.
            outputs: The outputs for those rows.
        """

    def compute_attribution_scores(self, logits: Tensor) -> Tensor:
        """Return the score [n] that a heat map explains: by default, the sum of the logits."""
        return logits.sum(dim=1)

    def build_binary_problems(
        self, labels: Labels, outputs: TaskOutputs
    ) -> dict[str, BinaryProblem]:
        """Return the binary classifications within the task, by class or finding name.

        Each has one row per row of `labels`. Decision thresholds and curves are computed for them.
        By default there are none.
        """
        return {}

    def format_metric_name(self, name: str) -> str:
        """Return the name of a metric in reports, such as "AUROC" or "F1 (threshold 0.5)"."""
        title = METRIC_TITLES.get(name, name)
        return f"{title} ({self.decision_rule})" if name in self.decision_metric_names else title

    def list_comparison_metrics(self, primary_metric: str | None = None) -> list[str]:
        """Return `primary_metric`, by default the first, and the metrics that use no threshold."""
        names = [name for name in self.metric_names if name not in self.decision_metric_names]
        return list(dict.fromkeys([primary_metric or self.metric_names[0], *names]))

    def build_metric_functions(self, labels: Labels, outputs: TaskOutputs) -> MetricFunctions:
        """Return the metric functions, `metric_names` first. They ignore rows without a label."""
        has_label = is_labelled(labels)
        functions = self.build_labelled_metric_functions(labels[has_label], outputs[has_label])
        ordered_names = dict.fromkeys([*self.metric_names, *functions])
        return restrict_metrics({name: functions[name] for name in ordered_names}, has_label)

    def compute_metrics(self, labels: Labels, outputs: TaskOutputs) -> Metrics:
        """Return each metric, or None if it is undefined, and the row count "labelled"."""
        counts: Metrics = {"labelled": int(is_labelled(labels).sum())}
        functions = self.build_metric_functions(labels, outputs)
        return counts | evaluate_metric_functions(functions, len(labels))

    def compute_calibrated_outputs(
        self, logits: NumericArray, calibration: Calibration | None = None
    ) -> TaskOutputs:
        """Convert logits [n, logit_count] to outputs in fp64, applying any `calibration`."""
        calibrated_logits = apply_calibration(torch.from_numpy(logits).double(), calibration)
        return self.compute_outputs(calibrated_logits).numpy()

    def compute_logit_offsets(self) -> Tensor:
        """Return how far training with `class_weights` shifts each logit, as [logit_count].

        The prior of the calibration's intercepts cancels this shift. The default is zero.
        """
        return torch.zeros(self.logit_count)

    def compute_log_class_weights(self) -> Tensor:
        """Return log(class_weights) on the CPU, with 0 for a class whose weight is 0."""
        weights = self.class_weights.cpu()
        return torch.where(weights > 0, weights, 1).log()


def apply_calibration(logits: Tensor, calibration: Calibration | None) -> Tensor:
    """Return `logits` [n, logit_count] divided by the temperature, plus the intercepts."""
    if calibration is None:
        return logits
    return logits / calibration.temperature + logits.new_tensor(calibration.intercepts or [0])


def compute_kl_divergence(teacher_logits: Tensor, student_logits: Tensor) -> Tensor:
    """Return KL(teacher ‖ student) of the softmax distributions over the last dimension."""
    teacher_log_probabilities = teacher_logits.log_softmax(dim=-1)
    teacher_probabilities = teacher_log_probabilities.exp()
    log_ratios = teacher_log_probabilities - student_logits.log_softmax(dim=-1)
    return (teacher_probabilities * log_ratios).sum(dim=-1)


def evaluate_metric_functions(metric_functions: MetricFunctions, sample_count: int) -> Metrics:
    """Evaluate each function with a weight of 1 for every sample. An undefined metric is None."""
    unit_weights = np.ones((sample_count, 1))
    values = {name: function(unit_weights).item() for name, function in metric_functions.items()}
    return {name: None if np.isnan(value) else value for name, value in values.items()}
