"""The sections of an evaluation report that describe the model's performance."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from trajdist.metrics import risk_curves
from trajdist.metrics.baseline import Baseline
from trajdist.metrics.characteristics import format_class_name
from trajdist.metrics.populations import Population
from trajdist.metrics.summary import (
    build_estimate_table,
    build_events_table,
    build_metrics_table,
    build_operating_point_table,
    format_survival_horizon,
    format_threshold,
    get_population_estimate,
    get_sample_name,
    join_names,
)
from trajdist.objectives.base import AnyObjective
from trajdist.reporting import performance_figures as figures
from trajdist.reporting.html import ReportSection
from trajdist.tasks.base import Task

METRICS_NOTE = (
    "With 95% confidence intervals (CI), from a bootstrap over patients. A metric is undefined if "
    "the labels lack a class or an event that it needs. There is no interval if that holds in more "
    "than a tenth of the resamples, or if all resamples agree, as they do for a perfect score."
)


@dataclass(frozen=True)
class PerformanceData:
    """What the sections show.

    Attributes:
        objective: The objective that wraps the model.
        population: The labels and calibrated outputs of the primary population.
        baseline: The baseline's predictions for that population, if there is one.
        results: The contents of metrics.json.
    """

    objective: AnyObjective
    population: Population
    baseline: Baseline | None
    results: dict[str, Any]

    @property
    def task(self) -> Task:
        """The model's task."""
        return self.objective.task

    @property
    def sample_name(self) -> str:
        """The plural noun for the entries of `population`."""
        return get_sample_name(self.objective.model.spec, self.results["population"])

    @property
    def population_note(self) -> str:
        """A sentence that names and counts `population`."""
        name = self.results["population"]
        title, counts = self.objective.get_population_titles()[name], self.results["counts"][name]
        return (
            f"Population: {title} ({counts['samples']:,} labelled {self.sample_name} of "
            f"{counts['patients']:,} patients)."
        )

    @cached_property
    def risk_problems(self) -> dict[str, risk_curves.RiskProblem]:
        """The plotted problems: the `MAX_CURVE_COUNT` most frequent, in the task's order."""
        problems = risk_curves.build_risk_problems(self.task, self.population)
        names = sorted(problems, key=lambda name: -problems[name].prevalence)
        return {
            name: problems[name] for name in problems if name in names[: figures.MAX_CURVE_COUNT]
        }

    def format_name(self, name: str) -> str:
        """Return the title of the class or finding `name`."""
        if self.task.target.is_survival:
            return f"Event within {format_survival_horizon(name, self.objective.model.spec)}"
        return format_class_name(self.task.target, self.results["label_name"], name)


def build_performance_sections(data: PerformanceData) -> Iterator[ReportSection]:
    """Yield each section that applies to the task and the cohort."""
    results, task = data.results, data.task
    table = build_metrics_table(results, data.objective.get_population_titles(), task)
    text = METRICS_NOTE
    if "all" in results["counts"] and "trajectory" in results["counts"] and task.is_calibrated:
        text += " The probabilities of the trajectories are never calibrated."
    yield ReportSection("Metrics", text, table=table)
    if data.objective.model.spec.is_early_warning:
        text = "Population: all visits. Each alarm threshold is set on these visits."
        table = build_events_table(results["all"], task, data.objective.model.spec.times_are_days)
        yield ReportSection("Events", text, table=table)
    if results["counts"][results["population"]]["samples"] == 0:
        return
    yield from _build_discrimination_section(data)
    yield from _build_calibration_section(data)
    if results["operating_points"]:
        text = f"{data.population_note} Thresholds were selected on the validation split."
        yield ReportSection(
            "Operating point", text, table=build_operating_point_table(results, task)
        )
    yield from _build_confusion_sections(data)
    yield from _build_decision_section(data)
    yield _build_baseline_section(data)
    for column, subgroups in results["by"].items():
        table = build_estimate_table(subgroups, task)
        yield ReportSection(f"By {column}", data.population_note, table=table)


