"""Sentences and tables that summarize a metrics.json, for the terminal, reports and model cards."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, cast

import pandas as pd

from trajdist.cohort.target import TargetSpec, get_time_unit
from trajdist.metrics.bootstrap import Estimate
from trajdist.metrics.characteristics import format_class_name
from trajdist.metrics.lead_time import ALARM_SPECIFICITY
from trajdist.metrics.populations import format_metric
from trajdist.metrics.tables import format_estimate
from trajdist.models.spec import ModelSpec
from trajdist.tasks.base import Metrics, Task

MAX_LISTED_EVENTS = 20
COLUMN_TITLES = {
    "f1": "F1",
    "false_negatives": "False negatives",
    "false_positives": "False positives",
    "intercept": "Calibration intercept",
    "labelled": "Labelled",
    "npv": "NPV",
    "patients": "Patients",
    "ppv": "PPV",
    "sensitivity": "Sensitivity",
    "slope": "Calibration slope",
    "specificity": "Specificity",
    "threshold": "Threshold",
    "true_negatives": "True negatives",
    "true_positives": "True positives",
}


@dataclass(frozen=True)
class EstimateCell:
    """A table cell that displays as text, and keeps its numbers for a CSV file."""

    estimate: Estimate
    is_signed: bool = False

    def __str__(self) -> str:
        sign_format = "+" if self.is_signed else ""
        text = format_estimate(self.estimate["value"], self.estimate["interval"], sign_format)
        reason = self.estimate.get("missing_interval")
        return f"{text} (no CI: {reason})" if reason else text

    def get_numbers(self) -> list[float | None]:
        """Return the value, the lower limit and the upper limit."""
        return [self.estimate["value"], *(self.estimate["interval"] or (None, None))]


def format_title(results: dict[str, Any]) -> str:
    """Return the title of an evaluation, such as "Results on the test split"."""
    if results["is_training_cohort"]:
        return f"Results on the {results['split']} split"
    prefix = "External validation on" if results["external"] else "Results on"
    suffix = "" if results["split"] == "all" else f", {results['split']} split"
    return f"{prefix} the cohort {results['cohort_name']}{suffix}"


def describe_cohorts(results: dict[str, Any]) -> str:
    """Return sentences that name the development cohorts and the scored one."""
    development_names = list(map(repr, results["development_cohorts"]))
    development = f"the cohort{'s' * (len(development_names) > 1)} {join_names(development_names)}"
    patients = "all" if results["split"] == "all" else f"the {results['split']} split"
    sentence = (
        f"The model was developed on {development}, and scored on {patients} of the cohort "
        f"{results['cohort_name']!r}."
    )
    if results["external"]:
        return f"{sentence} This is an external validation, as declared with --external."
    if not results["is_training_cohort"]:
        return f"{sentence} That cohort was not declared to be external."
    return sentence


def describe_counts(
    counts: dict[str, Any], target: TargetSpec, label_name: str | None, sample_name: str
) -> str:
    """Describe the result of `count_events`, starting with the count of labelled patients."""
    # A labelled patient with a single visit has no history, and is not among `counts`.
    condition = "a history with a label" if sample_name == "histories" else "a label"
    text = f"{counts['patients']:,} have {condition}, on {counts['samples']:,} {sample_name}."
    events = list(counts["events"].items())
    if not (events and counts["samples"]):
        return text
    descriptions = [
        f"{event['patients']:,} ({event['samples']:,} {sample_name}) have "
        + ("the event" if target.is_survival else format_class_name(target, label_name, name))
        for name, event in events[:MAX_LISTED_EVENTS]
    ]
    if len(events) > MAX_LISTED_EVENTS:
        descriptions.append("the characteristics below give the other counts")
    return f"{text} Of these patients, {join_names(descriptions)}."


def get_sample_name(spec: ModelSpec, population_name: str) -> str:
    """Return the plural noun for the entries of a model's population."""
    if population_name == "trajectory":
        return "histories"
    return "visits" if spec.pools_visits or spec.is_early_warning else "images"


