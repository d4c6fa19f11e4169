"""Helpers that several test modules use: small cohorts, configs and subprocesses."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from typer.testing import CliRunner

from tests.forking import ForkedProcess
from trajdist.cli import app
from trajdist.cohort.format import SPLITS
from trajdist.config.loading import CONFIG_READER, load_config
from trajdist.distributed.runtime import open_runtime
from trajdist.imaging.preprocessing import Preprocessing
from trajdist.ingest.options import PackOptions
from trajdist.ingest.pack import pack_cohort
from trajdist.synthetic.bags import write_feature_bags
from trajdist.training.setup import open_training_data
from trajdist.training.train import run_training
from trajdist.training.train_module import TrainModule

REPOSITORY_ROOT = Path(__file__).parents[1]
STORED_DIRECTORY = REPOSITORY_ROOT / "tests/stored/version-1"
SMOKE_CONFIG_PATH = REPOSITORY_ROOT / "configs/smoke.yaml"
EXAMPLES_DIRECTORY = REPOSITORY_ROOT / "configs/examples"
REAL_DATA_DIRECTORY = REPOSITORY_ROOT.parent / "shared/data"

CPU_ONLY_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": ""}
SUBPROCESS_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "ACCELERATE_USE_CPU": "false",
}
TRAJDIST_COMMAND = [sys.executable, "-m", "trajdist"]
# The limit for detecting a hang, since a busy machine needs minutes to start ranks. It is below the
# default `train.timeout_minutes`, so that a rank which waits for that timeout fails its test.
HANG_TIMEOUT_SECONDS = 600


def write_manifest(
    output_directory, rows, columns=("patient", "time", "label"), size=32, image_seed=0
):
    """Write a manifest of `rows` with a distinct smooth-noise image per row. Return its path."""
    output_directory.mkdir(parents=True, exist_ok=True)
    table = pd.DataFrame(rows, columns=list(columns), dtype=object)
    table["image"] = [f"scan{row_index:04d}.png" for row_index in range(len(table))]
    for row_index, filename in enumerate(table["image"]):
        generator = np.random.default_rng(row_index + 10_000 * image_seed)
        noise = generator.integers(0, 256, (6, 6), dtype=np.uint8)
        Image.fromarray(noise).resize((size, size)).save(output_directory / filename)
    table.to_csv(output_directory / "manifest.csv", index=False)
    return output_directory / "manifest.csv"


def pack_rows(
    output_directory,
    rows,
    columns=("patient", "time", "label"),
    size=32,
    image_seed=0,
    **pack_options,
):
    """Pack `rows` as a cohort. Unless `rows` or `pack_options` set a split, all is for training."""
    manifest = write_manifest(output_directory / "source", rows, columns, size, image_seed)
    options = PackOptions(**{"val": 0, "test": 0, **pack_options})
    return pack_cohort(manifest, output_directory / "cohort", options, size)


def pack_feature_bags(directory, slide_count, tile_count, width, **pack_options):
    manifest = write_feature_bags(directory, slide_count, tile_count, width, seed=0)
    options = PackOptions(preprocessing=Preprocessing(features=True), **pack_options)
    return pack_cohort(manifest, directory / "cohort", options, 32)


def get_shard_path(cohort, patient_index=0):
    return Path(cohort.location, cohort.header.shards[cohort.shard_indices[patient_index]].name)


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def build_image_table(cohort):
    """Return the cohort's index as a DataFrame, indexed by the manifest's image names."""
    table = cohort.read_row_metadata(np.arange(len(cohort.patient_indices)))
    table = table.assign(
        time=cohort.times,
        visit=cohort.visit_indices,
        fold=cohort.fold_indices[cohort.patient_indices],
    )
    table["checksum"] = cohort.checksums
    table["split"] = np.array(SPLITS)[cohort.split_indices[cohort.patient_indices]]
    table["label"] = cohort.target.format_labels(cohort.labels)
    return table.set_index("image").sort_index()


def to_override_arguments(overrides):
    return [f"{key}={value}" for key, value in overrides.items()]


def build_smoke_config(cohort, output_directory="unused", overrides=None):
    settings = {"data.path": cohort.location, "out": output_directory, **(overrides or {})}
    return load_config(SMOKE_CONFIG_PATH, to_override_arguments(settings))


def train_in_process(config):
    with open_runtime(config.train) as runtime:
        run_training(config, runtime)
    return config.out


def build_train_module_and_batch(cohort, overrides):
    """Return a `TrainModule` for 32-pixel images, and its first batch."""
    config = build_smoke_config(
        cohort, overrides={"data.image_size": 32, "train.batch_size": 9} | overrides
    )
    with open_runtime(config.train) as runtime:
        train_module = TrainModule(config, open_training_data(config), runtime)
    return train_module, next(train_module.load_training_batches([0]))


def invoke_cli(*arguments):
    """Run a command in this process, and return its output. Its exceptions propagate."""
    if arguments[0] == "evaluate" and "--report" not in arguments:
        arguments += ("--no-report",)  # the report's plots take seconds
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def copy_as_interrupted_run(source_directory, target_directory):
    """Copy a finished run as if it had been killed after its oldest checkpoint."""
    shutil.copytree(source_directory, target_directory)
    (target_directory / "model.safetensors").unlink()
    for later_checkpoint in sorted((target_directory / "checkpoints").iterdir())[1:]:
        shutil.rmtree(later_checkpoint)
    return target_directory


def wait_until(condition, process=None, timeout_seconds=HANG_TIMEOUT_SECONDS):
    """Poll `condition` until its result is truthy, and return that. Fail if `process` exits."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert process is None or process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} seconds"
        time.sleep(0.05)
    return result


