"""An error names a field by its path in the caller's own data."""

import pytest
from pydantic import ValidationError

from genq_protocol import Request
from genq_protocol.errors import describe


def chat(content):
    return [{"role": "user", "content": content}]


TEXT = {"type": "text", "text": "Hi"}


@pytest.mark.parametrize(
    ("fields", "path"),
    [
        ({"messages": chat([TEXT | {"cache_control": {}}])}, "messages.0.content.0.cache_control"),
        ({"messages": chat([TEXT, TEXT | {"text": 1}])}, "messages.0.content.1.text"),
        ({"messages": chat([TEXT | {"content": "Hi"}])}, "messages.0.content.0.content"),
        ({"messages": chat([TEXT | {"parts": []}])}, "messages.0.content.0.parts"),
        ({"messages": chat([{"type": "image_url", "image_url": {"url": "a"}}])}, "messages.0.content.0.image_url.url"),
        ({"messages": chat([{"type": "audio"}])}, "messages.0.content.0"),
        ({"messages": chat([TEXT] * 10_001)}, "messages.0.content"),
        ({"messages": chat(1)}, "messages.0.content"),
        ({"prompt": [1, -1]}, "prompt.1"),
        ({"prompt": "\ud800"}, "prompt"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": "a", "sampling": {"negative_prompt": [-1]}}, "sampling.negative_prompt.0"),
        (
            {"prompt": "a", "sampling": {"negative_prompt": chat([TEXT | {"text": 1}])}},
            "sampling.negative_prompt.0.content.0.text",
        ),
        ({"prompt": "a", "sampling": {"logit_bias": [[1, "a"]]}}, "sampling.logit_bias.0.1"),
        ({"prompt": "a", "tool_choice": "any"}, "tool_choice"),
        ({"prompt": "a", "tool_choice": {"function": {}}}, "tool_choice.function.name"),
        ({"prompt": "a", "tool_choice": {"type": "allowed_tools"}}, "tool_choice.allowed_tools"),
    ],
)
def test_a_path_has_no_tag_of_a_union(fields, path):
    with pytest.raises(ValidationError) as refusal:
        Request.model_validate(fields)
    assert describe(refusal.value).partition(": ")[0] == path
