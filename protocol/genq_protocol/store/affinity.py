"""A key that the turns of one conversation have in common, so that each can go to the worker with its cache."""

import hashlib
import json
from typing import Any

# Of a prompt that is not a chat, in characters or token ids. A shorter one has no key: its cache saves little.
_TEXT_START, _IDS_START = 512, 128


def affinity_key(written: dict[str, Any]) -> str | None:
    """`written` is the request as JSON."""
    if messages := written.get("messages"):
        # Up to the first question, since many conversations have the same system prompt.
        asked = next((index for index, message in enumerate(messages) if message["role"] == "user"), 0)
        start = messages[: asked + 1]
    else:
        length = _TEXT_START if isinstance(written["prompt"], str) else _IDS_START
        if len(start := written["prompt"][:length]) < length:
            return None
    return hashlib.sha256(json.dumps([written["model"], written.get("cache_scope"), start]).encode()).hexdigest()[:12]
