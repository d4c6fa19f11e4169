"""Starting and ending a rank's runtime: its process group, device, sharding and precision."""

import atexit
import itertools
import os
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.state import AcceleratorState

from trajdist.config.schema import TrainConfig
from trajdist.distributed import collectives, launcher, zero
from trajdist.distributed.devices import has_native_bf16, should_use_gpu
from trajdist.distributed.failures import translate_runtime_errors
from trajdist.distributed.sharding import Sharding
from trajdist.distributed.tf32 import set_tf32
from trajdist.errors import TrajdistError
from trajdist.utils.allocator import configure_malloc_retention

IGNORED_WARNING_PATTERNS = (
    r"`(broadcast_buffers|torch\.distributed\.\w+)` is deprecated",  # in Accelerate and DeepSpeed
    "Grad strides do not match",  # only for axes of length 1, as in the class token
    r"\s*Online softmax is disabled",  # Inductor warns about one of its own patterns
    "TensorFloat32 tensor cores",  # Inductor recommends TF32, which train.tf32 controls
)
MAIN_RANK_FINISHED_KEY = "trajdist/main_rank_finished"
POLL_INTERVAL_SECONDS = 0.2
# The launcher sets these, and starting a runtime overwrites or removes them.
STRATEGY_VARIABLES = ("ACCELERATE_USE_DEEPSPEED", "ACCELERATE_CONFIG_DS_FIELDS")

_wait_counter = itertools.count()


@dataclass(frozen=True)
class Runtime:
    """How this rank computes.

    Attributes:
        accelerator: Accelerate's handle on the device and the process group.
        sharding: The training state that is split among the ranks.
        uses_bf16: Whether objectives autocast their encoders to bfloat16.
    """

    accelerator: Accelerator
    sharding: Sharding
    uses_bf16: bool

    @property
    def device(self) -> torch.device:
        """This rank's device."""
        device: torch.device = self.accelerator.device
        return device

    def __str__(self) -> str:
        precision = "bf16" if self.uses_bf16 else "fp32"
        world_size = collectives.get_world_size()
        if world_size == 1 and not self.sharding.uses_deepspeed:
            return f"{self.device.type}, {precision}"
        return f"{world_size} × {self.device.type}, {self.sharding.strategy_name}, {precision}"


@contextmanager
def open_runtime(config: TrainConfig | None = None) -> Iterator[Runtime]:
    """Yield a runtime, and wait for all ranks when the block ends without an exception.

    A process can open any number of runtimes, one after another. They share one process group,
    which is destroyed when the process exits: a second rendezvous in the launcher's store could
    read the addresses that the first one left there.

    Args:
        config: The training settings, or None for scoring in fp32 without sharding.

    Raises:
        TrajdistError: If the launcher conflicts with `config`, or a device or another rank fails.
    """
    # After a failure, destroying the group could deadlock with ranks that are in a collective.
    atexit.unregister(_destroy_process_group)
    with translate_runtime_errors(), _preserve_strategy_variables():
        runtime = initialize_runtime(config)
        yield runtime
        if config is None:
            _wait_for_main_rank()
        collectives.barrier()  # no rank may exit while another still uses the group
    for tracker in runtime.accelerator.trackers:  # `end_training` would also destroy the group
        tracker.finish()
    atexit.register(_destroy_process_group)


def _destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def _preserve_strategy_variables() -> Iterator[None]:
    """Restore `STRATEGY_VARIABLES` on exit, so the next runtime reads the launcher's values."""
    saved_values = {name: os.environ[name] for name in STRATEGY_VARIABLES if name in os.environ}
    try:
        yield
    finally:
        for name in STRATEGY_VARIABLES:
            os.environ.pop(name, None)
        os.environ.update(saved_values)