def _build_discrimination_section(data: PerformanceData) -> Iterator[ReportSection]:
    """Yield the ROC and precision-recall curves, and a table by class if there are several."""
    results, population = data.results, data.population
    problems = data.task.build_binary_problems(population.labels, population.outputs)
    names = [name for name in data.risk_problems if name in problems]
    if not names:
        return
    points = results["operating_points"]
    figure = figures.plot_discrimination(
        {data.format_name(name): problems[name].select_labelled_rows() for name in names},
        {data.format_name(name): point["threshold"] for name, point in points.items()},
    )
    sentences = [data.population_note]
    if points:
        sentences.append("Dots mark the thresholds of the operating point.")
    if len(names) < len(problems):
        sentences.append(
            f"The figures show {len(names)} of the {len(problems)} classes or findings: the most "
            "frequent of those with both positive and negative labels."
        )
    rows = {
        data.format_name(name): {
            f"Positive {data.sample_name}": int((problems[name].labels == 1).sum()),
            **estimates,
        }
        for name, estimates in results["classes"].items()
    }
    table = build_estimate_table(rows, data.task) if rows else None
    yield ReportSection("Discrimination", " ".join(sentences), figure, table)


def _build_calibration_section(data: PerformanceData) -> Iterator[ReportSection]:
    """Yield the calibration curves or a regression's agreement, with the intercepts and slopes."""
    results, task, sentences = data.results, data.task, [data.population_note]
    figure = figure_data = table = None
    if task.target.is_regression and task.has_scalar_output:
        _, labels, outputs = data.population.select_labelled()
        label_name = results["label_name"] or "the label"
        figure = figures.plot_regression_agreement(labels, outputs[:, -1:], label_name)
    elif data.risk_problems:
        curves = {
            data.format_name(name): risk_curves.compute_calibration_curve(problem)
            for name, problem in data.risk_problems.items()
        }
        figure, figure_data = figures.plot_calibration_curves(curves), _stack_curves(curves)
        is_calibrated = all(member["calibrated"] for member in results["members"])
        sentences.append(
            "Probabilities were calibrated on the development run's validation split."
            if is_calibrated and task.is_calibrated
            else "Probabilities are not calibrated."
        )
        sentences.append(f"Each point is a bin with an equal share of the {data.sample_name}.")
        if task.target.is_survival:
            sentences.append("Observed risks are Kaplan–Meier estimates.")
    elif task.target.is_survival:
        text = (
            "There are no calibration or decision curves. They need one risk for each interval, an "
            f"observed event, and {risk_curves.MIN_FOLLOWED_SAMPLE_COUNT} {data.sample_name} that "
            "are followed beyond the first interval."
        )
        yield ReportSection("Calibration", text)
    if results["calibration"]:
        scale = "values" if task.target.is_regression else "log-odds"
        sentences.append(
            f"The intercept is 0 if the predicted {scale} are right on average, and positive if "
            "they are too low. The slope is 1 if their spread is right, and below 1 if they are "
            "too extreme. The 95% intervals are robust to clustering by patient."
        )
        if task.target.is_survival:
            sentences.append("The regressions use inverse probability of censoring weights.")
        if not task.target.is_regression:
            sentences.append("A slope is undefined if the predictions separate the classes.")
        rows = {data.format_name(name): line for name, line in results["calibration"].items()}
        table = build_estimate_table(rows, task)
    if figure or table is not None:
        yield ReportSection("Calibration", " ".join(sentences), figure, table, figure_data)


