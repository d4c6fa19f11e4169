"""Algebraically equal forms of three layers, which a GPU trains faster. They share the weights."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# The stride, padding, dilation and groups of a ResNet's first convolution.
STEM_CONV_ARGUMENTS = ((2, 2), (3, 3), (1, 1), 1)


def forward_folded_block(block: Any, tokens: Tensor) -> Tensor:
    """Run a ViT block with each LayerNorm's scale and shift folded into the next linear layer.

    Their gradients then follow from that layer's, instead of from a reduction over all tokens.
    `block` must satisfy `vit.has_default_layers`.
    """
    attention, mlp = block.attn, block.mlp
    qkv = _normalize_and_project(block.norm1, attention.qkv, tokens)
    heads = qkv.unflatten(2, (3, attention.num_heads, -1)).permute(2, 0, 3, 1, 4).unbind()
    attended = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
    tokens = tokens + block.drop_path1(block.ls1(attention.proj(attended)))
    hidden = mlp.act(_normalize_and_project(block.norm2, mlp.fc1, tokens))
    output: Tensor = tokens + block.drop_path2(block.ls2(mlp.fc2(hidden)))
    return output


def is_patch_projection(layer: nn.Module) -> bool:
    """Return whether `layer` is a convolution over patches that neither overlap nor are padded."""
    return (
        type(layer) is nn.Conv2d
        and layer.stride == layer.kernel_size
        and (layer.padding, layer.dilation, layer.groups) == ((0, 0), (1, 1), 1)
    )


def project_patches(layer: Any, images: Tensor) -> Tensor:
    """Apply a patch projection as a matrix product. cuDNN is slow with three input channels."""
    height, width = layer.kernel_size
    patches = images.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 4, 5, 1)
    weight = layer.weight.permute(0, 2, 3, 1).flatten(1)
    return functional.linear(patches.flatten(3), weight, layer.bias).permute(0, 3, 1, 2)


def convolve_channels_last(
    images: Tensor, kernel: Tensor, bias: Tensor, conv_arguments: tuple[Any, ...]
) -> Tensor:
    """Return `conv2d(images, kernel, bias, *conv_arguments)`, for use inside `torch.compile`.

    A ResNet's 7×7 stem becomes a 4×4 convolution of stride 1 over 2×2 blocks of pixels. That has
    16 input channels, which tensor cores can use.
    """
    is_even = images.shape[2] % 2 == 0 and images.shape[3] % 2 == 0
    if kernel.shape[1:] == (3, 7, 7) and conv_arguments == STEM_CONV_ARGUMENTS and is_even:
        images = functional.pixel_unshuffle(functional.pad(images, (4, 2, 4, 2, 0, 1)), 2)
        kernel = functional.pixel_unshuffle(functional.pad(kernel, (1, 0, 1, 0, 0, 1)), 2)
        images = images.contiguous(memory_format=torch.channels_last)
        conv_arguments = ()
    kernel = kernel.contiguous(memory_format=torch.channels_last)  # or cuDNN would copy it
    return functional.conv2d(images, kernel, bias, *conv_arguments)


def _normalize_and_project(norm: nn.LayerNorm, linear: nn.Linear, tokens: Tensor) -> Tensor:
    """Return `linear(norm(tokens))`, with the norm's scale and shift folded into `linear`."""
    normalized = functional.layer_norm(tokens, norm.normalized_shape, eps=norm.eps)
    bias = linear.bias + (linear.weight * norm.bias).sum(dim=1)
    return functional.linear(normalized, linear.weight * norm.weight, bias)
