"""Serving a registry over HTTP.

The client's own `start_http_server` returns its server only from release 0.20 on, so a watch could
neither learn the port nor stop serving. It also prints a traceback for each broken connection.
"""

from __future__ import annotations

import logging
import os
import socket
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from socketserver import ThreadingTCPServer

from prometheus_client import CollectorRegistry, MetricsHandler

from cuda_monitor._support import warn

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 30.0
"""How long a connection may hold a thread without sending or receiving anything."""


@contextmanager
def serving(registry: CollectorRegistry, host: str, port: int) -> Iterator[str | None]:
    """Serve during the block. Gives the URL, or warns and gives None if it cannot listen."""
    try:
        server = _MetricsServer(registry, host, port)
    except (OSError, UnicodeError) as error:
        warn(f"Metrics cannot be served on port {port} of {host}, and the program goes on: {error}")
        yield None
        return
    with server:
        _listening.add(server.socket)
        threading.Thread(
            target=server.serve_forever, name="cuda-monitor-metrics", daemon=True
        ).start()
        url_host = f"[{host}]" if ":" in host else host
        try:
            yield f"http://{url_host}:{server.server_address[1]}/metrics"
        finally:
            server.shutdown()


class _MetricsServer(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, registry: CollectorRegistry, host: str, port: int) -> None:
        self.address_family = socket.getaddrinfo(host, int(port))[0][0]
        super().__init__((host, port), _MetricsRequestHandler.factory(registry))

    def shutdown(self) -> None:
        """Refusing connections wakes the thread, which would otherwise stop at its next poll."""
        try:
            self.socket.shutdown(socket.SHUT_RDWR)
        except OSError:
            logger.debug("The metrics socket could not be shut down.", exc_info=True)
        super().shutdown()

    def handle_error(self, request: object, client_address: object) -> None:
        logger.debug("A request for metrics from %s failed.", client_address, exc_info=True)


class _MetricsRequestHandler(MetricsHandler):
    timeout = _IDLE_SECONDS


def _after_fork() -> None:
    """A child that kept a listening socket would hold the port, and answer no one."""
    for listening in _listening:
        listening.close()


_listening: weakref.WeakSet[socket.socket] = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
