"""Image encoders in the format of the transformers library, which is imported only for them.

Only the model classes that transformers itself contains are built. A repository's code never runs.
"""

import inspect
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import accumulate
from typing import Any, cast

import torch
from torch import Tensor, nn

from trajdist.config.schema import Architecture, EncoderConfig
from trajdist.errors import TrajdistError
from trajdist.models.encoders.local_weights import check_keys, read_state_dict

# Config keys that hold a path or class names, or that can select code outside the library.
OMITTED_KEY_PATTERN = re.compile(
    r"_.*|name_or_path|id2label|label2id|auto_map|custom_pipelines|.*_implementation"
    r"|quantization_config|transformers_weights|transformers_version|(torch_)?dtype"
)
# Config keys that make a training pass random, and so dependent on the number of ranks.
DROPOUT_KEY_PATTERN = re.compile(r".*(dropout|layerdrop|drop_(path|rate|connect)).*|mask_ratio")
POSITION_AUGMENTATION_KEYS = ("pos_embed_shift", "pos_embed_jitter", "pos_embed_rescale")
# The name of the block that contains a tensor. A stage's `layers` or `blocks` take precedence.
BLOCK_NAME_PATTERN = re.compile(r"(.*\.(?:layers|blocks)\.\d+|.*?\.layer\.\d+)\.")


