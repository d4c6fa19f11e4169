"""The `evaluate` command: scoring a run or an ensemble on a split, on any number of ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from trajdist.artifacts.run_directory import RunDirectory
from trajdist.distributed import collectives
from trajdist.evaluation.ensemble import (
    ScoredModel,
    fit_ensemble_thresholds,
    score_ensemble,
    select_ensemble_thresholds,
)
from trajdist.evaluation.notes import build_introduction, build_notes, describe_missing_cohorts
from trajdist.evaluation.output_directory import EvaluationDirectory, choose_default_directory
from trajdist.evaluation.results import (
    build_prediction_tables,
    compute_results,
    fit_baseline,
    get_cohort_name,
)
from trajdist.evaluation.setup import EvaluationOptions, EvaluationSetup, open_evaluation
from trajdist.metrics.baseline import Baseline
from trajdist.metrics.summary import (
    build_events_table,
    build_metrics_table,
    build_operating_point_table,
    format_title,
)
from trajdist.metrics.tables import build_attention_table, build_embedding_table
from trajdist.utils.files import write_csv
from trajdist.utils.logging import get_logger

logger = get_logger(__name__)


@dataclass(frozen=True)
class EvaluationResult:
    """The outcome of scoring a run or an ensemble on one split.

    Attributes:
        metrics: The contents of metrics.json.
        predictions: The contents of predictions.csv, with one row for each scored image or visit.
        output_directory: The directory that contains those files and the report.
    """

    metrics: dict[str, Any]
    predictions: pd.DataFrame
    output_directory: Path


def evaluate_runs(
    run_directories: Sequence[RunDirectory],
    device: torch.device,
    options: EvaluationOptions,
    output_directory: Path | None = None,
    should_write_report: bool = True,
    overwrite: bool = False,
) -> EvaluationResult | None:
    """Score a run, or several as an ensemble, and write the metrics, predictions and report.

    Every rank must call this function with the same arguments, apart from `device`.

    Args:
        run_directories: The run, or the members of the ensemble.
        device: The device of this rank.
        options: The patients and weights to use.
        output_directory: Where to write. The default is under the first run's `eval/`.
        should_write_report: Whether to write report.html, its files and images.html too.
        overwrite: Whether to replace files that are not earlier outputs of `evaluate`.

    Returns:
        The result on the main rank, and None on the other ranks.

    Raises:
        TrajdistError: If the cohort is incompatible with a model, the split overlaps the training
            data, or an output would replace an unrelated file.
    """
    setup = open_evaluation(run_directories, options)
    resolve_directory = partial(
        _resolve_output_directory, setup, output_directory, should_write_report, overwrite
    )
    collectives.run_on_main_and_broadcast(resolve_directory)  # fail before scoring, which is slow
    scored = score_ensemble(setup.members, setup.cohort.get_split_patients(options.split), device)
    thresholds = _resolve_thresholds(setup, scored, device)
    if not collectives.is_main_rank():
        return None
    return write_evaluation(setup, scored, thresholds, resolve_directory, should_write_report)


def write_evaluation(
    setup: EvaluationSetup,
    scored: ScoredModel,
    thresholds: dict[str, float],
    resolve_directory: Callable[[], EvaluationDirectory],
    should_write_report: bool,
) -> EvaluationResult:
    """Compute the results of `scored`, and write them to the result of `resolve_directory`."""
    baseline = fit_baseline(setup, scored)
    results = compute_results(setup, scored, thresholds, baseline)
    tables = build_prediction_tables(setup, scored, baseline, results)
    directory = resolve_directory()  # check again: another job may have written during scoring
    directory.write_results(setup.first.model_info.spec, results, tables)
    if attention := scored.output.image_attention:
        write_csv(directory.attention_path, build_attention_table(setup.cohort, attention))
    if not setup.is_ensemble:
        scoring_digest = setup.first.compute_scoring_digest(setup.options.split)
        directory.write_populations(scoring_digest, scored.populations)
    introduction = build_introduction(setup, scored.objective.task.target, results)
    notes = build_notes(setup, results)
    _log_results(scored, results, [*introduction, *notes], directory)
    if should_write_report:
        missing_names = list(map(get_cohort_name, results["missing_cohorts"]))
        paragraphs = [*introduction, " ".join(notes + describe_missing_cohorts(missing_names))]
        _write_pages(directory, setup, scored, baseline, results, paragraphs)
    return EvaluationResult(results, next(iter(tables.values())), directory.path)


def _resolve_thresholds(
    setup: EvaluationSetup, scored: ScoredModel, device: torch.device
) -> dict[str, float]:
    """Return the thresholds from validation. There are none if a member has no calibration."""
    calibrations = [member.model_info.calibration for member in setup.members]
    if calibrations[0] is None or None in calibrations:
        return {}
    if not setup.is_ensemble:
        return calibrations[0].thresholds
    if setup.is_training_cohort and setup.options.split == "val":
        return select_ensemble_thresholds(setup.first, scored)
    locations = [*setup.options.training_cohort_locations]
    if setup.first.is_training_cohort:
        locations.append(setup.cohort.location)
    run_directories = [member.run_directory for member in setup.members]
    return fit_ensemble_thresholds(run_directories, setup.options.weights_name, locations, device)


def _resolve_output_directory(
    setup: EvaluationSetup, requested_path: Path | None, has_pages: bool, overwrite: bool
) -> EvaluationDirectory:
    """Return the requested or default output directory, after checking that it may be written.

    `has_pages` is whether report.html and images.html will be written, and so are checked too.
    """
    input_paths = [
        path
        for member in setup.members
        for path in (
            member.weights_path,
            member.run_directory.config_path,
            member.run_directory.image_provenance_path,
            member.run_directory.patient_provenance_path,
        )
    ]
    path = requested_path or choose_default_directory(setup.members, setup.options.split)
    directory = EvaluationDirectory(path)
    directory.check_outputs(setup.first.model_info.spec, input_paths, has_pages, overwrite)
    return directory


def _log_results(
    scored: ScoredModel, results: dict[str, Any], notes: list[str], directory: EvaluationDirectory
) -> None:
    objective, task = scored.objective, scored.objective.task
    logger.info(f"{format_title(results)}, with 95% confidence intervals:")
    logger.info(build_metrics_table(results, objective.get_population_titles(), task).to_string())
    if objective.model.spec.is_early_warning:
        times_are_days = objective.model.spec.times_are_days
        logger.info(build_events_table(results["all"], task, times_are_days).to_string())
    if len(results["operating_points"]) == 1:
        logger.info(build_operating_point_table(results, task).T.to_string())
    notes = notes + describe_missing_cohorts(results["missing_cohorts"])
    logger.info("\n".join([*notes, f"Predictions and metrics are in {directory.path}"]))


def _write_pages(
    directory: EvaluationDirectory,
    setup: EvaluationSetup,
    scored: ScoredModel,
    baseline: Baseline | None,
    results: dict[str, Any],
    paragraphs: list[str],
) -> None:
    """Write report.html with its files and, if the model has images to show, images.html."""
    # Imported here because matplotlib is slow to import.
    from trajdist.reporting.evaluation_report import write_image_page, write_report
    from trajdist.reporting.methods import DescribedRun, describe_methods
    from trajdist.reporting.performance_sections import PerformanceData

    objective, output, populations = scored
    embedding_table = build_embedding_table(setup.cohort, objective.task, output)
    if embedding_table is not None:
        write_csv(directory.embeddings_path, embedding_table)
    runs = [DescribedRun(run.run_directory, run.config, run.model_info) for run in setup.members]
    data = PerformanceData(objective, populations[results["population"]], baseline, results)
    methods = describe_methods(runs, objective.task, results)
    write_report(directory.report_path, data, embedding_table, paragraphs, methods)
    logger.info(f"The report is {directory.report_path}")
    page_path = directory.image_page_path
    if setup.is_ensemble:  # attention over visits and heat maps belong to one member
        return
    if write_image_page(page_path, objective, setup.cohort, output, populations, results):
        logger.info(f"Examples of individual patients, which are private, are in {page_path}")
