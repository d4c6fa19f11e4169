"""DeepSpeed's ZeRO, which shards the optimizer state, then the gradients, then the weights."""

import logging
import math
import os
from collections.abc import Iterator
from datetime import timedelta
from functools import partial
from importlib.util import find_spec
from typing import Any, override

import torch
from accelerate import DeepSpeedPlugin
from torch import Tensor, nn
from torch.nn import functional

from trajdist.config.schema import TrainConfig
from trajdist.distributed import collectives, launcher
from trajdist.distributed.devices import is_env_flag_set
from trajdist.distributed.strategy import Strategy
from trajdist.errors import TrajdistError, raise_if_errors

# DeepSpeed's default of 500 million elements would allocate 2 GB for a model of 160 MB.
BUCKET_ELEMENTS = 25_000_000


class ZeroStrategy(Strategy):
    """Training through a DeepSpeed engine, at ZeRO stage 1, 2 or 3."""

    @override
    def update_weights(self) -> Tensor:
        """Return the gradient norm of the step that DeepSpeed took, or NaN if it skipped it."""
        # DeepSpeed's last backward call has already clipped and stepped, or silently skipped both.
        engine: Any = self.wrapped_module
        norm = math.nan if engine.optimizer.overflow else float(engine.get_global_grad_norm())
        return torch.full((), norm, device=self.accelerator.device)

    @override
    def _iterate_state_entries(self) -> Iterator[tuple[str, nn.Parameter, str]]:
        # ZeRO-1 and ZeRO-2 link parameters to their state only once, at a time when only the first
        # parameter group has any state. Link them again.
        engine: Any = self.wrapped_module
        if engine.zero_optimization_stage() < 3:
            engine.optimizer._hp_optimizer_states_linked = False
            engine.optimizer._lazy_init_hp_params_optimizer_state()
        return super()._iterate_state_entries()

    @override
    def _gather_full_weight(self, parameter: nn.Parameter) -> Tensor:
        full_tensor: Tensor = _import_deepspeed().utils.safe_get_full_fp32_param(parameter)
        return full_tensor

    @override
    def _gather_full_state(self, parameter: nn.Parameter, key: str) -> Tensor:
        full_tensor: Tensor = _import_deepspeed().utils.safe_get_full_optimizer_state(
            parameter, key
        )
        return full_tensor

    @override
    def _set_full_state(self, parameter: nn.Parameter, key: str, full_state: Tensor) -> None:
        utils = _import_deepspeed().utils
        if not hasattr(parameter, "ds_id"):
            utils.safe_set_full_optimizer_state(parameter, full_state, key)
            return
        # Under ZeRO-3, `safe_set_full_optimizer_state` fails if `world_size` does not divide the
        # parameter's size, so set this rank's shard directly.
        world_size = collectives.get_world_size()
        padded = functional.pad(full_state.flatten(), (0, -full_state.numel() % world_size))
        utils.safe_set_local_optimizer_state(
            parameter, padded.chunk(world_size)[collectives.get_rank()], key
        )


class _ZeroPlugin(DeepSpeedPlugin):  # type: ignore[misc]
    def set_deepspeed_weakref(self) -> None:
        """Do nothing. Accelerate would import `transformers`, which trajdist does not use."""


def build_deepspeed_plugin(config: TrainConfig | None) -> DeepSpeedPlugin | None:
    """Build the DeepSpeed settings, if `train.strategy` or else the launcher selects ZeRO.

    It removes `ACCELERATE_USE_DEEPSPEED` from the environment. For ZeRO, it also removes
    `ACCELERATE_CONFIG_DS_FIELDS`, and patches DeepSpeed's groups to use `train.timeout_minutes`.

    Args:
        config: The training settings, or None for evaluation, which never uses ZeRO.

    Returns:
        Accelerate's plugin, or None if the run does not use ZeRO.

    Raises:
        TrajdistError: If the launcher contradicts `config`, or ZeRO cannot run in this process.
    """
    launcher_uses_deepspeed = is_env_flag_set("ACCELERATE_USE_DEEPSPEED")
    os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)  # or Accelerate builds another plugin
    if config is None:
        return None
    settings = _read_launcher_settings(config) if launcher_uses_deepspeed else {}
    launcher_strategy = f"zero{settings['stage']}" if settings.get("stage") else "ddp"
    strategy = config.strategy or launcher_strategy
    if launcher_uses_deepspeed and strategy != launcher_strategy:
        raise TrajdistError(
            f"train.strategy is {strategy}, but the launcher requests {launcher_strategy}"
        )
    if strategy == "ddp":
        return None
    if not launcher.is_distributed_launch():
        raise TrajdistError(
            f"train.strategy={strategy} needs ranks from torchrun or `accelerate launch "
            "--multi_gpu`, but this process has no launcher"
        )
    # DeepSpeed reduces gradients in process groups of its own, and creates them without a timeout.
    timeout = timedelta(minutes=config.timeout_minutes)
    _import_deepspeed().comm.new_group = partial(torch.distributed.new_group, timeout=timeout)
    # With this variable set, Accelerate rejects settings that are passed in code.
    os.environ.pop("ACCELERATE_CONFIG_DS_FIELDS", None)
    stage = int(strategy.removeprefix("zero"))
    return _ZeroPlugin(
        zero3_init_flag=False,
        hf_ds_config={
            "zero_optimization": {
                "reduce_bucket_size": BUCKET_ELEMENTS,
                **settings,
                "stage": stage,
            },
            "gradient_clipping": config.clip,  # DeepSpeed's default is 1
            "train_micro_batch_size_per_gpu": 1,  # unused, but required
            "gradient_accumulation_steps": 1,  # the number of micro-batches varies by step
            "zero_force_ds_cpu_optimizer": False,
        },
    )


def _read_launcher_settings(config: TrainConfig) -> dict[str, Any]:
    """Return the ZeRO section of the launcher's DeepSpeed settings, without "auto" values.

    Raises:
        TrajdistError: If they set the precision, accumulation, clipping or optimizer, which only
            `config` may set.
    """
    try:
        settings = _ZeroPlugin(zero3_init_flag=False).deepspeed_config
    except ValueError as error:
        raise TrajdistError(f"cannot read the launcher's DeepSpeed settings: {error}") from None
    has_conflict_by_key = {
        "train.precision": any(
            settings.get(dtype, {}).get("enabled") is True for dtype in ("fp16", "bf16")
        ),
        "train.micro_batch": settings["gradient_accumulation_steps"] not in (1, "auto"),
        "train.clip": settings.get("gradient_clipping", "auto") not in (config.clip, "auto"),
        "train.optimizer": "optimizer" in settings or "scheduler" in settings,
    }
    raise_if_errors(
        "the launcher's DeepSpeed settings conflict with the run's config",
        (
            f"remove their counterpart of {key}"
            for key, has_conflict in has_conflict_by_key.items()
            if has_conflict
        ),
    )
    return {key: value for key, value in settings["zero_optimization"].items() if value != "auto"}


def _import_deepspeed() -> Any:
    """Import and return DeepSpeed, with its logger and its shared-memory all-reduce disabled.

    Raises:
        TrajdistError: If DeepSpeed is not installed.
    """
    if not find_spec("deepspeed"):
        raise TrajdistError("ZeRO needs DeepSpeed: install trajdist with its [deepspeed] extra")
    logging.getLogger("DeepSpeed").disabled = True  # its import warns on every rank
    import deepspeed

    # On CPUs, DeepSpeed would spend 30 s compiling an all-reduce that only inference uses. Reading
    # this attribute instead of replacing it would probe the compilers and the CPU in subprocesses.
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
    return deepspeed
