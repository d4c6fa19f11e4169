"""Measure the speed and peak memory of full fine-tuning, frozen blocks and LoRA.

    python benchmarks/fine_tuning.py [KEY=VALUE ...]

Each method trains a randomly initialized ViT-S/16 at 224 px in a process of its own, on the same
batch in one pass. The arguments override the config, as `train.batch_size=64` does for a GPU.
Peak memory is what PyTorch allocated on a GPU, or else the resident memory of the process.
"""

import re
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from trajdist.config.loading import load_config
from trajdist.config.schema import Config
from trajdist.ingest.options import PackOptions
from trajdist.ingest.pack import pack_cohort
from trajdist.synthetic.progression import write_synthetic_cohort

VISIT_COUNT = 4
WARM_UP_STEPS = 1
MIN_TIMED_STEPS = 3
MIN_TIMED_SECONDS = 10
COMMON_OVERRIDES = [
    "snapshot.pretrained=false",
    "temporal.backbone=shared",
    "data.workers=0",
    "train.batch_size=4",
    "train.micro_batch=100000",
    "train.steps=100000",
    "train.compile=false",
    "train.cuda_graphs=false",
]
OVERRIDES_BY_METHOD = {
    "full fine-tuning": [],
    "8 frozen blocks": ["snapshot.frozen_blocks=8"],
    "LoRA": ["snapshot.lora_rank=8"],
    "LoRA, 8 frozen blocks": ["snapshot.lora_rank=8", "snapshot.frozen_blocks=8"],
}


def measure_training(config: Config) -> dict[str, object]:
    """Repeat one training step, and return its median speed and the peak memory."""
    import torch

    from trajdist.distributed.runtime import open_runtime
    from trajdist.training.setup import open_training_data
    from trajdist.training.train_module import TrainModule

    with open_runtime(config.train) as runtime:
        train_module = TrainModule(config, open_training_data(config), runtime)
        batch = next(train_module.load_training_batches([0]))
        for _ in range(WARM_UP_STEPS):
            train_module.step(batch)
        train_module.check_steps_finite()  # waits for the device
        wall_seconds, cpu_seconds = [], []
        while len(wall_seconds) < MIN_TIMED_STEPS or sum(wall_seconds) < MIN_TIMED_SECONDS:
            wall_start, cpu_start = time.perf_counter(), time.process_time()
            train_module.step(batch)
            train_module.check_steps_finite()
            wall_seconds.append(time.perf_counter() - wall_start)
            cpu_seconds.append(time.process_time() - cpu_start)
    if runtime.device.type == "cuda":
        peak_bytes = torch.cuda.max_memory_allocated()
    else:  # unlike `ru_maxrss`, this excludes the parent's peak
        peak_bytes = 1024 * int(
            re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
        )
    image_count = config.train.batch_size * VISIT_COUNT
    encoder_parameters = train_module.objective.model.get_encoder_parameters()
    return {
        "device": str(runtime),
        "trained backbone parameters (M)": sum(map(torch.numel, encoder_parameters)) / 1e6,
        "images/s": image_count / statistics.median(wall_seconds),
        "images/CPU s": image_count / statistics.median(cpu_seconds),
        "peak memory (GB)": peak_bytes / 1e9,
    }


def main(user_overrides: list[str]) -> None:
    """Print one row for each of `OVERRIDES_BY_METHOD`."""
    rows = {}
    with TemporaryDirectory() as directory:
        overrides = [*COMMON_OVERRIDES, f"data.path={directory}/cohort", *user_overrides]
        config = load_config(None, overrides)
        size, visit_counts = config.data.image_size, [VISIT_COUNT] * config.train.batch_size
        manifest_path = write_synthetic_cohort(Path(directory), visit_counts, size, seed=0)
        pack_cohort(manifest_path, Path(config.data.path), PackOptions(val=0, test=0), size)
        for method, method_overrides in OVERRIDES_BY_METHOD.items():
            method_config = load_config(None, [*overrides, *method_overrides])
            with ProcessPoolExecutor(1, get_context("spawn")) as executor:
                rows[method] = executor.submit(measure_training, method_config).result()
            print(f"{method}: {rows[method]}", flush=True)
    print(pd.DataFrame.from_dict(rows, orient="index").round(2).to_string())


if __name__ == "__main__":
    main(sys.argv[1:])
