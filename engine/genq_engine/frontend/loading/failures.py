"""Turns whatever goes wrong while a model loads into one line that names the model, the cause and the fix."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import constants, get_token, is_offline_mode
from huggingface_hub.errors import (
    DisabledRepoError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from genq_protocol import ModelError

_LONGEST_REASON = 400
_NOT_FOUND = "it is neither a folder nor a model on the hub."


@contextmanager
def explained(model: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub, safetensors and each model class have error types of their own.
        name = f"{model} at revision {revision}" if revision else model
        raise ModelError(f"Cannot load the model {name}: {_reason(error, model)}") from error


def _reason(error: BaseException, model: str) -> str:
    """Libraries wrap each other's errors, so this reports the innermost error that it recognises."""
    causes = [error]
    while cause := causes[-1].__cause__:
        causes.append(cause)
    known = (reason for cause in reversed(causes) if (reason := _known_reason(cause, model)))
    return next(known, None) or _in_one_line(error.__cause__ or error)


def _known_reason(error: BaseException, model: str) -> str | None:
    match error:
        case HfHubHTTPError():
            return _refusal(error, model)
        case HFValidationError():
            return f"{_NOT_FOUND} Check the path."
        case LocalEntryNotFoundError() if is_offline_mode():
            return "it is neither a folder nor fully downloaded, and offline mode is on. Unset HF_HUB_OFFLINE."
        case LocalEntryNotFoundError():
            return (
                "it is neither a folder nor fully downloaded, and the hub could not be reached. "
                "Check the network, and HF_ENDPOINT if it is set."
            )
        case OSError(errno=errno.EACCES | errno.EROFS | errno.ENOSPC) if _is_in_cache(error):
            return (
                f"the download cache {constants.HF_HUB_CACHE} cannot be used: {error.strerror}. "
                "Fix that, or set HF_HOME to another folder."
            )
    return None


def _refusal(error: HfHubHTTPError, model: str) -> str:
    status = error.response.status_code
    advice = "check that your token is valid and may read it" if get_token() else "set HF_TOKEN or run `hf auth login`"
    match error:
        case GatedRepoError():  # A kind of RepositoryNotFoundError, so it comes first.
            return f"it is gated. Ask for access at https://huggingface.co/{model}, and once it is granted, {advice}."
        case RevisionNotFoundError():
            return "the model is on the hub, but has no such branch, tag or commit. Check --revision."
        case DisabledRepoError():
            return "the hub has disabled it. Use another model."
        case RepositoryNotFoundError():
            return f"{_NOT_FOUND} Check the name. If it is private, {advice}."
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return f"the hub refused access to it (HTTP {status}). Check the name, and {advice}."
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return f"the hub is limiting requests (HTTP {status}). Try again later."
    return f"the hub answered with an error (HTTP {status}). Try again later, and check HF_ENDPOINT if it is set."


def _is_in_cache(error: OSError) -> bool:
    """A folder that could not be made may be one of the cache's parents."""
    path, cache = Path(str(error.filename)), Path(constants.HF_HUB_CACHE)
    return path.is_relative_to(cache) or cache.is_relative_to(path)


def _in_one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:_LONGEST_REASON] or type(error).__name__
