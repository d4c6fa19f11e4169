"""Heat maps of the image regions that contribute to a prediction.

A heat map is the gradient times the mean-centered activation, summed over channels, at the
backbone's last layer with a spatial output.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from trajdist.data.transforms import stack_images, to_model_input
from trajdist.errors import TrajdistError
from trajdist.imaging.depth import Pixels
from trajdist.models.branches import SnapshotBranch
from trajdist.models.spec import ModelSpec
from trajdist.tasks.base import Task

MAX_HEAT_MAP_OPACITY = 0.65


@torch.enable_grad()
def compute_heat_maps(
    branch: SnapshotBranch, spec: ModelSpec, task: Task, images: Sequence[Pixels]
) -> NDArray[np.float32]:
    """Compute a heat map of the task's attribution score for each image.

    Args:
        branch: The snapshot branch to explain.
        spec: The model's description.
        task: The task, which defines the attribution score.
        images: uint8 arrays [channels, stored_size, stored_size].

    Returns:
        Heat maps [n, stored_size, stored_size], each scaled to a maximum of 1.

    Raises:
        TrajdistError: If the backbone has no known layer with a spatial output.
    """
    network = branch.backbone.net
    activations: list[Tensor] = []

    def capture_activation(_layer: Any, _inputs: Any, output: Tensor) -> Tensor:
        activations.append(output.detach().requires_grad_())
        return activations[-1].clone()

    channel_count = max(map(len, images))
    pixels = stack_images(images, channel_count, spec.stored_size).to(branch.backbone.mean.device)
    with _find_last_spatial_layer(network).register_forward_hook(capture_activation):
        features = branch.backbone(to_model_input(pixels, spec.image_size))
    # Skip the normalization to unit length, after which the gradient along the embedding is zero.
    logits = branch.head(branch.projection(features))
    total_score = task.compute_attribution_scores(logits).sum()
    (gradient,) = torch.autograd.grad(total_score, activations[-1])
    gradient = _to_spatial_grid(network, gradient)
    activation = _to_spatial_grid(network, activations[-1].detach())
    centered_activation = activation - activation.mean(dim=(1, 2), keepdim=True)
    evidence = (gradient * centered_activation).sum(dim=3).relu()
    heat_maps = functional.interpolate(evidence[:, None], spec.stored_size, mode="bilinear")[:, 0]
    maxima = heat_maps.amax(dim=(1, 2), keepdim=True).clamp(min=1e-30)
    return np.asarray((heat_maps / maxima).cpu())


def average_heat_maps(member_maps: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
    """Return the mean of several models' heat maps [n, size, size], scaled to a maximum of 1."""
    heat_maps = np.mean(member_maps, axis=0)
    return np.asarray(heat_maps / heat_maps.max(axis=(1, 2), keepdims=True).clip(min=1e-30))


def _find_last_spatial_layer(network: Any) -> Any:
    """Return the last layer of a timm model whose output at every position affects the features."""
    if (
        hasattr(network, "num_prefix_tokens")
        and hasattr(network, "blocks")
        and hasattr(network.blocks[-1], "norm1")
    ):
        return network.blocks[-1].norm1  # after the last attention, only the class token is read
    if not getattr(network, "feature_info", None):
        raise TrajdistError(f"{type(network).__name__} has no layer to compute a heat map from")
    return network.get_submodule(network.feature_info[-1]["module"])


def _to_spatial_grid(network: Any, values: Tensor) -> Tensor:
    """Convert a feature map or a token sequence to [n, height, width, channels].

    Prefix tokens, such as the class token, are dropped.
    """
    if values.ndim == 4:
        return values if getattr(network, "output_fmt", None) == "NHWC" else values.movedim(1, 3)
    grid_size = math.isqrt(values.shape[1] - getattr(network, "num_prefix_tokens", 0))
    return values[:, -(grid_size**2) :].reshape(len(values), grid_size, grid_size, -1)


def overlay_heat_map(image: Pixels, heat_map: NDArray[Any]) -> Pixels:
    """Blend a colored heat map into an image.

    Args:
        image: uint8 [1 or 3, size, size].
        heat_map: [size, size], with values in [0, 1].

    Returns:
        uint8 [size, size, 3].
    """
    from matplotlib import colormaps  # slow to import, and only heat maps need it

    opacity = MAX_HEAT_MAP_OPACITY * heat_map[:, :, None]
    colors = 255 * colormaps["autumn"](heat_map)[:, :, :3]
    return np.asarray((1 - opacity) * to_rgb(image) + opacity * colors, dtype=np.uint8)


def to_rgb(image: Pixels) -> Pixels:
    """Return a [height, width, 3] view of an image [1 or 3, height, width]."""
    return np.broadcast_to(image, (3, *image.shape[1:])).transpose(1, 2, 0)
