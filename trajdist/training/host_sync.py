"""Detection of operations that exchange data with the host, which a CUDA graph cannot capture."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
INDEXING_OPERATIONS = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)
COPY_OPERATIONS = (aten._to_copy.default, aten.copy_.default)


class HostSyncDetector(TorchDispatchMode):
    """A context manager that records the operations which involve the host.

    Args:
        device: The device that all tensors should stay on.

    Attributes:
        device_to_host_operations: The operations for which the host waits for the device.
        host_to_device_operations: The operations that read a tensor from the host.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.device = device
        self.device_to_host_operations: list[str] = []
        self.host_to_device_operations: list[str] = []

    def __torch_dispatch__(
        self, operation: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        result = operation(*arguments, **(options or {}))
        has_dynamic_shape = torch.Tag.dynamic_output_shape in operation.tags
        if operation in INDEXING_OPERATIONS:  # their shape is dynamic only with a boolean index
            has_dynamic_shape = any(
                tensor.dtype == torch.bool for tensor in _collect_tensors(arguments[1])
            )
        returns_python_value = torch.Tag.data_dependent_output in operation.tags
        # CUDA's attention kernels return their random seed as a scalar on the host.
        outputs = [
            tensor
            for tensor in _collect_tensors(result)
            if tensor.ndim or operation in COPY_OPERATIONS
        ]
        if has_dynamic_shape or returns_python_value or self._has_off_device_tensor(outputs):
            self.device_to_host_operations.append(str(operation))
        is_python_constant = operation is aten.lift_fresh.default
        if is_python_constant or self._has_off_device_tensor([arguments, options]):
            self.host_to_device_operations.append(str(operation))
        return result

    def _has_off_device_tensor(self, values: Any) -> bool:
        return any(tensor.device.type != self.device.type for tensor in _collect_tensors(values))


def _collect_tensors(values: Any) -> list[Tensor]:
    """Return the tensors in `values`, which can be nested lists, tuples and dicts."""
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
