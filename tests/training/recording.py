"""A CPU substitute for CUDA graphs, which records operators once and reruns them on replay.

Like a CUDA graph, a recording keeps every Python number and every tensor's memory as they were
during the capture, and rejects an operator that reads a value on the host.
"""

from contextlib import nullcontext
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from trajdist.training import execution, graph_verification
from trajdist.training.host_sync import HostSyncDetector


class RecordedGraph(HostSyncDetector):
    def __init__(self):
        super().__init__(torch.device("cpu"))
        self.calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = super().__torch_dispatch__(operation, types, arguments, options)
        if self.device_to_host_operations or self.host_to_device_operations:
            raise RuntimeError(f"{operation} is not permitted during a capture")
        if operation.namespace != "profiler" and not operation.is_view:
            # Aliases, so that assigning to a tensor's `data` later does not reach the recording.
            call = tree_map_only(torch.Tensor, torch.Tensor.detach, (arguments, options, result))
            self.calls.append((operation, *call))
        return result

    @torch.no_grad()
    def replay(self):
        for operation, arguments, options, recorded_results in self.calls:
            if torch.Tag.inplace_view in operation.tags:
                continue
            results = operation(*arguments, **(options or {}))
            for target, result in zip(
                tree_leaves(recorded_results), tree_leaves(results), strict=True
            ):
                if isinstance(target, torch.Tensor) and target is not result:
                    target.copy_(result)


class RecordingBackend:
    side_stream = None
    select_capture_stream = nullcontext

    @staticmethod
    def is_device_supported(device):
        return True

    def begin_capture(self):
        return RecordedGraph().__enter__()

    def end_capture(self, graph):
        graph.__exit__(None, None, None)


def use_recordings(stack):
    """Make training on a CPU take the captured path, until the ExitStack `stack` closes."""
    for module in (execution, graph_verification):
        stack.enter_context(patch.object(module, "GraphBackend", RecordingBackend))
