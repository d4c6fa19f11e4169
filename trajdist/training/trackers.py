"""Forwarding of scalar metrics to experiment trackers, through Accelerate.

A tracker may be a hosted service, so it gets no config, path, image or embedding.
"""

import importlib
import os
import re
from collections.abc import Iterable
from typing import Any, override

from accelerate import tracking

from trajdist.errors import TrajdistError
from trajdist.tasks.base import Metrics
from trajdist.training.callbacks import Callback, CallbackContext
from trajdist.training.metrics_logger import format_training_tag

# Accelerate has other trackers too. They are rejected, because their libraries can upload code,
# console output or arguments by default, and nothing here turns that off.
SUPPORTED_TRACKERS = ("mlflow", "tensorboard", "wandb")
PROJECT_NAME = "trajdist"
TENSORBOARD_DIRECTORY_NAME = "tracker"

WANDB_SETTINGS = {
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "host": "",
    "sagemaker_disable": True,
    "save_code": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}
# MLflow fills in these tags from the environment, unless they are given.
MLFLOW_TAGS = {
    "mlflow.source.git.branch": "",
    "mlflow.source.git.commit": "",
    "mlflow.source.git.repoURL": "",
    "mlflow.source.name": PROJECT_NAME,
    "mlflow.user": "unknown",
}


def check_tracker_names(names: Iterable[str]) -> None:
    """Check the names in `log.trackers`. Accelerate would skip a missing library silently.

    Raises:
        TrajdistError: If a tracker is not supported, or its library is not installed.
    """
    installed_names = set(map(str, tracking.get_available_trackers()))
    for name in names:
        if name not in SUPPORTED_TRACKERS:
            raise TrajdistError(
                f"log.trackers has the unsupported tracker {name!r}. Choose from "
                f"{', '.join(SUPPORTED_TRACKERS)}, or write a callback."
            )
        if name not in installed_names:
            raise TrajdistError(
                f"log.trackers has {name!r}, which is not installed. Run `pip install {name}`."
            )


class TrackerCallback(Callback):
    """Sends the training and validation metrics to one tracker.

    Each start or resumption opens a new run in the tracker. The tracker's own environment variables
    select the server, the project, and a run to continue.

    Args:
        tracker_name: One of `SUPPORTED_TRACKERS`.
    """

    def __init__(self, tracker_name: str) -> None:
        self.tracker_name = tracker_name
        self.tracker: Any = None

    @override
    def on_train_start(self, context: CallbackContext, step: int) -> None:
        tracker = self._build_tracker(context, step)
        try:
            tracker.start()
        except Exception as error:  # each library has its own exceptions
            raise TrajdistError(
                f"cannot start the tracker {self.tracker_name} of log.trackers: {error}"
            ) from error
        self.tracker = tracker

    @override
    def on_metrics(self, context: CallbackContext, step: int, metrics: dict[str, float]) -> None:
        self._log_scalars(step, {format_training_tag(name): metrics[name] for name in metrics})

    @override
    def on_validation_end(
        self, context: CallbackContext, step: int, metrics: dict[str, Metrics]
    ) -> None:
        scalars = {
            f"val_{population}/{name}": value
            for population, population_metrics in metrics.items()
            for name, value in population_metrics.items()
            if value is not None and name != "labelled"
        }
        self._log_scalars(step, scalars)

    @override
    def on_train_end(self, context: CallbackContext, step: int) -> None:
        tracker, self.tracker = self.tracker, None
        tracker.finish()

    @override
    def close(self) -> None:
        """End the tracker's run as incomplete, unless `on_train_end` has finished it."""
        tracker, self.tracker = self.tracker, None
        if tracker is None:
            return
        if self.tracker_name == "wandb":
            tracker.tracker.finish(exit_code=1)
        elif self.tracker_name == "mlflow":
            importlib.import_module("mlflow").end_run("KILLED")
        else:
            tracker.finish()

    def _build_tracker(self, context: CallbackContext, step: int) -> Any:
        """Construct Accelerate's tracker, with the library's automatic capture turned off."""
        if self.tracker_name == "wandb":
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
            project_name = os.environ.get("WANDB_PROJECT", PROJECT_NAME)
            return tracking.WandBTracker(project_name, settings=dict(WANDB_SETTINGS))
        if self.tracker_name == "mlflow":
            os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
            tracker = tracking.MLflowTracker(PROJECT_NAME)
            # Accelerate reads the user's tags from the environment, and they take precedence.
            tracker.tags = MLFLOW_TAGS | (tracker.tags or {})
            return tracker
        return tracking.TensorBoardTracker(
            TENSORBOARD_DIRECTORY_NAME, context.run_directory, purge_step=step + 1 if step else 0
        )

    def _log_scalars(self, step: int, scalars: dict[str, float]) -> None:
        """Log `scalars`, with `_` in place of each character that MLflow rejects in a tag."""
        values = {re.sub(r"[^\w./ -]", "_", tag): float(value) for tag, value in scalars.items()}
        self.tracker.log(values, step=step)
