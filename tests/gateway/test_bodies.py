"""How the bodies that clients really send are read."""

import pytest

from genq import Content, JobFailed, Request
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
        ({"tools": {}}, {}),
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


def test_token_ids_may_be_written_as_whole_floats():
    assert parse_call(COMPLETIONS, {"prompt": [1.0, 2.0]}, model="m").requests[0].prompt == [1, 2]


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


def refusal(url, given):
    with pytest.raises(ApiError) as raised:
        parse_call(url, ({"messages": HI} if url == CHAT else {"prompt": "a"}) | given, model="m")
    return error_response(raised.value)[1]["error"]


def said(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    ("url", "given", "place"),
    [
        (CHAT, {"max_completion_tokens": "many"}, "max_completion_tokens"),
        (CHAT, {"typ_p": 2}, "typ_p"),
        (CHAT, {"min_tokens": 5, "max_completion_tokens": 2}, "min_tokens"),
        (COMPLETIONS, {"min_tokens": 17}, "min_tokens"),
        (COMPLETIONS, {"prompt": [1, -1]}, "prompt.1"),
        (COMPLETIONS, {"prompt": [[1], [2, 3, -1]]}, "prompt.1.2"),
        (COMPLETIONS, {"prompt": ["a", "b", ""]}, "prompt.2"),
        (COMPLETIONS, {"prompt": ["a", 5]}, "prompt.1"),
        (COMPLETIONS, {"prompt": ["a", "b"], "timeout": -1}, "timeout"),
        (CHAT, {"messages": [{"role": "assistant", "content": [{"type": "tool_use"}]}]}, "messages.0.content.0"),
        (COMPLETIONS, {"prompt": [{"role": "user"}]}, "prompt"),
        (COMPLETIONS, {"echo": True, "logprobs": 21}, "logprobs"),
        (CHAT, {"response_format": {"type": "json_object"}, "regex": "a"}, "response_format"),
        (CHAT, {"response_format": {"type": "json_object", "schema": {"title": "a" * 2**18}}}, "response_format"),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": SHAPE}}, "response_format"),
        (CHAT, {"tool_choice": "any"}, "tool_choice"),
        (CHAT, {"tool_choice": {"type": "function", "function": {}}}, "tool_choice.function.name"),
        (CHAT, {"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools.0"),
        (CHAT, said(5), "messages.0.content"),
        (CHAT, said(["a", {"type": "text", "text": 5}]), "messages.0.content.1.text"),
        (CHAT, said([{"type": "input_audio"}]), "messages.0.content.0"),
        (CHAT, said([{"type": "image_url", "image_url": {"url": "data:,"}}]), "messages.0.content.0.image_url.url"),
        (CHAT, {"messages": [{"role": "assistant", "reasoning": 5}]}, "messages.0.reasoning"),
    ],
)
def test_a_refusal_names_the_place_in_the_body_and_no_field_that_was_not_sent(url, given, place):
    error = refusal(url, given)
    assert error["message"].startswith(f"{place}: ") and error["param"] == place.partition(".")[0]
    unsent = [name for name in ("max_tokens", "typical_p", "grammar", "sampling", "submit_many") if name not in given]
    assert [name for name in unsent if name in error["message"]] == []


@pytest.mark.parametrize(
    ("given", "failure", "message", "param"),
    [
        (
            {"response_format": {"type": "json_object"}},
            ("unsupported", "This model cannot think before a constrained answer. Set think=False."),
            "This model cannot think before a constrained answer. Turn thinking off.",
            None,
        ),
        (
            {"reasoning_effort": "none"},
            ("unsupported", "This model does not think before it answers. Leave out think."),
            "This model does not think before it answers. Leave out reasoning_effort.",
            "reasoning_effort",
        ),
        (
            {"tools": TOOLS},
            ("unsupported", 'Its calls have no grammar. Use tool_choice="auto" and no constraint.'),
            "Its calls have no grammar.",
            None,
        ),
        (
            {"response_format": {"type": "json_object"}},
            ("invalid_constraint", 'Cannot follow json_schema: "json_schema" is required.'),
            'Cannot follow response_format: "json_schema" is required.',
            "response_format",
        ),
        (
            {"n_predict": 1},
            ("chat_template_error", "The template said: max_tokens. No tool_choice here."),
            "The template said: max_tokens. No tool_choice here.",
            "messages",
        ),
    ],
)
def test_a_workers_error_is_reworded_and_what_it_quotes_is_not(given, failure, message, param):
    call = parse_call(CHAT, {"messages": HI} | given, model="m")
    error = error_response(call.reworded(JobFailed(*failure)))[1]["error"]
    assert (error["message"], error["param"], error["code"]) == (message, param, failure[0])


def scope(**given):
    return parse_call(COMPLETIONS, {"prompt": "a"} | given, model="m").requests[0].cache_scope


def test_only_calls_of_the_same_end_user_have_the_same_scope():
    alike = [
        {"user": "a"},
        {"safety_identifier": "a"},
        {"user": "a", "safety_identifier": "a", "prompt_cache_key": "k"},
    ]
    assert len({scope(**given) for given in alike}) == 1
    apart = [
        {},
        {"user": "a"},
        {"user": 0},
        {"user": "\ud800"},
        {"user": "a" * 5000},
        {"user": "a" * 5000 + "b"},
        {"user": "a", "safety_identifier": "b"},
        {"user": "b", "prompt_cache_key": "a"},
        {"prompt_cache_key": "a"},
        {"cache_scope": "a"},
        {"cache_scope": scope(user="a")},
        {"cache_scope": scope(cache_scope=scope(user="a"))},
    ]
    assert len({scope(**given) for given in apart}) == len(apart)
    assert (scope(user=""), scope(user="a", cache_scope="team")) == (None, "team")


def test_small_things_that_would_multiply_in_memory_are_refused():
    long_turn = {"role": "user", "content": ["a"] * 10_000}
    assert "50,000 parts" in refusal(CHAT, {"messages": [long_turn] * 6})["message"]
    assert refusal(CHAT, {"guidance_scale": 2, "negative_prompt": [long_turn] * 6})["param"] == "negative_prompt"
    call = {"id": "a", "function": {"name": "a", "arguments": '{"a": [' + "{}," * 500_000 + "{}]}"}}
    assert "arguments" in refusal(CHAT, {"messages": [{"role": "assistant", "tool_calls": [call]}]})["message"]
    assert refusal(CHAT, {"chat_template_kwargs": {"a": [0] * 300_000}})["param"] == "chat_template_kwargs"
    tools = [{"type": "function", "function": {"name": f"t{n}", "enum": [1] * 50_000}} for n in range(11)]
    assert "in all" in refusal(CHAT, {"tools": tools})["message"]
    calls = [{"id": "a", "function": {"name": "a", "arguments": str([1] * 50_000)}}] * 11
    assert "in all" in refusal(CHAT, {"messages": [{"role": "assistant", "tool_calls": calls}]})["message"]
    many = {"prompt": ["a"] * 2048, "json_schema": {"enum": [{}] * 5000}}
    assert "2048 choices" in refusal(COMPLETIONS, many)["message"]
    assert len(str(refusal(CHAT, {"logit_bias": {"k" * 10_000: 1}, "tool_choice": {"k" * 10_000: 1}}))) < 1000
