"""The `compare` command: the metrics of several runs, and their paired differences."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trajdist.artifacts.overlap import get_overlap_notes
from trajdist.artifacts.run_directory import RunDirectory
from trajdist.config.loading import CONFIG_READER
from trajdist.config.schema import HARDWARE_KEYS
from trajdist.distributed import collectives
from trajdist.errors import TrajdistError, raise_if_errors
from trajdist.evaluation.ensemble import score_run
from trajdist.evaluation.notes import describe_missing_cohorts
from trajdist.evaluation.output_directory import EvaluationDirectory, choose_default_directory
from trajdist.evaluation.results import describe_member, get_cohort_name, resolve_label_name
from trajdist.evaluation.setup import (
    EvaluatedRun,
    EvaluationOptions,
    merge_overlap_statuses,
    open_runs,
)
from trajdist.metrics.bootstrap import compute_bootstrap_samples, summarize_samples
from trajdist.metrics.characteristics import count_events
from trajdist.metrics.populations import Population
from trajdist.metrics.summary import format_setting, get_sample_name
from trajdist.registry import OBJECTIVES
from trajdist.reporting.attachments import AttachmentDirectory
from trajdist.tasks import build_task
from trajdist.tasks.base import Task
from trajdist.utils.files import check_output_path, compute_sha256, write_text
from trajdist.utils.logging import get_logger

logger = get_logger(__name__)

MAX_RUN_COUNT = 32
SEED_NOTE = (
    "The intervals resample patients only. They leave out the variation between training seeds, "
    "which can cause a difference too: train several seeds to measure it. They are "
    "not adjusted for multiple comparisons."
)


@dataclass(frozen=True)
class ComparisonResult:
    """The outcome of comparing runs.

    Attributes:
        metrics: The contents of comparison.json.
        output_directory: The directory that contains that file and comparison.html.
    """

    metrics: dict[str, Any]
    output_directory: Path


def compare_runs(
    run_directories: Sequence[RunDirectory],
    device: torch.device,
    options: EvaluationOptions,
    population_name: str = "all",
    output_directory: Path | None = None,
    overwrite: bool = False,
) -> ComparisonResult | None:
    """Compare runs on the same patients, and write comparison.json and comparison.html.

    A run is scored unless `evaluate` has saved its outputs. Every rank must call this function.

    Args:
        run_directories: The runs. The first is the reference, and provides the default cohort.
        device: The device of this rank.
        options: The patients and weights to use.
        population_name: "all", "first" or "trajectory".
        output_directory: Where to write. The default is under the first run's `eval/`.
        overwrite: Whether to replace files that are not earlier outputs of `compare`.

    Returns:
        The result on the main rank, and None on the other ranks.

    Raises:
        TrajdistError: If the runs do not predict the same labels of any common patients, one of
            them may not be scored on those, or an output would replace an unrelated file.
    """
    names = _choose_run_names([run.path for run in run_directories])
    runs = dict(zip(names, open_runs(run_directories, options), strict=True))
    raise_if_errors("cannot compare these runs", _find_conflicts(runs, options, population_name))
    directory = output_directory or _choose_directory([*runs.values()], options, population_name)
    json_path, page_path = directory / "comparison.json", directory / "comparison.html"
    collectives.run_on_main_and_broadcast(lambda: _check_outputs(json_path, page_path, overwrite))
    populations = {
        name: _load_population(run, options.split, population_name, device).select_labelled()
        for name, run in runs.items()
    }
    if not collectives.is_main_rank():
        return None
    # Imported here because matplotlib is slow to import.
    from trajdist.reporting.comparison_report import format_comparison, write_comparison_page

    results = _compute_comparison(runs, populations, options.split, population_name)
    spec = runs[names[0]].model_info.spec
    task, sample_name = build_task(spec), get_sample_name(spec, population_name)
    _check_outputs(json_path, page_path, overwrite)
    write_text(json_path, json.dumps(results, indent=2) + "\n")
    write_comparison_page(page_path, results, task, sample_name)
    logger.info(format_comparison(results, task, sample_name))
    logger.info(f"The results are in {json_path}, and the page is {page_path}")
    return ComparisonResult(results, directory)


def _choose_run_names(paths: list[Path]) -> list[str]:
    """Return as many trailing components of each of `paths` as make the names distinct."""
    if not 2 <= len(paths) <= MAX_RUN_COUNT:
        raise TrajdistError(f"compare takes 2 to {MAX_RUN_COUNT} runs, but got {len(paths)}")
    resolved_paths = [path.resolve() for path in paths]
    for path in paths:
        if resolved_paths.count(path.resolve()) > 1:
            raise TrajdistError(f"the run {path} is given twice, possibly through a link")
    parts = [path.absolute().parts for path in paths]  # a link such as `best` keeps its name
    candidates = (
        [str(Path(*path_parts[-count:])) for path_parts in parts] for count in itertools.count(1)
    )
    return next(names for names in candidates if len(set(names)) == len(names))


def _find_conflicts(
    runs: dict[str, EvaluatedRun], options: EvaluationOptions, population_name: str
) -> Iterator[str]:
    """Yield a message for each reason that the runs' predictions cannot be paired."""
    first_name, first = next(iter(runs.items()))
    for name, run in runs.items():
        spec, first_spec = run.model_info.spec, first.model_info.spec
        titles = OBJECTIVES[spec.objective].population_titles
        if population_name not in titles:
            choices = " or ".join(titles)
            yield f"{name} has no population {population_name!r}. Use --population {choices}."
        target, first_target = build_task(spec).target, build_task(first_spec).target
        if not target.is_compatible_with(first_target):
            yield f"the task of {name} is {target}, but that of {first_name} is {first_target}"
        if spec.horizon != first_spec.horizon:
            yield f"{name} and {first_name} predict other labels, as their data.horizon differs"
        if spec.pools_visits != first_spec.pools_visits and population_name != "trajectory":
            yield f"{name} and {first_name} score other samples, as their snapshot.unit differs"
    patients = [run.cohort.get_split_patients(options.split) for run in runs.values()]
    shared_patients = reduce(np.intersect1d, patients)
    if not all(run.cohort.has_label[shared_patients].any() for run in runs.values()):
        yield f"they share no labelled patient in the {options.split} split"


