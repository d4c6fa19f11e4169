"""Running a command line, and converting its outcome to a short message and an exit status."""

import os
import sys
import traceback

from trajdist.cli.commands import app
from trajdist.errors import OtherRankError, TrajdistError
from trajdist.utils.interrupts import (
    STOPPED_EXIT_STATUS,
    StopSignalInterrupt,
    start_deferring_signals,
)

FAILURE_EXIT_CODE = 1
TRACEBACK_VARIABLE = "TRAJDIST_TRACEBACK"  # not an option, so that ranks and Slurm jobs inherit it


def exit_status(arguments: list[str]) -> int:
    """Run the command line `arguments`, print any expected error, and return the exit status.

    Queued Slurm jobs refer to this function by its import path, so it must not move or be renamed.
    """
    try:
        try:
            app(arguments, prog_name="trajdist")
        finally:
            # When one rank fails, the launcher signals the others while they print their errors.
            start_deferring_signals()
    except SystemExit as exit_request:
        return int(exit_request.code or 0)
    except StopSignalInterrupt as stop:
        _print_traceback_if_enabled(stop)
        _report_exit_message(str(stop), on_all_ranks=False)
        return STOPPED_EXIT_STATUS
    except (TrajdistError, OSError) as error:
        _print_traceback_if_enabled(error)
        rank_suffix = f" on rank {os.environ['RANK']}" if "RANK" in os.environ else ""
        is_local_error = not isinstance(error, OtherRankError)
        _report_exit_message(f"error{rank_suffix}: {error}", on_all_ranks=is_local_error)
        return FAILURE_EXIT_CODE
    return 0


def _print_traceback_if_enabled(error: BaseException) -> None:
    """Print the exception chain of `error` to stderr, if `TRAJDIST_TRACEBACK` is enabled.

    The chain includes the causes that `raise ... from None` hides.
    """
    if os.environ.get(TRACEBACK_VARIABLE, "").lower() in ("", "0", "false"):
        return
    chain: list[BaseException] = []
    current: BaseException | None = error
    while current is not None and current not in chain:
        chain.append(current)
        current.__suppress_context__ = False
        current = current.__cause__ or current.__context__
    prefix = f"[rank{os.environ['RANK']}]: " if "RANK" in os.environ else ""
    lines = "".join(traceback.format_exception(error)).splitlines(keepends=True)
    sys.stderr.write("".join(prefix + line for line in lines))  # one write, as ranks share stderr
    sys.stderr.flush()


def _report_exit_message(message: str, on_all_ranks: bool) -> None:
    """Print `message` to stderr, and record it in torchrun's error file if there is one.

    Unless `on_all_ranks` is set, only local rank 0 of each node prints it.
    """
    if on_all_ranks or os.environ.get("LOCAL_RANK", "0") == "0":
        print(message, file=sys.stderr, flush=True)
    if "TORCHELASTIC_ERROR_FILE" in os.environ:
        from torch.distributed.elastic.multiprocessing.errors import ErrorHandler

        # torchrun prints the recorded exception at the end of its failure report.
        try:
            raise TrajdistError(message) from None
        except TrajdistError as cause:
            ErrorHandler().record_exception(cause.with_traceback(None))
