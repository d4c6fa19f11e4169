"""The built-in encoder factory, which creates any model of the timm library."""

import logging
import re
from functools import partial
from pathlib import Path
from typing import Any, cast

import timm
import torch
from torch import nn

from trajdist.config.fields import LOCAL_DIRECTORY_PREFIX
from trajdist.errors import TrajdistError, find_closest_match
from trajdist.models.encoders.local_weights import (
    check_keys,
    format_keys,
    read_state_dict,
    record_load_result,
)
from trajdist.registry import ENCODERS
from trajdist.utils.logging import get_logger

logger = get_logger(__name__)

TIMM_ENCODER_NAME = "timm"


@ENCODERS.register(TIMM_ENCODER_NAME)
def create_timm_model(
    image_size: int,
    model_name: str,
    pretrained: bool = False,
    weights_path: Path | None = None,
    **options: Any,
) -> nn.Module:
    """Create a timm model without its classifier.

    Args:
        image_size: The side of the input images, in pixels. Only fixed-size models receive it.
        model_name: The model's name in timm.
        pretrained: Whether to download and load its pretrained weights.
        weights_path: A local weights file to load instead, whatever `pretrained` is.
        **options: Passed to `timm.create_model`.

    Raises:
        TrajdistError: If timm has no such model, rejects an option or cannot fetch the weights, or
            if the file does not match the model.
    """
    if ":" not in model_name and not timm.is_model(model_name):
        closest_name = find_closest_match(model_name, [*timm.list_models(), *ENCODERS.list_names()])
        raise TrajdistError(
            f"timm has no backbone {model_name!r}; the nearest is {closest_name!r}. If a plugin "
            "defines it, list that module in the config's `plugins`."
        )
    try:
        create_model: Any = partial(timm.create_model, model_name, num_classes=0)
        with torch.device("meta"):  # allocates no weights; it only reveals the input constraints
            meta_model: Any = create_model(**options | {"checkpoint_path": None})
        if meta_model.pretrained_cfg.get("fixed_input_size"):
            options["img_size"] = image_size
        if weights_path or (pretrained and model_name.startswith(LOCAL_DIRECTORY_PREFIX)):
            return _load_local_model(partial(create_model, **options), meta_model, weights_path)
        with record_load_result() as result:
            model: nn.Module = create_model(pretrained=pretrained, **options)
    except (AssertionError, KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
        hint = " If this machine is offline, see docs/training.md." if pretrained else ""
        if weights_path:
            hint = f". Check that {weights_path} is for this backbone."
        raise TrajdistError(f"cannot build the backbone {model_name}: {error}{hint}") from None
    if result and result[0]:
        logger.warning(
            f"the weights of {model_name} lack {format_keys(result[0])}, which keep their random "
            "initial values. Check the backbone's options."
        )
    return model


def _load_local_model(
    create_model: partial[Any], meta_model: nn.Module, weights_path: Path | None
) -> nn.Module:
    """Create a model with the weights in `weights_path`, or else in its `local-dir:` directory.

    Raises:
        TrajdistError: If the weights do not match `meta_model`, an instance of the same model.
    """
    source = weights_path or create_model.args[0]
    # A nonzero `num_classes` makes timm drop the classifier, and leave the keys to `check_keys`.
    overlay = create_model.keywords.get("pretrained_cfg_overlay", {}) | {"num_classes": 1}
    if weights_path:
        state_dict = read_state_dict(weights_path, meta_model)
        overlay |= {"state_dict": state_dict, "source": "", "custom_load": False}
    timm_logger = logging.getLogger("timm.models._builder")  # it calls any mismatch "expected"
    was_disabled, timm_logger.disabled = timm_logger.disabled, True
    try:
        with record_load_result() as result:
            model = create_model(pretrained=True, pretrained_cfg_overlay=overlay)
    finally:
        timm_logger.disabled = was_disabled
        if result:  # a shape mismatch has raised, but this error lists all keys and is shorter
            missing_keys, unused_keys, messages = result
            reshaped_keys = re.findall(r"size mismatch for (\S+):", "\n".join(messages))
            check_keys(meta_model, source, missing_keys, unused_keys, reshaped_keys)
    if not result:
        raise TrajdistError(f"timm did not load {source}: this backbone has its own loader")
    model.pretrained_cfg.pop("state_dict", None)  # frees the file's tensors
    return cast(nn.Module, model)