def join_names(names: list[str]) -> str:
    """Join `names` as in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def format_setting(value: object) -> str:
    """Format a setting's JSON value for a shared page, with each path cut to its last component."""
    text = json.dumps(value, ensure_ascii=False)
    return re.sub(r'"(local-dir:|\w+:/)?/[^"]*/', '"', text).replace('"', "")


def format_survival_horizon(output_name: str, spec: ModelSpec) -> str:
    """Return the time of a survival output with its unit, such as "30 days" for `risk_by_30`."""
    unit = get_time_unit(spec.times_are_days)
    return f"{output_name.removeprefix('risk_by_')} {unit}"


def format_threshold(threshold: float) -> str:
    """Format a probability threshold, with more digits if three would round it to 1."""
    return f"{threshold:.3g}" if threshold < 0.999 else f"{threshold:.8g}"


def build_metrics_table(
    results: dict[str, Any], population_titles: dict[str, str], task: Task
) -> pd.DataFrame:
    """Build a table of estimates, with a row per metric and a column per population.

    The first row is the count of labelled samples.

    Args:
        results: The contents of `metrics.json`.
        population_titles: The column title of each population to include.
        task: The task, which names the metrics.
    """
    columns = {
        title: {"Labelled": results[name]["labelled"]}
        | {
            task.format_metric_name(metric): EstimateCell(
                get_population_estimate(results, name, metric)
            )
            for metric in task.metric_names
        }
        for name, title in population_titles.items()
    }
    return pd.DataFrame(columns)


def get_population_estimate(results: dict[str, Any], population_name: str, metric: str) -> Estimate:
    """Collect one metric's value, interval and reason for having none from metrics.json."""
    interval = results["intervals"][population_name][metric]
    estimate = Estimate(value=results[population_name][metric], interval=interval)
    if reason := results.get("missing_intervals", {}).get(population_name, {}).get(metric):
        estimate["missing_interval"] = reason
    return estimate


def build_events_table(metrics: Metrics, task: Task, times_are_days: bool) -> pd.DataFrame:
    """Build a table of early-warning metrics, with a row per metric and a column per event."""
    time_unit = get_time_unit(times_are_days)
    count_titles = {"events": "Events", "positive_visits": "Visits within the horizon of an event"}
    metric_titles = {
        "prevalence": "Prevalence of those visits",
        "average_precision": "Average precision",
        "caught": f"Events detected at {ALARM_SPECIFICITY:.0%} specificity",
        "lead_time": f"Median lead time of detected events, in {time_unit}",
    }
    columns = {
        event: {title: metrics[f"{key}/{event}"] for key, title in count_titles.items()}
        | {
            title: format_metric(metrics.get(f"{key}/{event}"))
            for key, title in metric_titles.items()
        }
        for event in task.output_names
    }
    return pd.DataFrame(columns)


def build_operating_point_table(results: dict[str, Any], task: Task) -> pd.DataFrame:
    """Build a table of the threshold and its rates, with a row for each class or finding."""
    rows = {
        format_class_name(task.target, results.get("label_name"), name): point
        for name, point in results["operating_points"].items()
    }
    return build_estimate_table(rows, task)


def build_estimate_table(
    rows: dict[str, dict[str, Any]], task: Task, signed_columns: Collection[str] = ()
) -> pd.DataFrame:
    """Build a table from rows of metrics.json, whose values are counts, thresholds or estimates.

    A key becomes the usual name of its metric. Estimates in `signed_columns` show their sign.
    """

    def format_column(key: str, row: dict[str, Any]) -> str:
        if key in task.metric_names and "threshold" not in row:
            return task.format_metric_name(key)
        return COLUMN_TITLES.get(key, key)

    def build_cell(key: str, value: Any) -> object:
        if isinstance(value, dict):
            return EstimateCell(cast(Estimate, value), key in signed_columns)
        return format_threshold(value) if key == "threshold" else value

    cells = [
        {format_column(key, row): build_cell(key, value) for key, value in row.items()}
        for row in rows.values()
    ]
    return pd.DataFrame(cells, index=list(rows), dtype=object)
