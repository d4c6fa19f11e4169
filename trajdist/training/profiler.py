"""Profiling of `PROFILED_STEP_COUNT` training steps on rank 0."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch.profiler import profile, schedule

from trajdist.distributed import collectives
from trajdist.utils.files import write_atomically, write_text
from trajdist.utils.logging import get_logger

logger = get_logger(__name__)

PROFILED_STEP_COUNT = 5
MAX_SUMMARY_ROWS = 40


@contextmanager
def profile_steps(
    skipped_step_count: int | None, remaining_step_count: int, output_directory: Path
) -> Iterator[Callable[[], None]]:
    """Profile `PROFILED_STEP_COUNT` steps on rank 0.

    Args:
        skipped_step_count: The number of steps before the first profiled one. None disables it.
        remaining_step_count: The number of steps that this process will run.
        output_directory: The directory for trace.json and summary.txt.

    Yields:
        The function to call after each step.
    """
    if skipped_step_count is None or not collectives.is_main_rank():
        yield lambda: None
    elif skipped_step_count >= remaining_step_count:
        logger.warning(
            f"log.profile={skipped_step_count} records nothing, since only "
            f"{remaining_step_count} steps remain"
        )
        yield lambda: None
    else:
        step_schedule = schedule(
            wait=skipped_step_count - 1, warmup=1, active=PROFILED_STEP_COUNT, repeat=1
        )
        write_profile = partial(_write_profile, output_directory)
        with profile(schedule=step_schedule, on_trace_ready=write_profile) as profiler:
            yield profiler.step


def _write_profile(output_directory: Path, profiler: Any) -> None:
    """Write the Chrome trace to trace.json, and the slowest operations to summary.txt."""
    with write_atomically(output_directory / "trace.json") as temporary_path:
        profiler.export_chrome_trace(str(temporary_path))
    operations = profiler.key_averages()
    tables = [
        operations.table(sort_by=f"self_{processor}_time_total", row_limit=MAX_SUMMARY_ROWS)
        for processor in ["cpu", *["device"] * bool(profiler.use_device)]
    ]
    write_text(output_directory / "summary.txt", "\n".join(tables))
