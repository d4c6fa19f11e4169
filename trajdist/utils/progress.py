"""Report progress with a progress bar in a terminal, and with log messages elsewhere."""

import sys
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from types import TracebackType
from typing import Self

from rich import progress
from rich.console import Console

from trajdist.utils.logging import get_logger

logger = get_logger(__name__)

PROGRESS_LOG_INTERVAL_SECONDS = 10


def format_duration(seconds: float) -> str:
    """Format `seconds` as `H:MM:SS`, preceded by the number of days if there are any."""
    return str(timedelta(seconds=round(seconds)))


class ProgressReporter:
    """A context manager that displays a count and the estimated remaining time.

    Args:
        unit: The name of what is counted, which precedes the count.
        total_count: The count at completion.
        initial_count: The count at the start, which is excluded from the rate.
        is_visible: Whether to display anything.
    """

    def __init__(
        self, unit: str, total_count: int, initial_count: int = 0, is_visible: bool = True
    ) -> None:
        self.unit, self.total_count, self.is_visible = unit, total_count, is_visible
        self.initial_count = initial_count
        self.start_time = self.last_log_time = time.monotonic()
        self.progress_bar = progress.Progress(
            progress.TextColumn(unit),
            progress.MofNCompleteColumn(),
            progress.BarColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=Console(soft_wrap=True),
            refresh_per_second=2,
            disable=not (is_visible and sys.stdout.isatty()),
        )
        self.task_id = self.progress_bar.add_task("", total=total_count, completed=initial_count)

    def __enter__(self) -> Self:
        self.progress_bar.start()
        return self

    def __exit__(
        self,
        exception_type: type[BaseException] | None,
        exception: object,
        traceback: TracebackType | None,
    ) -> None:
        if not self.progress_bar.disable:
            self.progress_bar.stop()

    def update_progress(self, completed_count: int, detail: str = "") -> None:
        """Display `completed_count`, which must exceed `initial_count`, followed by `detail`.

        Without a terminal, it logs at `total_count`, and otherwise at most once per
        `PROGRESS_LOG_INTERVAL_SECONDS`.
        """
        current_time = time.monotonic()
        seconds_per_item = (current_time - self.start_time) / (completed_count - self.initial_count)
        remaining_seconds = seconds_per_item * (self.total_count - completed_count)
        status = f"{detail}  ETA {format_duration(remaining_seconds)}".strip()
        if not self.progress_bar.disable:
            self.progress_bar.update(self.task_id, completed=completed_count, description=status)
        elif self.is_visible and (
            completed_count == self.total_count
            or current_time - self.last_log_time > PROGRESS_LOG_INTERVAL_SECONDS
        ):
            logger.info(f"{self.unit} {completed_count}/{self.total_count}  {status}")
            self.last_log_time = current_time


def track_progress[T](unit: str, items: Iterable[T], total_count: int) -> Iterator[T]:
    """Yield `items` unchanged, and report the progress toward `total_count`."""
    with ProgressReporter(unit, total_count, is_visible=total_count > 0) as reporter:
        for completed_count, item in enumerate(items, 1):
            reporter.update_progress(completed_count)
            yield item
