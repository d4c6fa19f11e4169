"""All communication between ranks, except of gradients. It also works in a single process."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from operator import call
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from trajdist.errors import OtherRankError, TrajdistError

CollectiveOperation = Callable[[], object]
_executor: ContextVar[Callable[[CollectiveOperation], object]] = ContextVar(
    "executor", default=call
)


def get_world_size() -> int:
    """Return the number of ranks, which is 1 without a process group."""
    return dist.get_world_size() if dist.is_initialized() else 1


def get_rank() -> int:
    """Return this process's global rank, which is 0 without a process group."""
    return dist.get_rank() if dist.is_initialized() else 0


def is_main_rank() -> bool:
    """Return whether this process is rank 0, which writes the output files."""
    return get_rank() == 0


def issue_collective(operation: CollectiveOperation) -> None:
    """Run a collective that is part of a training step. In one process, do nothing."""
    if get_world_size() > 1:
        _executor.get()(operation)


@contextmanager
def intercept_collectives(executor: Callable[[CollectiveOperation], object]) -> Iterator[None]:
    """Pass each operation of `issue_collective` to `executor`, instead of running it."""
    token = _executor.set(executor)
    try:
        yield
    finally:
        _executor.reset(token)


def all_reduce_sums(local_tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Sum each tensor over all ranks, differentiably, in fp32 and in one collective.

    Args:
        local_tensors: This rank's terms. Names, order and shapes must be equal on all ranks.

    Returns:
        The sums, with the same names and shapes. Their gradient with respect to `local_tensors` is
        scaled by the world size, because DDP and ZeRO average the ranks' gradients.
    """
    local = torch.cat([tensor.float().flatten() for tensor in local_tensors.values()])
    total = local.detach().clone()
    issue_collective(partial(dist.all_reduce, total))
    # The added term is zero, and carries the gradient without a collective in the backward pass.
    total = total + get_world_size() * (local - local.detach())
    segments = total.split([tensor.numel() for tensor in local_tensors.values()])
    return {
        name: segment.view_as(local_tensors[name])
        for name, segment in zip(local_tensors, segments, strict=True)
    }


def gather_rows(local_rows: Tensor, indices: Tensor, row_count: int) -> Tensor:
    """Gather the rows of all ranks into one tensor, without gradient.

    Args:
        local_rows: [n, ...], this rank's rows.
        indices: [n], the index of each in the result.
        row_count: The number of rows in the result.

    Returns:
        [row_count, ...] on every rank. A row that no rank supplies is zero.
    """
    rows = local_rows.new_zeros(row_count, *local_rows.shape[1:])
    rows.index_copy_(0, indices, local_rows.detach())
    issue_collective(partial(dist.all_reduce, rows))
    return rows


def all_reduce_max(*values: float) -> Tensor:
    """Return each value's maximum over all ranks, as a float64 tensor [len(values)].

    With several ranks under NCCL, the tensor is on the GPU and the host does not wait for it.
    """
    maxima = torch.tensor(values, dtype=torch.float64)
    if get_world_size() > 1:
        if dist.get_backend() == "nccl":
            maxima = maxima.pin_memory().cuda(non_blocking=True)
        dist.all_reduce(maxima, dist.ReduceOp.MAX)
    return maxima


def all_reduce_flags(*flags: bool) -> list[bool]:
    """Return whether each flag is true on any rank, so that all ranks can act at the same step."""
    return all_reduce_max(*flags).bool().tolist()


def barrier() -> None:
    """Wait until every rank has called this function."""
    all_reduce_flags(False)


def all_gather_objects[T](value: T) -> list[T]:
    """Return every rank's picklable `value`, in rank order, on every rank."""
    values: list[Any] = [value] * get_world_size()
    if get_world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def run_on_main_and_broadcast[T](function: Callable[[], T]) -> T:
    """Call `function` on rank 0 only, and return its picklable result on every rank.

    Raises:
        TrajdistError: On rank 0, if `function` raises it. Other ranks raise `OtherRankError`.
    """
    outcome: list[Any] = [None, None]
    if is_main_rank():
        try:
            outcome[0] = function()
        except TrajdistError as error:
            outcome[1] = error
    if get_world_size() > 1:
        dist.broadcast_object_list(outcome)
    result, failure = outcome
    if failure:
        raise failure if is_main_rank() else OtherRankError(str(failure))
    return cast(T, result)
