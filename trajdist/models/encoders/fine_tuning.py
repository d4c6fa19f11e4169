"""Fine-tuning a part of an encoder: its later blocks, or LoRA adapters from peft.

Only training needs peft. An encoder without adapters merges those of the weights that it loads.
"""

import re
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import torch
from timm.models import group_parameters
from torch import Tensor, nn

from trajdist.config.schema import EncoderConfig
from trajdist.errors import TrajdistError
from trajdist.models.encoders.vit import VitBlock
from trajdist.utils.logging import get_logger

logger = get_logger(__name__)

# The stored keys of an adapted layer, as peft names them, and the encoder's buffer of alpha / rank.
BASE_LAYER_NAME = "base_layer"
DOWN_PROJECTION_KEY = "lora_A.default.weight"
UP_PROJECTION_KEY = "lora_B.default.weight"
SCALE_KEY = "lora_scale"


def select_trainable_parameters(network: nn.Module, config: EncoderConfig) -> set[nn.Parameter]:
    """Return the parameters of `network` to train, after adding the adapters that `config` sets.

    `frozen_blocks` excludes that many blocks and every layer before them. With `lora_rank`, only
    the adapters train, which are added to the linear layers of the remaining blocks.

    Raises:
        TrajdistError: If `network` has too few blocks or no layer to adapt, or if peft is missing.
    """
    parameters = dict(network.named_parameters())
    if config.frozen_blocks:
        frozen_names = _list_frozen_names(network, config)
        parameters = {name: value for name, value in parameters.items() if name not in frozen_names}
    if not config.lora_rank:
        # This is not an error, because a sweep over `lora_rank` may include 0.
        if config.lora_alpha or config.lora_layers:
            logger.warning(
                "lora_alpha and lora_layers have no effect, because lora_rank is 0, so "
                f"{config.backbone} has no adapters. Set lora_rank to use LoRA."
            )
        return set(parameters.values())
    _add_adapters(network, _select_adapted_layers(network, list(parameters), config), config)
    return find_adapter_parameters(network)


def find_adapter_parameters(module: nn.Module) -> set[nn.Parameter]:
    """Return the parameters of every LoRA adapter in `module`."""
    return {
        parameter
        for name, parameter in module.named_parameters()
        if name.endswith((DOWN_PROJECTION_KEY, UP_PROJECTION_KEY))
    }


def reject_bypassed_adapters(unused_names: Sequence[str], config: EncoderConfig) -> None:
    """Raise `TrajdistError` if there are `unused_names`, the adapters that get no gradient."""
    if unused_names:
        layer_names = sorted({name.split(".")[-4] for name in unused_names})
        raise TrajdistError(
            f"{config.backbone} does not call its layers named {', '.join(layer_names)}, so their "
            "LoRA adapters would have no effect. List only other layers in lora_layers."
        )


def merge_stored_adapters(
    network: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: Any
) -> None:
    """Merge the adapters in `state_dict` into their layers' weights, unless `network` has adapters.

    This is a pre-hook of `load_state_dict`, which passes a copy of the caller's dictionary.
    """
    if hasattr(network, SCALE_KEY) or prefix + SCALE_KEY not in state_dict:
        return
    scale = state_dict.pop(prefix + SCALE_KEY)
    for key in [key for key in state_dict if key.startswith(prefix)]:
        layer_name, separator, tensor_name = key.partition(f".{BASE_LAYER_NAME}.")
        if not separator:
            continue
        tensor = state_dict.pop(key)
        if tensor_name == "weight":
            down = state_dict.pop(f"{layer_name}.{DOWN_PROJECTION_KEY}")
            up = state_dict.pop(f"{layer_name}.{UP_PROJECTION_KEY}")
            tensor = tensor + scale * (up.double() @ down.double()).to(tensor.dtype)
        state_dict[f"{layer_name}.{tensor_name}"] = tensor


