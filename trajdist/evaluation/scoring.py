"""Running the model over a split on every rank, for validation and for `evaluate`."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from trajdist.artifacts.feature_cache import FeatureCohort, open_feature_caches
from trajdist.artifacts.weights import read_model
from trajdist.cohort.format import SPLITS
from trajdist.cohort.index import IntArray
from trajdist.cohort.reader import Cohort
from trajdist.config.schema import Config
from trajdist.data.batch import Batch
from trajdist.data.loader import load_scoring_batches
from trajdist.data.windows import RowUsage
from trajdist.distributed import collectives
from trajdist.errors import DivergenceError
from trajdist.metrics.predictions import EvaluationOutput
from trajdist.models.encoders.precomputed import bypass_backbones
from trajdist.objectives.base import AnyObjective
from trajdist.objectives.module import ObjectiveModule
from trajdist.registry import OBJECTIVES
from trajdist.tasks import build_task
from trajdist.utils.progress import ProgressReporter

MAX_EMBEDDING_SAMPLES = 1000


def score_patients(
    weights_path: Path,
    cohort: Cohort,
    patients: IntArray,
    config: Config,
    device: torch.device,
    cache_directory: Path | None = None,
) -> tuple[AnyObjective, EvaluationOutput]:
    """Load a model and run it in fp32 on `patients`, divided among the ranks.

    If `cache_directory` exists, the backbones' features are read from it, and added to it.

    Returns:
        The objective that wraps the model, and the predictions of all ranks.
    """
    model = read_model(weights_path).to(device)
    objective_class = OBJECTIVES[model.spec.objective]
    objective = objective_class(model, build_task(model.spec), config, use_bf16=False)
    scoring_objective = objective
    if cache_directory and collectives.run_on_main_and_broadcast(cache_directory.is_dir):
        caches = open_feature_caches(cache_directory, model, use_bf16=False)
        splits = [SPLITS[index] for index in np.unique(cohort.split_indices[patients])]
        cohort = FeatureCohort(cohort, caches, splits)
        scoring_objective = replace(objective, model=deepcopy(model))  # heat maps need the original
        bypass_backbones(scoring_objective.model)

    def predict_patients(patient_indices: IntArray) -> EvaluationOutput:
        usage = objective.data_requirements.usage
        batches = iterate_batches_with_progress(cohort, config, usage, patient_indices, device)
        return predict_batches(ObjectiveModule(scoring_objective), scoring_objective, batches)

    return objective, objective.predict_split(predict_patients, cohort, patients)


def iterate_batches_with_progress(
    cohort: Cohort, config: Config, usage: RowUsage, patient_indices: IntArray, device: torch.device
) -> Iterator[Batch]:
    """Yield this rank's scoring batches, while the main rank displays the overall progress."""
    completed_count, row_count = 0, len(cohort.get_used_rows(patient_indices))
    with ProgressReporter("image", row_count, is_visible=collectives.is_main_rank()) as progress:
        for batch in load_scoring_batches(cohort, config, usage, patient_indices, device):
            yield batch
            completed_count += batch.global_row_count
            progress.update_progress(completed_count)


def predict_batches(
    objective_module: nn.Module, objective: AnyObjective, batches: Iterable[Batch]
) -> EvaluationOutput:
    """Run the model on this rank's `batches`, and gather the predictions of all ranks.

    Args:
        objective_module: The module that wraps `objective`, possibly in a distributed strategy.
        objective: The objective, which converts the model's outputs to predictions.
        batches: This rank's batches. Every rank must pass the same number of batches.

    Returns:
        The same merged output on every rank, in which each rank contributes at most its share of
        `MAX_EMBEDDING_SAMPLES` embeddings.

    Raises:
        DivergenceError: If a logit is not finite.
    """
    remaining_sample_count = math.ceil(MAX_EMBEDDING_SAMPLES / collectives.get_world_size())
    batch_outputs: list[EvaluationOutput] = []
    with enter_eval_mode(objective_module):
        for batch in batches:
            remaining = batch.iterate_micro_batches()
            first = next(remaining)
            remaining_features = [objective_module(micro_batch)[0] for micro_batch in remaining]
            _, model_outputs = objective_module(first, remaining_features, batch.trajectories)
            output = objective.collect_predictions(model_outputs, batch, remaining_sample_count)
            batch_outputs.append(output)
            remaining_sample_count -= max(
                len(output.snapshot_samples.labels), len(output.trajectory_samples.labels)
            )
    local_output = EvaluationOutput.merge_parts(batch_outputs)
    merged_output = EvaluationOutput.merge_parts(collectives.all_gather_objects(local_output))
    branches = (merged_output.snapshots, merged_output.trajectories)
    if not all(np.isfinite(branch.logits).all() for branch in branches):
        raise DivergenceError(
            "the model's predictions are not finite. Train with a lower train.lr."
        )
    return merged_output


@contextmanager
def enter_eval_mode(objective_module: nn.Module) -> Iterator[None]:
    """Run the block in eval mode without gradients, and then switch to training mode."""
    objective_module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        objective_module.train()
