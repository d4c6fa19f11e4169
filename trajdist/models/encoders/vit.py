"""Replacements for the layers of a timm ViT, which follow the encoder's `ExecutionPolicy`.

Each replacement holds the original's weights under the same names, so state dicts are unchanged.
"""

from typing import Any, override

import torch
from timm.layers import Attention, DropPath, LayerNorm, Mlp, PatchEmbed
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

from trajdist.models.encoders import cpu_kernels
from trajdist.models.encoders.policy import ExecutionPolicy
from trajdist.models.encoders.reformulations import (
    forward_folded_block,
    is_patch_projection,
    project_patches,
)


class VitBlock(nn.Module):
    """A transformer block that computes the same function as timm's `Block`.

    Args:
        block: The block whose layers this one takes over.
        policy: The encoder's execution policy.
        supports_cpu_kernels: Whether `cpu_kernels` may compute this block.
        compiles_layers: Whether to compile the attention and the MLP instead of the whole block.
            Blocks with different rates of stochastic depth cannot share one compilation.
    """

    def __init__(
        self, block: Any, policy: ExecutionPolicy, supports_cpu_kernels: bool, compiles_layers: bool
    ) -> None:
        super().__init__()
        self.norm1, self.attn, self.ls1 = block.norm1, block.attn, block.ls1
        self.norm2, self.mlp, self.ls2 = block.norm2, block.mlp, block.ls2
        self.drop_path1, self.drop_path2 = block.drop_path1, block.drop_path2
        self.policy = policy
        self.has_default_layers = has_default_layers(block)
        self.supports_cpu_kernels = supports_cpu_kernels and self.has_default_layers
        self.compiles_layers = compiles_layers

    def forward(self, tokens: Tensor) -> Tensor:
        """Map tokens [n, tokens, width] to the block's output."""
        compiler = self.policy.get_compiler(self)
        if compiler and not self.compiles_layers:
            is_foldable = self.has_default_layers and type(self) is VitBlock
            forward_function = forward_folded_block if is_foldable else type(self).forward_layers
            return compiler(forward_function)(self, tokens)
        fits_cpu_kernels = tokens.shape[1] <= cpu_kernels.MAX_TOKEN_COUNT
        if type(self) is VitBlock and self._can_use_cpu_kernels(tokens) and fits_cpu_kernels:
            return cpu_kernels.forward_block(self, tokens)
        return self.forward_layers(tokens)

    def require_layer_calls(self) -> None:
        """Disable the forms of the block that read a layer's weights without calling the layer."""
        self.has_default_layers = self.supports_cpu_kernels = False

    def forward_layers(self, tokens: Tensor) -> Tensor:
        """Compute the block by calling each of its layers."""
        tokens = tokens + self.drop_path1(self.ls1(self._call_layer(self.attn, self.norm1(tokens))))
        return self._add_mlp_branch(tokens)

    def _add_mlp_branch(self, tokens: Tensor) -> Tensor:
        """Return `tokens` plus the block's second residual branch: norm, MLP and layer scale."""
        update: Tensor = self.drop_path2(self.ls2(self._call_layer(self.mlp, self.norm2(tokens))))
        return tokens + update

    def _call_layer(self, layer: nn.Module, tokens: Tensor) -> Tensor:
        """Call `layer`, in its compiled form if this block compiles layers separately."""
        if self.compiles_layers and (compiler := self.policy.get_compiler(self)):
            return compiler(type(layer).forward)(layer, tokens)
        output: Tensor = layer(tokens)
        return output

    def _can_use_cpu_kernels(self, tokens: Tensor) -> bool:
        """Return whether the block and its policy allow `cpu_kernels`, in an eager CPU pass."""
        if not tokens.is_cpu or torch.compiler.is_compiling():
            return False
        return self.supports_cpu_kernels and self.policy.uses_cpu_kernels


