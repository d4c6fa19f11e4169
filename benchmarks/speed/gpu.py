"""Measure the GPU table of docs/performance.md, on one GPU and without network access.

    python benchmarks/speed/gpu.py [COMPARISON ...] [--radiographs DIRECTORY]

Each measurement is printed immediately, and a failed comparison does not stop the others. The exit
status is 1 if any comparison failed or missed its target.
"""

import argparse
import json
import os
import select
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import scoring
import torch
from cropped_cohort import write_cropped_cohort
from harness import (
    BASE_CONFIG_PATH,
    NIH_VISIT_HISTOGRAM,
    OFFLINE_OVERRIDES,
    SCRIPT_DIRECTORY,
    TRAJDIST_COMMAND,
    BenchmarkRound,
    Measurement,
    compute_visit_counts,
    report_measurements,
)
from training import time_stock_recipe

from trajdist.cohort.reader import Cohort
from trajdist.data.sampler import PatientSampler
from trajdist.ingest.options import PackOptions
from trajdist.ingest.pack import pack_cohort
from trajdist.synthetic.progression import write_synthetic_cohort

BATCH_SIZES = (16, 64)  # in patients per step; the keys of the next three constants
MIN_IMAGES_PER_S = {16: 6000, 64: 7000}
MIN_STOCK_SPEEDUP = {16: 4, 64: 2}
STOCK_TIMED_STEPS = {16: 250, 64: 100}
WARM_UP_STEPS = 50
STOCK_WORKER_COUNT = 14
FULL_SPEED_STEP = 20
POLL_SECONDS = 0.01
TIMEOUT_SECONDS = 180  # per process


