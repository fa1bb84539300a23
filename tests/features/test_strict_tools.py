"""A strict tool's arguments fit its schema whenever the model calls it. pydantic judges whether they do."""

import datetime
import functools
import ipaddress
import json
import uuid
from typing import Literal

import pytest
import torch
from pydantic import BaseModel, ConfigDict, Field
from transformers.utils.chat_parsing.content_parsers import CONTENT_PARSERS

from genq_engine import Progress
from genq_protocol import JobFailed, Request, Sampling
from tests.support.chats import CLOCK
from tests.support.engines import Outcome, Wrapper, add, drain, generate, load, script, user
from tests.support.models import EOS


class Exact(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class Stop(Exact):
    city: Literal["Oslo", "Köln"]
    nights: int = Field(ge=1, le=9)
    then: "Stop | None" = None


class Trip(Exact):
    code: str = Field(pattern="^[0-9]{3}$")
    stops: list[Stop] = Field(min_length=1, max_length=2)
    level: Literal[1, 2]
    paid: bool
    note: str | None = Field(default=None, min_length=2, max_length=4)


class Bus(Exact):
    kind: Literal["bus"]


class Train(Exact):
    kind: Literal["train"]
    seats: dict[Literal["a", "b"], bool]


class Stamps(Exact):
    ride: Bus | Train = Field(discriminator="kind")
    day: datetime.date
    at: datetime.datetime
    ticket: uuid.UUID
    host: ipaddress.IPv4Address
    host6: ipaddress.IPv6Address
    pair: tuple[bool, None]


class Note(Exact):
    text: str


def strict(name, model):
    return {"type": "function", "function": {"name": name, "strict": True, "parameters": model.model_json_schema()}}


TOOLS = [strict("trip", Trip), strict("note", Note), CLOCK]
HERMES = '<tool_call>\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call>'
# style: (a call, the arguments {"text": "TEXT"} in its notation, a marker that a string may hold)
CALLS = {
    "qwen3": (HERMES, '{"text": "TEXT"}', "</tool_call>"),
    "spelt-out": (HERMES, '{"text": "TEXT"}', "</tool_call>"),
    "only-asks": (HERMES, '{"text": "TEXT"}', "<tool_call>"),
    "llama3": ('{"name": "NAME", "parameters": ARGUMENTS}', '{"text": "TEXT"}', "<|python_tag|>"),
    "for-whole-replies": ('{"name": "NAME", "parameters": ARGUMENTS}', '{"text": "TEXT"}', "</think>"),
    "harmony": (
        "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",
        '{"text":"TEXT"}',
        "<|end|>",
    ),
    "channels": ("<|call|>NAME<|say|>ARGUMENTS<|end|>", '{"text": "TEXT"}', "<|end|>"),
    "json-list": ('[CALLS][{"name": "NAME", "arguments": ARGUMENTS}]', '{"text": "TEXT"}', "[CALLS]"),
    "gemma4": ("<|tool_call>call:NAME{ARGUMENTS}<tool_call|>", 'text:<|"|>TEXT<|"|>', "<tool_call|>"),
    "xml": ("<use NAME>ARGUMENTS</use>", "<text>TEXT</>", "<b>"),
    "parameter-tags": (
        "<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
        "<parameter=text>\nTEXT\n</parameter>\n",
        "007",
    ),
    "python": ("<|calls|>[NAME(ARGUMENTS)]<|/calls|>", 'text="TEXT"', "<|/calls|>"),
}


@pytest.fixture(scope="module")
def engines(chat_models):
    @functools.cache
    def engine(style, **settings):
        if style == "python" and "python-call-list" not in CONTENT_PARSERS:
            pytest.skip("this release of transformers cannot read calls that are written as Python")
        return load(chat_models(style), kv_cache_tokens=32768, chunk_size=8192, **settings)

    return engine


def call(style, name, text):
    written, arguments, _ = CALLS[style]
    return written.replace("NAME", name).replace("ARGUMENTS", arguments.replace("TEXT", text))


def head(style, name):
    return CALLS[style][0].replace("NAME", name).partition("ARGUMENTS")[0]


def wild(engine, written):
    """The model writes this and then draws at random, except that it ends as soon as it may."""
    scripted = script(engine, written).executor

    def forward(plan):
        logits = scripted.forward(plan)
        logits[:, 128:256] -= 4  # Fewer bytes of rare characters, and more of those that end a value.
        logits[:, [*b'"\n<,]}']] += 2
        return torch.where(logits > 100, 1000.0, logits)

    Wrapper(engine, forward=forward)
    return engine


def many(engine, count=4, sampling=None, tools=TOOLS, **fields):
    for seed in range(count):
        settings = Sampling(seed=seed, max_tokens=1500, **sampling or {})
        add(engine, str(seed), user("Hi"), settings, tools=tools, **fields)
    return list(drain(engine).values())


def assert_fit(outcomes, name="trip", model=Trip):
    for outcome in outcomes:
        assert (outcome.ending, outcome.failed_calls, outcome.calls[0][0]) == ("tool_calls", [], name)
        model.model_validate_json(json.dumps(outcome.calls[0][1]))


@pytest.mark.parametrize("style", CALLS)
def test_arguments_fit_whatever_the_model_would_write(engines, style):
    outcomes = many(wild(engines(style), head(style, "trip")))
    assert_fit(outcomes)
    assert len({json.dumps(outcome.calls) for outcome in outcomes}) > 1


@pytest.mark.parametrize("style", ["gemma4", "xml"])
def test_formats_unions_and_tuples_are_held_outside_json_too(engines, style):
    outcomes = many(wild(engines(style), head(style, "stamps")), tools=[strict("stamps", Stamps)])
    assert_fit(outcomes, "stamps", Stamps)


@pytest.mark.parametrize("style", ["gemma4", "xml", "parameter-tags", "python", "json-list"])
def test_a_call_can_be_forced_in_any_notation(engines, style):
    choice = {"type": "function", "function": {"name": "trip"}}
    assert_fit(many(wild(engines(style), ""), count=2, tool_choice=choice, think=False))


@pytest.mark.parametrize("style", CALLS)
def test_a_fitting_call_a_loose_tool_and_an_answer_are_left_as_written(engines, style):
    def outcome(written):
        return generate(script(engines(style), written), user("Hi"), Sampling(max_tokens=200), tools=TOOLS)

    for name, text in [("note", f"a {CALLS[style][2]} b"), ("note", "12"), ("clock", "not in its schema")]:
        assert outcome(call(style, name, text)).calls == [(name, {"text": text})]
    opener = {"harmony": "<|channel|>final<|message|>", "channels": "<|final|>"}.get(style, "")
    answer = '{"name": "Bob", "age": 3}'
    assert outcome(opener + answer).text == answer


@pytest.mark.parametrize(
    ("style", "written"),
    [
        ("qwen3", "<think>Hm</think>\n\nSo.\n" + head("qwen3", "trip")),
        ("qwen3", '<tool_call>{"name":"trip"}</tool_call>'),
        ("qwen3", '<tool_call>\n{\n  "name": "trip",\n  "arguments": "{}"'),
        ("always-thinks", "Hm</think>" + head("qwen3", "trip")),
        ("llama3", '<|python_tag|>{"type": "function", "name": "trip"}'),
        ("llama3", '{"type": "function", "function": {"name": "trip", "parameters": {}}}'),
        ("harmony", "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant to=functions.trip<|message|>{}"),
        ("gemma4", "<|channel>thought\nHm<channel|><|tool_call>call:trip{}"),
        ("unheard-of", "<|muse|>Hm<|/muse|>" + head("qwen3", "trip")),
    ],
)
def test_they_fit_after_a_thought_and_however_the_call_begins(engines, style, written):
    outcomes = many(wild(engines(style), written), count=1)
    assert_fit(outcomes)
    assert outcomes[0].reasoning == ("Hm" if "Hm" in written else "")


@pytest.mark.parametrize(
    ("style", "first"),
    [
        *((style, call(style, "clock", "x") + "So.") for style in ("qwen3", "gemma4", "xml", "parameter-tags")),
        ("llama3", call("llama3", "clock", "x") + "; "),
    ],
)
def test_a_strict_call_is_held_after_a_loose_one(engines, style, first):
    (outcome,) = many(wild(engines(style), first + head(style, "trip")), count=1)
    assert [name for name, _ in outcome.calls] == ["clock", "trip"]
    Trip.model_validate_json(json.dumps(outcome.calls[1][1]))


@pytest.mark.parametrize("style", ["qwen3", "harmony", "channels", "gemma4"])
def test_they_fit_beside_a_constraint_on_the_answer(engines, style):
    assert_fit(many(wild(engines(style), head(style, "trip")), count=1, sampling={"regex": "yes"}))


def test_a_strict_call_that_no_grammar_could_follow_is_never_given(engines):
    written = '{"type": "function", "arguments": {"text": 5}, "name": "note"}'
    outcome = generate(script(engines("llama3"), written), user("Hi"), Sampling(), tools=TOOLS)
    assert (outcome.calls, outcome.text, "strict" in outcome.failed_calls[0].reason) == ([], written, True)


@pytest.mark.parametrize("style", ["qwen3", "gemma4"])
def test_speculation_and_a_resume_change_nothing(engines, style):
    written = call(style, "note", "abcabcabc") + call(style, "note", "abcabcabc").replace("text", "txet")
    sampling = Sampling(seed=1, max_tokens=300, logit_bias={EOS: 1})
    whole = generate(wild(engines(style), written), user("Hi"), sampling, tools=TOOLS)
    assert [list(arguments) for _, arguments in whole.calls] == [["text"], ["text"]]
    drafting = wild(engines(style, speculation=True), written)
    assert generate(drafting, user("Hi"), sampling, tools=TOOLS).token_ids == whole.token_ids
    steps = [update for update in whole.updates if update.token_ids]
    for count in range(1, len(steps), 17):
        add(engines(style), "job", user("Hi"), sampling, Progress(whole.token_ids[:count]), tools=TOOLS)
        joined = Outcome(steps[:count] + drain(engines(style))["job"].updates)
        assert (joined.token_ids, joined.calls) == (whole.token_ids, whole.calls)


@pytest.mark.parametrize("style", ["qwen3", "gemma4", "xml"])
@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "uniqueItems": True},
        {"$ref": "#/nowhere"},
        {"type": "string", "pattern": "("},
        {"type": "object", "properties": 5},
    ],
)
def test_a_schema_that_cannot_be_held_fails_the_job(engines, style, schema):
    function = {"name": "odd", "strict": True, "parameters": {"properties": {"a": schema}}}
    with pytest.raises(JobFailed) as raised:
        engines(style).prepare("job", Request(messages=user("Hi"), tools=[{"type": "function", "function": function}]))
    assert raised.value.code == "invalid_constraint"
