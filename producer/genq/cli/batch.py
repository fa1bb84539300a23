"""`genq batch`."""

import signal
import sys
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from pydantic import TypeAdapter

from genq.cli.options import endpoint_of, setting
from genq.cli.terminal import show
from genq_protocol import Priority
from genq_protocol.schema import Name


def _embedded(name: str, description: str, **options: Any) -> Any:
    return setting(name, description, rich_help_panel="With no Redis", **options)


def batch(
    source: Annotated[
        Path, typer.Argument(metavar="INPUT", help="A JSON object on each line. - reads standard input.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", envvar="GENQ_OUTPUT", help="Gets one row for each row of the input.")
    ],
    redis_url: Annotated[
        str | None, setting("redis_url", "redis://, rediss:// or unix://. Default: run the model in this process.")
    ] = None,
    model: Annotated[str | None, setting("model", "The model for rows that name none.")] = None,
    priority: Annotated[Priority, setting("priority", "The priority of rows that have none.")] = "low",
    window: Annotated[
        int | None, setting("window", "Most jobs in Redis at once. Default: to suit the fleet.", min=1)
    ] = None,
    retry_errors: Annotated[bool, setting("retry_errors", "Run every row that has an error again.")] = False,
    prune: Annotated[bool, setting("prune", "Remove results whose rows have changed or left the input.")] = False,
    revision: Annotated[str | None, _embedded("revision", "A branch, tag or commit on the hub.")] = None,
    device: Annotated[str | None, _embedded("device", "cpu, cuda or cuda:N.")] = None,
    dtype: Annotated[str | None, _embedded("dtype", "float32, bfloat16 or float16.")] = None,
    threads: Annotated[int | None, _embedded("threads", "CPU threads.", min=1)] = None,
    max_jobs: Annotated[int | None, _embedded("max_jobs", "Jobs at once.", min=1)] = None,
    max_context: Annotated[int | None, _embedded("max_context", "Tokens in a prompt and its answer.", min=2)] = None,
    kv_cache_tokens: Annotated[int | None, _embedded("kv_cache_tokens", "The KV cache's size.", min=1)] = None,
) -> None:
    """Run a file of requests, in genq's form or OpenAI's. Run it again to finish what was left."""
    import sqlite3

    from genq.batch.errors import Unusable
    from genq.batch.session import BatchSettings, run_batch

    settings = BatchSettings(
        source=source,
        output=output,
        endpoint=endpoint_of(redis_url) if redis_url else None,
        model=TypeAdapter(Name).validate_python(model) if model else None,
        priority=priority,
        window=window,
        retry_errors=retry_errors,
        prune=prune,
        engine={
            "revision": revision,
            "device": device,
            "dtype": dtype,
            "threads": threads,
            "max_jobs": max_jobs,
            "max_context": max_context,
            "kv_cache_tokens": kv_cache_tokens,
        },
    )
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        all_well = run_batch(settings)
    except KeyboardInterrupt:
        _stop("Interrupted. Run the same command to go on.", status=130)
    except Unusable as error:
        _stop(str(error), status=2)
    except OSError as error:
        _stop(f"{error.filename or output}: {error.strerror or error}. Put that right, and run it again.", status=1)
    except sqlite3.OperationalError as error:
        _stop(f"Cannot keep a copy of the input in the temporary folder ({error}). TMPDIR chooses another.", status=1)
    finally:
        signal.signal(signal.SIGTERM, previous)
    raise typer.Exit(0 if all_well else 1)


def _stop(message: str, status: int) -> NoReturn:
    show(f"genq: {message}\n", sys.stderr)
    raise typer.Exit(status)