class ClassTokenBlock(VitBlock):
    """A last block that computes only the class token [n, 1, width], which is all that is read."""

    @override
    def forward_layers(self, tokens: Tensor) -> Tensor:
        class_token = tokens[:, :1]
        attended = self._compute_attention(self.norm1(tokens))
        return self._add_mlp_branch(class_token + self.drop_path1(self.ls1(attended)))

    def _compute_attention(self, tokens: Tensor) -> Tensor:
        """Return the attention layer's output for the class token's query alone."""
        attention = self.attn
        if self._can_use_cpu_kernels(tokens):
            return cpu_kernels.compute_class_token_attention(attention, tokens)
        qkv = attention.qkv(tokens).unflatten(2, (3, attention.num_heads, -1))
        queries, keys, values = qkv.permute(2, 0, 3, 1, 4)  # each [n, heads, tokens, head width]
        attended = functional.scaled_dot_product_attention(
            attention.q_norm(queries[:, :, :1]),
            attention.k_norm(keys),
            values,
            dropout_p=attention.attn_drop.p * self.training,
        )
        merged_heads = attention.norm(attended.transpose(1, 2).flatten(2))
        output: Tensor = attention.proj_drop(attention.proj(merged_heads))
        return output


class PatchProjection(nn.Module):
    """The convolution of a patch embedding, as a matrix product where the encoder is compiled."""

    def __init__(self, convolution: nn.Conv2d, policy: ExecutionPolicy) -> None:
        super().__init__()
        self.weight, self.bias = convolution.weight, convolution.bias
        self.kernel_size = convolution.kernel_size
        self.policy = policy

    def forward(self, images: Tensor) -> Tensor:
        """Map images [n, 3, height, width] to tokens [n, token width, rows, columns]."""
        if self.policy.compiler is not None and self.training:
            return project_patches(self, images)
        return functional.conv2d(images, self.weight, self.bias, stride=self.kernel_size)


def replace_vit_layers(network: nn.Module, policy: ExecutionPolicy, keep_all_tokens: bool) -> None:
    """Replace the patch embeddings of `network` and, if it is a standard ViT, its blocks.

    Args:
        network: Any encoder. It is modified in place.
        policy: The policy that the new layers follow.
        keep_all_tokens: Whether the last block must compute the patch tokens too.
    """
    for module in list(network.modules()):
        if type(module) is PatchEmbed and is_patch_projection(module.proj):
            module.add_module("proj", PatchProjection(module.proj, policy))
    if not (isinstance(network, VisionTransformer) and all(map(is_standard_block, network.blocks))):
        return
    is_base_class = type(network) is VisionTransformer  # a subclass may read other tokens too
    is_wide = network.embed_dim >= cpu_kernels.MIN_EMBEDDING_DIM
    supports_cpu_kernels = is_base_class and is_wide and torch.backends.mkldnn.is_available()
    has_drop_path = any(isinstance(layer, DropPath) for layer in network.modules())
    *inner_blocks, last_block = network.blocks
    for index, block in enumerate(inner_blocks):
        network.blocks[index] = VitBlock(block, policy, supports_cpu_kernels, has_drop_path)
    if is_base_class and network.global_pool == "token" and not keep_all_tokens:
        network.blocks[-1] = ClassTokenBlock(
            last_block, policy, supports_cpu_kernels, has_drop_path
        )
    else:  # heat maps hook the last block's first norm, which the CPU kernels do not call
        network.blocks[-1] = VitBlock(last_block, policy, False, has_drop_path)


def is_standard_block(block: nn.Module) -> bool:
    """Return whether `block` is timm's `Block` with its standard, ungated attention."""
    return type(block) is Block and type(block.attn) is Attention and block.attn.gate is None


def has_default_layers(block: Any) -> bool:
    """Return whether `cpu_kernels.forward_block` and `forward_folded_block` can compute `block`.

    That needs timm's `Mlp`, two LayerNorms and no other norm, a bias in each norm and linear layer,
    no dropout, and an activation that has no state and is not in-place.
    """
    attention, mlp, norms = block.attn, block.mlp, (block.norm1, block.norm2)
    if type(mlp) is not Mlp or any(type(norm) not in (LayerNorm, nn.LayerNorm) for norm in norms):
        return False
    biased_layers = (*norms, attention.qkv, attention.proj, mlp.fc1, mlp.fc2)
    optional_norms = (attention.q_norm, attention.norm, mlp.norm)
    return (
        all(layer.bias is not None for layer in biased_layers)
        and all(type(norm) is nn.Identity for norm in optional_norms)
        and not any(layer.p for layer in block.modules() if isinstance(layer, nn.Dropout))
        and not (mlp.act.state_dict() or getattr(mlp.act, "inplace", False))
    )
