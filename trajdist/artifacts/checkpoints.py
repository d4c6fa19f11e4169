"""Checkpoint directories, which are written atomically and have one format for every strategy."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from trajdist.artifacts.weights import (
    ModelInfo,
    read_model,
    read_model_info,
    save_tensors,
    save_weights,
)
from trajdist.errors import raise_if_errors
from trajdist.models.base import Model
from trajdist.utils.files import check_format_version, compute_sha256, write_atomically
from trajdist.utils.logging import get_logger

logger = get_logger(__name__)

FORMAT_VERSION = 1
STATE_FILENAME = "state.json"
WEIGHTS_FILENAME = "model.safetensors"
OPTIMIZER_FILENAME = "optimizer.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    """The directory that stores the weights and the optimizer state of one step."""

    path: Path

    def read_model_info(self) -> ModelInfo:
        """Read the metadata of the checkpoint's weights."""
        return read_model_info(self.path / WEIGHTS_FILENAME)

    def load_model(self) -> Model:
        """Build the model on the CPU, with the checkpoint's weights."""
        return read_model(self.path / WEIGHTS_FILENAME, is_for_training=True)

    def read_optimizer_state(self) -> dict[str, Tensor]:
        """Read the optimizer's state tensors, by name."""
        return load_file(self.path / OPTIMIZER_FILENAME)

    def find_corruption(self) -> str | None:
        """Return a description of the first missing or corrupt file, or None if all are valid.

        Raises:
            TrajdistError: If the checkpoint's format version is not supported.
        """
        try:
            state = json.loads((self.path / STATE_FILENAME).read_bytes())
            check_format_version(self.path, state["format_version"], FORMAT_VERSION)
            for name in (WEIGHTS_FILENAME, OPTIMIZER_FILENAME):
                if compute_sha256(self.path / name) != state["sha256"][name]:
                    return f"{name} does not match its checksum"
        except (OSError, KeyError, TypeError, ValueError) as error:
            return f"a file is missing or unreadable ({error})"
        return None


@dataclass(frozen=True)
class CheckpointManager:
    """The manager of a run's checkpoints, which are subdirectories of `directory`."""

    directory: Path

    def list_checkpoints(self) -> list[Checkpoint]:
        """List the checkpoints from oldest to newest, without verifying them."""
        return [Checkpoint(path) for path in sorted(self.directory.glob("step-*[0-9]"))]

    def find_latest_valid(self) -> Checkpoint | None:
        """Return the newest valid checkpoint, with a warning for each newer, corrupt one.

        Returns:
            The checkpoint, or None if there are no checkpoints.

        Raises:
            TrajdistError: If there are checkpoints, and all are corrupt.
        """
        errors: list[str] = []
        for checkpoint in reversed(self.list_checkpoints()):
            if not (corruption := checkpoint.find_corruption()):
                for error in errors:
                    logger.warning(f"{error}. Falling back to {checkpoint.path.name}.")
                return checkpoint
            errors.append(f"{checkpoint.path} is corrupt: {corruption}")
        raise_if_errors(
            "every checkpoint is corrupt. Restore one, or remove them all to restart", errors
        )
        return None

    def quarantine_newer(self, valid_checkpoint: Checkpoint) -> None:
        """Add the suffix `.damaged` to every checkpoint that is newer than `valid_checkpoint`.

        They are corrupt. They are kept, but pruning must not count them among the newest.
        """
        for checkpoint in self.list_checkpoints():
            if checkpoint.path > valid_checkpoint.path:
                quarantine_path = checkpoint.path.with_suffix(".damaged")
                shutil.rmtree(quarantine_path, ignore_errors=True)
                checkpoint.path.rename(quarantine_path)

    def save_checkpoint(
        self,
        weights: dict[str, Tensor],
        optimizer_state: dict[str, Tensor],
        model_info: ModelInfo,
        max_checkpoint_count: int,
    ) -> None:
        """Write a checkpoint atomically, and remove all but the newest `max_checkpoint_count`."""
        self._remove_temporary_directories()
        with write_atomically(self.directory / f"step-{model_info.step:09d}") as temporary_path:
            save_weights(temporary_path / WEIGHTS_FILENAME, weights, model_info)
            save_tensors(temporary_path / OPTIMIZER_FILENAME, optimizer_state)
            checksums = {
                name: compute_sha256(temporary_path / name)
                for name in (WEIGHTS_FILENAME, OPTIMIZER_FILENAME)
            }
            state = {"format_version": FORMAT_VERSION, "step": model_info.step, "sha256": checksums}
            (temporary_path / STATE_FILENAME).write_text(json.dumps(state, indent=2))
        for checkpoint in self.list_checkpoints()[:-max_checkpoint_count]:
            # Rename first, so that a partly deleted checkpoint is never listed.
            checkpoint.path.rename(checkpoint.path.with_name(f".{checkpoint.path.name}"))
        self._remove_temporary_directories()

    def _remove_temporary_directories(self) -> None:
        """Delete the `.step-*` directories, which are partly written or pruned checkpoints."""
        for path in self.directory.glob(".step-*"):
            shutil.rmtree(path)