def _choose_directory(
    runs: list[EvaluatedRun], options: EvaluationOptions, population_name: str
) -> Path:
    """Return `eval/compare-HASH` under the first run. The hash identifies the comparison."""
    digests = [run.compute_scoring_digest(options.split) for run in runs]
    digest = compute_sha256("".join([*digests, population_name]).encode())
    return runs[0].run_directory.evaluation_directory / f"compare-{digest[:8]}"


def _check_outputs(json_path: Path, page_path: Path, overwrite: bool) -> None:
    """Raise if an output would replace a file that `compare` did not write."""
    if json_path.parent.exists() and not json_path.parent.is_dir():
        raise TrajdistError(f"--out {json_path.parent} is a file, and must be a directory")
    markers = {
        json_path: (b'"compared_metrics": [', b'"differences": ['),
        page_path: (b"<title>Comparison of ", b"<footer>Made by trajdist."),
    }
    for path in markers:
        check_output_path(
            path, lambda file: all(map(file.read_bytes().count, markers[file])), (), overwrite
        )
    AttachmentDirectory(page_path).check_files(overwrite)


def _load_population(
    run: EvaluatedRun, split: str, population_name: str, device: torch.device
) -> Population:
    """Read the outputs that `evaluate` saved for these weights and patients, or compute them."""

    def read_population() -> Population | None:
        directory = EvaluationDirectory(choose_default_directory([run], split))
        return directory.read_population(run.compute_scoring_digest(split), population_name)

    if population := collectives.run_on_main_and_broadcast(read_population):
        return population
    logger.info(f"Scoring {run.run_directory.path}.")
    return score_run(run, run.cohort.get_split_patients(split), device).populations[population_name]


