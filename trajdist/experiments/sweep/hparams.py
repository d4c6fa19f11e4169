"""The event files that fill TensorBoard's HParams tab.

The tab shows each metric's last value, whereas a trial is selected by its best one. Each trial
therefore has a session of its own here, separate from its training curves. No experiment summary is
written: TensorBoard infers one, and would otherwise apply one sweep's columns to all the others.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tensorboard.plugins.hparams.summary_v2 import hparams_pb  # type: ignore[import-untyped]
from torch.utils.tensorboard import SummaryWriter

from trajdist.experiments.sweep.directory import Trial
from trajdist.experiments.sweep.grid import format_value
from trajdist.experiments.sweep.trials import TrialOutcome


def write_hparams_session(
    directory: Path, trial: Trial, outcome: TrialOutcome, all_trials: Sequence[Trial]
) -> None:
    """Replace the session of `trial` with its values and its best validation metrics.

    Args:
        directory: The parent of the sessions' directories.
        trial: A finished or diverged trial.
        outcome: Its outcome.
        all_trials: The whole grid, whose values determine the type of each column.
    """
    hparams = {
        key: value
        if _has_native_type([other.values[key] for other in all_trials])
        else format_value(value)
        for key, value in trial.values.items()
    }
    summary = hparams_pb(
        hparams | {"status": outcome.status}, trial_id=f"{directory.parent.name}/{trial.name}"
    )
    delete_hparams_session(directory, trial.name)
    with SummaryWriter(directory / trial.name) as writer:
        writer.file_writer.add_summary(summary)
        for name, value in outcome.metrics.items():
            if value is not None:
                writer.add_scalar(f"best_val/{name}", value, outcome.best_step)


def delete_hparams_session(directory: Path, trial_name: str) -> None:
    """Delete the event files of a trial's session, if it has any."""
    for path in (directory / trial_name).glob("events.out.tfevents.*"):
        path.unlink(missing_ok=True)


def _has_native_type(values: list[Any]) -> bool:
    """Return whether `values` are all booleans or all numbers. Any other column holds strings."""
    value_types = set(map(type, values))
    return value_types == {bool} or value_types <= {int, float}
