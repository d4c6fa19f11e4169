"""Capture a whole training step as CUDA graphs, and replay it.

A step launches over a thousand kernels, and Python takes several times longer to launch them than
the GPU takes to run them. In one process a step is one graph. With several ranks it is split at
each collective, so NCCL is never captured, and ranks can replay different shapes or run eagerly.
"""

import gc
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch

from trajdist.data.batch import Batch
from trajdist.data.planner import ImageCounts
from trajdist.data.transfer import PackedBatch, get_packed_buffer
from trajdist.distributed.collectives import CollectiveOperation, intercept_collectives
from trajdist.errors import TrajdistError
from trajdist.training.gradient_cache import StepOutput

# A failure is reported by whichever library next calls CUDA: PyTorch, Triton, cuDNN or NCCL.
CUDA_ERROR_PATTERN = re.compile(
    r"cuda (driver )?error|cuda out of memory|triton error \[cuda]|cudnn_", re.IGNORECASE
)

# After an invalidated capture, PyTorch's host allocator still refers to the graph object.
_invalidated_graphs: list[torch.cuda.CUDAGraph] = []


class GraphBackend:
    """The streams and the memory pool that all of a run's graphs share."""

    def __init__(self) -> None:
        # Collecting an earlier run's graph later could free this run's cuBLAS workspace.
        gc.collect()
        self.memory_pool = torch.cuda.graph_pool_handle()
        self.capture_stream = torch.cuda.Stream()
        # The trajectory branch has many small kernels, which should not queue behind the ViT's.
        self.side_stream: torch.cuda.Stream | None = torch.cuda.Stream(priority=-1)

    @staticmethod
    def is_device_supported(device: torch.device) -> bool:
        """Return whether steps on `device` can be captured."""
        return device.type == "cuda"

    @contextmanager
    def select_capture_stream(self) -> Iterator[None]:
        """Launch kernels on the capture stream, with a synchronization before and after.

        The warm-up must use it too, because cuBLAS allocates a workspace for each stream.
        """
        torch.cuda.synchronize()
        with torch.cuda.stream(self.capture_stream):
            yield
        torch.cuda.synchronize()

    def begin_capture(self) -> Any:
        """Start capturing into a new graph, and return that graph.

        Until `end_capture`, an operation that synchronizes with the host raises an error.
        """
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread polls CUDA, which would invalidate a capture in the global mode.
        graph.capture_begin(self.memory_pool, capture_error_mode="thread_local")
        with warnings.catch_warnings(action="ignore"):  # PyTorch warns that this is a prototype
            torch.cuda.set_sync_debug_mode("error")  # raise before CUDA invalidates the capture
        return graph

    def end_capture(self, graph: Any) -> None:
        """Finish the capture of `graph`, or raise `RuntimeError` if CUDA has invalidated it."""
        torch.cuda.set_sync_debug_mode("default")
        try:
            graph.capture_end()
        except RuntimeError:
            self._recover_from_invalidated_capture(graph)
            raise

    def _recover_from_invalidated_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        """Take the allocator and the random generator out of capture mode, as PyTorch does not."""
        _invalidated_graphs.append(graph)
        device_index = torch.cuda.current_device()
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(device_index, self.memory_pool)
        torch._C._cuda_releasePool(device_index, self.memory_pool)
        with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            torch.zeros(1, device="cuda")


class CapturedStep:
    """The graphs of a training step for one batch shape, with the collectives between them.

    The constructor captures the step on an input of zeros, and issues no collective.

    Args:
        backend: The streams and the memory pool to capture with.
        step_function: Runs one training step.
        example_batch: A batch with the shape and layout that the graphs will accept.
    """

    def __init__(
        self,
        backend: GraphBackend,
        step_function: Callable[[Batch], StepOutput],
        example_batch: PackedBatch,
    ) -> None:
        self._backend = backend
        self._replay_operations: list[CollectiveOperation] = []
        self._input_buffer = torch.zeros_like(example_batch.buffer)
        batch = replace(example_batch, buffer=self._input_buffer).unpack_batch()
        batch = batch._replace(global_row_count=0, global_image_counts=ImageCounts(0, 0))
        with _disable_garbage_collection(), intercept_collectives(self._split_graph):
            self._graph = backend.begin_capture()
            try:
                self._step_output = step_function(batch)
            except BaseException:
                with suppress(RuntimeError):  # this error would hide the original one
                    self._end_graph()
                raise
            self._end_graph()

    def replay_graphs(self, batch: Batch) -> StepOutput:
        """Take a step by replaying the graphs, and the collectives between them, on `batch`.

        `batch` must come from `PackedBatch.unpack_batch`. The output is valid until any graph's
        next replay.
        """
        self._input_buffer.copy_(get_packed_buffer(batch))
        for operation in self._replay_operations:
            operation()
        return self._step_output

    def _split_graph(self, operation: CollectiveOperation) -> None:
        """End the current graph, schedule the collective `operation`, and begin the next graph."""
        self._end_graph()
        self._replay_operations.append(operation)
        self._graph = self._backend.begin_capture()

    def _end_graph(self) -> None:
        """End the capture in progress, if any, and append its graph to the replay operations."""
        graph, self._graph = self._graph, None
        if graph is not None:
            self._backend.end_capture(graph)
            self._replay_operations.append(graph.replay)


@contextmanager
def translate_cuda_errors() -> Iterator[None]:
    """Convert a CUDA error to a `TrajdistError` that suggests `train.cuda_graphs=false`.

    CUDA is asynchronous, so any later call can report an error that a graph caused.
    """
    try:
        yield
    except RuntimeError as error:
        if not CUDA_ERROR_PATTERN.search(str(error)):
            raise
        remedy = "train.cuda_graphs=false"
        if isinstance(error, torch.OutOfMemoryError):
            remedy += " or a lower train.micro_batch"
        raise TrajdistError(
            f"CUDA failed while training with CUDA graphs. Resume with {remedy}, which changes "
            f"no result.\n{error}"
        ) from error


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Suspend garbage collection, since freeing a CUDA object can invalidate a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
