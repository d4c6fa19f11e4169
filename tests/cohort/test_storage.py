"""Reading cohorts from HTTP and S3 servers."""

import json
import shutil

import fsspec
import numpy as np
import pytest
import torch

from tests import servers
from tests.support import build_smoke_config, flatten_weights, invoke_cli, train_in_process
from trajdist.cohort import storage
from trajdist.cohort.reader import Cohort
from trajdist.data.loader import load_batches
from trajdist.data.planner import BatchPlanner
from trajdist.errors import TrajdistError
from trajdist.training.setup import resolve_training_data

S3_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_PROXY": "127.0.0.1",
}


@pytest.fixture(scope="module")
def served_directory(cohort, tmp_path_factory):
    """A copy of the cohort as it would be distributed: without the table of identifiers."""
    directory = tmp_path_factory.mktemp("http") / "cohort"
    ignore_identifiers = shutil.ignore_patterns("identifiers.*")
    return shutil.copytree(cohort.location, directory, ignore=ignore_identifiers)


@pytest.fixture(scope="module", params=["http", "s3"])
def origin_server(request, served_directory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name, value in S3_ENVIRONMENT.items():
            monkeypatch.setenv(name, value)
        script = servers.HTTP_SERVER_SCRIPT if request.param == "http" else servers.S3_SERVER_SCRIPT
        with servers.run_server(script, served_directory.parent) as port:
            if request.param == "s3":
                filesystem = fsspec.filesystem("s3", endpoint_url=f"http://127.0.0.1:{port}")
                filesystem.mkdir("bucket")
                filesystem.put(str(served_directory), "bucket/cohort", recursive=True)
            yield request.param, port


@pytest.fixture
def remote_store(origin_server, monkeypatch):
    """The cohort's URL, and the proxy that its requests pass through."""
    protocol, port = origin_server
    with servers.FaultInjectionProxy(port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        fsspec.get_filesystem_class(protocol).clear_instance_cache()
        yield f"{proxy.url}/cohort" if protocol == "http" else "s3://bucket/cohort", proxy


def load_epoch(cohort, rank=0, world_size=1, worker_count=0):
    config = build_smoke_config(cohort, overrides={"data.workers": worker_count})
    planner = BatchPlanner(resolve_training_data(config, [cohort]), config, rank, world_size)
    steps = range(planner.steps_per_epoch)
    return list(load_batches(planner.plan_training_steps, steps, config, torch.device("cpu")))


@pytest.mark.parametrize("overrides", [{}, {"data.stage": "$STAGE"}], ids=["streamed", "staged"])
@pytest.mark.slow
def test_dropped_connections_do_not_change_the_trained_weights(
    remote_store, cohort, finished_run, tmp_path, monkeypatch, overrides
):
    url, proxy = remote_store
    proxy.drop_interval = 3 if overrides else 25
    monkeypatch.setenv("STAGE", str(tmp_path))
    config = build_smoke_config(cohort, tmp_path / "run", overrides | {"data.path": url})
    run_directory = train_in_process(config)
    assert proxy.dropped_count >= 2
    assert torch.equal(flatten_weights(run_directory), flatten_weights(finished_run))
    invoke_cli("evaluate", run_directory)
    assert "00000.npy" in (run_directory / "eval/test/predictions.csv").read_text()


@pytest.mark.parametrize("worker_count", [0, 1])
def test_loader_sends_concurrent_requests(remote_store, cohort, worker_count):
    url, proxy = remote_store
    proxy.latency_seconds = 0.05
    actual = load_epoch(Cohort(url), worker_count=worker_count)
    torch.testing.assert_close(actual, load_epoch(cohort), rtol=0, atol=0, equal_nan=True)
    assert proxy.max_pending_count >= 8


def test_epoch_over_all_ranks_reads_at_most_110_percent_of_the_split(remote_store, cohort):
    url, proxy = remote_store
    batches = [batch for rank in range(3) for batch in load_epoch(Cohort(url), rank, world_size=3)]
    pixel_bytes = sum(batch.images.numel() for batch in batches)
    shard_bytes = sum(shard.size for shard in cohort.get_split_shards("train"))
    assert pixel_bytes < proxy.bytes_sent <= 1.1 * shard_bytes


def test_inspect_verifies_checksums_and_writes_no_files(remote_store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert json.loads(invoke_cli("inspect", remote_store[0], "--json"))["patients"] == 40
    assert "Checksums match" in invoke_cli("inspect", remote_store[0])
    assert list(tmp_path.iterdir()) == []


def test_missing_cohort_raises_without_retries(remote_store):
    url, proxy = remote_store
    with pytest.raises(TrajdistError, match="is not a cohort"):
        Cohort(f"{url}-other")
    assert proxy.request_count <= 2


def test_retries_are_bounded(served_directory, monkeypatch):
    monkeypatch.setattr(storage, "RETRY_DELAYS_SECONDS", [0] * 3)
    with (
        servers.run_server(servers.HTTP_SERVER_SCRIPT, served_directory.parent) as port,
        servers.FaultInjectionProxy(port) as proxy,
    ):
        remote_cohort = Cohort(f"{proxy.url}/cohort")
        proxy.drop_interval, proxy.fraction_sent_before_drop = 1, 0
        for send_request in (
            lambda: remote_cohort.read_images([0]),
            lambda: remote_cohort.check_shards("val"),
        ):
            proxy.dropped_count = 0
            with pytest.raises(TrajdistError, match=r"cannot read http.*\.tar"):
                send_request()
            # For a size request, aiohttp and fsspec each make two attempts.
            assert 4 <= proxy.dropped_count <= 16


def test_status_403_for_an_optional_table_counts_as_absent(served_directory):
    with servers.run_server(servers.HTTP_403_SERVER_SCRIPT, served_directory) as port:
        metadata = Cohort(f"http://127.0.0.1:{port}").read_row_metadata(np.arange(1))
    assert metadata["patient"][0] == "00000000"


@pytest.mark.parametrize(
    "script",
    [servers.HTTP_NO_RANGE_SERVER_SCRIPT, servers.HTTP_FALSE_206_SERVER_SCRIPT],
    ids=["200", "206"],
)
def test_server_without_range_support_raises_an_error(served_directory, script):
    with (
        servers.run_server(script, served_directory) as port,
        pytest.raises(TrajdistError, match=r"sends whole files.*data\.stage"),
    ):
        load_epoch(Cohort(f"http://127.0.0.1:{port}"))


def test_url_credentials_are_rejected_and_omitted_from_the_error(cohort):
    for url in ("https://me:hunter2@127.0.0.1/cohort", "https://127.0.0.1/cohort?token=hunter2"):
        with pytest.raises(TrajdistError, match="password or token") as error:
            build_smoke_config(cohort, overrides={"data.path": url})
        assert "hunter2" not in str(error.value)
