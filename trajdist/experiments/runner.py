"""The runner of studies and sweeps: distribute the unfinished runs, and report when none remain."""

import logging
import os
import re
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch

from trajdist.config.schema import Config
from trajdist.distributed import collectives
from trajdist.distributed.runtime import Runtime, open_runtime
from trajdist.errors import TrajdistError
from trajdist.training.setup import find_unlisted_plugins
from trajdist.utils.files import acquire_lock, wait_for_lock
from trajdist.utils.interrupts import STOPPED_EXIT_STATUS, STUDY_WORKER_ENV_VAR, StopSignalInterrupt
from trajdist.utils.logging import LOG_LEVEL_VARIABLE, get_logger
from trajdist.utils.progress import format_duration

logger = get_logger(__name__)


class NamedRun(Protocol):
    """One training run of an experiment."""

    @property
    def name(self) -> str:
        """The name of the run's directory."""


class Experiment[Run: NamedRun](ABC):
    """A set of independent single-device runs that share an output directory and a report.

    Attributes:
        command: The CLI command that runs the experiment, which also names it in messages.
        run_noun: The term for one run in messages.
        configs: Configs that together name every component of the runs. The first one provides
            `out`, `study.workers` and the device.
    """

    command: ClassVar[str]
    run_noun: ClassVar[str]
    configs: Sequence[Config]

    @property
    @abstractmethod
    def runs(self) -> list[Run]:
        """All runs, in an order that every part agrees on after `save_metadata`."""

    @property
    @abstractmethod
    def uses_cached_features(self) -> bool:
        """Whether every run trains on cached features, and therefore needs little memory."""

    @abstractmethod
    def validate_setup(self, download: bool = True) -> None:
        """Check the configs, the data and the output directory, without writing to it.

        Args:
            download: Whether to download the backbones' pretrained weights too.
        """

    @abstractmethod
    def save_metadata(self) -> None:
        """Write what a resumed experiment must match. The caller holds the directory's lock."""

    @abstractmethod
    def list_unfinished_runs(self) -> list[Run]:
        """Return the runs that have no result on disk yet."""

    @abstractmethod
    def prepare_workers(self, runtime: Runtime) -> list[str]:
        """Do the work that the workers share, and return the arguments of their command."""

    @abstractmethod
    def execute_run(self, run: Run, runtime: Runtime) -> None:
        """Train or resume `run`, and write its result."""

    @abstractmethod
    def report_results(self, runtime: Runtime) -> dict[str, Any]:
        """Write, log and return the results. The caller holds the directory's lock."""

    def find_unlisted_plugins(self) -> list[str]:
        """Return the modules whose components a run uses, but another process would lack."""
        return sorted({name for config in self.configs for name in find_unlisted_plugins(config)})


def run_experiment[Run: NamedRun](
    experiment: Experiment[Run], part_spec: str | None = None
) -> dict[str, Any] | None:
    """Train an experiment's unfinished runs, and report its results when none remain.

    Args:
        experiment: The study or sweep. Calling again with an equal one resumes it.
        part_spec: "I/N" to train only the I-th of N parts of the runs, as one task of a job array.
            The last task to finish writes the results.

    Returns:
        The results, or None if runs remain or this process is a worker of another one.

    Raises:
        TrajdistError: If the setup is invalid, the process has several ranks, or a run fails.
    """
    config, command, run_noun = experiment.configs[0], experiment.command, experiment.run_noun
    part_slice = _parse_part_spec(part_spec or "1/1")
    with (
        open_runtime(config.train.model_copy(update={"strategy": None})) as runtime,
        ExitStack() as exit_stack,
    ):
        if collectives.get_world_size() > 1:
            raise TrajdistError(
                f"a {command} assigns its runs to devices itself. Start it without a launcher."
            )
        experiment.validate_setup()
        if not part_spec:
            exit_stack.enter_context(acquire_lock(config.out, f"running a {command}"))
        with wait_for_lock(config.out):
            experiment.save_metadata()
        runs = experiment.runs[part_slice]
        pending_runs = [run for run in experiment.list_unfinished_runs() if run in runs]
        worker_count = 1
        if not part_spec:
            total_text = f"the {command}'s {len(runs)} {run_noun}s"
            logger.info(f"{len(pending_runs)} of {total_text} remain ({runtime}).")
            worker_count = min(_resolve_worker_count(experiment, runtime), len(pending_runs))
        if worker_count > 1:
            _execute_runs_in_subprocesses(experiment, worker_count, runtime)
        else:
            _execute_runs_sequentially(experiment, pending_runs, runtime)
        if not experiment.list_unfinished_runs() and not os.environ.get(STUDY_WORKER_ENV_VAR):
            with wait_for_lock(config.out):
                return experiment.report_results(runtime)
    return None


