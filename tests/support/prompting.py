"""Builds prompts from a tokenizer and a template alone, with no model."""

import json
from datetime import UTC, datetime
from types import SimpleNamespace

from genq_engine.frontend.chat.template import ChatTemplate
from genq_engine.frontend.inputs import InputProcessor
from genq_engine.frontend.replies.formats import find_format
from genq_protocol import Request

NOON = datetime(2031, 3, 4, 12, tzinfo=UTC)


class Prompts:
    def __init__(self, tokenizer, takes_parts=False, longest=10**5):
        self.tokenizer = tokenizer
        template = ChatTemplate(tokenizer, takes_parts)
        model = SimpleNamespace(
            tokenizer=tokenizer,
            template=template,
            reply_format=find_format(tokenizer, template, ["</s>", "<eot>"], "llama"),
            eos_ids=frozenset([tokenizer.eos_token_id]),
            image_placeholder_id=None,
        )
        self._inputs = InputProcessor(model, longest)

    def ids(self, messages, now=NOON, **fields):
        request = Request(messages=messages, **fields)
        return self._inputs.encode_prompt(request, now).token_ids

    def text(self, messages, **fields):
        return self.tokenizer.decode(self.ids(messages, **fields))


def say(role, content=None, **fields):
    return {"role": role, "content": content, **fields}


def call(arguments, name="clock", call_id="abcdefghi"):
    written = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": written}}


def tool(name="clock", **fields):
    return {"type": "function", "function": {"name": name, **fields}}
