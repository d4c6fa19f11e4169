"""The interface through which user code observes a training run."""

import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from trajdist.config.schema import Config
from trajdist.errors import TrajdistError
from trajdist.models.base import Model
from trajdist.registry import CALLBACKS
from trajdist.tasks.base import Metrics


@dataclass(frozen=True)
class CallbackContext:
    """The run that a callback observes.

    Attributes:
        config: The resolved config.
        run_directory: The directory that the run writes to.
        total_steps: The number of steps at which the run ends.
        model: The model being trained. A callback must not modify it. Under ZeRO-3 its parameters
            are sharded, so read the weights from a checkpoint instead.
    """

    config: Config
    run_directory: Path
    total_steps: int
    model: Model


class Callback:
    """Hooks that the training loop calls on rank 0 only. Override the ones that you need.

    Steps count from 1. A resumed run repeats the steps after its checkpoint, and so their hooks.
    The hooks of one step are called in the order `on_step_end`, `on_metrics`, `on_validation_end`.
    All hooks run on the main thread, and an exception in one ends the run.
    """

    def on_train_start(self, context: CallbackContext, step: int) -> None:
        """Handle the start of training. `step` is 0, or the step of the resumed checkpoint."""

    def on_step_end(self, context: CallbackContext, step: int) -> None:
        """Handle the end of every optimizer step. A GPU may still be executing that step."""

    def on_metrics(self, context: CallbackContext, step: int, metrics: dict[str, float]) -> None:
        """Handle the losses and throughput of a logged step, as written to metrics.jsonl."""

    def on_validation_end(
        self, context: CallbackContext, step: int, metrics: dict[str, Metrics]
    ) -> None:
        """Handle the metrics of a validation, by population and then by metric name."""

    def on_checkpoint_end(self, context: CallbackContext, step: int, path: Path) -> None:
        """Handle the checkpoint of `step`, which is complete in the directory `path`.

        Checkpoints are written in the background, so later steps may have ended already. `path`
        exists at least until this hook returns.
        """

    def on_train_end(self, context: CallbackContext, step: int) -> None:
        """Handle the end of a finished run, after its last weights have been saved."""

    def close(self) -> None:
        """Release resources. This is the last call, also after an error or a stop signal."""


def resolve_callback_classes(names: Iterable[str]) -> list[type[Callback]]:
    """Return the classes that are registered under `names`.

    Raises:
        TrajdistError: If one is not registered, is not a `Callback` or requires arguments.
    """
    callback_classes = []
    for name in names:
        callback_class = CALLBACKS[name]
        if not (isinstance(callback_class, type) and issubclass(callback_class, Callback)):
            raise TrajdistError(f"the callback {name!r} must be a subclass of Callback")
        try:
            inspect.signature(callback_class).bind()
        except TypeError as error:
            raise TrajdistError(
                f"the callback {name!r} must be constructible without arguments: {error}"
            ) from None
        callback_classes.append(callback_class)
    return callback_classes