@contextmanager
def redirect_to_log(run_directory: Path) -> Iterator[None]:
    """Append the block's standard output to `log.txt` in `run_directory`, which is created."""
    run_directory.mkdir(parents=True, exist_ok=True)
    with (run_directory / "log.txt").open("a") as log_file, redirect_stdout(log_file):
        yield


def _parse_part_spec(part_spec: str) -> slice:
    """Return the slice of every N-th run, starting from the I-th, for the `part_spec` "I/N"."""
    match = re.fullmatch(r"(\d+)/(\d+)", part_spec)
    if not match or not 0 < int(match[1]) <= int(match[2]):
        raise TrajdistError(f"--part must be I/N with 1 <= I <= N, such as 2/8, not {part_spec!r}")
    return slice(int(match[1]) - 1, None, int(match[2]))


def _resolve_worker_count(experiment: Experiment[Any], runtime: Runtime) -> int:
    """Return `study.workers`, or by default one worker for each GPU or CPU thread.

    On a CPU without cached features the default is 1, because every worker would hold the
    backbones' activations in memory. The result is also 1 if a worker would lack a component.
    """
    if unlisted_plugins := experiment.find_unlisted_plugins():
        logger.info(
            f"The {experiment.command} runs in one process, because `plugins` omits "
            f"{', '.join(unlisted_plugins)}."
        )
        return 1
    if worker_count := experiment.configs[0].study.workers:
        return worker_count
    if runtime.device.type == "cuda":
        return torch.cuda.device_count()
    return torch.get_num_threads() if experiment.uses_cached_features else 1


def _execute_runs_sequentially[Run: NamedRun](
    experiment: Experiment[Run], runs: list[Run], runtime: Runtime
) -> None:
    for run in runs:
        start_time = time.monotonic()
        try:
            experiment.execute_run(run, runtime)
        except TrajdistError as error:
            raise TrajdistError(f"in the {experiment.run_noun} {run.name}, {error}") from None
        runtime.accelerator.free_memory()
        duration = format_duration(time.monotonic() - start_time)
        remaining_count = len(experiment.list_unfinished_runs())
        logger.info(f"{run.name} took {duration}; {remaining_count} remaining")


def _execute_runs_in_subprocesses(
    experiment: Experiment[Any], worker_count: int, runtime: Runtime
) -> None:
    """Run the experiment's command with `--part` in `worker_count` processes, and wait for them.

    The workers divide the CPU threads equally, and are assigned GPUs in round-robin order.

    Raises:
        StopSignalInterrupt: If every worker that did not succeed was stopped by a signal.
        TrajdistError: If a worker failed.
    """
    gpu_ids = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    gpu_ids = gpu_ids if all(gpu_ids) else list(map(str, range(torch.cuda.device_count())))
    thread_count = max(torch.get_num_threads() // worker_count, 1)
    worker_variables = {
        "OMP_NUM_THREADS": str(thread_count),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),  # where plugins were found
        LOG_LEVEL_VARIABLE: logging.getLevelName(logger.getEffectiveLevel()),
        STUDY_WORKER_ENV_VAR: "1",
    }
    workers = []
    arguments = [experiment.command, *experiment.prepare_workers(runtime)]
    command = [sys.executable, "-m", "trajdist", *arguments, "--part"]
    try:
        for worker_index in range(worker_count):
            env = os.environ | worker_variables
            if runtime.device.type == "cuda":
                env["CUDA_VISIBLE_DEVICES"] = gpu_ids[worker_index % len(gpu_ids)]
            part_spec = f"{worker_index + 1}/{worker_count}"
            workers.append(subprocess.Popen([*command, part_spec], env=env))
        failure_statuses = {worker.wait() for worker in workers} - {0}
    finally:
        for worker in workers:
            worker.terminate()  # a worker saves a checkpoint before it exits
        for worker in workers:
            worker.wait()
    if failure_statuses == {STOPPED_EXIT_STATUS}:
        raise StopSignalInterrupt("Stopped. The same command resumes.")
    if failure_statuses:
        run_count = len(experiment.list_unfinished_runs())
        raise TrajdistError(
            f"{run_count} {experiment.run_noun}s did not finish. The same command resumes."
        )