def count_logged_steps(run_directory):
    metrics_path = run_directory / "metrics.jsonl"
    return metrics_path.read_text().count('"loss"') if metrics_path.exists() else 0


def read_training_metrics(run_directory):
    records = map(json.loads, (run_directory / "metrics.jsonl").read_text().splitlines())
    return [record for record in records if "loss" in record]


def flatten_weights(source):
    """Concatenate a state dict, or a run directory's last weights, into one fp64 vector."""
    weights = source if isinstance(source, dict) else load_file(source / "model.safetensors")
    return torch.cat([weights[name].double().flatten() for name in sorted(weights)])


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def build_torchrun_command(process_count):
    address = ["--master_addr", "127.0.0.1", "--master_port", find_free_port()]
    launcher = [sys.executable, "-m", "torch.distributed.run"]
    return [*launcher, "--nproc_per_node", process_count, *address]


def start_cuda_ranks(world_size, *arguments, **popen_options):
    """Start NCCL ranks, and return their launchers.

    NCCL rejects two ranks of one host on one GPU. So with too few GPUs, each rank gets its own
    NCCL_HOSTID, and the ranks communicate through loopback sockets.
    """
    if world_size <= torch.cuda.device_count():
        launcher = build_torchrun_command(world_size)
        return [start_process(*launcher, *arguments, env={}, **popen_options)]
    launcher = [*build_torchrun_command(1), "--nnodes", world_size]
    network = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    return [
        start_process(
            *launcher,
            *("--node_rank", rank, *arguments),
            env=network | {"NCCL_HOSTID": f"host-{rank}"},
            **popen_options,
        )
        for rank in range(world_size)
    ]


def build_accelerate_command(*options, config_name=None, port=None):
    command = [Path(sys.executable).with_name("accelerate"), "launch"]
    if config_name:
        command += ["--config_file", REPOSITORY_ROOT / f"configs/accelerate/{config_name}.yaml"]
    address = ["--main_process_ip", "127.0.0.1", "--main_process_port", port or find_free_port()]
    return [*command, *address, *options]


def start_process(*command, env=CPU_ONLY_ENVIRONMENT, **popen_options):
    return subprocess.Popen(
        list(map(str, command)),
        env=os.environ | SUBPROCESS_ENVIRONMENT | env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **popen_options,
    )


def start_forked_process(*command, env=None, cwd="."):
    """Start a Python command on the CPU, without the imports of a new interpreter."""
    environment = os.environ | SUBPROCESS_ENVIRONMENT | CPU_ONLY_ENVIRONMENT | (env or {})
    return ForkedProcess(command, environment, cwd)


def wait_for_process(process, expect_success=True, timeout_seconds=1800):
    """Wait for `process`, assert that its exit code matches `expect_success`, return its output."""
    try:
        output, _ = process.communicate(timeout=timeout_seconds)
    finally:
        process.terminate()  # a launcher forwards SIGTERM to its ranks
    assert (process.returncode == 0) == expect_success, output
    return output


def run_process(*command, expect_success=True, **popen_options):
    return wait_for_process(start_process(*command, **popen_options), expect_success)


def run_forked_process(*command, expect_success=True, **options):
    return wait_for_process(start_forked_process(*command, **options), expect_success)


def load_example_config(name):
    return CONFIG_READER.read_file(EXAMPLES_DIRECTORY / f"{name}.yaml")


def read_example_pack_arguments(name):
    """Return the options of the `pack` command that an example config shows in a comment."""
    config_text = (EXAMPLES_DIRECTORY / f"{name}.yaml").read_text()
    return shlex.split(re.search(r"--out COHORT (.*)", config_text)[1])


def load_tensorboard_events(run_directory):
    return EventAccumulator(str(run_directory / "tensorboard")).Reload()
