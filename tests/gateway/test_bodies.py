"""How the bodies that clients really send are read."""

import pytest

from genq import Content, Request
from genq.openai_api import CHAT, COMPLETIONS, ApiError, error_response, parse_call
from genq.openai_api.chunks import Chunker
from tests.support.chats import TOOLS

HI = [{"role": "user", "content": "Hi"}]
SHAPE = {"type": "array"}


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (dict.fromkeys(["stop", "n", "seed", "tools", "tool_choice", "stream_options", "logprobs", "audio"]), {}),
        ({"store": True, "metadata": {}, "cache_prompt": True, "tools": [], "tool_choice": "auto"}, {}),
        ({"stop": [""], "grammar": "", "n_predict": -1, "n_probs": 0, "dry_base": 0, "presence_penalty": 0}, {}),
        ({"max_tokens": -1, "response_format": {"type": "text"}, "logprobs": False, "top_logprobs": 0}, {}),
        ({"max_tokens": 9, "max_completion_tokens": 0}, {"sampling": {"max_tokens": 0}}),
        (
            {"n_predict": 3, "typ_p": 0.5, "n_probs": 2},
            {"sampling": {"max_tokens": 3, "typical_p": 0.5, "logprobs": 2}},
        ),
        ({"seed": -1, "n": 2}, {"sampling": {"seed": -1}}),
        ({"response_format": {"type": "json_object"}}, {"sampling": {"json_schema": {"type": "object"}}}),
        ({"response_format": {"type": "json_object", "schema": SHAPE}}, {"sampling": {"json_schema": SHAPE}}),
        (
            {"response_format": {"type": "json_object"}, "tools": TOOLS, "tool_choice": "required"},
            {"tools": TOOLS, "tool_choice": "required"},
        ),
        (
            {"presence_penalty": 1, "repeat_last_n": 8},
            {"sampling": {"presence_penalty": 1, "repeat_last_n": 8, "penalize_prompt": False}},
        ),
        ({"reasoning_effort": "none"}, {"reasoning_effort": "none"}),
        ({"reasoning_effort": "high", "think": False}, {"reasoning_effort": "high", "think": False}),
        ({"chat_template_kwargs": {"style": "terse"}}, {"chat_template_kwargs": {"style": "terse"}}),
        ({"priority": "low", "cache_scope": "a", "model": "b"}, {"priority": "low", "cache_scope": "a", "model": "b"}),
        (
            {"messages": [{"role": "developer", "content": "a"}, {"role": "assistant", "reasoning": "b", "parsed": 1}]},
            {"messages": [{"role": "system", "content": "a"}, {"role": "assistant", "content": "", "reasoning": "b"}]},
        ),
    ],
)
def test_a_body_means_what_its_sender_meant(given, meant):
    call = parse_call(CHAT, {"messages": HI} | given, model="m")
    assert call.requests[-1] == Request.model_validate({"messages": HI, "model": "m"} | meant)


@pytest.mark.parametrize(
    ("url", "given", "param"),
    [
        (CHAT, {"temprature": 1}, "temprature"),
        (CHAT, {"n": 0}, "n"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages"),
        (CHAT, {"model": ["m"]}, "model"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"modalities": ["audio"]}, "modalities"),
        (CHAT, {"chat_template_kwargs": {"messages": 1}}, "chat_template_kwargs"),
        (CHAT, {"response_format": {"type": "json_object"}, "json_schema": SHAPE}, "response_format"),
        (COMPLETIONS, {"prompt": ["a", ""]}, "prompt"),
        (COMPLETIONS, {"prompt": ["a"] * 17, "n": 128}, "prompt"),
        (COMPLETIONS, {"suffix": "a"}, "suffix"),
        (COMPLETIONS, {"best_of": 2}, "best_of"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(url, given, param):
    with pytest.raises((ApiError, ValueError)) as raised:
        parse_call(url, ({"messages": HI} if url == CHAT else {"prompt": "a"}) | given, model="m")
    status, body = error_response(raised.value)
    assert (status, body["error"]["param"]) == (400, param) and param in body["error"]["message"]


def test_the_size_limit_counts_every_sample():
    with pytest.raises(ApiError) as raised:
        parse_call(COMPLETIONS, {"prompt": "a" * 2**20, "n": 128}, model="m")
    assert raised.value.status == 413


def test_a_stream_opens_its_choices_in_order_whichever_writes_first():
    chunker = Chunker(parse_call(CHAT, {"messages": HI, "n": 2}, model="m"), "id")
    choices = [chunk["choices"][0] for chunk in chunker.chunks(1, Content(seq=1, elapsed=0, text="a"))]
    assert [(choice["index"], choice["delta"]["content"]) for choice in choices] == [(0, ""), (1, ""), (1, "a")]


def test_an_unexpected_error_quotes_nothing():
    status, body = error_response(KeyError("a prompt"))
    assert status == 500 and "a prompt" not in str(body)
