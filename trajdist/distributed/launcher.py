"""Checks of the launcher's settings, several of which Accelerate would ignore silently."""

import os
from pathlib import Path

import psutil
from accelerate.commands.launch import _validate_launch_command, launch_command_parser

from trajdist.config.schema import TrainConfig
from trajdist.distributed.devices import is_env_flag_set
from trajdist.errors import TrajdistError

UNSUPPORTED_STRATEGIES = {
    "ACCELERATE_USE_FSDP": "FSDP",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
}


def is_distributed_launch() -> bool:
    """Return whether torchrun or a multi-process `accelerate launch` started this process."""
    return "LOCAL_RANK" in os.environ


def check_world_size(actual_world_size: int) -> None:
    """Raise `TrajdistError` unless the process group has the size that the user requested."""
    expected_world_size = int(os.environ.get("WORLD_SIZE") or _get_requested_process_count())
    if actual_world_size != expected_world_size:
        raise TrajdistError(
            f"the launcher requests {expected_world_size} processes, but the world size is "
            f"{actual_world_size}. Start ranks with torchrun, or with `accelerate launch "
            "--multi_gpu` and without --cpu (on CPUs too)."
        )


def check_gpu_count(gpu_count: int) -> None:
    """Raise `TrajdistError` if this node has more ranks than `gpu_count`.

    Accelerate would assign two ranks to one GPU, which NCCL does not support.
    """
    local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if local_world_size > gpu_count:
        raise TrajdistError(
            f"{local_world_size} ranks were started on a node where {gpu_count} GPUs are visible"
        )


def check_launcher_settings(config: TrainConfig) -> None:
    """Raise `TrajdistError` if the launcher requests an unsupported or conflicting setting."""
    for variable, name in UNSUPPORTED_STRATEGIES.items():
        if is_env_flag_set(variable):
            raise TrajdistError(f"the launcher requests {name}, but only DDP and ZeRO work")
    if os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1") not in ("1", "auto"):
        raise TrajdistError(
            "the launcher requests gradient accumulation. Set train.micro_batch instead: "
            "train.batch_size is already the number of patients per optimizer step."
        )
    precision = get_mixed_precision()
    if precision not in ("no", "bf16") or (precision, config.precision) == ("bf16", "fp32"):
        raise TrajdistError(
            f"the launcher requests {precision}, but train.precision is {config.precision}. "
            "Launch with --mixed_precision no, and choose with train.precision."
        )


def get_mixed_precision() -> str:
    """Return the launcher's `--mixed_precision`, which is "no" by default."""
    return os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()


def _get_requested_process_count() -> int:
    """Return the `--num_processes` of a parent `accelerate launch`, or 1 if there is none.

    Without `--multi_gpu` it starts one process, and only its command line shows the request.
    """
    if "ACCELERATE_DYNAMO_BACKEND" not in os.environ:  # which `accelerate launch` always sets
        return 1
    command = psutil.Process(os.getppid()).cmdline()
    for index, argument in enumerate(command):
        if Path(argument).name in ("launch", "accelerate-launch", "accelerate.commands.launch"):
            arguments = launch_command_parser().parse_args(command[index + 1 :])
            arguments.num_cpu_threads_per_process = 1  # or validation repeats its warnings
            return int(_validate_launch_command(arguments)[0].num_processes)
    return 1
