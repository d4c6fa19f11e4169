"""Benchmarks of `trajdist train` with ViT-S/16 and ResNet-18 at 224 px, on identical batches."""

import json
import os
import socket
import sys
from collections.abc import Iterator

import torch
from harness import (
    HAS_GPU,
    PRECISION,
    SCRIPT_DIRECTORY,
    BenchmarkRound,
    Measurement,
    TrainingPerformance,
    time_call,
)
from stock_recipe import PATIENTS_PER_STEP

MICRO_BATCH_SIZE = 16
# FLOPs per image of timm's models: 2 per multiply-accumulate, times 3 for forward and backward.
VIT_FLOPS = 6 * 4.6e9
RESNET_FLOPS = 6 * 1.8e9


def time_stock_recipe(benchmark_round: BenchmarkRound) -> TrainingPerformance:
    """Time stock_recipe.py on the round's batches."""
    metrics_path = benchmark_round.directory / "stock.jsonl"
    command = [
        sys.executable,
        SCRIPT_DIRECTORY / "stock_recipe.py",
        benchmark_round.stock_shard_pattern,
        metrics_path,
        f"--precision={PRECISION}",
        f"--workers={benchmark_round.arguments.workers}",
        f"--batch-size={benchmark_round.batch_size}",
    ]
    return benchmark_round.time_training_command(command, metrics_path)


def compare_with_stock_recipe(benchmark_round: BenchmarkRound) -> Iterator[Measurement]:
    """Compare `train` with the stock recipe, and with `train` under each `--also` value."""
    baseline = time_stock_recipe(benchmark_round)
    default = benchmark_round.default_performance
    for name, performance in {"stock recipe": baseline, "train": default}.items():
        yield Measurement(f"{name}, throughput", performance.images_per_s, " images/s")
        yield Measurement(f"{name}, host memory", performance.peak_memory_gb, " GB")
    speedup = default.images_per_s / baseline.images_per_s
    yield Measurement("train, speedup over the stock recipe", speedup, minimum=2)
    if not HAS_GPU:
        memory_ratio = default.peak_memory_gb / baseline.peak_memory_gb
        yield Measurement("train, memory relative to the stock recipe", memory_ratio, maximum=0.6)
    yield Measurement("train, data wait", 100 * default.data_wait_fraction, "%")

    vit_counts, resnet_counts = zip(*_count_backbone_images(benchmark_round), strict=True)
    flops_per_image = VIT_FLOPS + RESNET_FLOPS * sum(resnet_counts) / sum(vit_counts)
    utilization = default.images_per_s * flops_per_image / _measure_peak_flops_per_s()
    yield Measurement("train, timm's FLOP/s relative to a large matmul", 100 * utilization, "%")

    for overrides in benchmark_round.arguments.also:
        variant = benchmark_round.time_trajdist_training(*overrides.split())
        speedup = variant.images_per_s / default.images_per_s
        yield Measurement(f"train with {overrides}, speedup over the default", speedup)


def compare_with_bare_backbones(benchmark_round: BenchmarkRound) -> Iterator[Measurement]:
    """Compare `train` with bare_backbones.py, on the same number of images in each step."""
    image_counts = json.dumps(_count_backbone_images(benchmark_round))
    metrics_path = benchmark_round.directory / "bare.jsonl"
    script_path = SCRIPT_DIRECTORY / "bare_backbones.py"
    command = [sys.executable, script_path, image_counts, metrics_path, PRECISION]
    baseline = benchmark_round.time_training_command(command, metrics_path)
    speedup = benchmark_round.default_performance.images_per_s / baseline.images_per_s
    yield Measurement("train, speedup over the bare backbones", speedup, minimum=1)


def measure_micro_batch_overhead(benchmark_round: BenchmarkRound) -> Iterator[Measurement]:
    """Compare micro-batched training with the same without alignment, and with a single pass.

    The TCN spans micro-batches even without alignment, so only the second ratio is the total cost
    of exact gradients.
    """
    time_training = benchmark_round.time_trajdist_training
    micro_batch_override = f"train.micro_batch={MICRO_BATCH_SIZE}"
    aligned = time_training(micro_batch_override, "align.method=linear")
    unaligned = time_training(micro_batch_override, "align.method=none")
    time_ratio = unaligned.images_per_s / aligned.images_per_s
    yield Measurement("micro-batches, time relative to no alignment", time_ratio, maximum=1.35)
    single_pass = time_training(f"train.micro_batch={16 * PATIENTS_PER_STEP}")
    time_ratio = single_pass.images_per_s / aligned.images_per_s
    yield Measurement("micro-batches, time relative to a single pass", time_ratio, maximum=1.35)


def measure_two_rank_speedup(benchmark_round: BenchmarkRound) -> Iterator[Measurement]:
    """Compare two CPU ranks with one on the same global batches, with one core per rank."""
    if HAS_GPU:
        return
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = ["--master_addr", "127.0.0.1", "--master_port", server.getsockname()[1]]
    cores = [str(core) for core in sorted(os.sched_getaffinity(0))]
    python = ["env", "OMP_NUM_THREADS=1", "GLOO_SOCKET_IFNAME=lo", sys.executable]
    torchrun = [*python, "-m", "torch.distributed.run", "--nproc_per_node", 2, *address]
    time_training = benchmark_round.time_trajdist_training
    one_rank = time_training(launcher=["taskset", "-c", cores[0], *python])
    two_ranks = time_training(launcher=["taskset", "-c", ",".join(cores[:2]), *torchrun])
    speedup = two_ranks.images_per_s / one_rank.images_per_s
    yield Measurement("two ranks, speedup over one", speedup, minimum=1.8)


def _count_backbone_images(benchmark_round: BenchmarkRound) -> list[tuple[int, int]]:
    """Return each step's image counts for the ViT (all) and the ResNet (trajectories only)."""
    image_counts = []
    for patient_rows in benchmark_round.patient_rows_by_step:
        visit_counts = list(map(len, patient_rows))
        trajectory_image_count = sum(count for count in visit_counts if count > 1)
        image_counts.append((sum(visit_counts), trajectory_image_count))
    return image_counts


def _measure_peak_flops_per_s() -> float:
    """Return the FLOP/s of the fastest of nine large matrix multiplications."""
    size, device = (8192, "cuda") if HAS_GPU else (3072, "cpu")
    dtype = torch.bfloat16 if PRECISION == "bf16" else torch.float32
    matrix = torch.randn(size, size, dtype=dtype, device=device)
    seconds = min(time_call(lambda: (matrix @ matrix)[0, 0].item()) for _ in range(9))
    return 2 * size**3 / seconds
