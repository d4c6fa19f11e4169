"""Shared code of the comparisons: each round's data, and the timing of commands and of training."""

import math
import statistics
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
import webdataset as wds
from stock_recipe import PATIENTS_PER_STEP

from trajdist.cohort.reader import Cohort
from trajdist.data.sampler import PatientSampler
from trajdist.distributed.devices import has_native_bf16
from trajdist.ingest.options import PackOptions
from trajdist.ingest.pack import pack_cohort
from trajdist.synthetic.progression import write_synthetic_cohort

SCRIPT_DIRECTORY = Path(__file__).parent
BASE_CONFIG_PATH = SCRIPT_DIRECTORY.parents[1] / "configs/base.yaml"
OFFLINE_OVERRIDES = [
    "snapshot.pretrained=false",
    "temporal.pretrained=false",
    "temporal.batch_norm=frozen",
]
TRAJDIST_COMMAND = [sys.executable, "-m", "trajdist"]
HAS_GPU = torch.cuda.is_available()
PRECISION = "bf16" if has_native_bf16(HAS_GPU) else "fp32"
MAX_STEPS_PER_EPOCH = 50
# The number of patients with 1, 2, ... and 16 or more visits in ChestX-ray14 (NIH Clinical Center).
NIH_VISIT_HISTOGRAM = [
    17503, 4113, 2100, 1330, 938, 787, 608, 494, 387, 320, 281, 235, 165, 181, 121, 1242,
]  # fmt: skip
# A process inherits its parent's peak RSS, so each command runs under this minimal parent.
MEASUREMENT_SCRIPT = """
import os, subprocess, sys, time
start_time = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(status, time.perf_counter() - start_time, usage.ru_maxrss)
"""


class Measurement(NamedTuple):
    """A measured value, with the bounds of its target if it has one."""

    name: str
    value: float
    unit: str = "×"
    minimum: float | None = None
    maximum: float | None = None


class ResourceUsage(NamedTuple):
    """A command's wall time, and the peak host memory of its largest process."""

    seconds: float
    peak_memory_gb: float


class TrainingPerformance(NamedTuple):
    """A training run's throughput and data wait after the warm-up, and its peak host memory."""

    images_per_s: float
    data_wait_fraction: float
    peak_memory_gb: float


