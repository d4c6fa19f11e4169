"""Decide whether a run pads, captures and compiles its steps.

The decision depends only on the config, the cohorts and the devices, never on a timing or on free
memory, so a resumed run makes the same one.
"""

from dataclasses import dataclass

import torch

from trajdist.data.buckets import ShapeBuckets, choose_buckets
from trajdist.data.planner import BatchPlanner
from trajdist.distributed import collectives
from trajdist.distributed.runtime import Runtime
from trajdist.models.encoders.backbone import Backbone, find_backbones
from trajdist.objectives.base import AnyObjective
from trajdist.training.cuda_graphs import GraphBackend
from trajdist.training.host_sync import HostSyncDetector
from trajdist.training.memory_estimator import estimate_micro_batch_size

# Graphs keep their memory while an eager step runs, and one pass may use half of the device's
# memory. So a captured pass is limited to this fraction of the estimated micro-batch size.
MAX_CAPTURED_PASS_FRACTION = 0.8
# With fewer pixels than this in one pass, kernel launches limit the speed of an eager step.
COMPUTE_BOUND_PIXELS = 256 * 224**2


@dataclass(frozen=True)
class ExecutionPlan:
    """The way that a run executes its steps.

    Attributes:
        buckets: The shapes that batches are padded to, or None if they are not padded.
        uses_cuda_graphs: Whether padded steps are replayed from CUDA graphs.
        uses_compilation: Whether the backbones are compiled.
        eager_reason: Why a device that supports CUDA graphs does not use them.
    """

    buckets: ShapeBuckets | None
    uses_cuda_graphs: bool
    uses_compilation: bool
    eager_reason: str | None

    def __str__(self) -> str:
        details = ["compiled backbones"] * self.uses_compilation
        if self.buckets:
            details.insert(0, f"{len(self.buckets.padding.shapes)} padded shapes")
        text = "CUDA graphs" if self.uses_cuda_graphs else "eager steps"
        if details:
            text += f" with {' and '.join(details)}"
        eager_fraction = 1 - self.buckets.padded_fraction if self.buckets else 0
        if self.uses_cuda_graphs and eager_fraction:
            text += f"; {eager_fraction:.1%} of steps are eager"
            return f"{text}, because they have too many images"
        return f"{text}, because {self.eager_reason}" if self.eager_reason else text


def plan_execution(
    objective: AnyObjective, planner: BatchPlanner, runtime: Runtime
) -> ExecutionPlan:
    """Choose padding, CUDA graphs and compilation. All ranks must call it, and get one plan."""
    config = objective.config.train
    is_supported = all(
        collectives.all_gather_objects(GraphBackend.is_device_supported(runtime.device))
    )
    eager_reason = _find_capture_incompatibility(objective, runtime) if is_supported else None
    should_capture, buckets = is_supported and eager_reason is None, None
    if should_capture:
        buckets, eager_reason = _choose_graph_buckets(objective, planner, runtime)
        should_capture = buckets is not None
    if config.pad_batches and not runtime.sharding.uses_deepspeed and not should_capture:
        buckets = choose_buckets(planner, planner.micro_batch_size)

    should_compile = config.compile
    if should_compile is None:
        is_on_gpu = runtime.device.type == "cuda"
        should_compile = is_on_gpu and (should_capture or _is_compute_bound(planner))
    backbones = find_backbones(objective.model)
    is_compilable = any(backbone.supports_compilation for backbone in backbones)
    # ZeRO-3 gathers each layer's weights in hooks, which cannot be compiled.
    should_compile = should_compile and is_compilable and not runtime.sharding.needs_layer_hooks
    return ExecutionPlan(buckets, should_capture, should_compile, eager_reason)


@torch.no_grad()
def is_graph_capturable(backbone: Backbone, image_size: int) -> bool:
    """Return whether the forward pass of `backbone` exchanges no data with the host.

    Some timm models build tables on the host in each pass, which a graph cannot replay.
    """
    images = backbone.mean.new_zeros(2, 3, image_size, image_size)
    with HostSyncDetector(images.device) as detector:
        backbone(images)
    return not (detector.device_to_host_operations or detector.host_to_device_operations)


def _find_capture_incompatibility(objective: AnyObjective, runtime: Runtime) -> str | None:
    """Return the reason why the config or the model rules out CUDA graphs, if there is one."""
    config, model = objective.config.train, objective.model
    if not config.cuda_graphs:
        return "train.cuda_graphs is false"
    if runtime.sharding.uses_deepspeed:
        return "ZeRO cannot be captured"
    if config.activation_checkpointing:
        return "train.activation_checkpointing cannot be captured"
    for name, module in model.named_modules():
        if isinstance(module, Backbone) and not is_graph_capturable(module, model.spec.image_size):
            return f"{name} exchanges data with the host"
    return None


def _choose_graph_buckets(
    objective: AnyObjective, planner: BatchPlanner, runtime: Runtime
) -> tuple[ShapeBuckets | None, str | None]:
    """Return `(buckets, None)` if the graphs fit in memory, or else `(None, reason)`."""
    micro_batch_size = planner.micro_batch_size
    is_estimated = not objective.config.train.micro_batch
    estimated_size = (
        micro_batch_size if is_estimated else estimate_micro_batch_size(objective, runtime)
    )
    max_image_count = micro_batch_size
    if estimated_size and micro_batch_size:
        max_image_count = min(
            micro_batch_size, max(int(MAX_CAPTURED_PASS_FRACTION * estimated_size), 1)
        )
    buckets = choose_buckets(planner, max_image_count)
    if buckets is None and max_image_count == micro_batch_size:
        return None, f"each step has several micro-batches of up to {micro_batch_size} images"
    # With a `train.micro_batch` above the estimate, a large eager step needs the graphs' memory.
    is_overcommitted = estimated_size and micro_batch_size and micro_batch_size > estimated_size
    if buckets is None or (is_overcommitted and buckets.padded_fraction < 1):
        return None, f"steps of over {max_image_count} images leave too little memory for graphs"
    return buckets, None


def _is_compute_bound(planner: BatchPlanner) -> bool:
    """Return whether the mean micro-batch has at least `COMPUTE_BOUND_PIXELS` pixels."""
    pixels_per_image = planner.config.data.image_size**2
    return planner.estimate_mean_micro_batch_size() * pixels_per_image >= COMPUTE_BOUND_PIXELS
