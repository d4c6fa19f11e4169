"""Benchmarks of the complete `predict` and `evaluate` commands, and of bootstrap intervals."""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from harness import (
    BASE_CONFIG_PATH,
    OFFLINE_OVERRIDES,
    SCRIPT_DIRECTORY,
    TRAJDIST_COMMAND,
    BenchmarkRound,
    Measurement,
    ResourceUsage,
    compute_visit_counts,
    measure_command,
    time_call,
)
from PIL import Image

from trajdist.cohort.target import TargetSpec
from trajdist.metrics.bootstrap import compute_bootstrap_estimates
from trajdist.synthetic.progression import write_synthetic_cohort
from trajdist.tasks.classification import BinaryTask

SOURCE_IMAGE_SIZE = 1024  # as in ChestX-ray14
PREDICTION_COUNT = 100_000


def compare_with_timm_inference(benchmark_round: BenchmarkRound) -> Iterator[Measurement]:
    """Compare `predict` and `evaluate` with timm_inference.py, on synthetic images."""
    directory = benchmark_round.directory / "scoring"
    image_count = benchmark_round.arguments.images
    pack_usage = prepare_inputs(
        directory, image_count, benchmark_round.seed, _write_enlarged_cohort
    )
    yield from time_commands(directory, min_speedup=2, pack_seconds=pack_usage.seconds)


def prepare_inputs(
    directory: Path,
    image_count: int,
    seed: int,
    write_cohort: Callable[[Path, list[int], int, int], Path],
) -> ResourceUsage:
    """Write images, their packed cohort and a model, and return the resource usage of `pack`.

    Args:
        directory: The output directory.
        image_count: The number of images in the manifest.
        seed: The seed of the patient order and of the images.
        write_cohort: Takes a directory, visit counts, an image size and a seed. Writes the images
            and their manifest, and returns the manifest's path.
    """
    visit_counts = np.random.default_rng(seed).permutation(compute_visit_counts(image_count))
    patient_count = np.searchsorted(visit_counts.cumsum(), image_count) + 1
    visit_counts = visit_counts[:patient_count]
    manifest_path = write_cohort(directory, visit_counts.tolist(), SOURCE_IMAGE_SIZE, seed)
    pd.read_csv(manifest_path)[:image_count].to_csv(manifest_path, index=False)
    cohort_directory = directory / "cohort"
    pack_options = ["--out", cohort_directory, "--val", 0, "--test", 0]
    pack_usage = measure_command(*TRAJDIST_COMMAND, "pack", manifest_path, *pack_options)
    overrides = [
        *OFFLINE_OVERRIDES,
        "train.steps=1",
        "train.batch_size=2",
        "train.cuda_graphs=false",
        f"data.path={cohort_directory}",
        f"out={directory / 'model'}",
    ]
    measure_command(*TRAJDIST_COMMAND, "train", BASE_CONFIG_PATH, *overrides)
    return pack_usage


def time_commands(
    directory: Path, min_speedup: float, pack_seconds: float | None = None
) -> Iterator[Measurement]:
    """Time `predict`, `evaluate` and their baselines, all in fp32 and including start-up.

    Args:
        directory: The output directory of `prepare_inputs`.
        min_speedup: The target for each command's speedup over its baseline.
        pack_seconds: The time of `pack`, to also report the speedup of `pack` plus `evaluate`.
    """
    manifest_path = directory / "manifest.csv"
    run_directory = directory / "model"
    script_path = SCRIPT_DIRECTORY / "timm_inference.py"
    baseline_command = [sys.executable, script_path, manifest_path, directory / "baseline.csv"]

    baseline_seconds = measure_command(*baseline_command).seconds
    arguments = ["predict", run_directory, manifest_path, "--out", directory / "predictions.csv"]
    seconds = measure_command(*TRAJDIST_COMMAND, *arguments).seconds
    yield Measurement("predict, time", seconds, " s")
    speedup = baseline_seconds / seconds
    yield Measurement("predict, speedup over a plain timm loop", speedup, minimum=min_speedup)

    baseline_seconds = measure_command(*baseline_command, "--histories").seconds
    arguments = ["evaluate", run_directory, "--split", "train"]
    seconds = measure_command(*TRAJDIST_COMMAND, *arguments).seconds
    yield Measurement("evaluate with its report, time", seconds, " s")
    speedup = baseline_seconds / seconds
    yield Measurement("evaluate, speedup over a plain timm loop", speedup, minimum=min_speedup)
    if pack_seconds:
        speedup = baseline_seconds / (seconds + pack_seconds)
        yield Measurement("pack and evaluate, speedup over a plain timm loop", speedup)


def measure_bootstrap_intervals(benchmark_round: BenchmarkRound) -> Iterator[Measurement]:
    """Time the confidence intervals of all of a binary task's metrics."""
    rng = np.random.default_rng(benchmark_round.seed)
    task = BinaryTask(TargetSpec("binary", ["0", "1"]))
    labels = rng.integers(2, size=(PREDICTION_COUNT, 1)).astype(np.float32)
    outputs = task.compute_calibrated_outputs(rng.normal(labels * [0, 1]))
    patients = rng.integers(PREDICTION_COUNT // 3, size=PREDICTION_COUNT)
    seconds = time_call(
        lambda: compute_bootstrap_estimates(task.build_metric_functions(labels, outputs), patients)
    )
    yield Measurement(f"intervals of {PREDICTION_COUNT:,} predictions", seconds, " s", maximum=10)


def _write_enlarged_cohort(
    directory: Path, visit_counts: list[int], image_size: int, seed: int
) -> Path:
    """Write 256 px synthetic images upscaled to `image_size`, and return their manifest's path."""
    manifest_path = write_synthetic_cohort(directory, visit_counts, 256, 1000 + seed)
    for image_name in pd.read_csv(manifest_path)["image"]:
        image_path = directory / image_name
        Image.open(image_path).resize((image_size, image_size)).save(image_path, compress_level=1)
    return manifest_path
