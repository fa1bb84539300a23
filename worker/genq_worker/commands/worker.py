"""`genq worker`."""

import asyncio
import os
import signal
from typing import Annotated, Any

from pydantic import TypeAdapter

from genq.cli.engine_options import Model, takes_engine_settings
from genq.cli.metrics import LOOPBACK, METRICS_PORT, MetricsHost
from genq.cli.options import RedisUrl, endpoint_of, setting, switch
from genq_protocol.schema import Name
from genq_protocol.store import Endpoint, Store
from genq_worker.observe.logs import make_logger
from genq_worker.redis.checks import check_redis
from genq_worker.runtime.loading import load_engine
from genq_worker.runtime.process import serve_and_exit
from genq_worker.settings import WorkerSettings


@takes_engine_settings()
def worker(
    model: Model,
    redis_url: RedisUrl = None,
    name: Annotated[str | None, setting("name", "The model name that jobs ask for. Default: --model.")] = None,
    *,
    engine: dict[str, Any],
    affinity: Annotated[
        bool, switch("affinity", "Draw each conversation's next turn to the worker with its cache.")
    ] = True,
    grace: Annotated[
        float, setting("grace", "Seconds that jobs get to finish after SIGTERM or Ctrl-C.", min=0)
    ] = WorkerSettings.grace,
    step_timeout: Annotated[
        float, setting("step_timeout", "Seconds after which one step counts as stuck, and the worker exits.", min=0.1)
    ] = WorkerSettings.step_timeout,
    metrics_port: Annotated[int | None, METRICS_PORT] = None,
    metrics_host: MetricsHost = LOOPBACK,
) -> None:
    """Run jobs for one model until stopped. Start more workers to share the load."""
    from genq.observe.monitoring import MonitoringServer  # Not at the top: `genq --help` imports every command.
    from genq_worker.observe.monitor import Monitor

    endpoint = endpoint_of(redis_url)
    settings = WorkerSettings(
        model=TypeAdapter(Name).validate_python(name or model),
        affinity=affinity,
        grace=grace,
        step_timeout=step_timeout,
        saw_primary=True,  # The check below stops the command if Redis is a replica.
    )
    log = make_logger().bind(worker=settings.name)
    if doubt := asyncio.run(_try_redis(endpoint)):  # Before the model, which may take minutes to load.
        log.warning("redis_doubtful", reason=doubt)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # Until it serves, it has nothing to hand back.
    monitor = Monitor(settings.model)
    if metrics_port is not None:
        log.info("metrics_served", url=MonitoringServer(monitor, metrics_host, metrics_port).url)
    log.info("model_loading", model=model)
    loaded = load_engine(model, quiet=True, **engine)
    from genq_worker.service import Worker

    monitor.worker = Worker(loaded, endpoint, settings, log)
    serve_and_exit(monitor.worker, log)


async def _try_redis(endpoint: Endpoint) -> str | None:
    store = Store(endpoint)
    try:
        return check_redis(store.label, await store.run("server"))
    finally:
        await store.close()
