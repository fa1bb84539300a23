"""Turns whatever goes wrong while a model loads into one line that names the model and the cause."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError, RepositoryNotFoundError

from genq_protocol import ModelError

_LONGEST_REASON = 400


@contextmanager
def explained(model: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub, safetensors and each model class have error types of their own.
        name = f"{model} at revision {revision}" if revision else model
        raise ModelError(f"Cannot load the model {name}: {_reason(error)}") from error


def _reason(error: Exception) -> str:
    match error.__cause__ or error:
        case RepositoryNotFoundError() | HFValidationError():
            return "it is neither a folder nor a model on the hub. Check the name, or log in if it is private."
        case LocalEntryNotFoundError():
            return (
                "it is neither a folder nor downloaded, and the hub did not provide it. Check the name and the network."
            )
        case _:
            return " ".join(str(error).split())[:_LONGEST_REASON] or type(error).__name__
