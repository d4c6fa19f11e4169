"""Benchmarks of start-up: the command line's latency, and a rank's time to its first batch."""

import subprocess
import sys
from collections.abc import Iterator

import numpy as np
from harness import BASE_CONFIG_PATH, TRAJDIST_COMMAND, BenchmarkRound, Measurement, measure_command
from sparse_cohort import write_sparse_cohort

IMAGE_COUNT = 10_000_000
MEAN_VISIT_COUNT = 3.6  # as in ChestX-ray14

# The work of `train` before its first step, except for building the model.
RANK_STARTUP_SCRIPT = """
import re, sys, time
launch_time = time.perf_counter()
import torch
import trajdist.training.train_module  # `train` imports it, and with it timm and Accelerate
from trajdist.config.loading import load_config
from trajdist.data.loader import load_batches
from trajdist.data.mixture import get_training_checksums
from trajdist.data.planner import BatchPlanner
from trajdist.training.setup import open_checked_training_data

def read_memory_gb(field_name):
    status = open("/proc/self/status").read()
    return int(re.search(field_name + r":\\s*(\\d+)", status)[1]) * 1024 / 1e9

start_time = time.perf_counter()
import_memory_gb = read_memory_gb("VmHWM")
config = load_config(None, [f"data.path={sys.argv[1]}", "train.batch_size=128"])
training_data = open_checked_training_data(config)
planner = BatchPlanner(training_data, config, rank=0, world_size=8)
planner.estimate_rank_utilization()
get_training_checksums(training_data.sources)
steps = range(planner.total_steps)
next(load_batches(planner.plan_training_steps, steps, config, torch.device("cpu")))
print(start_time - launch_time, time.perf_counter() - start_time)
print(import_memory_gb, read_memory_gb("VmHWM"), read_memory_gb("RssAnon"))
"""


def measure_cli_latency(benchmark_round: BenchmarkRound) -> Iterator[Measurement]:
    """Time `--help`, and the rejection of a misspelled config key."""
    usage = measure_command(*TRAJDIST_COMMAND, "--help")
    yield Measurement("--help", usage.seconds, " s", maximum=0.5)
    invalid_arguments = ["train", BASE_CONFIG_PATH, "data.path=.", "train.lrr=1"]
    usage = measure_command(*TRAJDIST_COMMAND, *invalid_arguments, should_succeed=False)
    yield Measurement("config error", usage.seconds, " s", maximum=1)


def measure_large_index_startup(benchmark_round: BenchmarkRound) -> Iterator[Measurement]:
    """Measure the time and memory that rank 0 of 8 needs to load its first batch."""
    rng = np.random.default_rng(benchmark_round.seed)
    visit_counts = rng.geometric(1 / MEAN_VISIT_COUNT, int(IMAGE_COUNT / MEAN_VISIT_COUNT))
    cohort_directory = benchmark_round.directory / "large"
    cohort_directory.mkdir()
    write_sparse_cohort(cohort_directory, visit_counts)
    command = [sys.executable, "-c", RANK_STARTUP_SCRIPT, str(cohort_directory)]
    output = subprocess.check_output(command, text=True)
    import_seconds, batch_seconds, import_gb, peak_gb, private_gb = map(float, output.split())
    yield Measurement("importing torch, timm and Accelerate, time", import_seconds, " s")
    yield Measurement("importing torch, timm and Accelerate, memory", import_gb, " GB")
    name = f"first batch of {IMAGE_COUNT:,} images"
    yield Measurement(f"{name}, time after imports", batch_seconds, " s", maximum=5)
    added_gb = peak_gb - import_gb
    yield Measurement(f"{name}, added memory with the mapped index", added_gb, " GB", maximum=1)
    yield Measurement(f"{name}, private memory of the rank", private_gb, " GB")
