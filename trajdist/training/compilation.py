"""Compilation of the backbones, and grouped execution on a CPU. Neither changes a result."""

from functools import cache, partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.compiler import config as compiler_config

from trajdist.distributed import collectives
from trajdist.errors import TrajdistError
from trajdist.models.base import Model
from trajdist.models.encoders.backbone import find_backbones
from trajdist.models.encoders.policy import ForwardFunction
from trajdist.objectives.base import AnyObjective
from trajdist.training.memory_estimator import create_blank_micro_batch
from trajdist.utils.logging import get_logger

logger = get_logger(__name__)

MAX_PIXELS_PER_GROUP = 32 * 224**2


def compile_backbones(objective: AnyObjective, image_count: int, device: torch.device) -> bool:
    """Compile the backbones' training passes for any batch size, and return whether that worked.

    One forward and backward pass on `image_count` images compiles them now, while no collective
    is in flight. The kernels are tuned for that count. If any rank fails, as without a C compiler,
    all ranks continue uncompiled.

    Raises:
        TrajdistError: If compilation fails and `train.compile` is true.
    """
    config = objective.config.train
    failure: str | None = None
    backbones = find_backbones(objective.model)
    compiler = cache(partial(_compile_forward, is_deterministic=config.deterministic))
    for backbone in backbones:
        backbone.policy.compiler = compiler
    try:
        # Inductor's cache key omits the size that a kernel was tuned for. Without the tag, a
        # resumed run's kernels, and so its rounding, would depend on what else filled the cache.
        with cast(Any, compiler_config).patch(cache_key_tag=f"trajdist-{image_count}"):
            features = objective.forward_encoders(
                create_blank_micro_batch(objective, image_count, device)
            )
            if feature_sums := [tensor.sum() for tensor in features if tensor.requires_grad]:
                torch.autograd.backward(feature_sums)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Dynamo, Inductor, Triton and the C compiler raise different types
        failure = f"{type(error).__name__}: {str(error).strip().partition('\n\n')[0]}"
    objective.model.zero_grad()
    failure = next(filter(None, collectives.all_gather_objects(failure)), None)
    if not failure:
        return True
    if config.compile:
        raise TrajdistError(f"train.compile is true, but torch.compile failed with {failure}")
    for backbone in backbones:
        backbone.policy.compiler = None
    if collectives.is_main_rank():
        logger.warning(f"the backbones run uncompiled, because torch.compile failed with {failure}")
    return False


def enable_grouped_forward(model: Model) -> None:
    """Make each backbone encode its images in groups of at most `MAX_PIXELS_PER_GROUP` pixels.

    The allocator can then reuse the blocks of earlier groups, which limits heap fragmentation. A
    group has at least one image. Nothing changes unless `model.supports_grouping` is true.
    """
    for backbone in find_backbones(model) if model.supports_grouping else ():
        backbone.policy.group_size = max(MAX_PIXELS_PER_GROUP // model.spec.image_size**2, 1)


def _compile_forward(forward_function: ForwardFunction, is_deterministic: bool) -> ForwardFunction:
    """Compile a function of a module and a batch, for any batch size."""
    inductor_options: dict[str, Any] = {
        "fallback_random": True,  # Inductor's random values could differ in a recomputed pass
        "deterministic": is_deterministic,
        "triton.mix_order_reduction": False,  # its size threshold would force a second compilation
    }
    compiled_function = torch.compile(forward_function, options=inductor_options)

    def call_compiled_function(module: nn.Module, batch: Tensor) -> Tensor:
        torch._dynamo.maybe_mark_dynamic(batch, 0)
        return compiled_function(module, batch)

    return call_compiled_function
