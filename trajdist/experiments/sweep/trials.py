"""Training one trial, and the stored outcome that marks it as finished."""

import shutil
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from trajdist.artifacts.run_directory import RunDirectory
from trajdist.artifacts.weights import read_model_info
from trajdist.config.schema import Config
from trajdist.distributed.runtime import open_runtime
from trajdist.errors import DivergenceError, TrajdistError
from trajdist.experiments.runner import redirect_to_log
from trajdist.metrics.populations import LOWER_IS_BETTER_METRICS, resolve_primary_metric
from trajdist.tasks import build_task
from trajdist.training.train import run_training
from trajdist.utils.files import write_text


class TrialOutcome(BaseModel):
    """The contents of a trial's outcome.json. The field names are part of the stored format.

    Attributes:
        status: "diverged" if the loss, the gradient or a prediction was not finite.
        best_step: The step of the best weights, unless the trial diverged.
        metrics: Their primary validation metric and then their loss. A value can be undefined.
        error: The message that reported the divergence.
    """

    status: Literal["finished", "diverged"]
    best_step: int | None = None
    metrics: dict[str, float | None] = {}
    error: str | None = None


def get_outcome_path(config: Config) -> Path:
    """Return the file that marks the trial of `config` as finished."""
    return config.out / "outcome.json"


def execute_trial(config: Config) -> TrialOutcome:
    """Train or resume a trial, save its outcome, and delete its checkpoints.

    Standard output is appended to `log.txt` in the run directory.

    Raises:
        TrajdistError: If training fails for a reason other than divergence.
    """
    try:
        # Each trial has its own runtime, because `train.precision` can be an axis.
        with redirect_to_log(config.out), open_runtime(config.train) as runtime:
            run_training(config, runtime)
    except DivergenceError as error:
        outcome = TrialOutcome(status="diverged", error=str(error).partition(". ")[0])
    else:
        outcome = _read_best_scores(config)
    write_text(get_outcome_path(config), outcome.model_dump_json(indent=2) + "\n")
    delete_checkpoints(config)
    return outcome


def delete_checkpoints(config: Config) -> None:
    """Delete a finished trial's checkpoints. Its best and last weights are separate files."""
    shutil.rmtree(RunDirectory(config.out).checkpoint_manager.directory, ignore_errors=True)


def read_outcome(config: Config) -> TrialOutcome:
    """Read the outcome that `execute_trial` saved.

    Raises:
        TrajdistError: If the file is corrupt.
    """
    path = get_outcome_path(config)
    try:
        return TrialOutcome.model_validate_json(path.read_bytes())
    except ValidationError:
        raise TrajdistError(f"{path} is corrupt. Remove it, and repeat the command.") from None


def _read_best_scores(config: Config) -> TrialOutcome:
    """Return the metrics that selected the run's best weights, from the metadata of that file."""
    model_info = read_model_info(RunDirectory(config.out).resolve_weights_path("best"))
    task = build_task(model_info.spec)
    metrics: dict[str, float | None] = dict.fromkeys(
        [resolve_primary_metric(task, config.validation), task.metric_names[-1]]
    )
    # The score omits an undefined primary metric, so it is aligned with the names from the end.
    for name, score in zip(reversed(list(metrics)), reversed(model_info.score or []), strict=False):
        metrics[name] = -score if name in LOWER_IS_BETTER_METRICS else score
    return TrialOutcome(status="finished", best_step=model_info.step, metrics=metrics)
