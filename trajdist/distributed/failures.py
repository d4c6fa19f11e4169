"""Classification of hardware and network failures, which torch raises as `RuntimeError`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from trajdist.errors import OtherRankError, TrajdistError


@dataclass(frozen=True)
class FailureRule:
    """A known failure, and the error to report for it.

    Attributes:
        pattern: A regular expression that is searched for in "ExceptionClass: text".
        explanation: The cause and the remedy.
        error_class: The exception to raise.
    """

    pattern: str
    explanation: str
    error_class: type[TrajdistError] = TrajdistError


# The first match applies. Each pattern identifies the component that failed, because a phrase such
# as "timed out" or "Broken pipe" also occurs in errors from storage, compilers and CUDA kernels.
FAILURE_RULES = (
    FailureRule(
        r"out of shared memory|unable to allocate shared memory|unable to write to file </torch_",
        "a loader worker failed to use shared memory. Enlarge /dev/shm, or lower data.workers.",
    ),
    FailureRule(
        r"DataLoader worker (\(pid.*)?(killed by signal|exited unexpectedly)",
        "a loader worker died. If memory ran out, lower data.workers.",
    ),
    FailureRule(
        r"DataLoader timed out after",
        "a loader worker returned no batch within train.timeout_minutes. Check the storage that "
        "holds the cohort.",
    ),
    FailureRule(
        r"in DataLoader worker process.*DefaultCPUAllocator: ",
        "a loader worker ran out of host memory. Lower data.workers, or request more memory.",
    ),
    FailureRule(
        r"DefaultCPUAllocator: (can't allocate|not enough) memory",
        "the host ran out of memory. Set a low train.micro_batch, which changes no result, or "
        "request more memory.",
    ),
    FailureRule(
        r"^OutOfMemoryError|(CUDA|Cuda|HIP)[^\n]*out of memory|CU(BLAS|DNN)_STATUS_ALLOC_FAILED",
        "the device ran out of memory. Set a low train.micro_batch, which changes no result.",
    ),
    FailureRule(
        r"no kernel image is available|PTX was compiled with an unsupported toolchain",
        "this build of torch has no kernels that this GPU and its driver can run. Install the "
        "cu126 build for compute capability 5.0 to 9.0, or the cu130 build for 7.5 or later.",
    ),
    FailureRule(
        r"^Dist\w*Error.*(EADDRINUSE|[Aa]ddress already in use)",
        "the rendezvous port is in use. Give the launcher another port.",
    ),
    FailureRule(
        r"waiting for clients\. \d+/\d+ clients joined|client socket has timed out after",
        "not all ranks joined within train.timeout_minutes. Check that every rank started and can "
        "reach MASTER_ADDR:MASTER_PORT.",
    ),
    FailureRule(
        r"Timed out waiting \d+ms for (send|recv) operation|caught collective operation timeout"
        r"|NCCL operation timed out|^Dist\w*Error.*wait timeout after",
        "another rank did not answer within train.timeout_minutes.",
    ),
    FailureRule(
        r"ncclRemoteError|remote process exited or there was a network error",
        "NCCL lost a connection: either the network failed or another rank exited. If no other "
        "rank reports an error, check NCCL_SOCKET_IFNAME and run with NCCL_DEBUG=INFO.",
    ),
    FailureRule(
        r"ncclSystemError",
        "a system call failed in NCCL. Check the network interface (NCCL_SOCKET_IFNAME) and the "
        "size of /dev/shm, and run with NCCL_DEBUG=INFO.",
    ),
    FailureRule(
        r"Gloo connectFullMesh failed",
        "the ranks could not connect to each other. Check GLOO_SOCKET_IFNAME and any firewall.",
    ),
    FailureRule(
        r"(^Dist\w*Error|gloo/transport/).*"
        r"(Connection (closed|reset) by peer|Connection was likely closed|Broken pipe)",
        "another rank closed its connection, usually because it failed or was killed. See its "
        "own message, or the launcher's.",
        OtherRankError,
    ),
)


@contextmanager
def translate_runtime_errors() -> Iterator[None]:
    """Translate a `RuntimeError` that matches one of `FAILURE_RULES`, and let any other propagate.

    Raises:
        TrajdistError: Its message is the rule's explanation followed by the original text, and
            its `__cause__` is the original exception.
    """
    try:
        yield
    except RuntimeError as error:
        original = f"{type(error).__name__}: {str(error).strip()}"
        for rule in FAILURE_RULES:
            if re.search(rule.pattern, original, re.DOTALL):
                raise rule.error_class(f"{rule.explanation}\nCaused by {original}") from error
        raise
