"""The HTTP endpoints."""

import logging
import socket
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import urlsplit

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from ..exporters.metrics import families
from .service import Service

log = logging.getLogger(__name__)

PLAIN = "text/plain; charset=utf-8"


class _Steps(Collector):
    def __init__(self, service: Service) -> None:
        self._registry = service.registry

    def collect(self) -> list[Metric]:
        with self._registry.lock:
            return list(families(list(self._registry.series.values()), self._registry.figures))


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = allow_reuse_address = True
    request_queue_size = 64

    def __init__(self, address: tuple[str, int], service: Service) -> None:
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        self.service = service
        self.collectors = CollectorRegistry()
        self.collectors.register(_Steps(service))
        ProcessCollector(registry=self.collectors)
        super().__init__(address, _Handler)

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.debug("a request from %s failed", client_address, exc_info=True)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10  # an idle client holds only its own thread, and not for long

    def do_GET(self) -> None:
        status, content_type, body = self._answer(urlsplit(self.path).path)
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        log.debug(format, *args)

    def _answer(self, path: str) -> tuple[HTTPStatus, str, bytes]:
        service = self.server.service
        if path == "/metrics":
            encode, content_type = choose_encoder(self.headers.get("Accept", ""))
            return HTTPStatus.OK, content_type, encode(self.server.collectors)
        if path == "/healthz":
            return _check(service.is_healthy, b"the main loop is stuck\n")
        if path == "/readyz":
            return _check(service.is_ready, b"the watched folders have not been searched yet\n")
        return HTTPStatus.NOT_FOUND, PLAIN, b"not found: there are /metrics, /healthz and /readyz\n"


def _check(passed: bool, failure: bytes) -> tuple[HTTPStatus, str, bytes]:
    return (HTTPStatus.OK, PLAIN, b"ok\n") if passed else (HTTPStatus.SERVICE_UNAVAILABLE, PLAIN, failure)


@contextmanager
def serving(address: tuple[str, int], service: Service) -> Iterator[str]:
    """Gives the server's URL."""
    with _Server(address, service) as server:
        threading.Thread(target=server.serve_forever, args=(0.1,), name="http", daemon=True).start()
        try:
            yield f"http://{f'[{address[0]}]' if ':' in address[0] else address[0]}:{server.server_address[1]}"
        finally:
            server.shutdown()