class TransformersEncoder(nn.Module):
    """A transformers model with the part of timm's interface that trajdist uses.

    Args:
        model: The model, without a task head.
        library_version: The version of transformers that named the keys of stored weights.

    Attributes:
        num_prefix_tokens: The number of class, distillation and register tokens.
        feature_info: Names the last layer with a spatial output, from which heat maps are computed.
    """

    def __init__(self, model: Any, library_version: str) -> None:
        super().__init__()
        self.model, self.library_version = model, library_version
        self.argument_names = tuple(inspect.signature(model.forward).parameters)
        token_names = ("cls_token", "class_embedding", "distillation_token", "register_tokens")
        self.num_prefix_tokens = sum(
            parameter.shape[:-1].numel()
            for name, parameter in model.named_parameters()
            if name.endswith(token_names)
        )
        block_names = list(filter(None, map(_find_block_name, self.state_dict())))
        self.feature_info = [
            {"module": self._find_spatial_layer(name)} for name in block_names[-1:]
        ]
        cast(Any, self).register_load_state_dict_pre_hook(_reject_renamed_keys)

    def forward(self, images: Tensor) -> Tensor:
        """Return features [n, width]: the pooled output, or else the class token or token mean."""
        arguments: dict[str, Any] = {"pixel_values": images, "return_dict": True}
        if "interpolate_pos_encoding" in self.argument_names:
            arguments["interpolate_pos_encoding"] = True
        if "noise" in self.argument_names:  # ViT-MAE orders its patches by it, and else at random
            patch_count = (images.shape[-1] // self.model.config.patch_size) ** 2
            patch_indices = torch.arange(patch_count, device=images.device)
            arguments["noise"] = patch_indices.expand(images.shape[0], -1)
        output = self.model(**arguments)
        if (pooled_features := getattr(output, "pooler_output", None)) is not None:
            features = pooled_features.flatten(1)
        elif output.last_hidden_state.ndim == 4:
            features = output.last_hidden_state.mean(dim=(2, 3))
        elif self.num_prefix_tokens:
            features = output.last_hidden_state[:, 0]
        else:
            features = output.last_hidden_state.mean(dim=1)
        return cast(Tensor, features)

    def group_matcher(self, coarse: bool = False) -> Callable[[str], int]:
        """Return a function from a parameter's name to its depth, as timm's method does.

        The embeddings have depth 0, and block i has depth i + 1. A layer after a block belongs to
        the next depth.
        """
        names = list(self.state_dict())
        block_names = list(map(_find_block_name, names))
        depths = {name: i for i, name in enumerate(dict.fromkeys(filter(None, block_names)), 1)}
        reached_depths = accumulate((depths.get(name, 0) for name in block_names), max)
        return {
            name: depth + (depth > 0 and not block_name)
            for name, block_name, depth in zip(names, block_names, reached_depths, strict=True)
        }.__getitem__

    def set_grad_checkpointing(self) -> None:
        """Recompute each block's activations in the backward pass."""
        assert self.model.supports_gradient_checkpointing
        self.model.activation_checkpointing_enable({"use_reentrant": False})

    def _find_spatial_layer(self, block_name: str) -> str:
        """Return the name of the norm before a block's attention, or else that of the block."""
        layers = dict(self.get_submodule(block_name).named_children())
        norm_names = [name for name, layer in layers.items() if isinstance(layer, nn.LayerNorm)]
        has_attention = any("Attention" in type(layer).__name__ for layer in layers.values())
        return f"{block_name}.{norm_names[0]}" if has_attention and norm_names else block_name


def describe_transformers_model(settings: dict[str, Any], name: str) -> Architecture:
    """Return the architecture of the image encoder in a `config.json`, with every default.

    Raises:
        TrajdistError: If transformers is not installed, or has no such image encoder.
    """
    if isinstance(settings.get("vision_config"), dict):  # a model of images and text, like CLIP
        settings = _build_model_config(settings, name).vision_config.to_dict()
    model_config = _build_model_config(settings, name)
    _get_model_class(model_config, name)
    return Architecture(
        library="transformers",
        library_version=_import_transformers().__version__,
        config=_omit_keys(json.loads(model_config.to_json_string(use_diff=False))),
    )


def create_transformers_encoder(
    config: EncoderConfig, image_size: int, download_weights: bool
) -> nn.Module:
    """Build `config.architecture`, without randomness unless the config sets a rate.

    Args:
        config: The encoder's config. Its `options` override keys of the model's `config.json`.
        image_size: Unused. transformers resizes position embeddings in each forward pass.
        download_weights: Whether to load the initial weights that `config` requests.

    Raises:
        TrajdistError: If an option is unknown, or the weights are unavailable or do not match.
    """
    assert config.architecture
    settings = _apply_options(config.architecture.config, config)
    model_config = _build_model_config(settings, config.backbone)
    model_class = _get_model_class(model_config, config.backbone)
    with _translate_errors(config.backbone):
        with torch.device("meta"):
            meta_model = model_class(model_config)
        # A ViT's pooler is a dense layer that its classifiers skip, and most checkpoints lack.
        has_dense_pooler = hasattr(getattr(meta_model, "pooler", None), "dense")
        arguments = {"add_pooling_layer": False} if has_dense_pooler else {}
        if download_weights and config.is_pretrained:
            model = _load_pretrained_model(meta_model, config, arguments)
        else:
            model = model_class(model_config, **arguments)
    return TransformersEncoder(model, config.architecture.library_version).train()


def _apply_options(settings: dict[str, Any], config: EncoderConfig) -> dict[str, Any]:
    """Return `settings` with their randomness disabled, and then with the config's overrides."""
    options = config.options | ({"drop_path_rate": config.drop_path} if config.drop_path else {})
    if unknown_keys := sorted(options.keys() - settings.keys()):
        raise TrajdistError(
            f"the config.json of {config.backbone} has no {', '.join(unknown_keys)}. Set "
            "options={} to clear those of another backbone."
        )
    zero_rates = {
        key: 0.0
        for key, value in settings.items()
        if DROPOUT_KEY_PATTERN.fullmatch(key) and isinstance(value, float)
    }
    no_augmentation = {key: None for key in POSITION_AUGMENTATION_KEYS if key in settings}
    # These select the stages of a feature pyramid, and must agree with an overridden depth.
    pyramid_keys = ("out_features", "out_indices", "stage_names")
    settings = {key: value for key, value in settings.items() if key not in pyramid_keys}
    return settings | zero_rates | no_augmentation | options


def _load_pretrained_model(
    meta_model: Any, config: EncoderConfig, arguments: dict[str, Any]
) -> Any:
    """Return a model like `meta_model`, with the weights of `config.weights` or of its source."""
    location: str | None = None
    if config.weights:
        arguments = arguments | {"state_dict": read_state_dict(config.weights, meta_model)}
    elif config.local_directory:
        location = str(config.local_directory)
    else:
        location, _, revision = config.backbone.partition(":")[2].partition("@")
        arguments = arguments | {"revision": revision or "main"}
    model, result = type(meta_model).from_pretrained(
        location,
        config=meta_model.config,
        dtype=torch.float32,
        weights_only=True,
        trust_remote_code=False,
        use_kernels=False,  # by default, it replaces layers with code that it downloads
        ignore_mismatched_sizes=True,  # `check_keys` lists them
        output_loading_info=True,
        **arguments,
    )
    unused_keys = [
        key.removeprefix(f"{model.base_model_prefix}.") for key in result["unexpected_keys"]
    ]
    check_keys(
        model,
        config.weights or config.backbone,
        result["missing_keys"],
        [key for key in unused_keys if not key.startswith("pooler.") and "mask_token" not in key],
        [key for key, *_ in result["mismatched_keys"]],
    )
    # The tensors may map the file or share its storage, and the file may change during the run.
    for tensor in model.state_dict(keep_vars=True).values():
        tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)
    return model