class GpuBenchmark:
    """The GPU comparisons and their shared data. Call `prepare_inputs` before any comparison.

    Args:
        directory: The directory for data, runs and compile caches.
        arguments: The command-line arguments.

    Attributes:
        train_throughputs: The images/s of `train` by batch size, set by `time_training`.
        bare_processes: The processes of captured_backbones.py by batch size.
    """

    def __init__(self, directory: Path, arguments: argparse.Namespace) -> None:
        self.directory = directory
        self.arguments = arguments
        self.run_count = 0
        self.train_throughputs: dict[int, float] = {}
        self.bare_processes: dict[int, subprocess.Popen[str]] = {}

    def prepare_inputs(self) -> None:
        """Generate the data and compile the baselines concurrently. None of this is timed."""
        comparisons = self.arguments.comparisons
        visit_counts = compute_visit_counts(self.arguments.patients)
        if "bare" in comparisons:
            for batch_size in BATCH_SIZES:
                self._start_bare_process(batch_size, np.array(visit_counts))
        source_directory = self.arguments.radiographs
        if not source_directory:
            source_directory = self.directory / "sources"
            write_synthetic_cohort(source_directory, [1] * 200, 320, seed=0)
        source_paths = sorted(source_directory.rglob("*.png"))
        with ThreadPoolExecutor() as pool:
            if "scoring" in comparisons:
                self.scoring_future = pool.submit(self._prepare_scoring_inputs, source_paths)
            manifest_path = write_cropped_cohort(
                source_paths, self.directory, visit_counts, 256, seed=0
            )
            options = PackOptions(detect_copies=False)  # Crops of one source image overlap.
            cohort_directory = self.directory / "cohort"
            self.cohort: Cohort = pack_cohort(manifest_path, cohort_directory, options, 224)
            self.stock_rounds = {size: self._create_stock_round(size) for size in BATCH_SIZES}
            if "stock" in comparisons:
                for stock_round in self.stock_rounds.values():
                    # This writes the shards. After a failure, the next access retries.
                    pool.submit(getattr, stock_round, "stock_shard_pattern")
        for process in self.bare_processes.values():
            # Each process prints a line when it has finished compiling.
            select.select([process.stdout], [], [], TIMEOUT_SECONDS)

    def time_training(self) -> Iterator[Measurement]:
        """Measure the start-up time, the throughput and the per-epoch overhead of `train`."""
        log = self._run_training(16, "train.epochs=2")
        yield Measurement("launch to full speed", _get_launch_seconds(log), " s", maximum=90)
        yield from self._summarize_throughput(16, log)

        validations = log[log["validation"].notna()]
        first, second = validations[["step", "arrival_seconds"]].itertuples()
        epoch_seconds = second.arrival_seconds - first.arrival_seconds
        yield Measurement("epoch with validation, logging and a checkpoint", epoch_seconds, " s")
        cumulative_seconds = log[log["loss"].notna()].set_index("step")["seconds"].cumsum()
        start_seconds, end_seconds = np.interp(
            [first.step, second.step], cumulative_seconds.index, cumulative_seconds
        )
        ratio = epoch_seconds / (end_seconds - start_seconds)
        yield Measurement("epoch time relative to its training steps", ratio, maximum=1.2)

        launch_seconds = _get_launch_seconds(self._run_training(16, "train.steps=300"))
        yield Measurement("launch with a warm compile cache", launch_seconds, " s", maximum=25)
        yield from self._summarize_throughput(64, self._run_training(64, "train.epochs=1"))

    def time_bare_backbones(self) -> Iterator[Measurement]:
        """Time captured_backbones.py at each batch size, and compare `train` with it."""
        for batch_size, process in self.bare_processes.items():
            output, _ = process.communicate("\n", TIMEOUT_SECONDS)
            images_per_s = float(output.split()[-1])
            yield from self._compare_throughput(batch_size, "bare backbones", images_per_s, 0.9)

    def time_stock_recipe(self) -> Iterator[Measurement]:
        """Time stock_recipe.py at each batch size, and compare `train` with it."""
        for batch_size, speedup in MIN_STOCK_SPEEDUP.items():
            images_per_s = time_stock_recipe(self.stock_rounds[batch_size]).images_per_s
            yield from self._compare_throughput(batch_size, "stock recipe", images_per_s, speedup)

    def time_scoring(self) -> Iterator[Measurement]:
        """Compare `predict` and `evaluate` with timm_inference.py."""
        self.scoring_future.result()
        yield from scoring.time_commands(self.directory / "scoring", min_speedup=3)

    def _compare_throughput(
        self, batch_size: int, baseline_name: str, baseline_images_per_s: float, min_speedup: float
    ) -> Iterator[Measurement]:
        """Yield a baseline's throughput, and the speedup of `train` if that has been measured."""
        prefix = f"{batch_size} patients"
        yield Measurement(f"{prefix}, {baseline_name}", baseline_images_per_s, " images/s")
        if batch_size in self.train_throughputs:
            speedup = self.train_throughputs[batch_size] / baseline_images_per_s
            name = f"{prefix}, speedup of train over the {baseline_name}"
            yield Measurement(name, speedup, minimum=min_speedup)

    def _summarize_throughput(self, batch_size: int, log: pd.DataFrame) -> Iterator[Measurement]:
        """Yield the means of the performance metrics in `log`, and store the throughput."""
        timed_log = log[log["loss"].notna() & (log["step"] > WARM_UP_STEPS)]

        def compute_mean(column: str) -> float:
            """Return the time-weighted mean of `column`, or 0 if it was not logged."""
            if column not in timed_log:
                return 0.0
            return float(np.average(timed_log[column], weights=timed_log["seconds"]))

        images_per_s = compute_mean("images_per_s")
        self.train_throughputs[batch_size] = images_per_s
        prefix = f"{batch_size} patients"
        minimum = MIN_IMAGES_PER_S[batch_size]
        yield Measurement(f"{prefix}, train", images_per_s, " images/s", minimum=minimum)
        wait_percentage = 100 * compute_mean("data_wait_fraction")
        yield Measurement(f"{prefix}, data wait", wait_percentage, "%", maximum=2)
        yield Measurement(f"{prefix}, model FLOP utilisation", 100 * compute_mean("mfu"), "%")
        yield Measurement(f"{prefix}, peak device memory", compute_mean("peak_memory_gb"), " GB")

    def _run_training(self, batch_size: int, duration_override: str) -> pd.DataFrame:
        """Run `train`, and return its metrics.jsonl with two more columns.

        `arrival_seconds` is the time from the launch until a record was written. `seconds` is the
        duration of the steps since the previous training record.

        Raises:
            RuntimeError: If `train` fails or times out.
        """
        self.run_count += 1
        run_directory = self.directory / f"run-{self.run_count}"
        overrides = [
            *OFFLINE_OVERRIDES,
            f"data.path={self.cohort.location}",
            f"train.batch_size={batch_size}",
            duration_override,
            f"out={run_directory}",
        ]
        command = [*TRAJDIST_COMMAND, "train", str(BASE_CONFIG_PATH), *overrides]
        launch_time = time.perf_counter()
        with subprocess.Popen(
            ["timeout", str(TIMEOUT_SECONDS), *command],
            env=self._build_environment("trajdist"),
        ) as process:
            records = [
                record | {"arrival_seconds": time.perf_counter() - launch_time}
                for record in _tail_records(run_directory / "metrics.jsonl", process)
            ]
        if process.returncode:
            raise RuntimeError(f"train exited with status {process.returncode}")

        log = pd.DataFrame(records)
        training_log = log[log["loss"].notna()]
        step_indices = training_log["step"] - 1
        image_counts = self._count_step_images(batch_size, log["step"].max())
        assert (training_log["n_snapshots"] == image_counts[step_indices]).all(), (
            "n_snapshots must equal each step's image count, without padding"
        )
        images_per_record = np.diff(image_counts.cumsum()[step_indices], prepend=0)
        return log.assign(seconds=images_per_record / training_log["images_per_s"])

    def _count_step_images(self, batch_size: int, step_count: int) -> np.ndarray:
        """Return the number of images in each of a run's first `step_count` steps."""
        sampler = PatientSampler(self.cohort.get_split_patients("train"), batch_size, seed=0)
        image_counts = []
        for step in range(step_count):
            (patients,) = sampler.get_step_patients(step).values()
            image_counts.append(len(self.cohort.get_patient_rows(patients)))
        return np.array(image_counts)

    def _start_bare_process(self, batch_size: int, visit_counts: np.ndarray) -> None:
        """Start captured_backbones.py with the mean image counts of `batch_size` patients."""
        vit_image_count = round(batch_size * visit_counts.mean())
        resnet_image_count = round(batch_size * (visit_counts * (visit_counts > 1)).mean())
        script_path = SCRIPT_DIRECTORY / "captured_backbones.py"
        self.bare_processes[batch_size] = subprocess.Popen(
            [sys.executable, script_path, str(vit_image_count), str(resnet_image_count)],
            env=self._build_environment("bare"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def _create_stock_round(self, batch_size: int) -> BenchmarkRound:
        """Return a round that times the stock recipe on this benchmark's cohort."""
        arguments = argparse.Namespace(
            warm_up=WARM_UP_STEPS, steps=STOCK_TIMED_STEPS[batch_size], workers=STOCK_WORKER_COUNT
        )
        stock_round = BenchmarkRound(self.directory, 0, arguments, batch_size)
        stock_round.cohort = self.cohort
        return stock_round

    def _prepare_scoring_inputs(self, source_paths: list[Path]) -> None:
        """Write the images, the cohort and the model for `time_scoring`."""
        write_cohort = partial(write_cropped_cohort, source_paths)
        scoring.prepare_inputs(self.directory / "scoring", self.arguments.images, 1, write_cohort)

    def _build_environment(self, cache_name: str) -> dict[str, str]:
        """Return the environment of a subprocess, with the compile caches named `cache_name`."""
        cache_directory = self.directory / f"cache-{cache_name}"
        return os.environ | {
            "TORCHINDUCTOR_CACHE_DIR": str(cache_directory),
            "TRITON_CACHE_DIR": str(cache_directory / "triton"),
        }


COMPARISONS: dict[str, Callable[[GpuBenchmark], Iterator[Measurement]]] = {
    "train": GpuBenchmark.time_training,
    "bare": GpuBenchmark.time_bare_backbones,
    "stock": GpuBenchmark.time_stock_recipe,
    "scoring": GpuBenchmark.time_scoring,
}


def _tail_records(path: Path, process: subprocess.Popen[bytes]) -> Iterator[dict[str, Any]]:
    """Yield each JSON line as soon as `process` has written it to `path`, until `process` exits."""
    while process.poll() is None and not path.exists():
        time.sleep(POLL_SECONDS)
    line = ""
    with path.open() as file:
        while (fragment := file.readline()) or process.poll() is None:
            line += fragment
            if line.endswith("\n"):
                yield json.loads(line)
                line = ""
            else:
                time.sleep(POLL_SECONDS)


def _get_launch_seconds(log: pd.DataFrame) -> float:
    """Return the time from the launch to the first record at or after `FULL_SPEED_STEP`."""
    return float(log[log["step"] >= FULL_SPEED_STEP]["arrival_seconds"].iloc[0])


def parse_arguments() -> argparse.Namespace:
    """Parse the command line. Exit if a comparison is unknown or there is no GPU."""
    parser = argparse.ArgumentParser(description=__doc__)
    names = ", ".join(COMPARISONS)
    parser.add_argument("comparisons", nargs="*", metavar="COMPARISON", help=names)
    parser.add_argument(
        "--radiographs", type=Path, help="directory of PNGs to crop (default: synthetic images)"
    )
    parser.add_argument(
        "--patients", type=int, default=sum(NIH_VISIT_HISTOGRAM), help="patients in the cohort"
    )
    parser.add_argument("--images", type=int, default=1500, help="images to score")
    arguments = parser.parse_args()
    arguments.comparisons = arguments.comparisons or list(COMPARISONS)
    if unknown_names := set(arguments.comparisons) - set(COMPARISONS):
        parser.error(f"unknown comparison {min(unknown_names)}. Choose from {names}")
    if not torch.cuda.is_available():
        parser.error("no CUDA device is available. On a CPU, run `python benchmarks/speed`")
    return arguments


def main() -> None:
    """Run the selected comparisons, and report each measurement."""
    arguments = parse_arguments()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    start_time = time.perf_counter()
    targets_met = []
    with TemporaryDirectory() as directory:
        benchmark = GpuBenchmark(Path(directory), arguments)
        benchmark.prepare_inputs()
        for name in arguments.comparisons:
            print(f"{name}, after {time.perf_counter() - start_time:.0f} s", flush=True)
            try:
                measurements = COMPARISONS[name](benchmark)
                targets_met += [report_measurements([measurement]) for measurement in measurements]
            except (Exception, SystemExit):
                traceback.print_exc()
                targets_met.append(False)
    elapsed_seconds = time.perf_counter() - start_time
    print(f"{targets_met.count(False)} missed or failed, in {elapsed_seconds:.0f} s")
    sys.exit(not all(targets_met))


if __name__ == "__main__":
    main()
