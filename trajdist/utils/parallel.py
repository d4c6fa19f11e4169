"""Compute results ahead of their consumer, in threads or processes, with bounded memory."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import partial
from itertools import batched, chain
from multiprocessing.context import SpawnContext, SpawnProcess
from types import ModuleType

from trajdist.errors import TrajdistError
from trajdist.utils.allocator import configure_malloc_retention

MAX_PROCESS_COUNT = 32


class _WorkerProcess(SpawnProcess):
    """A spawned process that does not import the parent's main module.

    Workers run only trajdist's functions. Importing a user's script would run it again in each
    worker, unless it has an `if __name__ == "__main__"` guard.
    """

    def start(self) -> None:
        main_module = sys.modules["__main__"]
        sys.modules["__main__"] = ModuleType("__main__")
        try:
            super().start()
        finally:
            sys.modules["__main__"] = main_module


class _WorkerContext(SpawnContext):
    Process = _WorkerProcess


def map_with_prefetch[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], prefetch_count: int
) -> Iterator[Result]:
    """Yield `function(item)` for each item in order, computing `prefetch_count` results ahead.

    The calls run in threads, so they are concurrent only while `function` releases the GIL.
    """
    with ThreadPoolExecutor(prefetch_count) as executor:
        yield from _map_in_executor(executor, function, items, prefetch_count)


class BackgroundExecutor:
    """A background thread that runs one job at a time.

    A job's exception is raised by the next `submit_job`, `wait_for_job` or `raise_if_failed`.
    """

    def __init__(self) -> None:
        self.executor = ThreadPoolExecutor(1)
        self.future: Future[None] | None = None

    def submit_job(self, function: Callable[[], None]) -> None:
        """Wait for the previous job, then start `function` in the background."""
        self.wait_for_job()
        self.future = self.executor.submit(function)

    def wait_for_job(self) -> None:
        """Block until the latest job has finished, and raise its exception if it failed."""
        if self.future:
            self.future.result()

    def raise_if_failed(self) -> None:
        """Raise the latest job's exception if it has already failed, without blocking."""
        if self.future and self.future.done():
            self.future.result()

    def close(self) -> None:
        """Wait for the running job and stop the thread, without raising the job's exception."""
        self.executor.shutdown()


class ProcessPool:
    """A pool of worker processes, which `open_process_pool` creates."""

    def __init__(self, executor: Executor, process_count: int) -> None:
        self.executor, self.process_count = executor, process_count

    def map_items[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item], chunk_size: int
    ) -> Iterator[Result]:
        """Yield `function(item)` for each item in order, sending `chunk_size` items per task."""
        map_batch = partial(_map_batch, function)
        batches = batched(items, chunk_size)
        prefetch_count = 3 * self.process_count
        return chain.from_iterable(
            _map_in_executor(self.executor, map_batch, batches, prefetch_count)
        )


@contextmanager
def open_process_pool() -> Iterator[ProcessPool]:
    """Yield a pool with a process per usable core, up to `MAX_PROCESS_COUNT`.

    The processes start when they are first needed.

    Raises:
        TrajdistError: If a worker process exits unexpectedly.
    """
    process_count = min(count_usable_cores(), MAX_PROCESS_COUNT)
    executor = ProcessPoolExecutor(process_count, _WorkerContext(), _initialize_worker)
    try:
        yield ProcessPool(executor, process_count)
    except BrokenProcessPool:
        raise TrajdistError("a worker process died, possibly because memory ran out") from None
    finally:
        executor.shutdown(cancel_futures=True)


def count_usable_cores() -> int:
    """Return the number of CPU cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def count_rank_cores() -> int:
    """Return the number of CPU cores for this rank.

    Under torchrun, it is the usable cores divided by `LOCAL_WORLD_SIZE`, and at least 1. Otherwise
    it is the usable cores, up to `SLURM_CPUS_PER_TASK`.
    """
    core_count = count_usable_cores()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return max(core_count // int(os.environ["LOCAL_WORLD_SIZE"]), 1)
    return min(core_count, int(os.environ.get("SLURM_CPUS_PER_TASK", core_count)))


def _map_in_executor[Item, Result](
    executor: Executor,
    function: Callable[[Item], Result],
    items: Iterable[Item],
    prefetch_count: int,
) -> Iterator[Result]:
    """Yield the results in order, with up to `prefetch_count` more submitted to `executor`."""
    pending_futures: deque[Future[Result]] = deque()
    for item in items:
        pending_futures.append(executor.submit(function, item))
        if len(pending_futures) > prefetch_count:
            yield pending_futures.popleft().result()
    while pending_futures:
        yield pending_futures.popleft().result()


def _map_batch[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result]:
    return list(map(function, items))


def _initialize_worker() -> None:
    """Configure malloc, ignore SIGINT and SIGUSR2, and exit when the parent process does.

    A daemon thread waits for the parent, so the worker exits even if the parent receives SIGKILL.
    """

    def exit_after_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    configure_malloc_retention()
    for signal_number in (signal.SIGINT, signal.SIGUSR2):
        signal.signal(signal_number, signal.SIG_IGN)
    threading.Thread(target=exit_after_parent, daemon=True).start()
