"""Measure the CPU time and the peak memory of `train` and `evaluate` on large visits.

    python benchmarks/visit_scaling.py [DIRECTORY]

Each cohort has one slide per patient, with 1,000 or 10,000 tiles, as images or as feature vectors.
Every command runs in its own process on one thread, and its time excludes the imports. The cohorts
take 1.5 GB. They are kept in DIRECTORY, if it is given, and reused by the next run.
"""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import torch

from trajdist.artifacts.run_directory import RunDirectory
from trajdist.config.loading import load_config
from trajdist.distributed.runtime import open_runtime
from trajdist.evaluation.evaluate import evaluate_runs
from trajdist.evaluation.setup import EvaluationOptions
from trajdist.imaging.preprocessing import Preprocessing
from trajdist.ingest.options import PackOptions
from trajdist.ingest.pack import pack_cohort
from trajdist.synthetic.bags import write_feature_bags, write_tile_bags
from trajdist.training.train import run_training

SMOKE_CONFIG_PATH = Path(__file__).parents[1] / "configs/smoke.yaml"
TILE_COUNTS = [1_000, 10_000]
SLIDE_COUNTS = {"tiles": 2, "features": 16}
SOURCE_SIZE, STORED_SIZE = 32, 224
FEATURE_WIDTH = 512
SETTINGS = {"snapshot.unit": "visit", "train.steps": 20}


def pack_slides(cohort_directory: Path, input_type: str, tile_count: int) -> None:
    """Write synthetic slides, and pack all of them into the train split."""
    slide_count, has_features = SLIDE_COUNTS[input_type], input_type == "features"
    with TemporaryDirectory() as directory:
        if has_features:
            manifest = write_feature_bags(
                Path(directory), slide_count, tile_count, FEATURE_WIDTH, 0
            )
        else:
            manifest = write_tile_bags(Path(directory), slide_count, tile_count, SOURCE_SIZE, 0)
        preprocessing = Preprocessing(features=has_features)
        options = PackOptions(val=0, test=0, detect_copies=False, preprocessing=preprocessing)
        pack_cohort(manifest, cohort_directory, options, STORED_SIZE)


def measure_command(command: str, cohort_directory: Path, run_directory: Path) -> dict[str, float]:
    """Run "train" or "evaluate", and return its CPU time and this process's peak memory."""
    torch.set_num_threads(1)
    locations = {"data.path": cohort_directory, "out": run_directory}
    config = load_config(SMOKE_CONFIG_PATH, SETTINGS | locations)
    with open_runtime(config.train) as runtime:
        start_time = time.process_time()
        if command == "train":
            run_training(config, runtime)
        else:
            runs, options = [RunDirectory(run_directory)], EvaluationOptions("train")
            evaluate_runs(runs, runtime.device, options, should_write_report=False)
        seconds = time.process_time() - start_time
    peak_kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"cpu_seconds": seconds, "peak_memory_mb": peak_kilobytes * 1024 / 1e6}


def main(cohorts_directory: str | None = None) -> None:
    """Print the measurements for each type of input, visit size and command."""
    rows = []
    with (
        TemporaryDirectory() as directory,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        for input_type, tile_count in product(SLIDE_COUNTS, TILE_COUNTS):
            name = f"{input_type}-{tile_count}"
            cohort_directory = Path(cohorts_directory or directory, name)
            if not cohort_directory.exists():
                pool.submit(pack_slides, cohort_directory, input_type, tile_count).result()
            for command in ("train", "evaluate"):
                arguments = command, cohort_directory, Path(directory, f"run-{name}")
                row = {"input": input_type, "tiles": tile_count, "command": command}
                rows.append(row | pool.submit(measure_command, *arguments).result())
    print(pd.DataFrame(rows).round(1).to_string(index=False))


if __name__ == "__main__":
    main(*sys.argv[1:])
