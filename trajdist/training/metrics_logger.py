"""Logging to metrics.jsonl and TensorBoard, which only rank 0 does."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from torchvision.utils import make_grid

from trajdist.artifacts.run_directory import RunDirectory
from trajdist.cohort.target import TargetSpec
from trajdist.metrics.predictions import EvaluationOutput
from trajdist.tasks.base import Metrics
from trajdist.utils.files import write_text
from trajdist.utils.logging import get_logger
from trajdist.utils.permissions import (
    PRIVATE_DIRECTORY_MODE,
    PRIVATE_FILE_MODE,
    remove_world_access,
)

logger = get_logger(__name__)

THROUGHPUT_METRIC_NAMES = (
    "images_per_s",
    "data_wait_s",
    "data_wait_fraction",
    "model_tflops_per_s",
    "mfu",
    "peak_memory_gb",
)


class MetricsLogger:
    """The writer of a run's metrics.jsonl and TensorBoard events.

    Args:
        run_directory: The run to log to.
        target: The cohort's target, which formats labels for plots.
        completed_steps: The step that the run resumes after, or 0. Records of later steps are
            discarded, because the run repeats those steps.

    Attributes:
        last_validated_step: The last step that had a validation record at start-up, or -1.
    """

    def __init__(
        self, run_directory: RunDirectory, target: TargetSpec, completed_steps: int
    ) -> None:
        self.target = target
        metrics_path = run_directory.metrics_path
        purge_step = completed_steps + 1 if completed_steps else 0
        records = [record for record in _read_records(metrics_path) if record["step"] < purge_step]
        validated_steps = [record["step"] for record in records if "validation" in record]
        self.last_validated_step: int = max(validated_steps, default=-1)
        write_text(metrics_path, "".join(json.dumps(record) + "\n" for record in records))
        self.metrics_file = metrics_path.open("a", buffering=1)
        self.tensorboard_writer = _open_private_writer(
            run_directory.tensorboard_directory, purge_step
        )

    def log_training_metrics(self, step: int, metrics: dict[str, float]) -> None:
        """Log the loss terms and the throughput of `step`."""
        self._write_record({"step": step, **metrics})
        for name, value in metrics.items():
            self.tensorboard_writer.add_scalar(format_training_tag(name), value, step)

    def log_images(self, step: int, images_by_name: dict[str, Tensor]) -> None:
        """Log each tensor of images [n, channels, height, width] to TensorBoard as one grid."""
        for name, images in images_by_name.items():
            self.tensorboard_writer.add_image(name, make_grid(images.cpu(), nrow=8), step)

    def log_validation_metrics(
        self,
        step: int,
        metrics_by_population: dict[str, Metrics],
        evaluation_output: EvaluationOutput,
        tag_prefix: str,
    ) -> None:
        """Log a validation. Its record in metrics.jsonl comes last, and marks it as complete.

        Args:
            step: The step whose weights were validated.
            metrics_by_population: The metrics, by population and then by name.
            evaluation_output: The predictions, whose attention weights are plotted.
            tag_prefix: The prefix of every population but "trajectory" in TensorBoard's tags.
        """
        for population, metrics in metrics_by_population.items():
            branch = "trajectory" if population == "trajectory" else f"{tag_prefix}_{population}"
            for name, value in metrics.items():
                if value is not None and name != "labelled":
                    self.tensorboard_writer.add_scalar(f"val_{branch}/{name}", value, step)
        if evaluation_output.attention_weights:
            # Matplotlib is slow to import, and only rank 0 needs it.
            from trajdist.reporting.figures import plot_attention_weights

            labels = self.target.format_labels(evaluation_output.trajectory_samples.labels)
            figure = plot_attention_weights(evaluation_output.attention_weights, labels)
            self.tensorboard_writer.add_figure("attention_over_visits", figure, step)
        self.tensorboard_writer.flush()
        self._write_record({"step": step, "validation": metrics_by_population})

    def log_checkpoint_duration(self, step: int, seconds: float) -> None:
        """Log the time for which a checkpoint blocked training."""
        self.tensorboard_writer.add_scalar("speed/checkpoint_s", seconds, step)

    def log_embeddings(self, step: int, evaluation_output: EvaluationOutput) -> None:
        """Log the embeddings of both branches, with their labels, for TensorBoard's projector."""
        branches = {
            "snapshot": evaluation_output.snapshot_samples,
            "trajectory": evaluation_output.trajectory_samples,
        }
        branches = {name: samples for name, samples in branches.items() if len(samples.labels)}
        if not branches:
            return
        # The writer prints a warning if an interrupted run has left a directory for this step.
        shutil.rmtree(Path(self.tensorboard_writer.get_logdir(), f"{step:05d}"), ignore_errors=True)
        self.tensorboard_writer.add_embedding(
            np.concatenate([samples.embeddings for samples in branches.values()]),
            metadata=[
                (branch, label, f"{branch} {label}")
                for branch, samples in branches.items()
                for label in self.target.format_labels(samples.labels)
            ],
            metadata_header=["branch", "label", "both"],
            global_step=step,
            tag="embeddings",
        )

    def flush(self) -> None:
        """Write all buffered records to disk."""
        self.tensorboard_writer.flush()
        os.fsync(self.metrics_file.fileno())

    def close(self) -> None:
        """Close the metrics file and the TensorBoard writer."""
        self.tensorboard_writer.close()
        self.metrics_file.close()

    def _write_record(self, record: dict[str, object]) -> None:
        self.metrics_file.write(json.dumps(record) + "\n")


def format_training_tag(metric_name: str) -> str:
    """Return the tag of a training metric in a dashboard, such as `train/loss` or `speed/mfu`."""
    return f"{'speed' if metric_name in THROUGHPUT_METRIC_NAMES else 'train'}/{metric_name}"


def _open_private_writer(directory: Path, purge_step: int) -> SummaryWriter:
    """Open a writer whose event file only the owner can read, since it holds patients' images."""
    directory.mkdir(PRIVATE_DIRECTORY_MODE, exist_ok=True)
    earlier_paths = set(directory.iterdir())
    writer = SummaryWriter(directory, purge_step=purge_step, flush_secs=10)
    for path in set(directory.iterdir()) - earlier_paths:
        path.chmod(PRIVATE_FILE_MODE)
    with suppress(PermissionError):  # another user may be resuming the run
        remove_world_access(directory)
    return writer


def _read_records(metrics_path: Path) -> Iterator[dict[str, Any]]:
    """Yield the records of metrics.jsonl, skipping corrupt lines and an unterminated last line."""
    *lines, _last_line = metrics_path.read_bytes().split(b"\n") if metrics_path.exists() else [b""]
    for line_number, line in enumerate(lines, 1):
        try:
            record = json.loads(line)
            yield record | {"step": int(record["step"])}
        except (KeyError, TypeError, ValueError):
            logger.warning(f"line {line_number} of {metrics_path} is corrupt, and is dropped")
