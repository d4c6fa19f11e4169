"""Normalization layers whose output and gradient for an image do not depend on its batch."""

import math
from typing import Any

import torch
from timm.layers import freeze_batch_norm_2d
from timm.models import ResNet
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from trajdist.errors import TrajdistError
from trajdist.models.encoders.reformulations import convolve_channels_last

MAX_GROUP_COUNT = 32


class ConvWithFrozenNorm(nn.Module):
    """A convolution and the frozen BatchNorm after it, as one convolution.

    Scaling the kernel, not the output, saves a pass over the activations and a copy of them.

    Attributes:
        weight: The convolution's trainable kernel.
        scale: A buffer [channels] with the norm's multiplier.
        shift: A buffer [channels] with the norm's offset.
    """

    scale: Tensor
    shift: Tensor

    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        assert norm.running_var is not None and norm.running_mean is not None
        self.weight = conv.weight
        self.conv_arguments: tuple[Any, ...] = (
            conv.stride,
            conv.padding,
            conv.dilation,
            conv.groups,
        )
        scale = norm.weight.detach() * (norm.running_var + norm.eps).rsqrt()
        self.register_buffer("scale", scale)
        self.register_buffer("shift", norm.bias.detach() - norm.running_mean * scale)

    def forward(self, images: Tensor) -> Tensor:
        """Apply the convolution and the norm to feature maps [n, channels, height, width]."""
        kernel = self.weight * self.scale.view(-1, 1, 1, 1)
        if self.training and torch.compiler.is_compiling():
            return convolve_channels_last(images, kernel, self.shift, self.conv_arguments)
        return functional.conv2d(images, kernel, self.shift, *self.conv_arguments)


def freeze_batch_norm(model: nn.Module) -> None:
    """Freeze the statistics, scale and shift of each `BatchNorm2d` in `model`, in place.

    A scale that is all zeros is first set to ones. In a ResNet, each norm is folded into the
    preceding convolution, if that has no bias.

    Raises:
        TrajdistError: If `model` has another kind of BatchNorm, or one without running statistics.
    """
    for parent in list(model.modules()):
        for name, norm in parent.named_children():
            if not isinstance(norm, nn.BatchNorm2d):
                continue
            if not norm.track_running_stats:
                raise TrajdistError(
                    "cannot freeze a BatchNorm2d with track_running_stats=False. Set the "
                    "backbone's batch_norm=group to replace it with GroupNorm."
                )
            if norm.affine and not norm.weight.any():
                # timm initializes some scales to 0. Frozen, they would disable their blocks.
                nn.init.ones_(norm.weight)
            # Only in a ResNet is it known that a norm follows the layer declared before it.
            if isinstance(model, ResNet) and type(norm) is nn.BatchNorm2d and norm.affine:
                _fold_norm_into_convolution(parent, name, norm)
    freeze_batch_norm_2d(model)
    _check_no_batch_norm(model)


def replace_batch_norm(model: nn.Module) -> None:
    """Replace each `BatchNorm2d` in `model` by GroupNorm, for training from scratch.

    Raises:
        TrajdistError: If `model` has another kind of BatchNorm.
    """
    for parent in list(model.modules()):
        for name, norm in parent.named_children():
            if isinstance(norm, nn.BatchNorm2d):
                channel_count = norm.num_features
                group_count = math.gcd(MAX_GROUP_COUNT, max(channel_count // 4, 1), channel_count)
                group_norm = nn.GroupNorm(group_count, channel_count, affine=norm.affine)
                if norm.affine:
                    group_norm.weight.detach().copy_(norm.weight.detach())
                activation = list(norm.children())  # timm's BatchNormAct2d includes an activation
                replacement = nn.Sequential(group_norm, *activation) if activation else group_norm
                parent.add_module(name, replacement)
    _check_no_batch_norm(model)


def has_untrained_batch_norm(model: nn.Module) -> bool:
    """Return whether a `BatchNorm2d` in `model` still has its initial running statistics."""
    return any(
        isinstance(norm, nn.BatchNorm2d)
        and norm.running_var is not None
        and bool((norm.running_var == 1).all())
        for norm in model.modules()
    )


def upcast_layer_norms(model: nn.Module) -> None:
    """Make each LayerNorm in `model` cast bf16 inputs to fp32 on a CPU, as autocast does on a GPU.

    The CPU kernel sums the gradient of the norm's weights in the dtype of its input. In bf16, that
    sum has a relative error of 20 to 70%.
    """
    for layer in model.modules():
        if isinstance(layer, nn.LayerNorm):
            layer.register_forward_pre_hook(_upcast_input)


def _upcast_input(_norm: nn.Module, inputs: tuple[Tensor]) -> Tensor | None:
    """Return a bf16 CPU input as fp32, or else None, which leaves the input unchanged."""
    return inputs[0].float() if inputs[0].is_cpu and inputs[0].dtype == torch.bfloat16 else None


def _fold_norm_into_convolution(parent: nn.Module, norm_name: str, norm: nn.BatchNorm2d) -> None:
    """Merge `norm` into the preceding child of `parent`, if that is a convolution without bias."""
    child_names = [name for name, _ in parent.named_children()]
    conv_name = child_names[child_names.index(norm_name) - 1]
    conv = parent.get_submodule(conv_name)
    if type(conv) is nn.Conv2d and conv.bias is None:
        parent.add_module(conv_name, ConvWithFrozenNorm(conv, norm))
        parent.add_module(norm_name, nn.Identity())


def _check_no_batch_norm(model: nn.Module) -> None:
    """Raise `TrajdistError` if `model` still contains a BatchNorm layer of any kind."""
    for layer in model.modules():
        if isinstance(layer, _BatchNorm):
            raise TrajdistError(
                f"this backbone's {type(layer).__name__} layers use batch statistics, so the "
                "result would depend on the number of ranks. Choose another backbone."
            )
