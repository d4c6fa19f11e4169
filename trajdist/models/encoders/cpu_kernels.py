"""CPU kernels for a ViT block, which compute the same function of the same weights as timm.

A block is four linear layers, each preceded by a cheap transform: a norm, attention or an
activation. Only the inputs of those transforms are saved, which halves the activation memory of
timm's block, and the backward pass recomputes the transforms.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

MIN_EMBEDDING_DIM = 128  # below this width, calling a kernel costs more than running it
MAX_TOKEN_COUNT = 1024  # beyond this, whole attention maps take too much memory


def forward_block(block: Any, tokens: Tensor) -> Tensor:
    """Compute a `VitBlock` that has default layers, on tokens [n, tokens, width]."""
    attention, mlp = block.attn, block.mlp
    qkv = _apply_norm_and_linear(attention.qkv, block.norm1, tokens)
    compute_attention = partial(_compute_attention, attention.num_heads)
    attended = _apply_checkpointed_linear(attention.proj, compute_attention, qkv)
    tokens = tokens + block.drop_path1(block.ls1(attended))
    hidden = _apply_norm_and_linear(mlp.fc1, block.norm2, tokens)
    update = _apply_checkpointed_linear(mlp.fc2, mlp.act, hidden)
    output: Tensor = tokens + block.drop_path2(block.ls2(update))
    return output


def compute_class_token_attention(attention: Any, tokens: Tensor) -> Tensor:
    """Return the output [n, 1, width] of timm's `Attention` for the class token.

    With one query, no token needs a key or a value. The key matrix is applied to the query instead,
    and the value matrix to the weighted mean of the tokens.
    """
    head_shape = (3, attention.num_heads, -1)
    weight = attention.qkv.weight.unflatten(0, head_shape)
    bias = attention.qkv.bias.unflatten(0, head_shape)
    with torch.autocast("cpu", enabled=False):  # n images, h heads, d head width, w token width
        tokens = tokens.to(weight.dtype)
        query = torch.einsum("nw,hdw->nhd", tokens[:, 0], weight[0]) + bias[0]
        projected_query = torch.einsum("nhd,hdw->nhw", query * attention.scale, weight[1])
        mean_token = (projected_query @ tokens.mT).softmax(dim=-1) @ tokens
        attended = torch.einsum("nhw,hdw->nhd", mean_token, weight[2]) + bias[2]
    output: Tensor = attention.proj(attended.flatten(1)[:, None])
    return output


def _apply_norm_and_linear(linear: nn.Linear, norm: nn.LayerNorm, tokens: Tensor) -> Tensor:
    """Return `linear(norm(tokens))`. Under autocast, `tokens` is saved in bf16."""

    def normalize_tokens(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        # The gradients of weight and bias must be summed in fp32: see `upcast_layer_norms`.
        upcast_inputs = inputs.to(weight.dtype) if torch.is_grad_enabled() else inputs
        normalized = functional.layer_norm(upcast_inputs, weight.shape, weight, bias, norm.eps)
        return normalized.to(inputs.dtype)

    if torch.is_autocast_enabled("cpu"):
        tokens = tokens.bfloat16()
    return _apply_checkpointed_linear(linear, normalize_tokens, tokens, norm.weight, norm.bias)


def _compute_attention(head_count: int, qkv: Tensor) -> Tensor:
    """Map queries, keys and values [n, tokens, 3 × width] to attention output [n, tokens, width].

    In bf16, two matrix products and a softmax take a third of the time of the fused kernel.
    """
    projections = qkv.unflatten(2, (3, head_count, -1)).unbind(2)
    queries, keys, values = (projection.transpose(1, 2) for projection in projections)
    attended: Tensor
    if qkv.dtype == torch.bfloat16:
        # The softmax is invariant to the mean key, which would only cost the logits precision.
        mean_key = keys.detach().mean(dim=2, keepdim=True)
        keys = keys.clone(memory_format=torch.contiguous_format).sub_(mean_key)
        logits = (queries * queries.shape[-1] ** -0.5) @ keys.mT
        attended = logits.softmax(dim=-1) @ values
    else:
        attended = functional.scaled_dot_product_attention(queries, keys, values)
    return attended.transpose(1, 2).flatten(2)


def _apply_checkpointed_linear(
    linear: nn.Linear, transform: Callable[..., Tensor], *inputs: Tensor
) -> Tensor:
    """Return `linear(transform(*inputs))`, in the dtype of the first input."""
    output: Tensor = _CheckpointedLinear.apply(transform, linear.weight, linear.bias, *inputs)
    return output


class _CheckpointedLinear(torch.autograd.Function):
    """A transform and a linear layer. The backward pass recomputes only the transform."""

    @staticmethod
    def forward(ctx: Any, transform: Any, weight: Tensor, bias: Tensor, *inputs: Tensor) -> Tensor:
        ctx.transform = transform
        ctx.save_for_backward(weight, *inputs)
        return _apply_linear_as_convolution(transform(*inputs), weight, bias)

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> Any:
        weight, *saved_inputs = ctx.saved_tensors
        inputs = [tensor.detach().requires_grad_() for tensor in saved_inputs]
        with torch.enable_grad():
            transformed = ctx.transform(*inputs)
        input_gradients = torch.autograd.grad(
            transformed, inputs, output_gradient @ weight.to(output_gradient.dtype)
        )
        token_gradients = output_gradient.flatten(0, 1)
        weight_gradient = token_gradients.T @ transformed.flatten(0, 1)
        return None, weight_gradient, token_gradients.sum(dim=0), *input_gradients


def _apply_linear_as_convolution(tokens: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Apply a linear layer as a 1×1 convolution.

    The convolution fuses the bias addition, and is twice as fast in fp32 on AMD processors.
    """
    column = tokens.reshape(1, -1, 1, tokens.shape[-1]).movedim(3, 1)
    # Dilation has no effect on a 1×1 kernel, but without it PyTorch falls back to a matrix product
    # when it has one thread.
    output = functional.conv2d(column, weight[:, :, None, None], bias, dilation=2)
    return output.movedim(1, 3).reshape(*tokens.shape[:-1], len(weight))
