"""A TCP server with a bounded number of threads, in which slow or idle clients cannot lock others out."""

import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from math import inf
from typing import Any

from .tls import Identity

MAX_CONNECTIONS = 64
CLIENT_SECONDS = 10  # in all for the handshake and the request, and again for taking the answer
RETRY_SECONDS = 0.05  # between two looks for a free connection


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


class BoundedServer(socketserver.ThreadingTCPServer):
    """When all connections are taken, a new client replaces the one that has kept the server waiting longest."""

    daemon_threads = allow_reuse_address = True
    request_queue_size = 256

    def __init__(
        self, address: tuple[str, int], handler: type[socketserver.BaseRequestHandler], identity: Identity | None
    ) -> None:
        self.address_family, self.identity = family_of(address[0]), identity
        self._deadlines: dict[socket.socket, float] = {}  # infinite while the client waits for us
        self._slots = threading.Condition()
        super().__init__(address, handler)

    @contextmanager
    def working_for(self, connection: socket.socket) -> Iterator[None]:
        """Suspends the client's deadline while the server makes its answer."""
        self._deadlines[connection] = inf
        try:
            yield
        finally:
            self._deadlines[connection] = time.monotonic() + CLIENT_SECONDS

    def get_request(self) -> tuple[socket.socket, Any]:
        connection, peer = super().get_request()
        if self.identity:
            # The handshake is left to the first read, in the connection's own thread.
            connection = self.identity.context.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
        return connection, peer

    def verify_request(self, request: Any, client_address: Any) -> bool:
        give_up_at = time.monotonic() + CLIENT_SECONDS
        with self._slots:
            while len(self._deadlines) >= MAX_CONNECTIONS:
                if time.monotonic() > give_up_at:
                    return False
                slowest = min(self._deadlines, key=self._deadlines.__getitem__)
                if self._deadlines[slowest] < inf:
                    _drop(slowest)
                self._slots.wait(RETRY_SECONDS)
            self._deadlines[request] = time.monotonic() + CLIENT_SECONDS
        return True

    def service_actions(self) -> None:
        """Drops overdue clients. A socket's own timeout would restart with each byte."""
        with self._slots:
            for connection, deadline in self._deadlines.items():
                if deadline < time.monotonic():
                    _drop(connection)

    def shutdown_request(self, request: Any) -> None:
        with self._slots:
            self._deadlines.pop(request, None)
            self._slots.notify()
        super().shutdown_request(request)


def _drop(connection: socket.socket) -> None:
    """Wakes the connection's thread. SSLSocket.shutdown would free the TLS state while that thread uses it."""
    with suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)
