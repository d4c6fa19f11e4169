"""HTTP and S3 servers on loopback, and a proxy that counts, delays and drops their responses."""

import socket
import socketserver
import sys
import threading
import time
from contextlib import contextmanager, suppress

from tests.support import find_free_port, start_process, wait_until

HTTP_SERVER_SCRIPT = """
import sys
from aiohttp import web
app = web.Application()
app.router.add_static("/", sys.argv[2])
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), access_log=None)
"""
S3_SERVER_SCRIPT = """
import logging, sys
from moto.server import main
logging.disable()
main(["-H", "127.0.0.1", "-p", sys.argv[1]])
"""
HTTP_403_SERVER_SCRIPT = """
import functools, http.server, sys
class Handler(http.server.SimpleHTTPRequestHandler):
    def send_error(self, *_): super().send_error(403)
handler = functools.partial(Handler, directory=sys.argv[2])
http.server.ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), handler).serve_forever()
"""
HTTP_NO_RANGE_SERVER_SCRIPT = """
import functools, http.server, sys
handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=sys.argv[2])
http.server.ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), handler).serve_forever()
"""
HTTP_FALSE_206_SERVER_SCRIPT = """
import functools, http.server, sys
class Handler(http.server.SimpleHTTPRequestHandler):
    def send_response(self, code, *arguments):
        super().send_response(206 if "Range" in self.headers else code, *arguments)
handler = functools.partial(Handler, directory=sys.argv[2])
http.server.ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), handler).serve_forever()
"""


@contextmanager
def run_server(script, *arguments):
    """Run the server `script` in a subprocess, and yield its port once it accepts connections."""
    port = find_free_port()

    def is_listening():
        with socket.socket() as client_socket:
            return client_socket.connect_ex(("127.0.0.1", port)) == 0

    with start_process(sys.executable, "-c", script, port, *arguments) as process:
        try:
            wait_until(is_listening, process)
            yield port
        finally:
            process.kill()


class FaultInjectionProxy(socketserver.ThreadingTCPServer):
    """A TCP proxy that delays each request, and truncates every `drop_interval`-th response."""

    daemon_threads, request_queue_size = True, 256

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), _ProxyRequestHandler)
        self.upstream_address = ("127.0.0.1", target_port)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.lock = threading.Lock()
        self.latency_seconds = 0
        self.drop_interval = None
        self.fraction_sent_before_drop = 0.5
        self.bytes_sent = self.request_count = self.dropped_count = 0
        self.pending_count = self.max_pending_count = 0
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()


class _ProxyRequestHandler(socketserver.BaseRequestHandler):
    should_drop_response = False

    def handle(self):
        proxy = self.server
        with suppress(OSError), socket.create_connection(proxy.upstream_address) as upstream:
            for connection in (self.request, upstream):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self.forward_requests, args=[upstream], daemon=True).start()
            while response := upstream.recv(2**16):
                # Read the flag once, because the next request can change it during `sendall`.
                should_drop = self.should_drop_response
                with proxy.lock:
                    proxy.bytes_sent += len(response)
                    proxy.dropped_count += should_drop
                if should_drop:
                    sent_length = int(len(response) * proxy.fraction_sent_before_drop)
                    self.request.sendall(response[:sent_length])
                    break
                self.request.sendall(response)

    def forward_requests(self, upstream):
        proxy = self.server
        with suppress(OSError):
            while request := self.request.recv(2**16):
                with proxy.lock:
                    proxy.request_count += 1
                    proxy.pending_count += 1
                    proxy.max_pending_count = max(proxy.max_pending_count, proxy.pending_count)
                    self.should_drop_response = (
                        bool(proxy.drop_interval) and proxy.request_count % proxy.drop_interval == 0
                    )
                time.sleep(proxy.latency_seconds)
                with proxy.lock:
                    proxy.pending_count -= 1
                upstream.sendall(request)
            upstream.shutdown(socket.SHUT_RDWR)
