"""The text and the page of `compare`, which show the contents of comparison.json."""

import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from trajdist.cohort.target import describe_prediction
from trajdist.metrics.summary import build_estimate_table, describe_counts
from trajdist.reporting.figures import plot_effect_estimates
from trajdist.reporting.html import ReportSection, write_page
from trajdist.tasks.base import Task

POPULATION_DESCRIPTIONS = {"all": "", "first": " Only the first sample of each series is used."}
MAX_RUNS_FOR_ALL_PAIRS = 5
MAX_LABEL_WIDTH = 60


def format_comparison(results: dict[str, Any], task: Task, sample_name: str) -> str:
    """Return the comparison as text for a terminal."""
    return "\n\n".join(
        [
            f"{_format_title(results)}, with 95% confidence intervals:",
            _build_runs_table(results, task).to_string(),
            _build_differences_table(results, task).to_string(),
            "\n".join([_describe_patients(results, task, sample_name), *results["notes"]]),
        ]
    )


def write_comparison_page(
    path: Path, results: dict[str, Any], task: Task, sample_name: str
) -> None:
    """Write comparison.html, with its figure and tables as separate files too."""
    text = "With 95% confidence intervals (CI), from a bootstrap over patients."
    sections = [
        ReportSection("Runs", text, table=_build_runs_table(results, task)),
        _build_differences_section(results, task),
        *_build_finding_section(results, task),
        _build_settings_section(results),
    ]
    paragraphs = [_describe_patients(results, task, sample_name), " ".join(results["notes"])]
    write_page(path, _format_title(results), paragraphs, sections, has_attachments=True)


def _format_title(results: dict[str, Any]) -> str:
    patients = "all" if results["split"] == "all" else f"the {results['split']} split"
    return (
        f"Comparison of {len(results['runs'])} runs on {patients} of the cohort "
        f"{results['cohort_name']}"
    )


def _describe_patients(results: dict[str, Any], task: Task, sample_name: str) -> str:
    counts = describe_counts(results["counts"], task.target, results["label_name"], sample_name)
    sentences = describe_prediction(results["label_name"], results["positive_class"])
    sentences.append(f"All runs are scored on the same patients, of whom {counts}")
    return " ".join(sentences) + POPULATION_DESCRIPTIONS.get(results["population"], "")


def _select_differences(results: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the metrics of each pair by title or, with many runs, of those with the first run."""
    names = list(results["runs"])
    return {
        f"{pair['run']} − {pair['reference']}": pair["metrics"]
        for pair in results["differences"]
        if len(names) <= MAX_RUNS_FOR_ALL_PAIRS or pair["reference"] == names[0]
    }


def _build_runs_table(results: dict[str, Any], task: Task) -> pd.DataFrame:
    rows = {
        name: {key: run["metrics"][key] for key in results["compared_metrics"]}
        for name, run in results["runs"].items()
    }
    return build_estimate_table(rows, task)


def _build_differences_table(results: dict[str, Any], task: Task) -> pd.DataFrame:
    keys = results["compared_metrics"]
    rows = {
        title: {key: metrics[key] for key in keys}
        for title, metrics in _select_differences(results).items()
    }
    return build_estimate_table(rows, task, signed_columns=keys)


def _build_differences_section(results: dict[str, Any], task: Task) -> ReportSection:
    """Return the table of differences, with a forest plot of the primary metric."""
    key = results["compared_metrics"][0]
    estimates = {}
    for title, metrics in _select_differences(results).items():
        if interval := metrics[key]["interval"]:
            label = textwrap.fill(title, MAX_LABEL_WIDTH)
            excludes_zero = interval[0] > 0 or interval[1] < 0
            estimates[label] = (metrics[key]["value"], *interval, excludes_zero)
    text = "Differences are paired: each resample of the patients scores every run."
    figure = None
    if estimates:
        text += " In the figure, a coloured interval excludes zero."
        figure = plot_effect_estimates(estimates, f"Difference in {task.format_metric_name(key)}")
    if len(results["runs"]) > MAX_RUNS_FOR_ALL_PAIRS:
        text += " comparison.json has the other pairs."
    return ReportSection(
        "Paired differences", text, figure, _build_differences_table(results, task)
    )


def _build_finding_section(results: dict[str, Any], task: Task) -> Iterator[ReportSection]:
    """Yield each finding's metric, with a row for each finding and run."""
    prefix = f"{task.metric_names[0]}/"
    first_name, first = next(iter(results["runs"].items()))
    pairs = {
        pair["run"]: pair for pair in results["differences"] if pair["reference"] == first_name
    }
    title = task.format_metric_name(task.metric_names[0])
    difference_title = f"Difference from {first_name}"
    rows = {
        f"{key.removeprefix(prefix)}: {name}": {
            title: run["metrics"][key],
            difference_title: pairs[name]["metrics"][key] if name in pairs else "",
        }
        for key in first["metrics"]
        if key.startswith(prefix)
        for name, run in results["runs"].items()
    }
    if rows:
        table = build_estimate_table(rows, task, signed_columns=[difference_title])
        yield ReportSection("By finding", f"The {title} of each finding.", table=table)


def _build_settings_section(results: dict[str, Any]) -> ReportSection:
    rows = [
        {"Weights": f"{run['weights']}, step {run['step']}", **run["settings"]}
        for run in results["runs"].values()
    ]
    table = pd.DataFrame(rows, index=list(results["runs"]))
    text = "The weights that were scored, and the settings that differ between the runs."
    return ReportSection("Settings", text, table=table.T if table.shape[1] > len(table) else table)
