"""The command-line interface, a thin layer over `trajdist.api`.

A command imports its implementation only when it runs, so that `--help` responds quickly.
"""

import atexit
import io
import os
import sys

from trajdist.cli.commands import app
from trajdist.cli.outcome import FAILURE_EXIT_CODE, exit_status
from trajdist.utils import interrupts

__all__ = ["app", "main"]


def main() -> None:
    """Run the command in `sys.argv` with stop signals handled, and exit with its status."""
    status = FAILURE_EXIT_CODE
    # Exit handlers run in reverse order, so this one runs last. It skips only the interpreter's
    # teardown, in which unloading PyTorch takes a second.
    atexit.register(lambda: _exit_without_cleanup(status))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # an encoding error in a log must not end a run
    interrupts.set_parent_death_signal()
    interrupts.install_signal_handlers()
    status = exit_status(sys.argv[1:])
    if status and "LOCAL_RANK" in os.environ:
        # A normal exit could deadlock with other ranks that wait for this one in a collective.
        _exit_without_cleanup(status)
    sys.exit(status)


def _exit_without_cleanup(status: int) -> None:
    """Flush stdout and exit, skipping exit handlers and the interpreter's teardown."""
    sys.stdout.flush()
    os._exit(status)
