"""Prediction tasks. Each is one class, with its loss, its outputs and its metrics."""

from torch import Tensor

from trajdist.cohort.target import TargetSpec
from trajdist.errors import TrajdistError
from trajdist.models.spec import ModelSpec
from trajdist.registry import TASKS
from trajdist.tasks import classification, multilabel, ordinal, regression, survival
from trajdist.tasks.base import Task

__all__ = [
    "build_task",
    "classification",
    "multilabel",
    "ordinal",
    "regression",
    "resolve_task_class",
    "survival",
]


def resolve_task_class(label_format: str, custom_task: str | None) -> type[Task]:
    """Return the task `custom_task`, or by default the built-in task for `label_format`.

    Args:
        label_format: The task that the cohort was packed for.
        custom_task: The value of the config key `task`.

    Raises:
        TrajdistError: If `custom_task` is not registered, or reads another label format.
    """
    task_class: type[Task] = TASKS[custom_task or label_format]
    if task_class.label_format != label_format:
        raise TrajdistError(
            f"task={custom_task} reads {task_class.label_format} labels, but the cohort has "
            f"{label_format} labels. Pack it with --task {task_class.label_format}."
        )
    return task_class


def build_task(spec: ModelSpec, class_weights: Tensor | None = None) -> Task:
    """Return the task of the model `spec`, with one weight for each class if given."""
    target = TargetSpec(spec.task, spec.classes, spec.finding)
    return resolve_task_class(spec.task, spec.custom_task)(target, spec.fitted, class_weights)
