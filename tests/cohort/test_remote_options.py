"""The scope of credentials, proxy settings, and the number of concurrent connections."""

import os
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from trajdist.cohort.storage import CohortStore
from trajdist.data.loader import MAX_CONCURRENT_REMOTE_READS
from trajdist.errors import TrajdistError

CREDENTIALS = {"headers": {"Authorization": "Bearer secret"}}


class RecordingServer(ThreadingHTTPServer):
    request_queue_size = 256
    status, redirect_url, barrier = 200, None, None


class RecordingHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers["Authorization"]))
        if self.server.barrier:
            self.server.barrier.wait()
        self.send_response(302 if self.server.redirect_url else self.server.status)
        if self.server.redirect_url:
            self.send_header("Location", self.server.redirect_url)
        self.send_header("Content-Length", "2")
        self.end_headers()
        self.wfile.write(b"ok")


def build_tls_context(path):
    key = ec.generate_private_key(ec.SECP256R1())
    start_time = datetime.now(UTC)
    expiry_time = start_time + timedelta(days=1)
    name = x509.Name.from_rfc4514_string("CN=test")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, start_time, expiry_time)
    encoding = serialization.Encoding.PEM
    path.write_bytes(
        builder.sign(key, hashes.SHA256()).public_bytes(encoding)
        + key.private_bytes(
            encoding, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return context


@pytest.fixture
def start_server(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setitem(fsspec.config.conf, "https", {"ssl": False})  # self-signed certificates
    with ExitStack() as stack:

        def start_recording_server(scheme):
            server = stack.enter_context(RecordingServer(("127.0.0.1", 0), RecordingHandler))
            if scheme == "https":
                context = build_tls_context(tmp_path / "server.pem")
                server.socket = context.wrap_socket(server.socket, server_side=True)
            server.url, server.requests = f"{scheme}://127.0.0.1:{server.server_port}", []
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            stack.callback(server.shutdown)
            return server

        yield start_recording_server
    fsspec.get_filesystem_class("http").clear_instance_cache()


def test_token_is_sent_only_to_its_configured_https_origin(start_server, monkeypatch):
    origin, other_origin, http_origin = map(start_server, ["https", "https", "http"])
    for section_name in (origin.url, http_origin.url, http_origin.url.replace("http", "https")):
        monkeypatch.setitem(fsspec.config.conf, section_name, CREDENTIALS)
    for server in (origin, other_origin, http_origin):
        assert CohortStore(server.url).read_bytes("file") == b"ok"
    for target in (other_origin, http_origin):
        origin.redirect_url = f"{target.url}/file"
        assert CohortStore(origin.url).read_bytes("file") == b"ok"
    assert origin.requests == [("/file", "Bearer secret")] * 3
    assert other_origin.requests == http_origin.requests == [("/file", None)] * 2


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("options", [CREDENTIALS, {"client_kwargs": CREDENTIALS}])
def test_token_without_a_host_is_withheld_and_the_error_names_the_config_section(
    start_server, monkeypatch, scheme, options
):
    server = start_server(scheme)
    server.status = 401
    monkeypatch.setitem(fsspec.config.conf, "https", {"ssl": False} | options)
    with pytest.raises(TrajdistError, match=f'under "https://127.0.0.1:{server.server_port}"'):
        CohortStore(server.url).read_bytes("file")
    assert server.requests == [("/file", None)]


def test_http_proxy_and_no_proxy_are_honoured(start_server, monkeypatch):
    origin, proxy = start_server("http"), start_server("http")
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    CohortStore(origin.url).read_bytes("proxied")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    CohortStore(origin.url).read_bytes("direct")
    assert proxy.requests == [(f"{origin.url}/proxied", None)]
    assert origin.requests == [("/direct", None)]


@pytest.mark.parametrize("protocol", ["http", "s3"])
def test_connection_pool_allows_all_concurrent_loader_reads(start_server, monkeypatch, protocol):
    server = start_server("http")
    options = {"endpoint_url": server.url, "key": "test", "secret": "test"}
    options["client_kwargs"] = {"region_name": "us-east-1"}
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr("trajdist.cohort.storage.RETRY_DELAYS_SECONDS", ())
    store = CohortStore(server.url if protocol == "http" else "s3://bucket")
    read_range = partial(store.read_range, start=0, end=2)
    read_range("first")
    server.barrier = threading.Barrier(MAX_CONCURRENT_REMOTE_READS, timeout=30)
    with ThreadPoolExecutor(MAX_CONCURRENT_REMOTE_READS) as executor:
        file_names = map(str, range(MAX_CONCURRENT_REMOTE_READS))
        assert set(executor.map(read_range, file_names)) == {b"ok"}
    assert not server.barrier.broken
