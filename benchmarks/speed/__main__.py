"""Run the comparisons of docs/performance.md on generated data, without downloading anything.

    python benchmarks/speed [COMPARISON ...] [--rounds 3] [--also "key=value ..."]

The exit status is 1 if a target is missed. These targets are for a CPU. gpu.py has the GPU targets.
"""

import argparse
import sys
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import loading
import packing
import report
import scaling
import scoring
import simulated_ranks
import startup
import torch
import training
from harness import HAS_GPU, PRECISION, BenchmarkRound, report_measurements

COMPARISONS = {
    "stock": training.compare_with_stock_recipe,
    "bare": training.compare_with_bare_backbones,
    "micro-batches": training.measure_micro_batch_overhead,
    "two-ranks": training.measure_two_rank_speedup,
    "balance": simulated_ranks.measure_load_imbalance,
    "projection": simulated_ranks.project_scaling_efficiency,
    "loader": loading.compare_with_webdataset,
    "scoring": scoring.compare_with_timm_inference,
    "intervals": scoring.measure_bootstrap_intervals,
    "report": report.measure_large_report,
    "start": startup.measure_cli_latency,
    "large-index": startup.measure_large_index_startup,
    "pack": packing.compare_with_baseline_script,
    "pack-crops": packing.compare_crops_with_baseline_script,
    "pack-bags": packing.measure_bag_scaling,
    "more-data": scaling.measure_data_scaling,
    "larger-model": scaling.measure_model_scaling,
}


def parse_arguments() -> argparse.Namespace:
    """Parse the command line, and reject unknown comparisons."""
    parser = argparse.ArgumentParser("benchmarks/speed", description=__doc__)
    names = ", ".join(COMPARISONS)
    parser.add_argument("comparisons", nargs="*", metavar="COMPARISON", help=names)
    parser.add_argument("--rounds", type=int, default=3, help="repetitions, each with new data")
    # On a CPU, heap growth slows the first steps, and affects trajdist and the baselines unequally.
    parser.add_argument("--warm-up", type=int, default=200 if HAS_GPU else 6, help="untimed steps")
    parser.add_argument("--steps", type=int, default=400 if HAS_GPU else 6, help="timed steps")
    parser.add_argument(
        "--workers", type=int, default=12 if HAS_GPU else 1, help="stock recipe's loader workers"
    )
    parser.add_argument("--images", type=int, default=1000, help="images to score and to pack")
    parser.add_argument(
        "--also", action="append", default=[], help="config overrides that `stock` also times"
    )
    arguments = parser.parse_args()
    if unknown_names := set(arguments.comparisons) - set(COMPARISONS):
        parser.error(f"unknown comparison {min(unknown_names)}. Choose from {names}")
    return arguments


def main() -> None:
    """Run the selected comparisons in every round, and report each measurement's median."""
    arguments = parse_arguments()
    device = torch.cuda.get_device_name() if HAS_GPU else f"{torch.get_num_threads()} CPU threads"
    print(f"{device}, training in {PRECISION}, torch {torch.__version__}", flush=True)
    measurements_by_name = defaultdict(list)
    for seed in range(arguments.rounds):
        print(f"Round {seed + 1}", flush=True)
        with TemporaryDirectory() as directory:
            benchmark_round = BenchmarkRound(Path(directory), seed, arguments)
            for comparison_name in arguments.comparisons or COMPARISONS:
                for measurement in COMPARISONS[comparison_name](benchmark_round):
                    formatted_value = f"{measurement.value:.3g}{measurement.unit}"
                    print(f"  {measurement.name}: {formatted_value}", flush=True)
                    measurements_by_name[measurement.name].append(measurement)
    print("Medians and ranges")
    targets_met = list(map(report_measurements, measurements_by_name.values()))
    sys.exit(not all(targets_met))


if __name__ == "__main__":
    main()
