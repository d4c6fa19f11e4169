"""Benchmarks of many simulated ranks, from the planner's output and the gradient's size."""

from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
from harness import (
    BASE_CONFIG_PATH,
    HAS_GPU,
    OFFLINE_OVERRIDES,
    BenchmarkRound,
    Measurement,
    compute_visit_counts,
    time_call,
)
from sparse_cohort import write_sparse_cohort
from stock_recipe import PATIENTS_PER_STEP

from trajdist.cohort.reader import Cohort
from trajdist.config.loading import load_config
from trajdist.data.planner import BatchPlan, BatchPlanner
from trajdist.training.initialization import build_initial_model
from trajdist.training.setup import resolve_training_data

PATIENT_COUNT = 250_000
STEP_COUNT = 10

# The projection's assumptions. With a GPU, the measured throughput replaces the assumed ones.
ASSUMED_IMAGES_PER_S = [1500, 5000]
GPUS_PER_NODE = 8
INTRA_NODE_RING_BYTES_PER_S = 300e9
INTER_NODE_RING_BYTES_PER_S = 40e9
PLANNING_WORKER_COUNT = 2


def measure_load_imbalance(benchmark_round: BenchmarkRound) -> Iterator[Measurement]:
    """Measure the busiest rank's image count relative to the mean, for several world sizes."""
    for world_size in (8, 64, 512, 1024):
        ratio = 1 / _build_planner(benchmark_round, world_size).estimate_rank_utilization()
        yield Measurement(f"{world_size} ranks, maximum load over mean load", ratio, maximum=1.05)


def project_scaling_efficiency(benchmark_round: BenchmarkRound) -> Iterator[Measurement]:
    """Project the efficiency with 16 patients per GPU, if communication overlaps no computation."""
    config = load_config(BASE_CONFIG_PATH, benchmark_round.config_overrides)
    training_data = resolve_training_data(config, [benchmark_round.cohort])
    parameters = build_initial_model(config, training_data).parameters()
    gradient_bytes = sum(parameter.nbytes for parameter in parameters)
    yield Measurement("gradient size", gradient_bytes / 1e6, " MB")

    for world_size in (8, 64, 512):
        planner = _build_planner(benchmark_round, world_size)
        plans: list[BatchPlan] = []
        collect_plans = partial(plans.extend, planner.plan_training_steps(range(STEP_COUNT)))
        planning_seconds = time_call(collect_plans) / STEP_COUNT
        yield Measurement(f"{world_size} ranks, planning per step", 1000 * planning_seconds, " ms")

        row_counts = np.array([plan.rank_row_counts for plan in plans])  # [steps, ranks]
        is_single_node = world_size <= GPUS_PER_NODE
        bandwidth = INTRA_NODE_RING_BYTES_PER_S if is_single_node else INTER_NODE_RING_BYTES_PER_S
        all_reduce_seconds = 2 * (world_size - 1) / world_size * gradient_bytes / bandwidth
        throughputs = (
            [benchmark_round.default_performance.images_per_s] if HAS_GPU else ASSUMED_IMAGES_PER_S
        )
        for images_per_s in throughputs:
            compute_seconds = row_counts.max(axis=1).mean() / images_per_s
            step_seconds = max(
                compute_seconds + all_reduce_seconds, planning_seconds / PLANNING_WORKER_COUNT
            )
            efficiency = 100 * row_counts.mean() / images_per_s / step_seconds
            basis = "at the measured throughput" if HAS_GPU else f"assuming {images_per_s} images/s"
            name = f"PROJECTED efficiency of {world_size} GPUs, {basis}"
            yield Measurement(name, efficiency, "%")


def _build_planner(benchmark_round: BenchmarkRound, world_size: int) -> BatchPlanner:
    """Return the planner of rank 0, with `PATIENTS_PER_STEP` patients per rank."""
    cohort = _create_cohort(benchmark_round.directory / "sparse")
    overrides = [
        *OFFLINE_OVERRIDES,
        f"data.path={cohort.location}",
        f"seed={benchmark_round.seed}",
        f"train.batch_size={PATIENTS_PER_STEP * world_size}",
    ]
    config = load_config(BASE_CONFIG_PATH, overrides)
    training_data = resolve_training_data(config, [cohort])
    return BatchPlanner(training_data, config, rank=0, world_size=world_size)


@cache
def _create_cohort(directory: Path) -> Cohort:
    """Write and open a sparse cohort of `PATIENT_COUNT` patients, once per `directory`."""
    directory.mkdir()
    visit_counts = np.random.default_rng(0).permutation(compute_visit_counts(PATIENT_COUNT))
    write_sparse_cohort(directory, visit_counts)
    return Cohort(directory)
