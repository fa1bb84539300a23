"""`genq metrics`."""

import signal
import sys
from typing import Annotated

import typer

from genq.cli.options import RedisUrl, endpoint_of, setting
from genq.client import Client

LOOPBACK = "127.0.0.1"

# These are not --host and --port, which the gateway reads. Exposing the gateway must not expose the metrics too.
MetricsHost = Annotated[str, setting("metrics_host", "The address to serve metrics on. They need no key.")]
METRICS_PORT = setting("metrics_port", "Serve /metrics, /healthz and /readyz here. 0 picks a port.", min=0, max=65535)


def metrics(
    redis_url: RedisUrl = None,
    model: Annotated[str | None, setting("model", "A model to report even before it has a job or a worker.")] = None,
    metrics_host: MetricsHost = LOOPBACK,
    metrics_port: Annotated[int, METRICS_PORT] = 9700,
) -> None:
    """Serve every model's backlog to Prometheus or an autoscaler. It needs no worker."""
    from genq.observe.exporter import Exporter
    from genq.observe.monitoring import MonitoringServer

    for signal_number in (signal.SIGINT, signal.SIGTERM):  # A container's first process ignores these by default.
        signal.signal(signal_number, lambda *_: sys.exit(0))
    server = MonitoringServer(Exporter(Client(endpoint_of(redis_url)), model), metrics_host, metrics_port)
    typer.echo(f"Serving {server.url}/metrics", err=True)
    while True:
        signal.pause()