class BenchmarkRound:
    """One repetition of the comparisons, which caches the data and results that they share.

    Args:
        directory: The directory for the round's data and runs.
        seed: The seed of the data and of training.
        arguments: The command-line arguments. This class reads `warm_up`, `steps` and `workers`.
        batch_size: The number of patients per step.
    """

    def __init__(
        self, directory: Path, seed: int, arguments: Namespace, batch_size: int = PATIENTS_PER_STEP
    ) -> None:
        self.directory = directory
        self.seed = seed
        self.arguments = arguments
        self.batch_size = batch_size
        self.total_steps = arguments.warm_up + arguments.steps
        self.run_count = 0

    @cached_property
    def cohort(self) -> Cohort:
        """A synthetic cohort with ChestX-ray14's visit counts, and only a train split."""
        patient_count = min(self.total_steps, MAX_STEPS_PER_EPOCH) * self.batch_size
        visit_counts = compute_visit_counts(patient_count)
        manifest_path = write_synthetic_cohort(self.directory, visit_counts, 256, self.seed)
        options = PackOptions(val=0, test=0, seed=self.seed)
        return pack_cohort(manifest_path, self.directory / "cohort", options, 224)

    @cached_property
    def patient_rows_by_step(self) -> list[list[np.ndarray]]:
        """The row indices of each patient in each step."""
        train_patients = self.cohort.get_split_patients("train")
        sampler = PatientSampler(train_patients, self.batch_size, self.seed)
        rows_by_step = []
        for step in range(self.total_steps):
            patients = next(iter(sampler.get_step_patients(step).values()))
            rows_by_step.append(list(map(self.cohort.get_patient_rows, patients[:, None])))
        return rows_by_step

    @cached_property
    def stock_shard_pattern(self) -> str:
        """The brace pattern of the stock recipe's shards, which are written on first access.

        Each worker has one shard, so reading the workers round-robin gives trajdist's batches in
        trajdist's order.
        """
        worker_count = self.arguments.workers
        all_rows = np.arange(len(self.cohort.patient_indices))
        image_names = self.cohort.read_row_metadata(all_rows)["image"]
        image_paths = [self.directory / name for name in image_names]
        prefix = f"{self.directory}/stock-{self.batch_size}"
        for worker_index in range(worker_count):
            with wds.TarWriter(f"{prefix}-{worker_index:02d}.tar") as shard:
                for step in range(worker_index, self.total_steps, worker_count):
                    for rows in self.patient_rows_by_step[step]:
                        images = {f"{row:06d}.png": image_paths[row].read_bytes() for row in rows}
                        label = int(self.cohort.labels[rows[0], 0])
                        shard.write({"__key__": f"{step}-{rows[0]}", "cls": label, **images})
        return f"{prefix}-{{00..{worker_count - 1:02d}}}.tar"

    @cached_property
    def default_performance(self) -> TrainingPerformance:
        """The performance of `trajdist train` without further overrides."""
        return self.time_trajdist_training()

    @property
    def config_overrides(self) -> list[str]:
        """The overrides of the base config that all of the round's runs share."""
        return [
            *OFFLINE_OVERRIDES,
            f"data.path={self.cohort.location}",
            f"seed={self.seed}",
            f"train.steps={self.total_steps}",
            f"train.precision={PRECISION}",
            f"log.every={math.gcd(self.arguments.warm_up, 10)}",
        ]

    def time_trajdist_training(
        self, *overrides: str, launcher: Sequence[object] = (sys.executable,)
    ) -> TrainingPerformance:
        """Time `trajdist train` with `overrides`. `launcher` is the command before `-m`."""
        self.run_count += 1
        run_directory = self.directory / f"run-{self.run_count}"
        command = [*launcher, "-m", "trajdist", "train", BASE_CONFIG_PATH]
        command += [*self.config_overrides, *overrides, f"out={run_directory}"]
        return self.time_training_command(command, run_directory / "metrics.jsonl")

    def time_training_command(
        self, command: Sequence[object], metrics_path: Path
    ) -> TrainingPerformance:
        """Run `command`, and compute its performance after the warm-up from `metrics_path`.

        Each record's `images_per_s` must cover the steps since the previous record.
        """
        usage = measure_command(*command)
        warm_up_steps = self.arguments.warm_up
        log = pd.read_json(metrics_path, lines=True).set_index("step")
        image_counts = pd.Series(
            [sum(map(len, patient_rows)) for patient_rows in self.patient_rows_by_step],
            index=range(1, self.total_steps + 1),
        )
        assert log["n_snapshots"].equals(image_counts[log.index]), (
            f"n_snapshots in {metrics_path} differs from the round's batches"
        )
        cumulative_images = image_counts.cumsum()[log.index]
        seconds = (cumulative_images.diff() / log["images_per_s"])[log.index > warm_up_steps]
        wait_seconds = (log.get("data_wait_fraction", 0) * seconds).sum()
        timed_image_count = cumulative_images.iloc[-1] - cumulative_images[warm_up_steps]
        return TrainingPerformance(
            images_per_s=timed_image_count / seconds.sum(),
            data_wait_fraction=wait_seconds / seconds.sum(),
            peak_memory_gb=usage.peak_memory_gb,
        )


def report_measurements(measurements: list[Measurement]) -> bool:
    """Print one quantity's median and range, and return whether the median meets the target."""
    name, _, unit, minimum, maximum = measurements[0]
    values = [measurement.value for measurement in measurements]
    median = statistics.median(values)
    is_met = (minimum is None or median >= minimum) and (maximum is None or median <= maximum)
    line = f"{name}: {median:.4g}{unit}"
    if len(values) > 1:
        line += f" ({min(values):.4g} to {max(values):.4g})"
    if minimum or maximum:
        target = f"at least {minimum}" if minimum else f"at most {maximum}"
        line += f"; {target}{unit}: {'met' if is_met else 'MISSED'}"
    print(line, flush=True)
    return is_met


def compute_visit_counts(patient_count: int) -> list[int]:
    """Return evenly spaced quantiles of ChestX-ray14's visit counts, one per patient.

    A small random sample would not represent the distribution.
    """
    cumulative_fractions = np.cumsum(NIH_VISIT_HISTOGRAM) / sum(NIH_VISIT_HISTOGRAM)
    quantiles = (np.arange(patient_count) + 0.5) / patient_count
    return (np.searchsorted(cumulative_fractions, quantiles) + 1).tolist()


def measure_command(*command: object, should_succeed: bool = True) -> ResourceUsage:
    """Run `command`, and return its wall time and peak memory.

    Raises:
        SystemExit: If the command's exit status contradicts `should_succeed`.
    """
    wrapped_command = [sys.executable, "-S", "-c", MEASUREMENT_SCRIPT, *map(str, command)]
    result = subprocess.run(wrapped_command, capture_output=True, text=True, check=False)
    status, seconds, peak_memory_kib = map(float, result.stdout.split())
    if (status == 0) != should_succeed:
        outcome = "failed" if should_succeed else "succeeded, but was expected to fail"
        sys.exit(f"the command {outcome}: {command}\n{result.stderr}")
    return ResourceUsage(seconds, peak_memory_kib * 1024 / 1e9)


def time_call(function: Callable[[], object]) -> float:
    """Call `function`, and return its wall time in seconds."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time
