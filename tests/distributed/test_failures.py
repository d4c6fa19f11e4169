"""Classification of torch's runtime errors, and how the command line reports them."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

from tests.support import find_free_port
from trajdist.cli import outcome
from trajdist.distributed.failures import translate_runtime_errors
from trajdist.errors import OtherRankError, TrajdistError

NCCL_REMOTE_ERROR = (
    "NCCL error in: NCCLUtils.cpp:94, remote process exited or there was a network error\n"
    "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting "
    "prematurely.\nLast error:\nsocketStartConnect: Connection reset by peer"
)


def translate_error(error):
    with pytest.raises(TrajdistError) as raised, translate_runtime_errors():
        raise error
    assert str(error).strip() in str(raised.value)
    assert raised.value.__cause__ is error
    return raised.value


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.OutOfMemoryError("Tried to allocate 2 GiB {0}"), "the device ran out"),
        (RuntimeError("CUDA error: out of memory"), "the device ran out"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), "the device ran out"),
        (dist.DistBackendError("Cuda failure 2 'out of memory'"), "the device ran out"),
        (
            RuntimeError(
                "Caught RuntimeError in DataLoader worker process 0.\n"
                "RuntimeError: DefaultCPUAllocator: can't allocate memory"
            ),
            "a loader worker ran out of host memory",
        ),
        (
            RuntimeError(
                "DataLoader worker (pid 7) is killed by signal: Bus error. It is possible that "
                "dataloader's workers are out of shared memory."
            ),
            "a loader worker failed to use shared memory",
        ),
        (RuntimeError("DataLoader worker (pid(s) 7) exited unexpectedly"), "a loader worker died"),
        (RuntimeError("DataLoader worker exited unexpectedly"), "a loader worker died"),
        (RuntimeError("DataLoader timed out after 900 seconds"), "a loader worker returned no"),
        (RuntimeError("CUDA error: no kernel image is available"), "this build of torch has no"),
        (dist.DistBackendError(NCCL_REMOTE_ERROR), "NCCL lost a connection: either the network"),
        (dist.DistBackendError("ncclSystemError: System call failed"), "a system call failed"),
        (dist.DistBackendError("Watchdog caught collective operation timeout"), "another rank did"),
        (
            dist.DistStoreError(
                "Timed out after 9 seconds waiting for clients. 1/2 clients joined."
            ),
            "not all ranks joined",
        ),
        (RuntimeError("Gloo connectFullMesh failed with Connection reset by peer"), "the ranks"),
    ],
)
def test_error_is_classified_and_keeps_its_text(error, expected):
    translated = translate_error(error)
    assert str(translated).startswith(expected)
    assert type(translated) is TrajdistError  # every rank prints it, unlike an OtherRankError


@pytest.mark.parametrize(
    "text",
    [
        "CUDA error: the launch timed out and was terminated",
        "Caught RuntimeError in DataLoader worker process 0.\nRuntimeError: read timed out",
        "compile worker: Broken pipe",
        "download failed: Connection reset by peer",
        "sqlite: out of memory",
    ],
)
def test_unrelated_error_propagates_unchanged(text):
    error = RuntimeError(text)
    with pytest.raises(RuntimeError) as raised, translate_runtime_errors():
        raise error
    assert raised.value is error


def test_real_allocation_failure_names_host_memory():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**60, dtype=torch.uint8)
    assert str(translate_error(raised.value)).startswith("the host ran out of memory")


@pytest.fixture
def gloo_groups(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = dist.HashStore()
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda rank: dist.ProcessGroupGloo(store, rank, 2), range(2)))


def test_real_gloo_timeout_is_an_unresponsive_rank(gloo_groups):
    options = dist.AllreduceOptions()
    options.timeout = timedelta(milliseconds=50)
    with pytest.raises(RuntimeError) as raised:
        gloo_groups[0].allreduce([torch.ones(1)], options).wait()
    assert str(translate_error(raised.value)).startswith("another rank did not answer")


def test_real_gloo_disconnection_is_another_ranks_failure(gloo_groups):
    del gloo_groups[1]
    with pytest.raises(RuntimeError) as raised:
        gloo_groups[0].allreduce([torch.ones(1)]).wait()
    assert isinstance(translate_error(raised.value), OtherRankError)


def test_real_store_errors_are_distinguished():
    server = dist.TCPStore("127.0.0.1", find_free_port(), is_master=True)
    client = dist.TCPStore("127.0.0.1", server.port)
    with pytest.raises(RuntimeError) as raised:
        dist.TCPStore("127.0.0.1", server.port, is_master=True)
    assert str(translate_error(raised.value)).startswith("the rendezvous port is in use")
    with pytest.raises(RuntimeError) as raised:
        client.wait(["absent"], timedelta(milliseconds=50))
    assert str(translate_error(raised.value)).startswith("another rank did not answer")
    del server
    with pytest.raises(RuntimeError) as raised:
        client.check(["absent"])
    assert isinstance(translate_error(raised.value), OtherRankError)


@pytest.fixture
def capture_report(monkeypatch, capsys):
    def raise_chained_error(*arguments, **options):
        try:
            raise KeyError("suppressed cause")
        except KeyError:
            raise TrajdistError("summary") from None

    def capture_stderr(**environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        assert outcome.exit_status([]) == outcome.FAILURE_EXIT_CODE
        return capsys.readouterr().err

    monkeypatch.setattr(outcome, "app", raise_chained_error)
    # The real function would change this process's signal handling.
    monkeypatch.setattr(outcome, "start_deferring_signals", Mock())
    return capture_stderr


@pytest.mark.parametrize("value", ["", "0", "false"])
def test_tracebacks_are_off_unless_enabled(capture_report, value):
    assert capture_report(TRAJDIST_TRACEBACK=value) == "error: summary\n"


def test_traceback_switch_prints_the_whole_chain_with_the_rank(capture_report):
    output = capture_report(TRAJDIST_TRACEBACK="1", RANK="3", LOCAL_RANK="1")
    assert output.startswith("[rank3]: Traceback")
    assert "[rank3]: KeyError: 'suppressed cause'" in output
    assert output.endswith("error on rank 3: summary\n")
