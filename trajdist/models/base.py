"""The base class of the model that an objective trains."""

from typing import Any, ClassVar

from torch import Tensor, nn

from trajdist.errors import TrajdistError
from trajdist.models.encoders import fine_tuning
from trajdist.models.encoders.backbone import Backbone, find_backbones
from trajdist.models.spec import ModelSpec
from trajdist.utils.logging import get_logger

logger = get_logger(__name__)


class Model(nn.Module):
    """The networks that an objective trains.

    An objective names its subclass in `Objective.model_class`. The subclass must follow these
    rules:

    - Its constructor has this signature, and builds the same modules from the same `spec`. A
      stored model is rebuilt from `spec` alone, without its config or cohort.
    - It initializes weights from PyTorch's global generator, which the trainer seeds.
    - Its output for one image or trajectory does not depend on the rest of the batch. That rules
      out batch statistics. Wrap each image encoder in a `Backbone`, which removes BatchNorm.
    - Its forward pass uses every parameter, even on an empty batch, because DDP and ZeRO wait for
      a gradient for each one.

    The names of submodules, parameters and buffers are the keys of stored weights and optimizer
    states. Renaming one makes existing files unreadable.

    Args:
        spec: The model's description, which is stored with its weights.
        download_weights: Whether backbones load their pretrained weights. It is false when stored
            weights will replace them.

    Attributes:
        branch_names: The submodules that `init.snapshot` and `init.temporal` can initialize.
        supports_grouping: Whether backbones may split a batch into groups on a CPU.
    """

    branch_names: ClassVar[tuple[str, ...]] = ()
    supports_grouping: ClassVar[bool] = True

    def __init__(self, spec: ModelSpec, download_weights: bool = False) -> None:
        super().__init__()
        self.spec = spec

    def get_encoder_parameters(self) -> set[nn.Parameter]:
        """Return the trainable parameters of the image encoders: by default, of every `Backbone`.

        `train.backbone_lr_scale` applies to them. If there are none, the trainer skips the
        backward pass through `Objective.forward_encoders` for cached micro-batches.
        """
        return {weight for backbone in find_backbones(self) for weight in backbone.parameters()}

    def get_no_decay_parameters(self) -> set[nn.Parameter]:
        """Return the parameters without weight decay: `ndim <= 1`, or declared by a backbone."""
        vectors = {parameter for parameter in self.parameters() if parameter.ndim <= 1}
        declared_sets = [backbone.get_no_decay_parameters() for backbone in find_backbones(self)]
        return vectors.union(*declared_sets)

    def enable_activation_checkpointing(self) -> None:
        """Make each backbone recompute its activations in the backward pass.

        Raises:
            TrajdistError: If an encoder does not implement `set_grad_checkpointing()`.
        """
        for backbone in find_backbones(self):
            try:
                backbone.net.set_grad_checkpointing()
            except (AssertionError, AttributeError):
                raise TrajdistError(
                    f"the encoder {type(backbone.net).__name__} does not support "
                    "train.activation_checkpointing. Set it to false."
                ) from None

    def prepare_fine_tuning(self) -> None:
        """Freeze each backbone's `frozen_blocks`, and add its LoRA adapters.

        Only a model that trains needs this. Without adapters, a backbone merges those of the
        weights that it loads.

        Raises:
            TrajdistError: If a backbone lacks the blocks or layers that its config names.
        """
        for backbone in find_backbones(self):
            trainable_parameters = fine_tuning.select_trainable_parameters(
                backbone.net, backbone.config
            )
            _convert_to_buffers(backbone, set(backbone.parameters()) - trainable_parameters)
            if backbone.config.lora_rank:
                unused_names = _find_unused_parameters(backbone, self.spec.image_size)
                fine_tuning.reject_bypassed_adapters(list(unused_names), backbone.config)

    def freeze_submodule(self, submodule_name: str) -> None:
        """Convert a submodule's parameters to buffers, which no strategy shards or updates.

        The buffers keep the parameters' names, so the keys of the state dict do not change.
        """
        module = self.get_submodule(submodule_name)
        _convert_to_buffers(module, set(module.parameters()))

    def freeze_unused_parameters(self) -> None:
        """Freeze the parameters that a backbone's output does not depend on.

        They would get no gradient, and every strategy requires one for each parameter. In a
        plugin's encoder they may be a mistake, so a warning names them.
        """
        for backbone in find_backbones(self):
            unused_parameters = _find_unused_parameters(backbone, self.spec.image_size)
            names = [name for name, weight in unused_parameters.items() if weight.requires_grad]
            if names and backbone.is_plugin:
                logger.warning(
                    f"the encoder's parameters {', '.join(names)} get no gradient from "
                    "a blank image, so they are frozen."
                )
            _convert_to_buffers(backbone, set(unused_parameters.values()))


def _find_unused_parameters(backbone: Backbone, image_size: int) -> dict[str, nn.Parameter]:
    """Return the parameters of `backbone.net` that get no gradient from a blank image, by name."""
    parameters: dict[str, nn.Parameter] = dict(backbone.net.named_parameters())
    if not parameters:
        return {}
    output = backbone(backbone.mean.new_zeros(1, 3, image_size, image_size))
    if _find_leaf_tensors(output) >= set(parameters.values()):
        return {}
    # Reentrant checkpointing hides parameters from the graph, so only a backward pass can tell.
    if output.requires_grad:
        output.sum().backward()
    unused_parameters = {name: weight for name, weight in parameters.items() if weight.grad is None}
    backbone.zero_grad()
    return unused_parameters


def _convert_to_buffers(module: nn.Module, parameters: set[nn.Parameter]) -> None:
    """Replace each of `parameters` in `module` by a buffer with the same name and value."""
    for layer in module.modules():
        for name, parameter in list(layer.named_parameters(recurse=False)):
            if parameter in parameters:
                delattr(layer, name)
                layer.register_buffer(name, parameter.detach())


def _find_leaf_tensors(output: Tensor) -> set[Any]:
    """Return the tensors that a backward pass from `output` would compute gradients for."""
    visited: set[Any] = set()
    pending = [output.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in visited:
            visited.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return {node.variable for node in visited if hasattr(node, "variable")}
