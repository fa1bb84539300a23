"""What OpenAI's SDK and LangChain send is accepted, callers are kept apart, and errors are in the caller's terms."""

import uuid

import openai
import pytest

from genq import Sampling
from tests.support.chats import TOOLS
from tests.support.fleet import MODEL

HI = {"role": "user", "content": "Hi"}
HINTS = {"cache_control": {"type": "ephemeral"}, "prompt_cache_breakpoint": {"mode": "explicit"}}
MADE_UP_ID = "c00010000"  # For a first call of the second message that has none.


def text(words, **more):
    return {"type": "text", "text": words} | more


def called(arguments, call_id="c1"):
    call = {"id": call_id, "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [{"role": "assistant", "content": "", "tool_calls": [call]}, result(call_id)]


def result(call_id):
    return {"role": "tool", "tool_call_id": call_id, "content": "Sunny"}


def replied(**fields):
    return [HI, {"role": "assistant"} | fields, HI]


# Each pair is a chat as a client sends it, and the same chat in genq's plainest form.
CHATS = [
    ([{"role": "user", "name": "", "content": [text("Hi", id="lc_1", annotations=[], **HINTS)]} | HINTS], [HI]),
    ([{"role": "user", "content": ["Hi"]}], [HI]),
    (replied(content=[{"type": "refusal", "refusal": "No, sorry."}]), replied(content="No, sorry.")),
    (replied(content=None, refusal="No, sorry.", audio=None), replied(content="No, sorry.")),
    (
        [HI, {"role": "assistant", "content": [{"type": "reasoning", "reasoning": "Let me see."}, text("Hello")]}],
        [HI, {"role": "assistant", "reasoning_content": "Let me see.", "content": "Hello"}],
    ),
    ([HI, *called('{"city": "Kö')], [HI, *called('{"city": "Kö')]),
    ([HI, called(None, call_id=None)[0], result(MADE_UP_ID)], [HI, *called("{}", MADE_UP_ID)]),
    (
        [
            HI,
            {"role": "assistant", "content": None, "function_call": {"name": "weather", "arguments": '{"city": "A"}'}},
            {"role": "function", "name": "weather", "content": "Sunny"},
        ],
        [HI, called('{"city": "A"}', MADE_UP_ID)[0], result(MADE_UP_ID) | {"name": "weather"}],
    ),
    (
        [
            HI,
            {
                "role": "assistant",
                "tool_calls": [{"id": "c1", "type": "custom", "custom": {"name": "weather", "input": "A"}}],
            },
            result("c1"),
        ],
        [HI, *called('{"input": "A"}')],
    ),
]


def test_a_chat_in_any_clients_form_gives_the_model_the_same_prompt_as_the_plain_one(api, client, serve):
    model = serve(None).settings.model
    tools = [tool | HINTS for tool in TOOLS]
    for sent, plain in CHATS:
        settings = Sampling(max_tokens=1, temperature=0, logprobs=0)
        expected = client.submit(messages=plain, tools=TOOLS, model=model, sampling=settings).result()
        answer = api.chat.completions.create(
            model=model, messages=sent, tools=tools, max_tokens=1, temperature=0, logprobs=True
        )
        assert answer.usage.prompt_tokens == expected.usage.prompt_tokens, sent
        assert answer.choices[0].logprobs.content[0].logprob == expected.logprobs[0].logprob


def test_allowed_tools_and_the_templates_settings_reach_the_worker(api, serve):
    model = serve(None).settings.model
    ask = {"model": model, "messages": [HI], "max_tokens": 0}
    plain = api.chat.completions.create(**ask).usage.prompt_tokens
    off = api.chat.completions.create(**ask, extra_body={"think": False}).usage.prompt_tokens
    assert off != plain
    for switch in [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False, "unused": 1}}]:
        assert api.chat.completions.create(**ask, extra_body=switch).usage.prompt_tokens == off
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "clock"}}]}
    answer = api.chat.completions.create(
        **ask | {"max_tokens": 200},
        tools=TOOLS,
        tool_choice={"type": "allowed_tools", "allowed_tools": allowed},
        response_format={"type": "json_schema", "json_schema": {"name": "anything"}},
        reasoning_effort="none",
        seed=1,
    )
    assert {call.function.name for call in answer.choices[0].message.tool_calls} == {"clock"}


def test_an_image_in_any_detail_gets_as_far_as_the_model(api):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA", "detail": "original"}} | HINTS
    with pytest.raises(openai.BadRequestError) as raised:
        api.chat.completions.create(model=MODEL, messages=[{"role": "user", "content": [image]}])
    assert raised.value.code == "unsupported"


def test_one_end_user_learns_nothing_of_anothers_prompt_from_the_cache(api):
    secret = [{"role": "user", "content": f"{uuid.uuid4().hex} " * 4}]

    def cached(**who):
        answer = api.chat.completions.create(model=MODEL, messages=secret, max_tokens=1, extra_body=who)
        return answer.usage.prompt_tokens_details.cached_tokens

    assert cached(user="ann") == 0
    assert [cached(user="bob"), cached(), cached(cache_scope="ann"), cached(prompt_cache_key="ann")] == [0] * 4
    assert cached(user="ann") == cached(safety_identifier="ann") == cached(user="cy", cache_scope="ann") > 0


@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_has_openais_words_and_code(api, client, stream):
    (limit,) = {worker.max_context for worker in client.workers() if worker.model == MODEL}
    with pytest.raises(openai.BadRequestError) as raised:
        api.chat.completions.create(model=MODEL, messages=[HI | {"content": "a" * limit}], stream=stream)
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", "messages")
    assert raised.value.body["message"].startswith(f"This model's maximum context length is {limit} tokens")


@pytest.mark.parametrize(
    ("given", "param", "unsent"),
    [
        ({"response_format": {"type": "json_object", "schema": {"type": "no"}}}, "response_format", ["json_schema"]),
        ({"logit_bias": {"99999999": 1}}, "logit_bias", []),
        ({"regex": "a", "allowed_token_ids": [0]}, "allowed_token_ids", ["logit_bias", "min_tokens"]),
    ],
)
def test_a_workers_refusal_names_the_field_that_was_sent(api, given, param, unsent):
    with pytest.raises(openai.BadRequestError) as raised:
        api.chat.completions.create(model=MODEL, messages=[HI], extra_body=given)
    message = raised.value.body["message"]
    assert raised.value.param == param and param in message
    assert [name for name in unsent if name in message] == []
