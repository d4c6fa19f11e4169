"""The metrics and prediction tables of an evaluation, computed from the model's outputs."""

from pathlib import Path
from typing import Any

import pandas as pd

from trajdist.evaluation.ensemble import ScoredModel
from trajdist.evaluation.setup import EvaluatedRun, EvaluationSetup
from trajdist.metrics import classes
from trajdist.metrics.baseline import Baseline, predict_baseline
from trajdist.metrics.bootstrap import Estimate, summarize_samples
from trajdist.metrics.characteristics import (
    PatientGroup,
    compute_characteristics,
    compute_participant_flow,
    count_events,
)
from trajdist.metrics.populations import compute_population_samples
from trajdist.metrics.subgroups import compute_subgroup_metrics
from trajdist.metrics.summary import get_sample_name
from trajdist.metrics.tables import append_label_columns, build_prediction_table
from trajdist.tasks.weighted_metrics import NumericArray

SPLIT_TITLES = {"train": "Training", "val": "Validation", "test": "Test", "all": "All patients"}


def get_primary_population_name(setup: EvaluationSetup, scored: ScoredModel) -> str:
    """Return `validation.population` or, for a model without a snapshot branch, "trajectory"."""
    return setup.first.config.validation.population if "all" in scored.populations else "trajectory"


def fit_baseline(setup: EvaluationSetup, scored: ScoredModel) -> Baseline | None:
    """Predict the primary population from the kept columns, or return None without any."""
    population = scored.populations[get_primary_population_name(setup, scored)]
    training_cohort = setup.baseline_training_cohort
    if not (setup.baseline_columns and training_cohort and len(population.select_labelled().rows)):
        return None
    return predict_baseline(
        scored.objective.task,
        setup.baseline_columns,
        training_cohort,
        setup.cohort,
        population,
        setup.first.model_info.spec.pools_visits,
    )


def compute_results(
    setup: EvaluationSetup,
    scored: ScoredModel,
    thresholds: dict[str, float],
    baseline: Baseline | None,
) -> dict[str, Any]:
    """Return the contents of metrics.json, which docs/report.md describes."""
    cohort, task, first = setup.cohort, scored.objective.task, setup.first
    primary_name = get_primary_population_name(setup, scored)
    samples = {
        name: compute_population_samples(cohort, task, population)
        for name, population in scored.populations.items()
    }
    estimates = {
        name: {metric: summarize_samples(values) for metric, values in metric_samples.items()}
        for name, metric_samples in samples.items()
    }
    calibration = None if setup.is_ensemble else first.model_info.calibration
    results = {
        **_describe_setup(setup, scored),
        **scored.objective.compute_metrics(cohort, scored.populations),
        "intervals": {
            name: {metric: estimate["interval"] for metric, estimate in estimates[name].items()}
            for name in estimates
        },
        "missing_intervals": {
            name: {
                metric: estimate["missing_interval"]
                for metric, estimate in estimates[name].items()
                if "missing_interval" in estimate
            }
            for name in estimates
        },
        "population": primary_name,
        "temperature": calibration and calibration.temperature,
        "intercepts": calibration and calibration.intercepts,
        **_compute_primary_results(
            setup, scored, primary_name, estimates[primary_name], thresholds
        ),
        "baseline": baseline
        and _compare_with_baseline(setup, scored, baseline, samples[primary_name]),
    }
    return results | _describe_patients(setup, scored, results["label_name"])


def build_prediction_tables(
    setup: EvaluationSetup, scored: ScoredModel, baseline: Baseline | None, results: dict[str, Any]
) -> dict[str, pd.DataFrame]:
    """Return the predictions of each population and of the "baseline", with the main one first."""
    populations = scored.populations | ({"baseline": baseline.population} if baseline else {})
    tables = {}
    for name, population in populations.items():
        is_history = "trajectory" in (name, results["population"])
        output = None if is_history else scored.output
        table = build_prediction_table(setup.cohort, scored.objective.task, population, output)
        tables[name] = append_label_columns(table, results["label_name"], results["positive_class"])
    return tables


def describe_member(member: EvaluatedRun) -> dict[str, Any]:
    """Return the fields that identify a run's weights, without any path."""
    return {
        "run": member.name,
        "weights": member.weights_path.name,
        "step": member.model_info.step,
        "sha256": member.weights_digest,
        "calibrated": member.model_info.calibration is not None,
    }


def get_cohort_name(location: str) -> str:
    """Return the last component of a cohort's directory or URL."""
    return Path(location).resolve().name