def _build_model_config(settings: dict[str, Any], name: str) -> Any:
    """Return transformers' config object for the contents of a `config.json`."""
    transformers = _import_transformers()
    model_type = settings.get("model_type")
    if model_type not in transformers.CONFIG_MAPPING:
        raise TrajdistError(
            f"transformers {transformers.__version__} has no model_type {model_type!r}, which "
            f"{name} needs, and a repository's own code is never run. Upgrade transformers, or "
            "register the model in a plugin."
        )
    if "timm" in str(model_type) or settings.get("backbone") or settings.get("backbone_config"):
        raise TrajdistError(f"{name} wraps another model. Name that one as the backbone.")
    with _translate_errors(name):
        return transformers.CONFIG_MAPPING[model_type].from_dict(_omit_keys(settings))


def _get_model_class(model_config: Any, name: str) -> Any:
    """Return the class without a task head for `model_config`, which must encode images."""
    model_class = _import_transformers().MODEL_MAPPING.get(type(model_config), None)
    if getattr(model_class, "main_input_name", None) != "pixel_values":
        raise TrajdistError(f"{name} is a {model_config.model_type} model, not an image encoder")
    return model_class


def _omit_keys(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the nested `settings` without the keys of `OMITTED_KEY_PATTERN`."""
    return {
        key: _omit_keys(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not OMITTED_KEY_PATTERN.fullmatch(str(key))
    }


def _find_block_name(tensor_name: str) -> str:
    """Return the name of the block that contains a tensor, or an empty string."""
    match = BLOCK_NAME_PATTERN.match(tensor_name)
    return match[1] if match else ""


def _reject_renamed_keys(
    encoder: TransformersEncoder, state_dict: dict[str, Tensor], prefix: str, *_: Any
) -> None:
    """Raise if stored weights lack a layer, because a release of transformers has renamed it."""
    stored_keys = {key.replace(".base_layer.", ".") for key in state_dict}
    for key in encoder.state_dict(prefix=prefix):
        if key.replace(".base_layer.", ".") not in stored_keys:
            raise TrajdistError(
                f"the stored weights have no {key}, which transformers "
                f"{_import_transformers().__version__} expects. Install transformers=="
                f"{encoder.library_version}, with which they were trained."
            )


@contextmanager
def _translate_errors(name: str) -> Iterator[None]:
    """Convert transformers' errors to `TrajdistError`, and hide its own report of the keys."""
    logging = _import_transformers().logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    except TrajdistError:
        raise
    except Exception as error:  # transformers, huggingface_hub and safetensors raise many types
        raise TrajdistError(f"cannot build the backbone {name}: {error}") from None
    finally:
        logging.set_verbosity(verbosity)


def _import_transformers() -> Any:
    """Import and return transformers, or raise `TrajdistError` if it is not installed."""
    if not find_spec("transformers"):
        raise TrajdistError(
            "this backbone is in transformers' format: install trajdist with its [transformers] "
            "extra"
        )
    import transformers

    return transformers
