"""Scoring runs, averaging the members of an ensemble, and selecting its thresholds."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch

from trajdist.artifacts.run_directory import RunDirectory
from trajdist.artifacts.weights import read_model_info
from trajdist.cohort.index import IntArray
from trajdist.errors import TrajdistError
from trajdist.evaluation.scoring import score_patients
from trajdist.evaluation.setup import EvaluatedRun, EvaluationOptions, open_runs
from trajdist.inference.ensemble import average_outputs
from trajdist.inference.predictor import get_default_device
from trajdist.metrics.calibration import select_thresholds
from trajdist.metrics.populations import Population, build_populations
from trajdist.metrics.predictions import EvaluationOutput
from trajdist.objectives.base import AnyObjective
from trajdist.tasks import build_task
from trajdist.utils.logging import get_logger

logger = get_logger(__name__)


class ScoredModel(NamedTuple):
    """The outputs of a run or an ensemble.

    Attributes:
        objective: The objective that wraps the model or, for an ensemble, its first member.
        output: The raw output. An ensemble's has no embeddings, and the members' mean attention.
        populations: The labels and calibrated outputs of each population.
    """

    objective: AnyObjective
    output: EvaluationOutput
    populations: dict[str, Population]


def score_run(run: EvaluatedRun, patients: IntArray, device: torch.device) -> ScoredModel:
    """Score `patients` of the run's cohort, and apply its calibration. All ranks must call it."""
    # Another cohort's features must not be written to a directory that only the run names.
    cache_directory = run.config.data.feature_cache if run.is_training_cohort else None
    objective, output = score_patients(
        run.weights_path, run.cohort, patients, run.config, device, cache_directory
    )
    populations = build_populations(
        objective.population_titles, run.cohort, objective.task, output, run.model_info.calibration
    )
    return ScoredModel(objective, output, populations)


def score_ensemble(
    members: Sequence[EvaluatedRun], patients: IntArray, device: torch.device
) -> ScoredModel:
    """Score each member in turn, and average their calibrated outputs. All ranks must call it."""
    first = score_run(members[0], patients, device)
    if len(members) == 1:
        return first
    member_populations, attentions = [first.populations], [first.output.image_attention]
    for member in members[1:]:
        _, output, populations = score_run(member, patients, device)
        member_populations.append(populations)
        attentions.append(output.image_attention)
    tasks = [build_task(member.model_info.spec) for member in members]
    populations = {
        name: population._replace(
            outputs=average_outputs([each[name].outputs for each in member_populations], tasks)
        )
        for name, population in first.populations.items()
    }
    output = EvaluationOutput.from_snapshots(first.output.snapshots)
    if attention := first.output.image_attention:
        weights = np.mean([each.weights for each in attentions if each], axis=0)
        output = output._replace(image_attention=attention._replace(weights=weights))
    return ScoredModel(first.objective, output, populations)


def fit_ensemble_thresholds(
    run_directories: Sequence[RunDirectory],
    weights_name: str | None,
    training_cohort_locations: Sequence[str] = (),
    device: torch.device | None = None,
) -> dict[str, float]:
    """Select thresholds on the validation patients that all members share. All ranks call it.

    The members' own thresholds do not apply to their mean.

    Returns:
        The threshold of each class or finding that has enough such patients. There are none if the
        members have different training cohorts or folds, or their cohort cannot be opened.
    """
    model_infos = [
        read_model_info(run.resolve_weights_path(weights_name)) for run in run_directories
    ]
    is_calibrated = all(model_info.calibration for model_info in model_infos)
    if not is_calibrated or len({model_info.cohorts[0] for model_info in model_infos}) > 1:
        return {}
    options = EvaluationOptions("val", None, weights_name, training_cohort_locations)
    try:
        members = open_runs(run_directories, options)
    except TrajdistError as error:
        logger.warning(f"the ensemble has no threshold without its validation split: {error}")
        return {}
    patients = reduce(np.intersect1d, [run.cohort.get_split_patients("val") for run in members])
    if len(patients) == 0:
        return {}
    scored = score_ensemble(members, patients, device or get_default_device())
    return select_ensemble_thresholds(members[0], scored)


def select_ensemble_thresholds(first_member: EvaluatedRun, scored: ScoredModel) -> dict[str, float]:
    """Select thresholds on `scored`, with the `validation` settings of `first_member`."""
    config, task = first_member.config.validation, scored.objective.task
    rows, labels, outputs = scored.populations[config.population].select_labelled()
    patient_ids = first_member.cohort.patient_indices[rows]
    return select_thresholds(task, labels, outputs, patient_ids, config.sensitivity)