def _wait_for_main_rank() -> None:
    """Wait, with no timeout, until rank 0 calls this too.

    After scoring, rank 0 alone computes the bootstrap intervals and the report, which can take
    longer than any collective's timeout. Polling the rendezvous store keeps signal handlers
    responsive. If rank 0 dies, the launcher ends the other ranks or the store's connection fails.
    """
    if collectives.get_world_size() == 1:
        return
    store = dist.distributed_c10d._get_default_store()
    key = f"{MAIN_RANK_FINISHED_KEY}/{next(_wait_counter)}"  # earlier calls' keys are still set
    if collectives.is_main_rank():
        store.set(key, "true")
    while not store.check([key]):
        time.sleep(POLL_INTERVAL_SECONDS)


def initialize_runtime(config: TrainConfig | None) -> Runtime:
    """Join the process group, and select the device, the sharding and the precision.

    It also changes process-wide state: it resets Accelerate's singleton, ignores the warnings in
    `IGNORED_WARNING_PATTERNS`, and configures TF32 on a GPU or malloc on a CPU.

    Args:
        config: The training settings, or None for scoring in fp32 without sharding.

    Raises:
        TrajdistError: If the launcher conflicts with `config`, or the GPUs are unusable.
    """
    if is_on_gpu := should_use_gpu():
        launcher.check_gpu_count(torch.cuda.device_count())
    if config:
        launcher.check_launcher_settings(config)
    for pattern in IGNORED_WARNING_PATTERNS:
        warnings.filterwarnings("ignore", pattern)
    # Accelerate's state is a singleton, which would keep an earlier runtime's device and strategy.
    AcceleratorState._reset_state(reset_partial_state=True)
    deepspeed_plugin = zero.build_deepspeed_plugin(config)
    timeout = timedelta(minutes=(config or TrainConfig()).timeout_minutes)
    if dist.is_initialized():  # the group has an earlier runtime's timeout
        _set_group_timeout(timeout)
    accelerator = Accelerator(
        # On CPUs, Accelerate forms a group for DDP only with `cpu=True`, and for ZeRO only without.
        cpu=not is_on_gpu and not deepspeed_plugin,
        mixed_precision="no",  # objectives choose where to autocast
        deepspeed_plugin=deepspeed_plugin,
        kwargs_handlers=_build_kwargs_handlers(timeout, is_on_gpu),
    )
    launcher.check_world_size(accelerator.num_processes)
    sharding = Sharding(deepspeed_plugin.zero_stage if deepspeed_plugin else 0)
    if deepspeed_plugin and accelerator.distributed_type != "DEEPSPEED":
        raise TrajdistError(
            f"{sharding.strategy_name} was requested, but DeepSpeed did not start. "
            "Launch without --cpu."
        )
    uses_bf16 = config is not None and _should_use_bf16(config, is_on_gpu)
    if is_on_gpu:
        # Under bf16, TF32 would affect only the TCN and the losses, which need fp32 precision.
        set_tf32(config is not None and config.tf32 and not uses_bf16)
    else:
        configure_malloc_retention()
    return Runtime(accelerator, sharding, uses_bf16)


def _set_group_timeout(timeout: timedelta) -> None:
    # Older releases of PyTorch have only the private function, which newer ones deprecate.
    set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
    set_timeout(timeout)


def _build_kwargs_handlers(timeout: timedelta, is_on_gpu: bool) -> list[Any]:
    """Return Accelerate's settings for DDP and, under a launcher, for the process group."""
    # By default, DDP would broadcast the frozen BatchNorm buffers before every forward pass.
    handlers: list[Any] = [
        DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True)
    ]
    if launcher.is_distributed_launch():
        # ZeRO on CPUs works only if gloo is named explicitly.
        handlers.append(InitProcessGroupKwargs("nccl" if is_on_gpu else "gloo", timeout=timeout))
    return handlers


def _should_use_bf16(config: TrainConfig, is_on_gpu: bool) -> bool:
    """Resolve `config.precision`. "auto" is bf16 if the launcher sets it or all devices have it."""
    if config.precision != "auto":
        return config.precision == "bf16"
    return launcher.get_mixed_precision() == "bf16" or all(
        collectives.all_gather_objects(has_native_bf16(is_on_gpu))
    )
