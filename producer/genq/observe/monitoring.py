"""Serves /metrics, /healthz and /readyz on threads of their own, which answer even when an event loop is stuck."""

import socket
import threading
from collections.abc import Iterable
from contextlib import suppress
from http import HTTPStatus
from socketserver import ThreadingTCPServer
from typing import Protocol

from prometheus_client import CollectorRegistry, Metric, MetricsHandler, ProcessCollector

from genq_protocol import GenqError, RedisUnavailable


class Monitored(Protocol):
    """Called from several threads at once."""

    def collect(self) -> Iterable[Metric]:
        """`RedisUnavailable` fails the whole scrape."""

    def why_dead(self) -> str | None:
        """A reason to restart the process."""

    def why_unready(self) -> str | None:
        """A reason that the process cannot do its work just now."""


class MonitoringServer(ThreadingTCPServer):
    """It serves from the moment that it is made until `shutdown`, or the end of the process."""

    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, subject: Monitored, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except (OSError, TypeError) as error:  # A host name that cannot be encoded raises `TypeError`.
            raise GenqError(f"Cannot serve metrics on {host!r}, port {port}: {error}") from None
        url_host = f"[{host}]" if ":" in host else host
        self.url = f"http://{url_host}:{self.server_address[1]}"
        self.checks = {"/healthz": subject.why_dead, "/readyz": subject.why_unready}
        self.registry = CollectorRegistry()
        self.registry.register(subject)
        ProcessCollector(registry=self.registry)
        threading.Thread(target=self.serve_forever, name="genq-monitoring", daemon=True).start()


class _Handler(MetricsHandler):
    server: MonitoringServer
    timeout = 10  # A silent connection would otherwise keep its thread for ever.

    def handle(self) -> None:
        self.registry = self.server.registry
        with suppress(ConnectionError):  # A probe that gave up waiting.
            super().handle()

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics":
            try:
                super().do_GET()
            except RedisUnavailable as error:
                self._say(HTTPStatus.SERVICE_UNAVAILABLE, str(error))
        elif check := self.server.checks.get(path):
            reason = check()
            self._say(HTTPStatus.SERVICE_UNAVAILABLE if reason else HTTPStatus.OK, reason or "ok")
        else:
            self._say(HTTPStatus.NOT_FOUND, "The paths are /metrics, /healthz and /readyz.")

    def _say(self, status: HTTPStatus, text: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.end_headers()
        self.wfile.write(f"{text}\n".encode())
