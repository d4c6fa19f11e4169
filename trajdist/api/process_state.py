"""Context managers for the process-wide state that an API call shares with its caller."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

_should_freeze_imports = ContextVar("should_freeze_imports", default=False)


@contextmanager
def enable_import_freezing() -> Iterator[None]:
    """Make `suspend_garbage_collection` exclude all existing objects from later collections.

    Only the CLI enables this. In another program it would leak the caller's reference cycles.
    """
    token = _should_freeze_imports.set(True)
    try:
        yield
    finally:
        _should_freeze_imports.reset(token)


@contextmanager
def suspend_garbage_collection() -> Iterator[None]:
    """Disable the garbage collector while the block imports PyTorch.

    Scanning PyTorch's modules costs about a second during the import, and more at each later
    collection unless `enable_import_freezing` is active.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
        if _should_freeze_imports.get():
            gc.freeze()
            atexit.register(gc.unfreeze)  # otherwise Triton reports its own objects as leaks
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def preserve_process_state() -> Iterator[None]:
    """Restore PyTorch's and Accelerate's global state when the block exits, even by an exception.

    This covers the random number generators, the TF32 and determinism flags, the gradient mode
    (which is enabled inside the block), `torch.nn.functional.linear`, and the singletons behind the
    caller's own `Accelerator`.
    """
    import torch

    from trajdist.distributed.tf32 import preserve_tf32_flags

    with (
        _preserve_rng_state(),
        preserve_tf32_flags(),
        _preserve_determinism_flags(),
        _preserve_linear_function(),
        _isolate_accelerate_state(),
        torch.enable_grad(),
    ):
        yield


@contextmanager
def _preserve_rng_state() -> Iterator[None]:
    import torch

    with ExitStack() as cleanup:
        cleanup.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_initialized():
            cleanup.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        else:
            cleanup.callback(_reseed_cuda_if_initialized, torch.initial_seed())
        yield


def _reseed_cuda_if_initialized(seed: int) -> None:
    """Reset the generators of a CUDA context that the block created.

    Their earlier state could not be read without initializing CUDA. It was only a seed, which
    `torch.manual_seed` shares with the CPU.
    """
    import torch

    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


@contextmanager
def _preserve_determinism_flags() -> Iterator[None]:
    import torch

    mode = torch.get_deterministic_debug_mode()  # 0 for off, 1 to warn only, 2 to raise
    try:
        yield
    finally:
        if torch.get_deterministic_debug_mode() != mode:  # the setter imports Inductor
            torch.use_deterministic_algorithms(mode > 0, warn_only=mode == 1)


@contextmanager
def _preserve_linear_function() -> Iterator[None]:
    """Restore `torch.nn.functional.linear`, which ZeRO-3 replaces with its own function."""
    from torch.nn import functional

    linear = functional.linear
    try:
        yield
    finally:
        functional.linear = linear


@contextmanager
def _isolate_accelerate_state() -> Iterator[None]:
    """Empty Accelerate's singletons for the block, and then restore the caller's contents."""
    shared_states: list[dict[str, Any]] = []
    if module := sys.modules.get("accelerate.state"):  # prediction must not import Accelerate
        singletons = (module.AcceleratorState, module.PartialState, module.GradientState)
        shared_states = [singleton._shared_state for singleton in singletons]
    saved_states = [dict(state) for state in shared_states]
    for state in shared_states:
        state.clear()
    try:
        yield
    finally:
        for state, saved_state in zip(shared_states, saved_states, strict=True):
            state.clear()
            state.update(saved_state)