def resolve_label_name(run: EvaluatedRun) -> str | None:
    """Return the name of the predicted label, or None if it is unknown.

    It is the cohort's for a linear probe, which is fitted to that label. Otherwise it is the
    model's or, if the model records none and `run.is_training_cohort`, the cohort's.
    """
    if run.uses_linear_probe:
        return run.cohort.label_name
    cohort_label_name = run.cohort.label_name if run.is_training_cohort else None
    return run.model_info.spec.predicted_name or cohort_label_name


def _describe_setup(setup: EvaluationSetup, scored: ScoredModel) -> dict[str, Any]:
    """Return the keys that say which model was scored on which patients."""
    cohort, split, first = setup.cohort, setup.options.split, setup.first
    target = scored.objective.task.target
    development_locations = [
        cohort.location if member.is_training_cohort and index == 0 else location
        for member in setup.members
        for index, location in enumerate(member.config.data.cohort_paths)
    ]
    return {
        "split": split,
        "cohort": cohort.location,
        "cohort_name": get_cohort_name(cohort.location),
        "cohort_fingerprint": cohort.fingerprint,
        "development_cohorts": list(map(get_cohort_name, dict.fromkeys(development_locations))),
        "is_training_cohort": setup.is_training_cohort,
        "external": setup.options.is_external,
        "weights": first.weights_path.name,
        "step": first.model_info.step,
        "members": list(map(describe_member, setup.members)),
        "finding": target.finding,
        "label_name": resolve_label_name(first),
        "positive_class": target.positive_class,
        **setup.overlap_status._asdict(),
        "shows": "prognosis" if setup.is_prognosis else "association",
        "flatters": any(member.is_optimistic(split) for member in setup.members),
        "patients": len(cohort.get_split_patients(split)),
    }


def _compute_primary_results(
    setup: EvaluationSetup,
    scored: ScoredModel,
    population_name: str,
    estimates: dict[str, Estimate],
    thresholds: dict[str, float],
) -> dict[str, Any]:
    """Return the results by class and by subgroup, which only the primary population has."""
    cohort, task = setup.cohort, scored.objective.task
    labelled = scored.populations[population_name].select_labelled()
    patient_ids = cohort.patient_indices[labelled.rows]
    problems = task.build_binary_problems(labelled.labels, labelled.outputs)
    return {
        "operating_points": classes.compute_operating_points(problems, thresholds, patient_ids),
        "decisions": classes.count_decisions(problems, thresholds),
        "confusion_matrix": classes.compute_confusion_matrix(task, labelled),
        "classes": classes.compute_class_rankings(problems, patient_ids, estimates),
        "calibration": classes.compute_calibration_lines(task, labelled, patient_ids),
        "by": compute_subgroup_metrics(cohort, task, labelled, setup.first.config.validation),
    }


def _compare_with_baseline(
    setup: EvaluationSetup,
    scored: ScoredModel,
    baseline: Baseline,
    model_samples: dict[str, NumericArray],
) -> dict[str, Any]:
    """Return the baseline's `metrics`, and the model's paired `differences` from them."""
    task = scored.objective.task
    names = task.list_comparison_metrics(setup.first.config.validation.metric)
    samples = compute_population_samples(setup.cohort, task, baseline.population, names)
    return {
        "columns": baseline.columns,
        "unrecognized_columns": baseline.unrecognized_columns,
        "metrics": {name: summarize_samples(values) for name, values in samples.items()},
        "differences": {
            name: summarize_samples(model_samples[name] - samples[name]) for name in samples
        },
    }


def _describe_patients(
    setup: EvaluationSetup, scored: ScoredModel, label_name: str | None
) -> dict[str, Any]:
    """Return the counts of each population, the participant flow and the characteristics."""
    cohort, split, target = setup.cohort, setup.options.split, scored.objective.task.target
    groups = {}
    if training_cohort := setup.training_cohort:
        for name in training_cohort.list_splits():
            patients = PatientGroup(training_cohort, training_cohort.get_split_patients(name))
            if setup.first.is_training_cohort:
                groups[SPLIT_TITLES[name]] = patients
            elif name != "test" and not setup.first.uses_linear_probe:
                groups[f"Development: {SPLIT_TITLES[name].lower()}"] = patients
    if not setup.first.is_training_cohort:
        title = f"{get_cohort_name(cohort.location)}: {SPLIT_TITLES[split].lower()}"
        groups[f"Scored cohort {title}"] = PatientGroup(cohort, cohort.get_split_patients(split))
    main_name, main_population = next(iter(scored.populations.items()))
    sample_name = get_sample_name(setup.first.model_info.spec, main_name)
    return {
        "counts": {
            name: count_events(target, labels, cohort.patient_indices[rows])
            for name, (rows, labels, _) in scored.populations.items()
        },
        "flow": compute_participant_flow(cohort, split, main_population, sample_name),
        "characteristics": compute_characteristics(groups, target, label_name),
    }
