"""The wrapper that makes any encoder's output for an image independent of the rest of its batch."""

import inspect
from typing import Any

import timm
import torch
from timm.optim import param_groups_weight_decay
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.dropout import _DropoutNd

from trajdist.config.schema import EncoderConfig
from trajdist.errors import TrajdistError
from trajdist.models.encoders.fine_tuning import merge_stored_adapters
from trajdist.models.encoders.local_weights import load_plugin_weights
from trajdist.models.encoders.norms import (
    freeze_batch_norm,
    has_untrained_batch_norm,
    replace_batch_norm,
    upcast_layer_norms,
)
from trajdist.models.encoders.policy import ExecutionPolicy
from trajdist.models.encoders.sources import (
    provide_timm_name,
    remove_local_paths,
    resolve_architecture,
)
from trajdist.models.encoders.timm_encoder import create_timm_model
from trajdist.models.encoders.transformers_encoder import create_transformers_encoder
from trajdist.models.encoders.vit import VitBlock, replace_vit_layers
from trajdist.registry import ENCODERS
from trajdist.utils.logging import get_logger

logger = get_logger(__name__)

GPU_BATCH_MULTIPLE = 32
# The names of learned tokens in timm and transformers, which `no_weight_decay()` may omit.
TOKEN_PARAMETER_SUFFIXES = (
    "pos_embed",
    "cls_token",
    "reg_token",
    "position_embeddings",
    "register_tokens",
)


