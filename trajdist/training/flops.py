"""The encoders' FLOPs on unpadded images and a GPU's peak rate, for model FLOP utilization."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from trajdist.data.planner import ImageCounts
from trajdist.objectives.base import AnyObjective
from trajdist.training.memory_estimator import create_blank_micro_batch

# Dense bf16 TFLOP/s by NVIDIA's data sheets. The first key within the device's name applies.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
}


class ImageFlops(NamedTuple):
    """The training FLOPs of one image in each role.

    Attributes:
        snapshot: The FLOPs of an image that is only a snapshot.
        trajectory: The FLOPs of an image that is only in a trajectory.
        both: The FLOPs of an image with both roles, which a shared backbone encodes once.
    """

    snapshot: float
    trajectory: float
    both: float

    def compute_total_flops(self, image_counts: ImageCounts) -> float:
        """Return the training FLOPs of a step with `image_counts`."""
        both_count = image_counts.trajectory_image_count - image_counts.trajectory_only_image_count
        return (
            self.snapshot * (image_counts.snapshot_count - both_count)
            + self.trajectory * image_counts.trajectory_only_image_count
            + self.both * both_count
        )


class TrainingFlopCounter(TorchDispatchMode):
    """A context manager that derives the FLOPs of training from a forward pass.

    The backward pass repeats a matrix product or a convolution once for each operand that requires
    a gradient. Frozen layers and LoRA therefore cost less than three forward passes.
    """

    flop_count = 0

    def __torch_dispatch__(
        self, operation: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        result = operation(*arguments, **(options or {}))
        if count_flops := flop_registry.get(operation.overloadpacket):
            gradient_count = sum(
                isinstance(operand, Tensor) and operand.ndim > 1 and operand.requires_grad
                for operand in arguments
            )
            # Attention has three operands, but each of its products has two.
            pass_count = 1 + min(gradient_count, 2)
            self.flop_count += pass_count * count_flops(*arguments, **options or {}, out_val=result)
        return result


def measure_image_flops(objective: AnyObjective, device: torch.device) -> ImageFlops:
    """Count the training FLOPs of one image in each role.

    Each count is a difference of two passes, since a backbone that gets no image still runs on one.
    """

    def count_flops(image_count: int, trajectory_count: int, trajectory_only_count: int) -> int:
        micro_batch = create_blank_micro_batch(objective, image_count, device)._replace(
            trajectory_image_count=trajectory_count,
            trajectory_only_image_count=trajectory_only_count,
        )
        with TrainingFlopCounter() as counter:  # type: ignore[no-untyped-call]
            objective.forward_encoders(micro_batch)
        return int(counter.flop_count)

    base_flops = count_flops(1, 1, 0)
    return ImageFlops(
        snapshot=count_flops(2, 1, 0) - base_flops,
        trajectory=count_flops(2, 2, 1) - base_flops,
        both=count_flops(2, 2, 0) - base_flops,
    )


def get_peak_flops(device_name: str) -> float | None:
    """Return a GPU's dense bf16 FLOP/s, or None if it is not listed."""
    return next((1e12 * rate for key, rate in PEAK_TFLOPS.items() if key in device_name), None)