def _build_confusion_sections(data: PerformanceData) -> Iterator[ReportSection]:
    """Yield the confusion matrix of the classes, and the decisions at each threshold."""
    results, classes = data.results, data.task.target.classes
    text = f"{data.population_note} Each cell counts {data.sample_name}."
    if matrix := results["confusion_matrix"]:
        rule = f"{text} The prediction is the {data.task.decision_rule}."
        yield ReportSection("Confusion matrix", rule, table=_build_confusion_table(matrix, classes))
        if not results["operating_points"]:
            return
    decisions = results["decisions"]
    text += " A probability at or above the threshold is a positive prediction."
    if decisions.keys() - results["operating_points"].keys():
        text += " Where validation selected no threshold, it is 0.5."
    if data.task.target.task == "binary" and len(decisions) == 1:
        threshold, *counts = next(iter(decisions.values())).values()
        table = _build_confusion_table(np.reshape(counts, (2, 2)).tolist(), classes)
        table.index.name = f"Threshold {format_threshold(threshold)}"
        yield ReportSection("Confusion matrix", text, table=table)
    elif decisions:
        rows = {data.format_name(name): counts for name, counts in decisions.items()}
        title = "Decisions by class" if matrix else "Confusion matrix"
        yield ReportSection(title, text, table=build_estimate_table(rows, data.task))


def _build_confusion_table(counts: list[list[int]], classes: list[str]) -> pd.DataFrame:
    rows, columns = ([f"{role} {name}" for name in classes] for role in ("Label", "Predicted"))
    return pd.DataFrame(counts, index=rows, columns=columns)


def _build_decision_section(data: PerformanceData) -> Iterator[ReportSection]:
    """Yield the decision curves of the model, the baseline, and treating all or none."""
    if not data.risk_problems:
        return
    problems_by_title = {"Model": data.risk_problems}
    if data.baseline:
        population = data.baseline.population
        problems_by_title["Baseline"] = risk_curves.build_risk_problems(data.task, population)
    curves = {}
    for name, problem in data.risk_problems.items():
        columns = {
            title: risk_curves.compute_net_benefit(problems[name])
            for title, problems in problems_by_title.items()
        }
        columns["Treat all"] = risk_curves.compute_treat_all_benefit(problem.prevalence)
        thresholds = pd.Index(risk_curves.DECISION_THRESHOLDS, name="threshold")
        curves[data.format_name(name)] = pd.DataFrame(columns | {"Treat none": 0.0}, thresholds)
    text = (
        f"{data.population_note} At a threshold t, the net benefit is (true positives − false "
        f"positives · t / (1 − t)) divided by the number of {data.sample_name}. The model is "
        "useful at the thresholds where its curve is the highest."
    )
    if data.task.target.is_survival:
        text += " The true and false positives are Kaplan–Meier estimates."
    figure = figures.plot_decision_curves(curves, data.sample_name)
    figure_data = _stack_curves({name: curve.reset_index() for name, curve in curves.items()})
    yield ReportSection("Decision curve", text, figure, figure_data=figure_data)


def _build_baseline_section(data: PerformanceData) -> ReportSection:
    """Return the comparison with the baseline, or the conditions for having one."""
    if not (baseline := data.results["baseline"]):
        text = (
            "There is no baseline. It needs clinical columns from pack --keep that vary in the "
            "training cohort and are in the scored one, and it is omitted with --baseline none."
        )
        return ReportSection("Clinical baseline", text)
    rows = {
        data.task.format_metric_name(name): {
            "Model": get_population_estimate(data.results, data.results["population"], name),
            "Baseline": estimate,
            "Model − baseline": baseline["differences"][name],
        }
        for name, estimate in baseline["metrics"].items()
    }
    text = (
        f"{data.population_note} The baseline is a linear model of "
        f"{join_names(baseline['columns'])}, without images, fitted on the training split. "
        "Differences are paired: each resample of the patients scores both models."
    )
    if names := baseline["unrecognized_columns"]:
        text += (
            f" Most values of {join_names(names)} are coded differently in the training split, and "
            "the baseline treats them as unknown. The difference may therefore favour the model."
        )
    table = build_estimate_table(rows, data.task, signed_columns=["Model − baseline"])
    return ReportSection("Clinical baseline", text, table=table)


def _stack_curves(curves: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """Concatenate `curves`, with their names as the index."""
    return pd.concat(curves, names=["outcome", "row"]).droplevel("row")
