"""Transfer of a batch between processes and to the GPU, as one buffer.

Each separate tensor would need its own file descriptor, pinned allocation and copy.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from trajdist.data.batch import Batch

ALIGNMENT_BYTES = 256


@dataclass(frozen=True)
class _TensorLayout:
    """The byte offset, dtype and shape of one tensor in a packed buffer."""

    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def create_view(self, buffer: Tensor) -> Tensor:
        end = self.offset + math.prod(self.shape) * self.dtype.itemsize
        return buffer[self.offset : end].view(self.dtype).view(self.shape)


@dataclass(frozen=True)
class PackedBatch:
    """A batch whose tensors are stored in one contiguous buffer."""

    buffer: Tensor  # uint8
    layout: Batch  # with a `_TensorLayout` in place of each tensor

    def pin_memory(self) -> Self:
        """Return a copy in pinned memory. PyTorch's DataLoader calls this method by name."""
        return replace(self, buffer=self.buffer.pin_memory())

    def to(self, device: torch.device) -> Self:
        """Start a non-blocking copy to `device`, and return the copy."""
        return replace(self, buffer=self.buffer.to(device, non_blocking=True))

    def unpack_batch(self) -> Batch:
        """Return a batch whose tensors are views of `buffer`."""
        views = tree_map_only(
            _TensorLayout, lambda layout: layout.create_view(self.buffer), self.layout
        )
        return cast(Batch, views)


def pack_batch(batch: Batch) -> PackedBatch:
    """Copy a batch into one buffer. Batches of one static shape have the same layout."""
    tensors: list[tuple[_TensorLayout, Tensor]] = []
    byte_count = 0

    def allocate_tensor(tensor: Tensor) -> _TensorLayout:
        """Reserve an aligned byte range for `tensor`, and record it for the copy."""
        nonlocal byte_count
        tensors.append((_TensorLayout(byte_count, tensor.dtype, tuple(tensor.shape)), tensor))
        byte_count += math.ceil(tensor.nbytes / ALIGNMENT_BYTES) * ALIGNMENT_BYTES
        return tensors[-1][0]

    layout = tree_map_only(Tensor, allocate_tensor, batch)
    buffer = torch.empty(byte_count, dtype=torch.uint8)
    for tensor_layout, tensor in tensors:
        tensor_layout.create_view(buffer).copy_(tensor)
    return PackedBatch(buffer, layout)


def get_packed_buffer(batch: Batch) -> Tensor:
    """Return the buffer of a batch that `PackedBatch.unpack_batch` created."""
    return batch.rows.new_empty(0, dtype=torch.uint8).set_(batch.rows.untyped_storage())


def transfer_batches(
    batches: Iterator[Batch | PackedBatch], device: torch.device
) -> Iterator[Batch]:
    """Unpack each batch on `device`. On a GPU, the copy overlaps the previous batch's kernels.

    A `Batch` that is not packed is yielded unchanged, without a copy to `device`.
    """
    copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
    for batch in batches:
        if isinstance(batch, Batch):
            yield batch
        elif copy_stream is None:
            yield batch.unpack_batch()
        else:
            with torch.cuda.stream(copy_stream):
                packed = batch.to(device)
            compute_stream = torch.cuda.current_stream(device)
            compute_stream.wait_stream(copy_stream)
            # Otherwise the allocator could reuse the buffer while `compute_stream` reads it.
            packed.buffer.record_stream(compute_stream)
            yield packed.unpack_batch()
