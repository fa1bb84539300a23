"""`genq worker`."""

import asyncio
import os
import signal
from typing import Annotated

import typer
from pydantic import TypeAdapter

from genq.cli.metrics import LOOPBACK, METRICS_PORT, MetricsHost
from genq.cli.options import RedisUrl, endpoint_of, setting
from genq_protocol.schema import Name
from genq_protocol.store import Endpoint, Store
from genq_worker.commands.options import Device, Dtype, Model, Revision, Threads
from genq_worker.loading import load_engine
from genq_worker.logs import make_logger
from genq_worker.process import serve_and_exit
from genq_worker.redis_check import check_redis
from genq_worker.settings import WorkerSettings


def worker(
    model: Model,
    redis_url: RedisUrl = None,
    name: Annotated[str | None, setting("name", "The model name that jobs ask for. Default: --model.")] = None,
    revision: Revision = None,
    device: Device = None,
    dtype: Dtype = None,
    threads: Threads = None,
    max_jobs: Annotated[
        int | None, setting("max_jobs", "Jobs at once. Default: 64 on a CPU, 256 on a GPU.", min=1)
    ] = None,
    max_context: Annotated[
        int | None, setting("max_context", "Tokens in a prompt and its answer. Default: the model's.", min=2)
    ] = None,
    chunk_size: Annotated[
        int | None,
        setting("chunk_size", "Prompt tokens a step. Default: 256 on a CPU, 2048 on a GPU.", min=1),
    ] = None,
    kv_cache_tokens: Annotated[
        int | None, setting("kv_cache_tokens", "The KV cache's size. Default: from free memory.", min=1)
    ] = None,
    speculation: Annotated[
        bool,
        typer.Option(envvar="GENQ_SPECULATION", help="Guess ahead where a job repeats its text."),
    ] = True,
    affinity: Annotated[
        bool,
        typer.Option(envvar="GENQ_AFFINITY", help="Draw each conversation's next turn to the worker with its cache."),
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
    from genq.monitoring import MonitoringServer  # Not at the top: `genq --help` imports every command.
    from genq_worker.monitor import Monitor

    endpoint = endpoint_of(redis_url)
    settings = WorkerSettings(
        model=TypeAdapter(Name).validate_python(name or model),
        affinity=affinity,
        grace=grace,
        step_timeout=step_timeout,
    )
    log = make_logger().bind(worker=settings.name)
    if doubt := asyncio.run(_try_redis(endpoint)):  # Before the model, which may take minutes to load.
        log.warning("redis_doubtful", reason=doubt)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # Until it serves, it has nothing to hand back.
    monitor = Monitor(settings.model)
    if metrics_port is not None:
        log.info("metrics_served", url=MonitoringServer(monitor, metrics_host, metrics_port).url)
    log.info("model_loading", model=model)
    engine = load_engine(
        model,
        quiet=True,
        revision=revision,
        device=device,
        dtype=dtype,
        threads=threads,
        max_jobs=max_jobs,
        max_context=max_context,
        chunk_size=chunk_size,
        kv_cache_tokens=kv_cache_tokens,
        speculation=speculation,
    )
    from genq_worker.service import Worker

    monitor.worker = Worker(engine, endpoint, settings, log)
    serve_and_exit(monitor.worker, log)


async def _try_redis(endpoint: Endpoint) -> str | None:
    store = Store(endpoint)
    try:
        return check_redis(store.label, await store.run("server"))
    finally:
        await store.close()
