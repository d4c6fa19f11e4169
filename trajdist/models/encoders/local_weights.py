"""Reading a publisher's weights file, and checking that it initializes the whole encoder."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from timm.models import load_state_dict
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from trajdist.errors import MAX_LISTED_ERRORS, TrajdistError
from trajdist.utils.logging import get_logger

logger = get_logger(__name__)

# The entries or key prefixes under which a training checkpoint has its encoder, by priority.
WRAPPER_NAMES = (
    *("module", "_orig_mod", "teacher", "state_dict", "model_state_dict", "model"),
    *("backbone", "base_encoder", "encoder_q", "encoder"),
)
CLASSIFIER_NAMES = ("head", "head_dist", "fc", "classifier")
# DINOv2's training code names a block `blocks.CHUNK.INDEX`.
CHUNK_PATTERN = re.compile(r"^blocks\.\d+(?=\.\d+\.)")


def read_state_dict(path: Path, network: nn.Module) -> dict[str, Tensor]:
    """Read the encoder's tensors from a safetensors or PyTorch file, without running its code.

    Args:
        path: The file.
        network: The encoder, on any device. Its keys tell a wrapper from a part of it.

    Raises:
        TrajdistError: If the file is unreadable, holds arbitrary objects or has no tensors.
    """
    try:
        tensors = dict(_flatten_tensors(load_state_dict(str(path), weights_only=True)))
    except Exception as error:  # pickle, zipfile and safetensors each raise their own types
        reason = str(error).partition(" No automatic")[0].partition("\n")[0]
        raise TrajdistError(
            f"cannot read the weights in {path}: {reason or type(error).__name__}\nThe file must "
            "be a .safetensors file, or a state dict that torch.load reads with weights_only=True."
        ) from None
    if not tensors:
        raise TrajdistError(f"{path} contains no tensors")
    if any(key.startswith(("snapshot.backbone.", "temporal.tcn.")) for key in tensors):
        raise TrajdistError(
            f"{path} is a trajdist model. Name it in init.snapshot or init.temporal."
        )
    tensors = _remove_wrappers(tensors, network)
    if "mask_token" in tensors:
        return {CHUNK_PATTERN.sub("blocks", key): tensor for key, tensor in tensors.items()}
    return tensors


def load_plugin_weights(network: nn.Module, path: Path, name: str) -> None:
    """Load a weights file into the encoder that a plugin registered as `name`.

    Raises:
        TrajdistError: If the file is unreadable, or does not match `network`.
    """
    tensors, expected = read_state_dict(path, network), network.state_dict()
    reshaped_keys = [
        key for key in expected.keys() & tensors if tensors[key].shape != expected[key].shape
    ]
    for key in reshaped_keys:
        tensors[key] = expected[key]  # `check_keys` raises for these
    missing_keys, unused_keys = network.load_state_dict(tensors, strict=False)
    check_keys(network, f"{path} (for {name})", missing_keys, unused_keys, reshaped_keys)


@contextmanager
def record_load_result() -> Iterator[list[list[str]]]:
    """Record the result of `load_state_dict` on a model that the block creates.

    timm converts the keys with a function that only the model's factory knows, and discards the
    result. Hooks on the new modules obtain it, and are removed when the block ends.

    Yields:
        A list that receives the missing keys, the unused keys and PyTorch's error messages. It
        stays empty if no state dict is loaded.
    """
    result: list[list[str]] = []

    def record_lists(*arguments: Any) -> None:
        result[:] = arguments[-3:]  # all modules append to the same three lists

    with ExitStack() as exit_stack:

        def add_hook(module: nn.Module, *_: Any) -> None:
            exit_stack.enter_context(module.register_load_state_dict_pre_hook(record_lists))

        exit_stack.enter_context(register_module_parameter_registration_hook(add_hook))
        yield result


def check_keys(
    network: nn.Module,
    source: Path | str,
    missing_keys: Collection[str],
    unused_keys: Collection[str],
    reshaped_keys: Collection[str],
) -> None:
    """Raise unless the loaded weights define the whole encoder, and log those that were skipped.

    An unused key of a classifier or a decoder is skipped. One inside a part that `network` has,
    such as a block, means that the weights compute another function.

    Args:
        network: The encoder.
        source: The origin of the weights, for messages.
        missing_keys: The encoder's keys that the weights lack.
        unused_keys: The weights' keys that the encoder lacks.
        reshaped_keys: The keys whose shapes differ.

    Raises:
        TrajdistError: If a key is missing, has another shape, or is unused inside the encoder.
    """
    part_names = _get_first_names(unused_keys) - set(CLASSIFIER_NAMES)
    has_unused_layers = any(hasattr(network, name) for name in part_names)
    if missing_keys or reshaped_keys or has_unused_layers:
        keys_by_problem = {
            "missing from the weights": missing_keys,
            "with another shape": reshaped_keys,
            "not in the backbone": unused_keys,
        }
        lines = [
            f"{len(keys)} {problem}: {format_keys(keys)}"
            for problem, keys in keys_by_problem.items()
            if keys
        ]
        heading = f"the keys of {source} do not match the backbone. Check its name and options:"
        raise TrajdistError("\n  ".join([heading, *lines]))
    if unused_keys:
        names = _get_first_names(unused_keys)
        logger.info(f"Skipped {format_keys(names)} in {source}, which the backbone does not use.")


def format_keys(keys: Collection[str]) -> str:
    """Join the first `MAX_LISTED_ERRORS` of the sorted `keys`."""
    return ", ".join(sorted(keys)[:MAX_LISTED_ERRORS]) + ", ..." * (len(keys) > MAX_LISTED_ERRORS)


def _remove_wrappers(tensors: dict[str, Tensor], network: nn.Module) -> dict[str, Tensor]:
    """Descend into `WRAPPER_NAMES`, until some key starts with a name that `network` has."""
    expected_names = _get_first_names(network.state_dict()) - set(CLASSIFIER_NAMES)
    names = _get_first_names(tensors)
    wrapper_name = next((name for name in WRAPPER_NAMES if name in names), None)
    if wrapper_name is None or names & expected_names:
        return tensors
    prefix = f"{wrapper_name}."
    inner_keys = [key for key in tensors if key.startswith(prefix)]
    return _remove_wrappers({key.removeprefix(prefix): tensors[key] for key in inner_keys}, network)


def _get_first_names(keys: Iterable[str]) -> set[str]:
    """Return the part before the first dot of each of `keys`."""
    return {key.partition(".")[0] for key in keys}


def _flatten_tensors(entries: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor in nested `entries` with its dotted key, and skip other values."""
    for name, value in entries.items():
        if isinstance(value, Tensor):
            yield f"{prefix}{name}", value
        elif isinstance(value, Mapping):
            yield from _flatten_tensors(value, f"{prefix}{name}.")
