"""The `trajdist` logger, and the console handler that it has by default."""

import logging
import os
import sys

ROOT_LOGGER_NAME = "trajdist"
LOG_LEVEL_VARIABLE = "TRAJDIST_LOG_LEVEL"


class ConsoleHandler(logging.Handler):
    """Write progress messages to stdout, and warnings and errors to stderr.

    The ranks of a process group run the same code, so only rank 0 writes `INFO` records. Other
    levels are written by any rank, with its number.

    The streams are looked up for each record, since a progress bar or a notebook can replace them.
    """

    def emit(self, record: logging.LogRecord) -> None:
        """Write `record`, unless it is an `INFO` record of a rank other than 0."""
        rank = _get_rank()
        if record.levelno == logging.INFO:
            if rank == 0 or not _is_in_process_group():
                print(self.format(record), flush=True)
            return
        location = f" on rank {rank}" if rank else ""
        prefix = f"{record.levelname.lower()}{location}"
        print(f"{prefix}: {self.format(record)}", file=sys.stderr, flush=True)


def get_logger(module_name: str) -> logging.Logger:
    """Return the logger of a trajdist module. Its records have a `rank` attribute.

    The first call gives the `trajdist` logger a `ConsoleHandler` and the level in
    `TRAJDIST_LOG_LEVEL` (default `INFO`), unless the application has already set its own. Adding
    the handler disables propagation to the root logger.
    """
    root_logger = logging.getLogger(ROOT_LOGGER_NAME)
    if not root_logger.handlers:
        root_logger.addHandler(ConsoleHandler())
        root_logger.propagate = False  # a handler on the root logger would repeat each message
    if root_logger.level == logging.NOTSET:
        level_name = os.environ.get(LOG_LEVEL_VARIABLE, "").upper()
        root_logger.setLevel(logging.getLevelNamesMapping().get(level_name, logging.INFO))
    logger = logging.getLogger(module_name)
    logger.addFilter(_add_rank)
    return logger


def _add_rank(record: logging.LogRecord) -> bool:
    """Set `record.rank`, and return True so that this logging filter keeps every record."""
    record.rank = _get_rank()
    return True


def _is_in_process_group() -> bool:
    """Return whether this process has joined other ranks. `RANK` may merely be inherited."""
    distributed = sys.modules.get("torch.distributed")
    return distributed is not None and bool(distributed.is_initialized())


def _get_rank() -> int:
    """Return the `RANK` environment variable, or 0. It is set before the process group exists."""
    return int(os.environ.get("RANK", 0))
