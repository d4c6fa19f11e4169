"""Model files: named fp32 tensors in safetensors, with a `ModelInfo` in the metadata."""

import json
import shlex
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel, computed_field
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from trajdist.cohort.compatibility import DepthUsage
from trajdist.errors import TrajdistError
from trajdist.models.base import Model
from trajdist.models.spec import Calibration, ModelSpec
from trajdist.registry import ENCODERS, OBJECTIVES, TASKS
from trajdist.utils.files import check_format_version, write_atomically

FORMAT_VERSION = 3
METADATA_KEY = "trajdist"
# The config keys that can select a plugin's component of a model.
PLUGIN_REGISTRIES = {
    "objective": OBJECTIVES,
    "task": TASKS,
    "snapshot.backbone": ENCODERS,
    "temporal.backbone": ENCODERS,
}


class CorruptWeightsError(TrajdistError):
    """A weights file is corrupt, or was not written by trajdist."""


class ModelInfo(BaseModel):
    """The metadata of a weights file. The field names are part of the stored format.

    Attributes:
        spec: The description from which the model is built.
        step: The number of completed training steps.
        cohorts: The fingerprints of the training cohorts, with the main one first.
        score: The validation score that selected these weights, if any. Higher is better.
        data: Counts that describe each split that the model learned from.
        calibration: The calibration that was fitted to these weights, if any.
        has_stopped_early: Whether `validation.stop_after` ended the run at `step`.
    """

    spec: ModelSpec
    step: int
    cohorts: list[str]
    score: list[float] | None = None
    data: dict[str, dict[str, int]] = {}
    calibration: Calibration | None = None
    has_stopped_early: bool = False

    @computed_field  # type: ignore[prop-decorator]
    @property
    def format_version(self) -> int:
        """The lowest version whose readers apply this model correctly.

        A reader of version 1 would ignore the preprocessing rule and the pooling of visits.
        """
        if self.spec.has_version_3_keys:
            return 3
        is_version_1 = self.spec.preprocessing.is_default and not self.spec.pools_visits
        return 1 if is_version_1 else 2


def save_weights(path: Path, weights: dict[str, Tensor], info: ModelInfo) -> None:
    """Write CPU `weights` to `path` atomically, with `info` and a CRC-32 of each tensor."""
    with write_atomically(path) as temporary_path:
        checksums = {name: _compute_checksum(tensor) for name, tensor in weights.items()}
        metadata = {METADATA_KEY: info.model_dump_json(), "crc32": json.dumps(checksums)}
        save_tensors(temporary_path, weights, metadata)


def save_tensors(
    path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None
) -> None:
    """Write a safetensors file whose permissions follow the umask.

    Raises:
        TrajdistError: If safetensors cannot write the file.
    """
    # safetensors ignores the umask, which would make the file unreadable to other users.
    path.touch()
    default_mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        raise TrajdistError(f"cannot write {path}: {error}") from None
    path.chmod(default_mode)


def read_model_info(path: Path) -> ModelInfo:
    """Read the metadata of a weights file, without its tensors.

    Raises:
        CorruptWeightsError: If the metadata is missing or invalid.
    """
    with _open_weights_file(path) as file:
        fields = json.loads(file.metadata()[METADATA_KEY])
        check_format_version(path, fields["format_version"], FORMAT_VERSION)
        return ModelInfo.model_validate(fields)


def read_weights(path: Path, prefix: str = "") -> dict[str, Tensor]:
    """Read the tensors whose names start with `prefix`, and strip `prefix` from their names.

    Raises:
        CorruptWeightsError: If the file is invalid, or a tensor does not match its checksum.
    """
    with _open_weights_file(path) as file:
        checksums = json.loads(file.metadata()["crc32"])
        weights = {name: file.get_tensor(name) for name in checksums if name.startswith(prefix)}
        for name, tensor in weights.items():
            if _compute_checksum(tensor) != checksums[name]:
                raise ValueError(f"{name} does not match its checksum")
    return {name.removeprefix(prefix): tensor for name, tensor in weights.items()}


def check_plugins_imported(path: Path, spec: ModelSpec, keys: Iterable[str] | None = None) -> None:
    """Raise unless the user has imported the plugins that the model in `path` was built with.

    Args:
        path: The weights file, for the error message.
        spec: The model's specification.
        keys: The config keys whose components are needed. By default, all are.

    Raises:
        TrajdistError: If a component is not registered. It names the plugin, without importing it.
    """
    for key in PLUGIN_REGISTRIES if keys is None else keys:
        component, registry = spec.plugin_components.get(key), PLUGIN_REGISTRIES[key]
        if component is None or component.name in registry:
            continue
        description = f"{path} uses the {registry.kind} {component.name!r}"
        if component.plugin == "__main__":
            raise TrajdistError(
                f"{description}, which the training script or notebook registered itself. Register "
                "it again first, or move that code to a file and pass --plugin FILE.py."
            )
        raise TrajdistError(
            f"{description} from the plugin {component.plugin!r}, which is not imported "
            f"automatically. If you trust it, pass --plugin {shlex.quote(component.plugin)} (or "
            "its .py file), or plugins=[...] in Python."
        )


def read_model(path: Path, is_for_training: bool = False) -> Model:
    """Build the model that a weights file describes on the CPU, and load its weights.

    Args:
        path: The weights file.
        is_for_training: Whether to restore the run's LoRA adapters and frozen blocks. Otherwise
            the adapters are merged into the weights that they adapt.

    Raises:
        TrajdistError: If the file is corrupt, or the model needs a plugin that is not imported.
    """
    spec = read_model_info(path).spec
    check_plugins_imported(path, spec)
    model: Model = OBJECTIVES[spec.objective].model_class(spec)
    if is_for_training:
        model.prepare_fine_tuning()
    model.load_state_dict(read_weights(path))
    return model


def _compute_checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.numpy().data)


@contextmanager
def _open_weights_file(path: Path) -> Iterator[Any]:
    """Open a safetensors file, and convert the block's parse errors to `CorruptWeightsError`."""
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (KeyError, SafetensorError, TypeError, ValueError) as error:
        raise CorruptWeightsError(
            f"{path} is corrupt, or is not a trajdist model: {error}"
        ) from None


def get_model_depth_usage(spec: ModelSpec) -> DepthUsage:
    """Return the bit-depth mapping of a model's training images, and whether it affected any."""
    return DepthUsage(spec.depth_mapping, spec.depends_on_mapping)