class Backbone(nn.Module):
    """An encoder from timm, transformers or a plugin, with its normalization and execution policy.

    BatchNorm layers are frozen or replaced by GroupNorm, since batch statistics would make the
    result depend on the number of ranks. The docstring of `trajdist.models.encoders` states the
    contract of a plugin's encoder.

    Args:
        config: The encoder's name and options.
        image_size: The side of the input images, in pixels.
        download_weights: Whether to load the initial weights that `config` requests.
        keep_all_tokens: Whether a ViT's last block must compute the patch tokens too.

    Attributes:
        requested_config: The argument `config`.
        config: The config to store, which rebuilds the encoder without any file or download.
        net: The encoder.
        mean: A buffer [3, 1, 1], which is subtracted from the input.
        std: A buffer [3, 1, 1], by which the input is then divided.
        width: The number of features per image.
        policy: The execution policy, which the encoder's replaced layers share.

    Raises:
        TrajdistError: If the encoder cannot be built, or does not map images to [n, width].
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        config: EncoderConfig,
        image_size: int,
        download_weights: bool,
        keep_all_tokens: bool = False,
    ) -> None:
        super().__init__()
        self.requested_config = config
        config = resolve_architecture(config)
        self.config = remove_local_paths(config)
        self.policy = ExecutionPolicy()
        self.is_plugin = not config.architecture and bool(ENCODERS.get_plugin_name(config.backbone))
        create_network = _create_plugin_network if self.is_plugin else _create_timm_network
        if config.architecture and config.architecture.library == "transformers":
            create_network = create_transformers_encoder
        self.net: Any = create_network(config, image_size, download_weights)
        if config.freezes_batch_norm:
            freeze_batch_norm(self.net)
        else:
            replace_batch_norm(self.net)
        upcast_layer_norms(self.net)
        replace_vit_layers(self.net, self.policy, keep_all_tokens)
        self.has_vit_blocks = any(isinstance(module, VitBlock) for module in self.net.modules())
        # Pretraining masks tokens in a hook, which would recompile a whole network for each batch.
        self.supports_compilation = self.has_vit_blocks or not keep_all_tokens
        identity = {"mean": [0.0] * 3, "std": [1.0] * 3}
        # A transformers model has no `pretrained_cfg`, and its resolved config has both values.
        defaults: Any = identity if self.is_plugin else getattr(self.net, "pretrained_cfg", {})
        for name in identity:
            values = getattr(config, name) or defaults[name]
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32).view(3, 1, 1))
        if download_weights and config.weights and not (config.mean and config.std):
            mean, std = (
                ", ".join(f"{value:.3g}" for value in buffer.flatten().tolist())
                for buffer in (self.mean, self.std)
            )
            logger.info(
                f"The inputs of {self.config.backbone} are normalized with mean=[{mean}] and "
                f"std=[{std}]. Set `mean` and `std` if {config.weights.name} expects other values."
            )
        self.width = self._measure_width(config.backbone, image_size)
        self.net.register_load_state_dict_pre_hook(merge_stored_adapters)

    def forward(self, images: Tensor) -> Tensor:
        """Map images [n, 1 or 3, size, size] in [0, 1] to fp32 features [n, width]."""
        if self.policy.group_size is None:
            return self._encode_group(images)
        return torch.cat(list(map(self._encode_group, images.split(self.policy.group_size))))

    def get_no_decay_parameters(self) -> set[nn.Parameter]:
        """Return biases, 1-D parameters, learned tokens and those in `net.no_weight_decay()`."""
        declared_names: set[str] = getattr(self.net, "no_weight_decay", set)()
        groups = param_groups_weight_decay(self.net, 1, no_weight_decay_list=declared_names)
        no_decay_parameters = {
            parameter
            for name, parameter in self.net.named_parameters()
            if name.endswith(TOKEN_PARAMETER_SUFFIXES)
        }
        for group in groups:
            if not group["weight_decay"]:
                no_decay_parameters.update(group["params"])
        return no_decay_parameters

    def _encode_group(self, images: Tensor) -> Tensor:
        """Normalize `images`, and return their fp32 features from one call of the network.

        An empty batch is replaced by a blank image, whose features are discarded. Every parameter
        then gets a zero gradient. Skipping the call would make DDP raise for unused parameters, and
        ZeRO hang.
        """
        image_count = images.shape[0]  # len() would make it a constant in an export
        if image_count == 0:
            images = images.new_zeros(1, *images.shape[1:])
        # A plugin may call `view` on its input, which needs the default memory format.
        memory_format = torch.contiguous_format if self.is_plugin else torch.channels_last
        # Broadcasting over channels is not vectorized in channels-last order, so convert last.
        inputs = ((images - self.mean) / self.std).contiguous(memory_format=memory_format)
        features: Tensor
        if (compiler := self.policy.get_compiler(self)) and not self.has_vit_blocks:
            features = compiler(type(self.net).forward)(self.net, inputs)
        else:  # ViT blocks compile themselves, and share one compilation
            features = self.net(inputs)
        return features[:image_count].float()

    @torch.no_grad()
    def _measure_width(self, backbone_name: str, image_size: int) -> int:
        """Return the number of features, by encoding one blank image."""
        try:
            features = self(torch.zeros(1, 3, image_size, image_size))
        except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
            # transformers rejects an input with a ValueError, but a plugin's needs its traceback.
            if self.is_plugin and isinstance(error, ValueError):
                raise
            raise TrajdistError(
                f"the backbone {backbone_name} cannot take 3 channels of {image_size} px and "
                f"return one tensor. Grayscale images are also given as 3 channels: {error}"
            ) from error
        if features.ndim != 2:
            raise TrajdistError(
                f"the backbone {backbone_name} must return features of shape [n, width], but "
                f"returned {list(features.shape)} for one image"
            )
        return int(features.shape[1])


def find_backbones(model: nn.Module) -> list[Backbone]:
    """Return every `Backbone` in `model`, in the order of its submodules."""
    return [module for module in model.modules() if isinstance(module, Backbone)]


def encode_images(backbone: nn.Module, images: Tensor) -> Tensor:
    """Return `backbone(images)`, with a batch size that suits inference on a GPU.

    There, a batch of more than 8 images is padded to a multiple of `GPU_BATCH_MULTIPLE`, because
    cuDNN builds kernels for each new batch size, which takes longer than the forward pass.
    """
    image_count = len(images)
    is_gpu_inference = images.is_cuda and isinstance(backbone, Backbone) and not backbone.training
    if is_gpu_inference and image_count > GPU_BATCH_MULTIPLE // 4:
        padding_count = -image_count % GPU_BATCH_MULTIPLE
        padded_images = functional.pad(images, (0, 0, 0, 0, 0, 0, 0, padding_count))
        padded_features: Tensor = backbone(padded_images)
        return padded_features[:image_count]
    features: Tensor = backbone(images)
    return features


def _disable_dropout(model: Any) -> None:
    """Set all dropout rates to 0. Some timm models, such as Swin, have nonzero defaults."""
    for layer in model.modules():
        if isinstance(layer, _DropoutNd):
            layer.p = 0.0
        for attribute_name in ("drop_prob", "drop_rate", "drop_path_rate"):
            if hasattr(layer, attribute_name):
                setattr(layer, attribute_name, 0.0)


def _create_timm_network(
    config: EncoderConfig, image_size: int, download_weights: bool
) -> nn.Module:
    """Create the timm model `config.backbone`, without dropout unless the config sets a rate."""
    options = {"drop_path_rate": config.drop_path or None, **config.options}
    overlay = options.get("pretrained_cfg_overlay")
    if (
        download_weights
        and not config.pretrained
        and isinstance(overlay, dict)
        and "file" in overlay
    ):
        raise TrajdistError(
            "pretrained=false would ignore options.pretrained_cfg_overlay.file. Name the file in "
            "snapshot.weights or temporal.weights instead."
        )
    pretrained = download_weights and config.pretrained
    weights_path = config.weights if download_weights else None
    needs_source = pretrained and not weights_path
    with provide_timm_name(config, needs_source) as model_name:
        network = create_timm_model(image_size, model_name, pretrained, weights_path, **options)
    if not config.drop_path and not any("drop" in option for option in config.options):
        _disable_dropout(network)
    return network


def _create_plugin_network(
    config: EncoderConfig, image_size: int, download_weights: bool
) -> nn.Module:
    """Call the factory that a plugin registered as `config.backbone`.

    Raises:
        TrajdistError: If the name is also a timm model's, `config.drop_path` is set, or the factory
            rejects `config.options` or does not return an `nn.Module`.
    """
    name = config.backbone
    if timm.is_model(name):
        raise TrajdistError(
            f"the plugin {ENCODERS.get_plugin_name(name)} registers the encoder {name!r}, which is "
            "also a timm model. Register it under another name."
        )
    if config.drop_path:
        raise TrajdistError(
            f"drop_path={config.drop_path} applies only to timm models, and {name} is a plugin's "
            "encoder. Pass the rate in its options."
        )
    factory = ENCODERS[name]
    try:
        inspect.signature(factory).bind(image_size, **config.options)
    except TypeError as error:
        raise TrajdistError(
            f"the encoder {name} cannot take the options {config.options}: {error}. "
            "Set options={} to clear those of another backbone."
        ) from None
    network = factory(image_size, **config.options)
    if not isinstance(network, nn.Module):
        raise TrajdistError(
            f"the encoder factory {name} must return an nn.Module, but returned "
            f"{type(network).__name__}"
        )
    if download_weights and config.weights:
        load_plugin_weights(network, config.weights, name)
    # Stored weights replace the statistics later, unless this is a new run's model.
    is_frozen_by_default = config.batch_norm == "auto" and config.pretrained
    if download_weights and is_frozen_by_default and has_untrained_batch_norm(network):
        raise TrajdistError(
            f"the encoder {name} has untrained BatchNorm layers, which would be frozen and so "
            "would not normalize. Set pretrained=false in its section to use GroupNorm."
        )
    return network
