"""Keeps end users out of each other's cached prompts. Otherwise `cached_tokens` lets one guess another's prompt."""

import hashlib
import json
from typing import Any

from genq.openai_api.bodies import Body

_DERIVED = "genq:"


def cache_scope(body: Body) -> str | None:
    """None stands for the cache that is shared by all the calls that name no user or scope."""
    if body.cache_scope and body.cache_scope.startswith(_DERIVED):
        return _derive("scope", [body.cache_scope])  # Otherwise it could equal a scope derived from a user.
    if body.cache_scope is not None:
        return body.cache_scope
    # Some applications put their own name in one of the two fields, so both count.
    names = [name for name in (body.user, body.safety_identifier) if name is not None]
    if names:
        return _derive("user", names[:1] if names[0] == names[-1] else names)
    if body.prompt_cache_key is not None:  # OpenAI's successor to `user`, for caching.
        return _derive("key", [body.prompt_cache_key])
    return None


def _derive(kind: str, names: list[Any]) -> str:
    """A hash, so that a name may be of any length, and is never stored."""
    texts = [name if isinstance(name, str) else json.dumps(name) for name in names]
    digests = [hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32] for text in texts]
    return f"{_DERIVED}{kind}:{':'.join(digests)}"
