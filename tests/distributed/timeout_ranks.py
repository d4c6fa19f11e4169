"""Runs the scenarios of test_timeouts.py on two ranks, which are forked to import torch once."""

import json
import multiprocessing
import os
import sys
import time
from pathlib import Path
from unittest.mock import patch

import torch
from accelerate.state import AcceleratorState

from trajdist.config.schema import TrainConfig
from trajdist.distributed import collectives, runtime, zero


def get_timeout_seconds(group):
    return group._get_backend(torch.device("cpu")).options._timeout.total_seconds()


def collect_zero_timeouts(timeout_minutes):
    with patch.dict(os.environ):  # Accelerate records its strategy there
        zero_runtime = runtime.initialize_runtime(
            TrainConfig(strategy="zero2", timeout_minutes=timeout_minutes)
        )
    model = torch.nn.Linear(4, 4)
    engine, _ = zero_runtime.accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    zero_runtime.accelerator.backward(engine(torch.ones(1, 4)).sum())
    groups = torch.distributed.distributed_c10d._world.pg_map
    return {
        "gradient_group": get_timeout_seconds(engine.optimizer.dp_process_group),
        "all_groups": [get_timeout_seconds(group) for group in groups],
    }


def record_scoring_barriers(marker_path):
    """Return, for each barrier that this rank enters, whether rank 0 had finished by then."""
    observations, barrier = [], collectives.barrier

    def record_barrier():
        observations.append(marker_path.exists())
        barrier()

    AcceleratorState._reset_state(reset_partial_state=True)
    with patch.object(collectives, "barrier", record_barrier), runtime.open_runtime():
        barrier()
        if collectives.is_main_rank():
            time.sleep(0.5)  # simulates the bootstrap
            marker_path.touch()
    return observations


def run_rank(rank, output_directory, timeout_minutes):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    results = {
        "zero_timeouts": collect_zero_timeouts(timeout_minutes),
        "scoring_barriers": record_scoring_barriers(output_directory / "main-finished"),
    }
    (output_directory / f"rank{rank}.json").write_text(json.dumps(results))


def main(output_directory, timeout_minutes):
    zero._import_deepspeed()
    context = multiprocessing.get_context("fork")
    arguments = Path(output_directory), float(timeout_minutes)
    processes = [context.Process(target=run_rank, args=(rank, *arguments)) for rank in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.stdout.flush()
    os._exit(any(process.exitcode for process in processes))  # unloading torch takes a second


if __name__ == "__main__":
    main(*sys.argv[1:])
