"""The choice among equivalent ways to execute an encoder."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

type ForwardFunction = Callable[..., Tensor]  # takes a module and a batch
type Compiler = Callable[[ForwardFunction], ForwardFunction]


@dataclass
class ExecutionPolicy:
    """How a `Backbone` and its blocks, which share this object, compute their output.

    Every policy computes the same function of the same weights, up to rounding.

    Attributes:
        uses_cpu_kernels: Whether ViT blocks may use `cpu_kernels` on a CPU. Those read a layer's
            weights without calling the layer, which bypasses hooks such as ZeRO-3's.
        group_size: The maximum number of images per call of the network, or None for no limit.
        compiler: Maps a forward function to its compiled form, for training only. The function
            takes its module as an argument, so a copy of the encoder uses its own weights.
    """

    uses_cpu_kernels: bool = True
    group_size: int | None = None
    compiler: Compiler | None = None

    def get_compiler(self, module: nn.Module) -> Compiler | None:
        """Return the compiler if `module` is in training mode, and otherwise None."""
        return self.compiler if module.training else None
