"""A key that the turns of one conversation have in common, so that each can go to the worker with its cache."""

import hashlib
import json
from typing import Any

# A prompt that is not a chat is keyed by its start. A shorter prompt has no key, since its cache would save little.
_TEXT_START = 512  # Characters.
_IDS_START = 128  # Token ids.


def affinity_key(written: dict[str, Any]) -> str | None:
    """`written` is the request as JSON."""
    if messages := written.get("messages"):
        # Up to the first question, since many conversations have the same system prompt.
        asked = next((index for index, message in enumerate(messages) if message["role"] == "user"), 0)
        start = messages[: asked + 1]
    else:
        length = _TEXT_START if isinstance(written["prompt"], str) else _IDS_START
        start = written["prompt"][:length]
        if len(start) < length:
            return None
    identity = json.dumps([written["model"], written.get("cache_scope"), start])
    return hashlib.sha256(identity.encode()).hexdigest()[:12]
