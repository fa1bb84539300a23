"""`genq batch`."""

import signal
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import TypeAdapter

from genq.cli.engine_options import takes_engine_settings
from genq.cli.exits import Exit, Stop
from genq.cli.options import endpoint_of, setting
from genq_protocol import Priority
from genq_protocol.schema import Name


@takes_engine_settings(without=("chunk_size", "speculation", "cuda_graphs", "overlap"))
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
    priority: Annotated[
        Priority, typer.Option(envvar="GENQ_BATCH_PRIORITY", help="The priority of rows that have none.")
    ] = "low",
    window: Annotated[
        int | None, setting("window", "Most jobs in Redis at once. Default: to suit the fleet.", min=1)
    ] = None,
    retry_errors: Annotated[bool, setting("retry_errors", "Run every row that has an error again.")] = False,
    prune: Annotated[bool, setting("prune", "Remove results whose rows have changed or left the input.")] = False,
    *,
    engine: dict[str, Any],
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
        engine=engine,
    )
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        all_well = run_batch(settings)
    except KeyboardInterrupt:
        raise Stop(Exit.INTERRUPTED, "Interrupted. Run the same command to go on.") from None
    except Unusable as error:
        raise Stop(Exit.USAGE, str(error)) from None
    except OSError as error:
        raise Stop(
            Exit.FAILED, f"{error.filename or output}: {error.strerror or error}. Put that right, and run it again."
        ) from None
    except sqlite3.OperationalError as error:
        raise Stop(
            Exit.FAILED, f"Cannot keep a copy of the input in the temporary folder ({error}). TMPDIR chooses another."
        ) from None
    finally:
        signal.signal(signal.SIGTERM, previous)
    raise typer.Exit(0 if all_well else 1)
