"""A user's script for torchrun, which alternates training and evaluation with two strategies."""

import gc
import json
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path

import torch

import trajdist


def get_group_timeout_minutes():
    backend = torch.distributed.group.WORLD._get_backend(torch.device("cpu"))
    return backend.options._timeout.total_seconds() / 60


def main(config_path, overrides_json):
    gc.disable()  # collections would slow down the imports of PyTorch and DeepSpeed
    rank = int(os.environ["RANK"])
    results = []
    for strategy, timeout_minutes in [("zero2", 3), ("ddp", 4)]:
        overrides = {"out": strategy, "train.timeout_minutes": timeout_minutes}
        if strategy != "ddp":  # the default must not be affected by the earlier run
            overrides["train.strategy"] = strategy
        log_path = Path(os.devnull if rank else f"{strategy}.log")
        with log_path.open("w") as log_file, redirect_stdout(log_file):
            run = trajdist.train(config_path, json.loads(overrides_json) | overrides)
        result = {"strategy": strategy, "timeout_minutes": get_group_timeout_minutes()}
        result["metrics"] = trajdist.evaluate(run, report=False).metrics["all"]
        results.append(result)
    Path(f"rank{rank}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
