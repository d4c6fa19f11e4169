"""CUDA streams and asynchronous reads. On a CPU, everything here is synchronous."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor


class HostCopy:
    """A copy of a tensor to the host that does not wait for the kernels that compute it."""

    def __init__(self, tensor: Tensor) -> None:
        self._host_tensor = tensor.to("cpu", non_blocking=True)
        self._completion_event = torch.get_device_module(tensor.device).Event()
        self._completion_event.record()

    def is_ready(self) -> bool:
        """Return whether the copy has completed, without blocking."""
        return bool(self._completion_event.query())

    def read_values(self) -> Any:
        """Block until the copy has completed, and return its values as by `tolist`.

        It does not wait for kernels that were launched after the copy.
        """
        self._completion_event.synchronize()
        return self._host_tensor.tolist()


class SideStream:
    """A second CUDA stream, on which one branch of a model runs concurrently with the other.

    Autograd runs each backward kernel on the stream of its forward kernel, so the backward passes
    overlap too. Outside `enable_stream`, all methods do nothing.
    """

    def __init__(self) -> None:
        self._stream: torch.cuda.Stream | None = None
        self._is_forked = False

    @contextmanager
    def enable_stream(self, stream: torch.cuda.Stream | None) -> Iterator[None]:
        """Use `stream` as the side stream in this context. None disables the side stream."""
        self._stream = stream
        try:
            yield
        finally:
            # After an exception, a graph capture cannot end until the streams are joined.
            self.join_stream()
            self._stream = None

    def fork_stream(self, *inputs: Tensor) -> None:
        """Order the side stream after the current one, which has computed `inputs`."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream())
            self._is_forked = True
            for tensor in inputs:
                tensor.record_stream(self._stream)

    def select_stream(self) -> AbstractContextManager[Any]:
        """Return a context that launches kernels on the side stream, if it is forked.

        Use it between `fork_stream` and `join_stream`.
        """
        return torch.cuda.stream(self._stream) if self._is_forked else nullcontext()

    def join_stream(self, *outputs: Tensor) -> None:
        """Order the current stream after the side stream, which has computed `outputs`."""
        if self._stream is not None and self._is_forked:
            torch.cuda.current_stream().wait_stream(self._stream)
            self._is_forked = False
            for tensor in outputs:
                tensor.record_stream(torch.cuda.current_stream())
