"""The populations on which metrics are computed, and the score that selects the best weights."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from trajdist.cohort.index import CohortIndex, IntArray
from trajdist.cohort.target import Labels, is_labelled
from trajdist.config.schema import ValidationConfig
from trajdist.errors import TrajdistError
from trajdist.metrics.bootstrap import compute_bootstrap_samples
from trajdist.metrics.predictions import EvaluationOutput, Predictions
from trajdist.models.spec import Calibration
from trajdist.tasks.base import Metrics, Task, TaskOutputs
from trajdist.tasks.weighted_metrics import NumericArray

SNAPSHOT_POPULATION_TITLES = {"all": "all images", "first": "each series' first image"}
VISIT_POPULATION_TITLES = {"all": "all visits", "first": "each series' first visit"}
LOWER_IS_BETTER_METRICS = {"brier", "log_loss", "mae", "rmse"}


class Population(NamedTuple):
    """The row indices, labels and task outputs of one set of predictions."""

    rows: IntArray
    labels: Labels
    outputs: TaskOutputs

    def select_labelled(self) -> "Population":
        """Return the entries that have a label."""
        return Population._make(column[is_labelled(self.labels)] for column in self)


def select_population_predictions(
    population_name: str, cohort: CohortIndex, evaluation_output: EvaluationOutput
) -> Predictions:
    """Select the predictions of the population "all", "first" or "trajectory".

    "first" has each series' first pre-event image. It is reported separately because sick patients
    have more images, and so are over-represented in "all".
    """
    snapshots = evaluation_output.snapshots
    if population_name == "first":
        # Undated rows sort last, so a post-event visit could otherwise displace an undated image.
        pre_event = snapshots.select_rows(cohort.is_before_event(snapshots.rows))
        _, first_indices = np.unique(cohort.series_indices[pre_event.rows], return_index=True)
        return pre_event.select_rows(first_indices)
    return snapshots if population_name == "all" else evaluation_output.trajectories


def build_populations(
    population_names: Iterable[str],
    cohort: CohortIndex,
    task: Task,
    evaluation_output: EvaluationOutput,
    calibration: Calibration | None = None,
) -> dict[str, Population]:
    """Convert the logits of each named population to task outputs.

    `calibration` was fitted to the deployed head, so it is not applied to "trajectory".
    """
    populations = {}
    for name in population_names:
        rows, labels, logits = select_population_predictions(name, cohort, evaluation_output)
        head_calibration = None if name == "trajectory" else calibration
        outputs = task.compute_calibrated_outputs(logits, head_calibration)
        is_pre_event = cohort.is_before_event(rows)
        if not is_pre_event.all():  # a vectorized kernel's rounding depends on a row's position
            pre_event_logits = logits[is_pre_event]
            outputs[is_pre_event] = task.compute_calibrated_outputs(
                pre_event_logits, head_calibration
            )
        populations[name] = Population(rows, labels, outputs)
    return populations


def compute_population_samples(
    cohort: CohortIndex, task: Task, population: Population, names: Iterable[str] | None = None
) -> dict[str, NumericArray]:
    """Return the bootstrap samples of the metrics `names`, by default all, on the labelled entries.

    The samples of two populations with the same labelled rows are paired.
    """
    rows, labels, outputs = population.select_labelled()
    functions = task.build_metric_functions(labels, outputs)
    statistics = {name: functions[name] for name in names or functions}
    return compute_bootstrap_samples(statistics, cohort.patient_indices[rows])


def resolve_primary_metric(task: Task, config: ValidationConfig) -> str:
    """Return `validation.metric`, or by default the task's first metric.

    Raises:
        TrajdistError: If the task has no such metric.
    """
    if config.metric and config.metric not in task.metric_names:
        choices = ", ".join(task.metric_names)
        raise TrajdistError(
            f"validation.metric={config.metric} is not a metric of a {task.target.task} task. "
            f"Use one of {choices}."
        )
    return config.metric or task.metric_names[0]


def get_primary_population_metrics(
    metrics_by_population: dict[str, Metrics], config: ValidationConfig
) -> Metrics:
    """Return the metrics of `validation.population`.

    A trajectory branch that is trained alone has only "trajectory", which is then used instead.
    """
    return metrics_by_population.get(config.population) or metrics_by_population["trajectory"]


def compute_selection_score(
    metrics_by_population: dict[str, Metrics], task: Task, config: ValidationConfig
) -> list[float] | None:
    """Compute the score that selects the best weights. Scores compare as lists; higher is better.

    Returns:
        The primary metric and then the task's loss, each negated if lower is better and omitted if
        undefined. The loss thus breaks ties, and replaces an undefined metric. The score is None
        if both are undefined.
    """
    metrics = get_primary_population_metrics(metrics_by_population, config)
    score = [
        -value if name in LOWER_IS_BETTER_METRICS else value
        for name in dict.fromkeys([resolve_primary_metric(task, config), task.metric_names[-1]])
        if (value := metrics[name]) is not None
    ]
    return score or None


def format_metric(value: float | None) -> str:
    """Format `value` with three decimals, or None as "undefined"."""
    return "undefined" if value is None else f"{value:.3f}"
