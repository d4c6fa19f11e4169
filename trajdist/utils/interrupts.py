"""Handle the signals that stop a command, in the main process and in its child processes."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR2, signal.SIGINT)
STOPPED_EXIT_STATUS = os.EX_TEMPFAIL  # nonzero, so that `train && evaluate` skips `evaluate`
STUDY_WORKER_ENV_VAR = "TRAJDIST_STUDY_WORKER"
PR_SET_PDEATHSIG = 1  # from linux/prctl.h

_received_signals: list[signal.Signals] = []
_is_deferring = False
_was_aborted = False


class StopSignalInterrupt(BaseException):
    """An early exit that a stop signal requested. Like `KeyboardInterrupt`, it is not an error."""


def install_signal_handlers() -> None:
    """Make the first stop signal raise `StopSignalInterrupt`, unless signals are deferred.

    The stop signals are SIGTERM, SIGUSR2 and SIGINT. A second SIGINT always raises.
    """
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, _handle_stop_signal)


def has_received_stop_signal() -> bool:
    """Return whether this process has received a stop signal."""
    return bool(_received_signals)


def should_requeue_job(exit_status: int) -> bool:
    """Return whether a Slurm job whose command ended with `exit_status` should be requeued.

    It should after a stop that all ranks coordinated, or after a nonzero exit that followed the
    time limit warning (SIGUSR2). SIGTERM alone is not sufficient, because Slurm also sends it to
    the remaining tasks when one task has failed.
    """
    is_coordinated_stop = exit_status == STOPPED_EXIT_STATUS and not _was_aborted
    return is_coordinated_stop or (exit_status != 0 and signal.SIGUSR2 in _received_signals)


def start_deferring_signals() -> None:
    """Record stop signals without raising. A second SIGINT (Ctrl-C) still raises."""
    global _is_deferring
    _is_deferring = True


@contextmanager
def defer_stop_signals() -> Iterator[None]:
    """Defer stop signals in this context, for a caller that polls `has_received_stop_signal`."""
    global _is_deferring
    start_deferring_signals()
    try:
        yield
    finally:
        _is_deferring = False


def block_stop_signals() -> None:
    """Make a loader worker ignore stop signals, and exit on one from its parent process.

    Slurm and terminals signal the workers too, but they must run until their rank has saved a
    checkpoint. It starts a daemon thread, and does nothing on platforms other than Linux.
    """
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        threading.Thread(target=_exit_on_parent_signal, args=[os.getppid()], daemon=True).start()


def set_parent_death_signal() -> None:
    """Make Linux kill this process when its parent exits, if the parent is a launcher.

    Otherwise, after a launcher receives SIGKILL, its orphaned ranks would continue to train and to
    hold the lock on the run directory.
    """
    launcher_variables = ("TORCHELASTIC_RUN_ID", "ACCELERATE_DYNAMO_BACKEND", STUDY_WORKER_ENV_VAR)
    has_launcher = any(variable in os.environ for variable in launcher_variables)
    if has_launcher and sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def _handle_stop_signal(signal_number: int, _: object) -> None:
    """Record a signal, and raise `StopSignalInterrupt` if it aborts the command.

    The first signal aborts it unless signals are deferred, and so does a repeated SIGINT.
    """
    global _was_aborted
    is_first_signal = not _received_signals
    is_repeated_sigint = signal_number == signal.SIGINT and signal.SIGINT in _received_signals
    _received_signals.append(signal.Signals(signal_number))
    if is_repeated_sigint or (is_first_signal and not _is_deferring):
        _was_aborted = True
        raise StopSignalInterrupt(f"Stopped by {_received_signals[-1].name}.")


def _exit_on_parent_signal(parent_pid: int) -> None:
    """Discard stop signals until one comes from `parent_pid`, then exit with status 0."""
    while signal.sigwaitinfo(STOP_SIGNALS).si_pid != parent_pid:
        pass
    os._exit(0)
