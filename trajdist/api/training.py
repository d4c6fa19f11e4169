"""Training: `train`, `pretrain`, `study`, `sweep` and `demo`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from trajdist.api.arguments import (
    Overrides,
    PathArgument,
    add_override,
    normalize_overrides,
    to_path,
    validate_api_call,
)
from trajdist.api.process_state import preserve_process_state, suspend_garbage_collection
from trajdist.config.loading import load_config
from trajdist.config.schema import Config
from trajdist.errors import TrajdistError
from trajdist.experiments.sweep.grid import Grid, load_grid
from trajdist.utils.files import is_url

if TYPE_CHECKING:
    from trajdist.evaluation.evaluate import EvaluationResult
    from trajdist.training.callbacks import Callback
    from trajdist.training.dry_run import DryRunResult

type Callbacks = Callback | Sequence[Callback]


@dataclass(frozen=True)
class TrainingRun:
    """A finished run. It is accepted wherever the path of a run is.

    Attributes:
        path: The run's directory, as an absolute path.
        config: The resolved config.
    """

    path: Path
    config: Config = field(repr=False)

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)


@overload
def train(
    config: PathArgument | None = None,
    overrides: Overrides = None,
    *,
    test: Literal[False] = False,
    callbacks: Callbacks = (),
) -> TrainingRun: ...
@overload
def train(
    config: PathArgument | None = None,
    overrides: Overrides = None,
    *,
    test: Literal[True],
    callbacks: Callbacks = (),
) -> "DryRunResult": ...
@overload
def train(
    config: PathArgument | None = None,
    overrides: Overrides = None,
    *,
    test: bool,
    callbacks: Callbacks = (),
) -> "TrainingRun | DryRunResult": ...
@validate_api_call
def train(
    config: PathArgument | None = None,
    overrides: Overrides = None,
    *,
    test: bool = False,
    callbacks: "Callbacks" = (),
) -> "TrainingRun | DryRunResult":
    """Train a model in the directory that the config key `out` names, or resume the run there.

    Under a launcher such as torchrun, every rank must call this with the same arguments.

    Args:
        config: A YAML config file. Without one, the keys have their defaults.
        overrides: Values that replace the file's, as a dict by dotted key, such as
            `{"train.lr": 1e-4}`, or as `key=value` strings.
        test: Whether to only do a dry run on one device, which times sample steps, a validation and
            a checkpoint, and keeps no files.
        callbacks: `Callback` instances for the training loop to call. `test` does not call them.

    Returns:
        The finished run or, with `test`, the estimated time and memory of the full run.

    Raises:
        TrajdistError: If the config or a cohort is invalid, or `out` holds a different run.
    """
    resolved_config = _load_checked_config(config, overrides)
    with suspend_garbage_collection():
        from trajdist.distributed.runtime import open_runtime
        from trajdist.training.callbacks import Callback
        from trajdist.training.dry_run import execute_dry_run
        from trajdist.training.train import run_training

    callback_list = list(callbacks) if isinstance(callbacks, Sequence) else [callbacks]
    if not all(isinstance(callback, Callback) for callback in callback_list):
        raise TrajdistError(f"callbacks must be instances of Callback, but got {callbacks!r}")
    train_config = resolved_config.train
    if test:  # a test runs in one process, where ZeRO is unavailable
        train_config = train_config.model_copy(update={"strategy": None})
    with preserve_process_state(), open_runtime(train_config) as runtime:
        if test:
            return execute_dry_run(resolved_config, runtime)
        run_training(resolved_config, runtime, callbacks=callback_list)
    return TrainingRun(resolved_config.out, resolved_config)


@overload
def pretrain(
    config: PathArgument | None = None,
    overrides: Overrides = None,
    *,
    test: Literal[False] = False,
    callbacks: Callbacks = (),
) -> TrainingRun: ...
@overload
def pretrain(
    config: PathArgument | None = None,
    overrides: Overrides = None,
    *,
    test: Literal[True],
    callbacks: Callbacks = (),
) -> "DryRunResult": ...
@overload
def pretrain(
    config: PathArgument | None = None,
    overrides: Overrides = None,
    *,
    test: bool,
    callbacks: Callbacks = (),
) -> "TrainingRun | DryRunResult": ...
@validate_api_call
def pretrain(
    config: PathArgument | None = None,
    overrides: Overrides = None,
    *,
    test: bool = False,
    callbacks: "Callbacks" = (),
) -> "TrainingRun | DryRunResult":
    """Pretrain the snapshot ViT without labels, for a later run's `init.snapshot`.

    This is `train` with `objective=pretraining`, and has the same arguments and result.
    """
    return train(config, add_pretraining_override(overrides), test=test, callbacks=callbacks)


@validate_api_call
def study(
    config: PathArgument | None = None, overrides: Overrides = None, *, part: str | None = None
) -> dict[str, Any] | None:
    """Measure the gain from training on histories, over arms × folds × seeds, or resume a study.

    An arm is an alignment method, its control with shuffled histories, or no alignment. The results
    are written to study.json and study.html, in the directory that the config key `out` names.

    Args:
        config: As in `train`.
        overrides: As in `train`.
        part: "I/N" to train only the I-th of N parts of the runs, as one task of a job array.

    Returns:
        The contents of study.json, or None if other parts have unfinished runs.

    Raises:
        TrajdistError: If the config or a cohort is invalid, or a run fails.
    """
    resolved_config = _load_checked_config(config, overrides)
    with suspend_garbage_collection():
        from trajdist.experiments.runner import run_experiment
        from trajdist.experiments.study import Study

    with preserve_process_state():
        return run_experiment(Study(resolved_config), part)


@validate_api_call
def sweep(
    config: PathArgument | None = None, overrides: Overrides = None, *, part: str | None = None
) -> dict[str, Any] | None:
    """Train a run for each point of a grid and select the best on validation, or resume a sweep.

    The directory that the config key `out` names gets a run for each trial in `trials/`, the link
    `best` to the selected one, and the results in sweep.json and sweep.csv.

    Args:
        config: As in `train`.
        overrides: As in `train`, except that a list gives the values to try, such as
            `{"train.lr": [1e-4, 3e-4]}`. For a key that accepts a list, give a list of lists.
        part: "I/N" to train only the I-th of N parts of the trials, as one task of a job array.

    Returns:
        The contents of sweep.json, or None if other parts have unfinished trials.

    Raises:
        TrajdistError: If a grid point or a cohort is invalid, there are no validation patients, a
            trial fails other than by diverging, or no settings can be selected.
    """
    grid = resolve_grid(config, overrides)
    for trial_config in grid.build_configs():
        _check_cohorts_exist(trial_config)
    with suspend_garbage_collection():
        from trajdist.experiments.runner import run_experiment
        from trajdist.experiments.sweep.experiment import Sweep

    with preserve_process_state():
        return run_experiment(Sweep(grid), part)


@validate_api_call
def demo(out: PathArgument = "trajdist-demo") -> "EvaluationResult":
    """Generate, pack, train on and evaluate a synthetic cohort, or resume an earlier demo.

    Args:
        out: The directory for the images, the cohort and the run.

    Returns:
        The metrics and predictions on the test split.

    Raises:
        TrajdistError: If `out` holds data that the demo did not write.
    """
    with suspend_garbage_collection():
        from trajdist.experiments.demo import run_demo

    with preserve_process_state():
        return run_demo(to_path(out))


def add_pretraining_override(overrides: Overrides) -> Overrides:
    """Return a copy of `overrides` that selects the pretraining objective."""
    return add_override(overrides, "objective", "pretraining")


def resolve_config(config_path: PathArgument | None, overrides: Overrides) -> Config:
    """Return the validated config for the arguments of `train`."""
    return load_config(to_path(config_path), normalize_overrides(overrides))


def resolve_grid(config_path: PathArgument | None, overrides: Overrides) -> Grid:
    """Return the grid for the arguments of `sweep`."""
    return load_grid(to_path(config_path), normalize_overrides(overrides))


def _load_checked_config(config_path: PathArgument | None, overrides: Overrides) -> Config:
    """Resolve the config and check that its local cohorts exist, without importing PyTorch."""
    config = resolve_config(config_path, overrides)
    _check_cohorts_exist(config)
    return config


def _check_cohorts_exist(config: Config) -> None:
    """Raise `TrajdistError` if a local cohort of `config` does not exist."""
    for location in config.data.cohort_paths:
        if not is_url(location) and not Path(location).exists():
            raise TrajdistError(f"there is no cohort {location}. Create it with `trajdist pack`.")
