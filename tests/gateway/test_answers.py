"""What the official client gets, whole and streamed."""

import json
from typing import Literal

import openai
import pytest
import torch
from pydantic import BaseModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from genq import Sampling
from tests.support.chats import TOOLS
from tests.support.fleet import MODEL

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # The SDK, of /v1/completions.

HI = [{"role": "user", "content": "Hi"}]
LONG = {"extra_body": {"ignore_eos": True}}
CALLS = (
    '<think>Hm.</think><tool_call>{"name": "weather", "arguments": {"city": "Köln"}}</tool_call>'
    '<tool_call>{"name": "clock", "arguments": {}}</tool_call>'
)


def chat(api, streamed, **fields):
    """A stream is put together by the SDK's own code."""
    if not streamed:
        return api.chat.completions.create(**fields)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in api.chat.completions.create(**fields, stream=True, stream_options={"include_usage": True}):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


both_ways = pytest.mark.parametrize("streamed", [False, True])


@both_ways
def test_a_chat_is_what_the_python_client_gets(api, client, streamed):
    settings = {"seed": 5, "temperature": 0.8, "top_p": 0.9}
    ours = {"ignore_eos": True, "min_p": 0.01, "dry_multiplier": 0.8, "xtc_probability": 0.5, "top_k": 50}
    expected = client.submit(messages=HI, sampling=Sampling(max_tokens=12, logprobs=2, **settings, **ours)).result()
    asked = {"max_completion_tokens": 12, "logprobs": True, "top_logprobs": 2, "extra_body": ours}
    answer = chat(api, streamed, model=MODEL, messages=HI, **asked, **settings)
    (choice,) = answer.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", expected.text, "length")
    assert (answer.usage.completion_tokens, answer.usage.total_tokens) == (12, expected.usage.prompt_tokens + 12)
    scores = choice.logprobs.content
    assert [each.logprob for each in scores] == [each.logprob for each in expected.logprobs]
    assert {len(each.top_logprobs) for each in scores} == {2}


def test_bodies_fit_the_sdks_strict_schemas(gateway):
    body = {"messages": HI, "max_tokens": 3, "logprobs": True, "top_logprobs": 1}
    whole = gateway.http.post("/v1/chat/completions", json=body)
    assert openai.types.chat.ChatCompletion.model_validate(whole.json()).id == whole.headers["x-request-id"]
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    *events, done, rest = gateway.http.post("/v1/chat/completions", json=body).text.split("\n\n")
    chunks = [openai.types.chat.ChatCompletionChunk.model_validate_json(each.removeprefix("data: ")) for each in events]
    assert (done, rest, chunks[-1].choices, len({chunk.id for chunk in chunks})) == ("data: [DONE]", "", [], 1)
    assert [chunk for chunk in chunks if chunk.usage] == chunks[-1:]


@both_ways
def test_samples_differ_under_one_seed_and_repeat_with_it(api, streamed):
    first, again, other = (
        chat(api, streamed, model=MODEL, messages=HI, n=3, seed=seed, max_tokens=12, **LONG) for seed in (1, 1, 2)
    )
    texts = [[choice.message.content for choice in answer.choices] for answer in (first, again, other)]
    assert texts[0] == texts[1] and len({*texts[0], *texts[2]}) == 6
    one = chat(api, streamed, model=MODEL, messages=HI, max_tokens=1)
    assert (first.usage.prompt_tokens, first.usage.completion_tokens) == (one.usage.prompt_tokens, 36)


def test_penalties_count_the_whole_output_and_not_the_prompt(api, tiny):
    """The bias prefers `a` by half a penalty, so the two take turns only while every use is counted."""
    a, b = AutoTokenizer.from_pretrained(tiny).encode("ab", add_special_tokens=False)
    answer = api.completions.create(
        model=MODEL,
        prompt="aaaa",
        max_tokens=100,
        temperature=0,
        logit_bias={str(a): 50},
        frequency_penalty=100,
        extra_body={"allowed_token_ids": [a, b]},
    )
    assert answer.choices[0].text == "ab" * 50


