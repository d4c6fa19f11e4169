"""`train --test`: a short trial on one device, which estimates a run's time and memory."""

import math
import resource
import sys
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from trajdist.artifacts.run_directory import RunDirectory
from trajdist.config.schema import Config
from trajdist.distributed import collectives
from trajdist.distributed.runtime import Runtime
from trajdist.errors import TrajdistError
from trajdist.training.setup import open_checked_training_data
from trajdist.training.train_module import TrainModule
from trajdist.training.trainer import Trainer
from trajdist.utils.logging import get_logger
from trajdist.utils.progress import format_duration

logger = get_logger(__name__)

TYPICAL_STEP_COUNT = 2
MAX_SAMPLED_STEPS = 1000
MAX_VALIDATION_PATIENTS = 64


@dataclass(frozen=True)
class DryRunResult:
    """The resources that the full run is expected to need on this device."""

    estimated_seconds: float
    peak_memory_bytes: int


def execute_dry_run(config: Config, runtime: Runtime) -> DryRunResult:
    """Estimate the run's duration and peak memory from a trial, and log the estimates.

    The trial times sample steps, one validation and one checkpoint. It writes to a temporary
    directory in `config.out` or its nearest existing parent, and then deletes that directory.

    Raises:
        TrajdistError: If there are several ranks, or for any error that training would raise.
    """
    if collectives.get_world_size() > 1:
        raise TrajdistError("--test runs on one device. Start it without a launcher.")
    train_module = TrainModule(config, open_checked_training_data(config), runtime)
    logger.info(f"Testing on one device ({runtime}).")
    logger.info(f"Execution: {train_module.execution_plan}.")
    if not config.train.micro_batch and train_module.planner.micro_batch_size:
        logger.info(f"  up to {train_module.planner.micro_batch_size} images fit in one pass")
    # A directory near `config.out` tests the same disk, and keeps patient data on that disk.
    parent_directory = next(path for path in [config.out, *config.out.parents] if path.is_dir())
    with (
        train_module.translate_errors(),
        TemporaryDirectory(prefix=".trajdist-test-", dir=parent_directory) as temporary_directory,
        closing(Trainer(train_module, RunDirectory(Path(temporary_directory)))) as trainer,
    ):
        seconds = _estimate_training_seconds(train_module)
        seconds += _estimate_validation_seconds(trainer)
        seconds += _estimate_checkpoint_seconds(trainer, seconds)
    peak_bytes = _get_peak_memory_bytes(runtime.device)
    duration = format_duration(seconds)
    logger.info(f"Peak memory: {peak_bytes / 1e9:.2f} GB on the {runtime.device.type}")
    logger.info(f"Estimated time for {train_module.total_steps} steps on this device: {duration}")
    logger.info("The test passed, and its temporary files were removed.")
    return DryRunResult(seconds, peak_bytes)


def _estimate_training_seconds(train_module: TrainModule) -> float:
    """Time sample training steps, and extrapolate to the whole run by the number of images.

    Of the first `MAX_SAMPLED_STEPS` steps, the smallest warms up and allocates the optimizer state.
    The largest, which sets the peak memory, and the first `TYPICAL_STEP_COUNT` are timed. All of
    these update the weights.
    """
    sampled_steps = range(min(train_module.total_steps, MAX_SAMPLED_STEPS))
    plans = train_module.planner.plan_training_steps(sampled_steps)
    image_counts = np.array([plan.rank_row_counts.sum() for plan in plans])
    timed_steps = [int(image_counts.argmax()), *sampled_steps[:TYPICAL_STEP_COUNT]]
    warmup_steps = [int(image_counts.argmin())]
    if train_module.device.type == "cuda" or train_module.execution_plan.uses_compilation:
        warmup_steps += timed_steps  # the first step with each new shape is slow
    end_times = []
    for batch in train_module.load_training_batches(warmup_steps + timed_steps):
        loss = float(train_module.step(batch)["loss"])
        train_module.check_steps_finite()
        end_times.append(time.perf_counter())
        logger.info(f"  step with {batch.global_row_count} images: loss {loss:.3f}")
    timed_seconds = end_times[-1] - end_times[len(warmup_steps) - 1]
    images_per_second = image_counts[timed_steps].sum() / timed_seconds
    logger.info(f"Speed: {images_per_second:.1f} images/s")
    return float(image_counts.mean() * train_module.total_steps / images_per_second)


def _estimate_validation_seconds(trainer: Trainer) -> float:
    """Time one validation, and extrapolate to all of the run's validations. Return 0 if none.

    It truncates the validator's `patient_indices` to `MAX_VALIDATION_PATIENTS`, permanently.
    """
    validator = trainer.validator
    all_patients = validator.patient_indices
    if len(all_patients) == 0:
        logger.info("  no validation: the cohort has no val split, or no labels")
        return 0
    validator.patient_indices = sampled_patients = all_patients[:MAX_VALIDATION_PATIENTS]
    seconds = _measure_seconds(trainer.run_validation)
    logger.info(f"  validation of {len(sampled_patients)} patients: {seconds:.1f} s")
    if len(sampled_patients) < len(all_patients):  # only the prediction time grows with the split
        cohort = validator.train_module.cohort
        sampled_row_count = len(cohort.get_patient_rows(sampled_patients))
        sampled_fraction = sampled_row_count / len(cohort.get_patient_rows(all_patients))
        predict_patients = partial(
            validator.predict_patients, sampled_patients, trainer.stop_training
        )
        prediction_seconds = _measure_seconds(predict_patients)
        seconds += prediction_seconds * (1 / sampled_fraction - 1)
    return seconds * math.ceil(validator.train_module.total_steps / validator.interval_steps)


def _estimate_checkpoint_seconds(trainer: Trainer, run_seconds: float) -> float:
    """Time one checkpoint, and return the total time for which checkpoints would block the run.

    `run_seconds` is the run's estimated duration, to which `checkpoint.minutes` applies.
    """
    seconds = _measure_seconds(trainer.save_checkpoint)
    background_seconds = _measure_seconds(trainer.wait_for_checkpoint)
    logger.info(f"  checkpoint: {seconds:.1f} s, and {background_seconds:.1f} s in the background")
    config, total_steps = trainer.config.checkpoint, trainer.train_module.total_steps
    return seconds * math.ceil(max(total_steps / config.every, run_seconds / 60 / config.minutes))


def _measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def _get_peak_memory_bytes(device: torch.device) -> int:
    """Return the peak reserved memory of a GPU, or else this process's peak resident set size."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes
