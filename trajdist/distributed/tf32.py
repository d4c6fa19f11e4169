"""PyTorch's process-wide TF32 flags, which have a legacy and a per-operation interface."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch


def set_tf32(is_enabled: bool) -> None:
    """Allow or forbid TF32 in CUDA matrix products and convolutions, whatever was set before."""
    backends: Any = torch.backends
    backends.cuda.matmul.allow_tf32 = backends.cudnn.allow_tf32 = is_enabled
    # With only the legacy flag off, convolutions would inherit a global `fp32_precision` of "tf32".
    precision = "tf32" if is_enabled else "ieee"
    backends.cudnn.conv.fp32_precision = backends.cudnn.rnn.fp32_precision = precision


@contextmanager
def preserve_tf32_flags() -> Iterator[None]:
    """Restore both of PyTorch's interfaces: the legacy flags and each `fp32_precision`."""
    backends: Any = torch.backends
    operations = [
        backends.cuda.matmul,
        backends.cudnn.conv,
        backends.cudnn.rnn,
        backends.mkldnn.matmul,
    ]
    precisions = [operation.fp32_precision for operation in operations]
    # Reading a legacy flag raises if it is at its default and `fp32_precision` contradicts it.
    matmul_precision, cudnn_allows_tf32 = "highest", True
    with suppress(RuntimeError):
        matmul_precision = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        cudnn_allows_tf32 = backends.cudnn.allow_tf32
    try:
        yield
    finally:
        # The legacy setters overwrite `fp32_precision`, so they must come first.
        torch.set_float32_matmul_precision(matmul_precision)
        backends.cudnn.allow_tf32 = cudnn_allows_tf32
        for operation, precision in zip(operations, precisions, strict=True):
            operation.fp32_precision = precision