@both_ways
@pytest.mark.parametrize("parallel", [True, False])
def test_reasoning_and_tool_calls_arrive_apart_and_can_be_sent_back(api, serve, streamed, parallel):
    model = serve(CALLS).settings.model
    answer = chat(api, streamed, model=model, messages=HI, tools=TOOLS, parallel_tool_calls=parallel)
    message = answer.choices[0].message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]
    assert calls == [("weather", {"city": "Köln"}), ("clock", {})][: 2 if parallel else 1]
    assert (message.reasoning_content, answer.choices[0].finish_reason) == ("Hm.", "tool_calls")
    assert not message.content
    turns = [*HI, message.model_dump(), {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Rain"}]
    assert (
        chat(api, streamed, model=model, messages=turns, tools=TOOLS).usage.prompt_tokens > answer.usage.prompt_tokens
    )


def test_a_response_format_gives_what_the_sdk_can_parse(api):
    class Pet(BaseModel):
        kind: Literal["cat", "dog"]
        tame: bool

    answer = api.chat.completions.parse(model=MODEL, messages=HI, response_format=Pet)
    assert isinstance(answer.choices[0].message.parsed, Pet)


def test_text_that_looks_like_the_end_of_an_event_stays_text(api, gateway, serve):
    model = serve(text := "a\n\ndata: [DONE]\r\n\u2028é🙂").settings.model
    assert chat(api, True, model=model, messages=HI).choices[0].message.content == text
    assert gateway.http.post("/v1/completions", json={"model": model, "prompt": "a", "stream": True}).text.isascii()


def test_a_list_of_prompts_is_answered_in_order_with_16_tokens_each(api, client):
    answer = api.completions.create(model=MODEL, prompt=["One", "Two"], n=2, temperature=0, echo=True, **LONG)
    sampling = Sampling(max_tokens=16, temperature=0, ignore_eos=True)
    expected = [prompt + client.submit(prompt, sampling=sampling).result().text for prompt in ("One", "Two")]
    assert [(each.index, each.text) for each in answer.choices] == [(i, expected[i // 2]) for i in range(4)]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (8, 64)


def test_echoed_scores_of_token_ids_are_those_of_transformers(api, tiny):
    ids = AutoTokenizer.from_pretrained(tiny).encode("Paris", add_special_tokens=False)
    with torch.no_grad():
        logprobs = AutoModelForCausalLM.from_pretrained(tiny).float()(torch.tensor([ids])).logits[0].log_softmax(1)
    (choice,) = api.completions.create(model=MODEL, prompt=[ids], max_tokens=0, echo=True, logprobs=1).choices
    scores = choice.logprobs
    assert (choice.text, scores.tokens, scores.text_offset) == ("Paris", list("Paris"), [0, 1, 2, 3, 4])
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    assert scores.token_logprobs[1:] == pytest.approx(logprobs[range(4), ids[1:]].tolist(), abs=1e-4)
    best = [max(top.values()) for top in scores.top_logprobs[1:]]
    assert best == pytest.approx(logprobs[:4].amax(1).tolist(), abs=1e-4)


@pytest.mark.parametrize("echo", [False, True])
def test_a_streamed_completion_adds_up_to_the_whole_one(api, echo):
    asked = {"model": MODEL, "prompt": "Né", "echo": echo, "logprobs": 1, "extra_body": {"regex": "abc"}}
    (whole,) = api.completions.create(**asked).choices
    parts = [chunk.choices[0] for chunk in api.completions.create(**asked, stream=True)]
    assert "".join(part.text for part in parts) == whole.text == "Né" * echo + "abc"
    assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["stop"]
    for field in ("tokens", "text_offset"):
        assert [each for part in parts for each in getattr(part.logprobs, field)] == getattr(whole.logprobs, field)
    assert whole.logprobs.text_offset == [0, 0, 1, 1] * echo + [2, 3, 4]


@both_ways
@pytest.mark.parametrize(
    ("fields", "status", "param", "code"),
    [
        ({"model": "typo"}, 404, "model", "model_not_found"),
        ({"top_p": 2}, 400, "top_p", None),
        ({"messages": [{"role": "user", "content": "a" * 9000}]}, 400, "messages", "context_length_exceeded"),
        ({"logit_bias": {"99999": 1}}, 400, "logit_bias", "invalid_token_id"),
        (
            {"extra_body": {"allowed_token_ids": [5], "logit_bias": [[5, False]]}},
            400,
            "allowed_token_ids",
            "no_token_allowed",
        ),
        ({"model": "asleep", "extra_body": {"queue_timeout": 0.001}}, 504, None, "queue_timeout"),
    ],
)
def test_an_error_before_the_first_token_has_its_own_status(api, streamed, fields, status, param, code):
    with pytest.raises(openai.APIStatusError) as raised:
        chat(api, streamed, **{"model": MODEL, "messages": HI} | fields)
    assert (raised.value.status_code, raised.value.param, raised.value.code) == (status, param, code)


@pytest.mark.parametrize(
    ("method", "path", "content", "status"),
    [
        ("POST", "/v1/completions", b"{", 400),
        ("POST", "/v1/completions", b"[]", 400),
        ("POST", "/v1/completions", b"[" * 10_000, 400),
        ("POST", "/v1/completions", b'{"prompt": "\xff"}', 400),
        ("POST", "/v1/completions", b'{"prompt": "a", "temperature": NaN}', 400),
        ("POST", "/v1/completions", [b" " * 2**20] * 65, 413),
        ("GET", "/v1/completions", None, 405),
        ("POST", "/v1/embeddings", b"{}", 404),
    ],
    ids=["cut", "list", "deep", "bytes", "nan", "huge", "method", "path"],
)
def test_a_bad_request_gets_openais_error_shape(gateway, method, path, content, status):
    reply = gateway.http.request(method, path, content=content)
    assert (reply.status_code, reply.json()["error"].keys()) == (status, {"message", "type", "param", "code"})