def _list_blocks(network: Any) -> list[list[str]]:
    """Return the parameter names of each block, from the groups that layer decay uses too.

    The first group is the stem. A group without a matrix, such as a final norm, is not a block.
    """
    groups = group_parameters(network, network.group_matcher(coarse=False))
    return [
        names
        for _, names in sorted(groups.items())[1:]
        if any(network.get_parameter(name).squeeze().ndim > 1 and "." in name for name in names)
    ]


def _list_frozen_names(network: nn.Module, config: EncoderConfig) -> set[str]:
    """Return the names of the parameters up to the end of block number `config.frozen_blocks`."""
    if not hasattr(network, "group_matcher"):
        raise TrajdistError(
            f"frozen_blocks={config.frozen_blocks} needs timm's `group_matcher` method, which the "
            f"encoder {config.backbone} lacks. Set it to 0."
        )
    blocks = _list_blocks(network)
    if config.frozen_blocks >= len(blocks):
        raise TrajdistError(
            f"frozen_blocks={config.frozen_blocks} leaves none of the {len(blocks)} blocks of "
            f"{config.backbone} to train. Lower it, or freeze the whole backbone with train.freeze."
        )
    # Declaration order also covers the input layers that timm's groups omit, such as `reg_token`.
    names = [name for name, _ in network.named_parameters()]
    end_index = max(names.index(name) for name in blocks[config.frozen_blocks - 1]) + 1
    return set(names[:end_index]).union(*blocks[: config.frozen_blocks])


def _select_adapted_layers(
    network: nn.Module, parameter_names: Sequence[str], config: EncoderConfig
) -> list[str]:
    """Return the linear layers whose weight is in `parameter_names`, and that the config lists."""
    layer_names = [
        name
        for name, layer in network.named_modules()
        if type(layer) is nn.Linear and f"{name}.weight" in parameter_names
    ]
    if not layer_names:
        raise TrajdistError(
            f"LoRA adapts linear layers, and {config.backbone} has none to train. Set lora_rank=0, "
            "and use frozen_blocks instead."
        )
    for suffix in config.lora_layers:
        if not any(f".{name}".endswith(f".{suffix}") for name in layer_names):
            choices = sorted({name.rpartition(".")[2] for name in layer_names})
            raise TrajdistError(
                f"lora_layers lists {suffix!r}, but the trainable linear layers of "
                f"{config.backbone} are named {', '.join(choices)}"
            )
    suffixes = tuple(f".{suffix}" for suffix in config.lora_layers)
    return [name for name in layer_names if not suffixes or f".{name}".endswith(suffixes)]


def _add_adapters(network: nn.Module, layer_names: Sequence[str], config: EncoderConfig) -> None:
    """Wrap each of `layer_names` in an adapter, and make the layer's parent call it."""
    if not find_spec("peft"):
        raise TrajdistError("lora_rank needs peft: install trajdist with its [lora] extra")
    import peft

    alpha = config.lora_alpha or config.lora_rank
    pattern = "|".join(map(re.escape, layer_names))
    lora_config = peft.LoraConfig(r=config.lora_rank, lora_alpha=alpha, target_modules=pattern)
    peft.inject_adapter_in_model(lora_config, network)
    network.register_buffer(SCALE_KEY, torch.tensor(alpha / config.lora_rank))
    for module in network.modules():
        if isinstance(module, VitBlock) and find_adapter_parameters(module):
            module.require_layer_calls()
        # timm's EVA, BEiT and Swin V2 attention otherwise reads `qkv.weight` directly.
        if hasattr(module, "qkv_bias_separate"):
            vars(module)["qkv_bias_separate"] = True
        # In evaluation mode, this layer's fused kernel otherwise reads its linear layers' weights.
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        # Under autocast, peft would otherwise make an fp32 copy of each adapter's input.
        if hasattr(module, "cast_input_dtype_enabled"):
            vars(module)["cast_input_dtype_enabled"] = False
