"""`genq run` and `genq worker`."""

import asyncio
import os
import signal
import sys
from typing import Annotated, Any

import typer
from pydantic import TypeAdapter

from genq import Client, JobFailed, Reasoning, Request, Sampling
from genq.async_client import text_of
from genq.terminal import show
from genq_protocol.schema import Name
from genq_protocol.store import DEFAULT_REDIS_URL, Endpoint, Store
from genq_worker.embedded import embedded
from genq_worker.loading import load_engine
from genq_worker.logs import make_logger
from genq_worker.process import serve_and_exit
from genq_worker.redis_check import check_redis
from genq_worker.settings import WorkerSettings

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _setting(name: str, description: str, **options: Any) -> Any:
    """An option that is also a GENQ_* variable."""
    return typer.Option(f"--{name.replace('_', '-')}", envvar=f"GENQ_{name.upper()}", help=description, **options)


def _sampling(name: str) -> Any:
    return _setting(name, Sampling.model_fields[name].description or "", rich_help_panel="Sampling")


Model = Annotated[str, _setting("model", "A name on the Hugging Face hub, or a folder.")]
Revision = Annotated[str | None, _setting("revision", "A branch, tag or commit on the hub.")]
Device = Annotated[str | None, _setting("device", "cpu, cuda or cuda:N. Default: a GPU if there is one.")]
Dtype = Annotated[str | None, _setting("dtype", "float32, bfloat16 or float16. Default: to suit the device.")]
Threads = Annotated[int | None, _setting("threads", "CPU threads. Default: one for each core.", min=1)]


def run(
    prompt: Annotated[
        str, typer.Argument(help="What to ask, or - to read it from standard input.", show_default=False)
    ],
    model: Model = DEMO_MODEL,
    chat: Annotated[
        bool | None,
        typer.Option(
            "--chat/--raw",
            envvar="GENQ_CHAT",
            help="Answer the prompt, or continue it. Default: chat if the model can.",
        ),
    ] = None,
    revision: Revision = None,
    device: Device = None,
    dtype: Dtype = None,
    threads: Threads = None,
    max_tokens: Annotated[int | None, _sampling("max_tokens")] = None,
    temperature: Annotated[float | None, _sampling("temperature")] = None,
    top_k: Annotated[int | None, _sampling("top_k")] = None,
    top_p: Annotated[float | None, _sampling("top_p")] = None,
    min_p: Annotated[float | None, _sampling("min_p")] = None,
    seed: Annotated[int | None, _sampling("seed")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="Stop before this text. May be repeated.")] = None,
    stop_token_ids: Annotated[list[int] | None, _sampling("stop_token_ids")] = None,
    ignore_eos: Annotated[bool, _sampling("ignore_eos")] = False,
) -> None:
    """Stream one answer through a private queue and worker. No Redis server is needed."""
    sampling = Sampling(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        seed=seed,
        stop=stop or [],
        stop_token_ids=stop_token_ids or [],
        ignore_eos=ignore_eos,
    )
    prompt = sys.stdin.read() if prompt == "-" else prompt
    as_text = Request(prompt=prompt, sampling=sampling)
    as_chat = Request.model_validate({"messages": [{"role": "user", "content": prompt}], "sampling": sampling})
    if sys.stderr.isatty():
        show(f"Loading {model}. The first start on a machine also compiles the kernels.\n", sys.stderr)
    with embedded(model, quiet=True, revision=revision, device=device, dtype=dtype, threads=threads) as client:
        try:
            _print_answer(client, as_text if chat is False else as_chat)
        except JobFailed as failure:
            if chat or failure.code != "no_chat_template":
                raise
            show(f"genq: {model} has no chat template, so the prompt is continued as plain text.\n", sys.stderr)
            _print_answer(client, as_text)


def _print_answer(client: Client, request: Request) -> None:
    (job,) = client.submit_many([request])
    for event in job.stream():
        if isinstance(event, Reasoning):
            show(event.text, sys.stderr)
        else:
            show(text_of(event), sys.stdout)
    show("\n", sys.stdout)


def worker(
    model: Model,
    redis_url: Annotated[str, _setting("redis_url", "redis://, rediss:// or unix://.")] = DEFAULT_REDIS_URL,
    name: Annotated[str | None, _setting("name", "The model name that jobs ask for. Default: --model.")] = None,
    revision: Revision = None,
    device: Device = None,
    dtype: Dtype = None,
    threads: Threads = None,
    max_jobs: Annotated[
        int | None, _setting("max_jobs", "Jobs at once. Default: 64 on a CPU, 256 on a GPU.", min=1)
    ] = None,
    max_context: Annotated[
        int | None, _setting("max_context", "Tokens in a prompt and its answer. Default: the model's.", min=2)
    ] = None,
    chunk_size: Annotated[
        int | None,
        _setting("chunk_size", "Prompt tokens a step. Default: 256 on a CPU, 2048 on a GPU.", min=1),
    ] = None,
    kv_cache_tokens: Annotated[
        int | None, _setting("kv_cache_tokens", "The KV cache's size. Default: from free memory.", min=1)
    ] = None,
    speculation: Annotated[
        bool,
        typer.Option(envvar="GENQ_SPECULATION", help="Guess ahead where a job repeats its text."),
    ] = True,
    grace: Annotated[
        float, _setting("grace", "Seconds that jobs get to finish after SIGTERM or Ctrl-C.", min=0)
    ] = WorkerSettings.grace,
    step_timeout: Annotated[
        float, _setting("step_timeout", "Seconds after which one step counts as stuck, and the worker exits.", min=0.1)
    ] = WorkerSettings.step_timeout,
) -> None:
    """Run jobs for one model until stopped. Start more workers to share the load."""
    try:
        endpoint = Endpoint.from_url(redis_url)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--redis-url") from None
    settings = WorkerSettings(
        model=TypeAdapter(Name).validate_python(name or model), grace=grace, step_timeout=step_timeout
    )
    log = make_logger().bind(worker=settings.name)
    if doubt := asyncio.run(_try_redis(endpoint)):  # Before the model, which may take minutes to load.
        log.warning("redis_doubtful", reason=doubt)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # Until it serves, it has nothing to hand back.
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

    serve_and_exit(Worker(engine, endpoint, settings, log), log)


async def _try_redis(endpoint: Endpoint) -> str | None:
    store = Store(endpoint)
    try:
        return check_redis(store.label, await store.run("server"))
    finally:
        await store.close()
