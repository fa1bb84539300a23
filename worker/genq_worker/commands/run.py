"""`genq run`."""

import sys
from typing import Annotated, Any

import typer

from genq import Client, JobFailed, Reasoning, Request, Sampling
from genq.async_client import text_of
from genq.cli.options import setting
from genq.cli.terminal import show
from genq_worker.commands.options import Device, Dtype, Model, Revision, Threads
from genq_worker.embedded import embedded

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _sampling(name: str) -> Any:
    return setting(name, Sampling.model_fields[name].description or "", rich_help_panel="Sampling")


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