def _compute_comparison(
    runs: dict[str, EvaluatedRun],
    populations: dict[str, Population],
    split: str,
    population_name: str,
) -> dict[str, Any]:
    """Return the contents of comparison.json, for the labelled rows that all populations have."""
    first_name, first = next(iter(runs.items()))
    all_rows = [population.rows for population in populations.values()]
    rows = reduce(np.intersect1d, all_rows)
    if len(rows) == 0:
        raise TrajdistError(
            f"the runs share no labelled sample of the population {population_name}"
        )
    tasks = {name: build_task(run.model_info.spec) for name, run in runs.items()}
    patient_ids, samples = first.cohort.patient_indices[rows], {}
    for name, population in populations.items():
        is_shared = np.isin(population.rows, rows)
        labels, outputs = population.labels[is_shared], population.outputs[is_shared]
        statistics = tasks[name].build_metric_functions(labels, outputs)
        samples[name] = compute_bootstrap_samples(statistics, patient_ids)
    metrics = _select_comparable_metrics([*tasks.values()], [*map(list, samples.values())])
    task, overlap = (
        tasks[first_name],
        merge_overlap_statuses([run.overlap_status for run in runs.values()]),
    )
    notes = [SEED_NOTE, *get_overlap_notes(overlap._asdict())]
    notes += describe_missing_cohorts(list(map(get_cohort_name, overlap.missing_cohorts)))
    if omitted_count := len(reduce(np.union1d, all_rows)) - len(rows):
        notes.append(
            f"{omitted_count:,} labelled samples are omitted, as not every run scores them."
        )
    if any(run.is_optimistic(split) for run in runs.values()):
        notes.append("This split trained or selected a run, so its metrics are optimistic.")
    elif split == "test" and first.is_training_cohort:
        notes.append("Choosing a run by its test results makes them optimistic: use --split val.")
    if not set(task.metric_names) <= set(metrics):
        notes.append("Metrics that depend on a run's own time intervals or task are omitted.")
    settings = _find_differing_settings(runs)
    displayed_metrics = task.list_comparison_metrics(first.config.validation.metric)
    return {
        "split": split,
        "cohort_name": get_cohort_name(first.cohort.location),
        "cohort_fingerprint": first.cohort.fingerprint,
        "label_name": resolve_label_name(first),
        "positive_class": task.target.positive_class,
        "population": population_name,
        "counts": count_events(task.target, labels, patient_ids),
        "compared_metrics": [name for name in displayed_metrics if name in metrics] or metrics[:1],
        "runs": {
            name: describe_member(run)
            | {"settings": settings[name]}
            | {"metrics": {key: summarize_samples(samples[name][key]) for key in metrics}}
            for name, run in runs.items()
        },
        "differences": [
            {
                "run": name,
                "reference": reference,
                "metrics": {
                    key: summarize_samples(samples[name][key] - samples[reference][key])
                    for key in metrics
                },
            }
            for reference, name in itertools.combinations(runs, 2)
        ],
        "notes": notes,
    }


def _select_comparable_metrics(tasks: list[Task], metric_names: list[list[str]]) -> list[str]:
    """Return the metrics that all runs have, and that mean the same for each."""
    names = [name for name in metric_names[0] if all(name in others for others in metric_names)]
    if tasks[0].target.is_survival and len({tuple(task.output_names) for task in tasks}) > 1:
        names = [name for name in names if name not in ("brier", "log_loss")]
    if not names:
        raise TrajdistError("cannot compare these runs, because their tasks share no metric")
    return names


def _find_differing_settings(runs: dict[str, EvaluatedRun]) -> dict[str, dict[str, str]]:
    """Return each run's value of the settings that differ, with paths cut to their last part."""
    settings = {
        name: CONFIG_READER.flatten_settings(run.config.model_dump(mode="json"))
        for name, run in runs.items()
    }
    keys = [
        key
        for key in CONFIG_READER.dotted_keys
        if key not in HARDWARE_KEYS - {"data.path"}
        and len({json.dumps(values[key]) for values in settings.values()}) > 1
    ]
    return {
        name: {key: format_setting(values[key]) for key in keys}
        for name, values in settings.items()
    }
