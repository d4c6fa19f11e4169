"""The optimizer, and its learning rate as a pure function of the step."""

import math

import torch
from timm.optim import param_groups_layer_decay
from torch import nn

from trajdist.config.schema import TrainConfig
from trajdist.errors import TrajdistError
from trajdist.models.base import Model
from trajdist.models.encoders.backbone import find_backbones
from trajdist.models.encoders.fine_tuning import find_adapter_parameters
from trajdist.training.weight_average import enable_weight_average

# Attention's key biases have a true gradient of zero. With Adam's usual 1e-8, their rounding
# noise becomes full-sized updates, which depend on the number of ranks.
ADAM_EPSILON = 1e-6
SGD_MOMENTUM = 0.9


def build_optimizer(model: Model, config: TrainConfig) -> torch.optim.Optimizer:
    """Build a fused optimizer, with one parameter group per learning rate and weight decay.

    Each group has its `peak_lr`. Call `set_lr` before each step.
    """
    grouped_parameters: dict[tuple[float, float], list[nn.Parameter]] = {}
    encoder_parameters = model.get_encoder_parameters()
    # LoRA adapters are new parameters like the heads, and need the full learning rate too.
    scaled_parameters = encoder_parameters - find_adapter_parameters(model)
    no_decay_parameters = model.get_no_decay_parameters()
    layer_scales = _compute_layer_scales(model, config.layer_decay)
    for parameter in model.parameters():
        peak_lr = config.lr * (config.backbone_lr_scale if parameter in scaled_parameters else 1)
        peak_lr *= layer_scales.get(parameter, 1)
        decay = config.weight_decay
        if parameter in no_decay_parameters:
            decay = 0
        elif parameter not in encoder_parameters and config.head_weight_decay is not None:
            decay = config.head_weight_decay
        grouped_parameters.setdefault((peak_lr, decay), []).append(parameter)
    groups = [
        {"params": parameters, "peak_lr": peak_lr, "weight_decay": decay}
        for (peak_lr, decay), parameters in grouped_parameters.items()
    ]
    optimizer: torch.optim.Optimizer
    if config.optimizer == "sgd":
        optimizer = torch.optim.SGD(groups, momentum=SGD_MOMENTUM, fused=True)
    else:
        optimizer = torch.optim.AdamW(groups, eps=ADAM_EPSILON, fused=True)
    if config.ema:
        enable_weight_average(optimizer, config.ema)
    return optimizer


def _compute_layer_scales(model: Model, layer_decay: float) -> dict[nn.Parameter, float]:
    """Return `layer_decay` ** (number of later layers) for each trainable backbone parameter.

    Raises:
        TrajdistError: If `layer_decay` is below 1, and an encoder does not declare its layers.
    """
    scales: dict[nn.Parameter, float] = {}
    for backbone in find_backbones(model):
        if layer_decay == 1 or not list(backbone.parameters()):
            continue
        if not hasattr(backbone.net, "group_matcher"):
            raise TrajdistError(
                f"train.layer_decay={layer_decay} needs timm's `group_matcher` method, which the "
                f"encoder {type(backbone.net).__name__} lacks. Set it to 1."
            )
        for group in param_groups_layer_decay(backbone.net, layer_decay=layer_decay):
            scales |= dict.fromkeys(group["params"], group["lr_scale"])
    return scales


def compute_lr_factor(step: int, total_steps: int, warmup_fraction: float) -> float:
    """Return the learning rate of `step`, as a fraction of the peak.

    The schedule is a linear warm-up followed by cosine decay. Steps count from 1, and none has a
    learning rate of zero.
    """
    warmup_steps = math.ceil(warmup_fraction * total_steps)
    if step <= warmup_steps:
        return step / warmup_steps
    return 0.5 + 0.5 * math.cos(math.pi * (step - warmup_steps) / (total_steps - warmup_steps + 1))


def set_lr(optimizer: torch.optim.Optimizer, factor: float) -> None:
    """Set each group's learning rate to `factor` times its `peak_lr`."""
    for group in optimizer.param_groups:
        if isinstance(group["lr"], torch.Tensor):  # a CUDA graph reads it at this address
            group["lr"].fill_(group["peak_lr"] * factor)
        else:
            group["lr"] = group["peak_lr"] * factor
