"""Grammars and other restrictions, on random weights, which would write anything if they could."""

import functools
import json
import re
from typing import Literal

import pytest
from pydantic import BaseModel, Field
from transformers import PreTrainedTokenizerFast

from genq_protocol import JobFailed, Request, Sampling
from tests.engine.test_text import sentencepiece
from tests.support.chats import TOOLS
from tests.support.engines import add, drain, generate, load, script, user
from tests.support.models import BOS, END_OF_TURN, EOS, SMOL, TEMPLATE, save_tiny


class Pet(BaseModel):
    name: str = Field(max_length=6)
    kind: Literal["cat", "dog"]


class Owner(BaseModel):
    age: int = Field(ge=0, le=120)
    pets: list[Pet] = Field(min_length=1, max_length=2)
    note: None = None


class Yes(BaseModel):
    tag: Literal["yes"] = "yes"


class No(BaseModel):
    tag: Literal["no"] = "no"


class Tagged(BaseModel):
    choice: Yes | No = Field(discriminator="tag")


@pytest.fixture(scope="module")
def engines(chat_models):
    return functools.cache(lambda style: load(chat_models(style), kv_cache_tokens=16384))


@pytest.fixture(scope="module")
def engine(tiny):
    return load(tiny)


def many(engine, prompt, sampling, count=8, **fields):
    for seed in range(count):
        add(engine, str(seed), prompt, Sampling(**{"seed": seed, "max_tokens": 400} | sampling), **fields)
    return list(drain(engine).values())


@pytest.mark.parametrize(
    ("sampling", "check"),
    [
        ({"json_schema": Owner}, Owner.model_validate_json),
        ({"json_schema": Owner, "mirostat": 2}, Owner.model_validate_json),
        ({"json_schema": {"enum": [None, "é"]}}, lambda text: json.loads(text) in (None, "é")),
        ({"regex": r"[0-9]{3}/[é🎉]{2}"}, re.compile(r"[0-9]{3}/[é🎉]{2}").fullmatch),
        ({"regex": "ab?", "ignore_eos": True}, {"a", "ab"}.__contains__),
        ({"grammar": 'start: "(" start ")" | "x"'}, lambda text: text.strip("()") == "x" and len(text) % 2),
        ({"grammar": "root ::= n n\nn ::= [0-9]+", "logit_bias": {EOS: 9}}, re.compile("[0-9]{2,}").fullmatch),
        ({"grammar": 'root ::= "(" root ")" | "x"'}, lambda text: text.strip("()") == "x"),
        ({"grammar": r'root ::= "d\u00e9c" [a-e]'}, re.compile("déc[a-e]").fullmatch),
        (
            {
                "grammar": 'root ::= item "\\n"\nitem ::= word | "(" item ")"\nword ::= "x" [ \\n]*',
                "logit_bias": {EOS: 9},
            },
            re.compile(r"\(*x[ \n]*\)*\n").fullmatch,
        ),
        ({"json_schema": Tagged}, Tagged.model_validate_json),
        ({"grammar": 'root ::= ("yes" | "no") "!"'}, {"yes!", "no!"}.__contains__),
    ],
    ids=lambda value: str(value)[:40] if isinstance(value, dict) else "",
)
def test_the_answer_fits_and_a_completed_grammar_ends_the_job(engine, sampling, check):
    outcomes = many(engine, "x", sampling)
    assert all(check(outcome.text) and outcome.ending == "stop" for outcome in outcomes)
    assert len({outcome.text for outcome in outcomes}) > 1


def test_a_real_model_fills_in_a_schema():
    sampling = Sampling(json_schema=Pet, temperature=0, max_tokens=40)
    outcome = generate(load(SMOL), user("Describe in JSON a dog whose name is Rex."), sampling)
    assert Pet.model_validate_json(outcome.text) == Pet(name="Rex", kind="dog")


A, B = ({"type": "object", "properties": {key: {"const": 1}}, "required": [key]} for key in "ab")


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (A, '{"a": 1}'),
        (A | {"additionalProperties": True}, '{"a": 1, "b": 1}'),
        (A | {"required": ["a", "b"]}, '{"a": 1, "b": 1}'),
        ({"allOf": [A, B]}, '{"a": 1, "b": 1}'),
        ({"type": "object"}, '{"a": 1, "b": 1}'),
        ({"const": {"properties": {"a": 1}}}, '{"properties": {"a": 1}}'),
    ],
)
def test_an_object_gets_only_its_listed_keys_unless_the_schema_means_more(tiny, schema, text):
    assert generate(script(load(tiny), '{"a": 1, "b": 1}'), "x", Sampling(json_schema=schema)).text == text


@pytest.mark.parametrize(
    ("style", "written", "reasoning"),
    [
        ("qwen3", "<think>\nNot {JSON}\n</think>\n\nSure!", "Not {JSON}"),
        ("spelt-out", "<think>\nNot {JSON}\n</think>\n\nSure!", "Not {JSON}"),
        ("always-thinks", "Hm\n</think>Sure!", "Hm"),
        ("channels", "<|muse|>Hm<|end|>assistant<|final|>Sure!", "Hm"),
        ("for-whole-replies", "<think>Hm</think>\n\nSure!", "Hm"),
        ("harmony", "<|channel|>analysis<|message|>Hm<|end|><|channel|>final<|message|>Sure!", "Hm"),
        ("qwen3", "Sure!", ""),
    ],
)
def test_the_constraint_starts_after_the_reasoning(chat_models, style, written, reasoning):
    engine = script(load(chat_models(style)), written)
    outcome = generate(engine, user("Hi"), Sampling(json_schema=Owner, temperature=0))
    assert (outcome.reasoning, outcome.ending) == (reasoning, "stop")
    Owner.model_validate_json(outcome.text)


def test_a_gbnf_grammar_starts_after_the_reasoning(chat_models):
    engine = script(load(chat_models("qwen3")), "<think>\nHm\n</think>\n\n(x)")
    outcome = generate(engine, user("Hi"), Sampling(grammar='root ::= "(" root ")" | "x"', temperature=0))
    assert (outcome.reasoning, outcome.text, outcome.ending) == ("Hm", "(x)", "stop")


def test_with_thinking_off_it_starts_at_once_and_a_thought_cannot_end_the_text(chat_models):
    engine = script(load(chat_models("qwen3")), "<think>Hm")
    assert generate(engine, user("Hi"), Sampling(regex="no"), think=False).token_ids == [*b"no"]
    outcome = generate(engine, user("Hi"), Sampling(regex="no", max_tokens=9, temperature=0))
    assert (outcome.ending, outcome.text) == ("length", "")


@pytest.mark.parametrize(("written", "answer"), [("<think>Hm</think>\n\n", "\n\nabc"), ("<b>", "<b>x</b>")])
def test_an_answer_that_begins_like_a_marker_is_kept_whole(chat_models, written, answer):
    engine = script(load(chat_models("spelt-out")), written)
    assert generate(engine, user("Hi"), Sampling(regex=re.escape(answer).replace("\\\n", "\\n"))).text == answer


def test_a_leading_space_that_a_grammar_asks_for_is_kept_by_sentencepiece(tmp_path):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=sentencepiece(), eos_token="<mark>", chat_template=TEMPLATE)
    engine = load(save_tiny(tmp_path, tokenizer=tokenizer))
    assert generate(engine, user("the"), Sampling(regex=" cat")).text == " cat"


def test_markers_inside_a_constrained_answer_are_part_of_it(engines):
    answer = 'a\n<tool_call>{"name": "clock"}</tool_call>\n<think>'
    sampling = Sampling(grammar=f"start: {json.dumps(answer)}", logit_bias={ord("a"): 100})
    outcome = generate(engines("spelt-out"), user("Hi"), sampling, tools=TOOLS, think=False)
    assert (outcome.text, outcome.calls) == (answer, [])


@pytest.mark.parametrize(
    "style", ["qwen3", "spelt-out", "llama3", "channels", "harmony", "only-asks", "for-whole-replies"]
)
def test_tool_choice_forces_valid_calls(engines, style):
    def calls(choice):
        bias = {"logit_bias": {END_OF_TURN: 10}}
        outcomes = many(engines(style), user("Hi"), bias, tools=TOOLS, tool_choice=choice, think=False)
        assert {(outcome.text, outcome.ending) for outcome in outcomes} == {("", "tool_calls")}
        return [call for outcome in outcomes for call in outcome.calls]

    named = calls({"type": "function", "function": {"name": "weather"}})
    assert len(named) == 8 and all(name == "weather" and given["city"] in ("Oslo", "Köln") for name, given in named)
    assert all(call == ("clock", {}) or call[1]["city"] for call in calls("required"))


def test_a_tools_parameters_are_treated_as_any_schema_is(engines):
    record = {"type": "object", "propertyNames": {"enum": ["k"]}, "additionalProperties": {"const": 1}}
    properties = {"a": record | {"required": ["k"]}, "b": {"type": "string", "pattern": "^(?!x)y$"}}
    parameters = {"properties": properties, "required": ["a", "b"], "x-guidance": {"lenient": True}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    choice = {"type": "function", "function": {"name": "f"}}
    outcome = generate(engines("qwen3"), user("Hi"), Sampling(), tools=tools, tool_choice=choice, think=False)
    assert outcome.calls == [("f", {"a": {"k": 1}, "b": "y"})]


@pytest.mark.parametrize(
    ("style", "call"),
    [
        ("qwen3", '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'),
        ("llama3", '{"name": "clock", "parameters": {}}'),
        ("harmony", " to=functions.clock<|message|>{}"),
    ],
)
def test_with_tools_and_a_schema_the_model_may_call_or_answer(chat_models, style, call):
    engine, answer = load(chat_models(style)), '{"name": "clock", "kind": "dog"}'
    called, answered = (
        generate(script(engine, written), user("Hi"), Sampling(json_schema=Pet), tools=TOOLS)
        for written in (call, "<|channel|>final<|message|>" * (style == "harmony") + answer)
    )
    assert (called.calls, called.text, called.ending) == ([("clock", {})], "", "tool_calls")
    assert (answered.failed_calls, answered.text, answered.ending) == ([], answer, "stop")


@pytest.mark.parametrize(
    ("sampling", "reason"),
    [
        ({"json_schema": {"pattern": "(?=a)"}}, "(?s)look-around.*lenient"),
        ({"grammar": "start: T0\n" + "".join(f'T{n}: T{n + 1} "a"\n' for n in range(2001))}, "2000 terminals"),
        ({"regex": "a(b"}, "unclosed group"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "root ::= ("}, "grammar"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 1}}, "Unsatisfiable"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems.*lenient"),
        ({"json_schema": {"oneOf": [A, {"type": "object", "properties": B["properties"]}]}}, "oneOf"),
        ({"json_schema": {"type": "object", "properties": 5, "required": 5}}, "json_schema"),
    ],
)
def test_a_bad_grammar_fails_with_the_reason(engine, sampling, reason):
    with pytest.raises(JobFailed, match=reason) as raised:
        engine.prepare("job", Request(prompt="x", sampling=sampling))
    assert raised.value.code == "invalid_constraint"


def test_a_job_left_with_no_token_fails_alone_and_keeps_its_text(engine):
    add(engine, "stuck", "x", Sampling(regex="ab", logit_bias={ord("b"): False}))
    add(engine, "fine", "x", Sampling(regex="ab"))
    outcomes = drain(engine)
    assert (outcomes["stuck"].text, outcomes["stuck"].ending.code) == ("a", "no_token_allowed")
    assert outcomes["fine"].text == "ab"


def test_only_allowed_tokens_are_written_and_min_tokens_puts_off_every_stop(engine):
    sampling = {"allowed_token_ids": [EOS, *b"ab!"], "min_tokens": 6, "stop_token_ids": [ord("!")], "stop": "a"}
    for outcome in many(engine, "x", sampling):
        assert set(outcome.token_ids[:6]) <= set(b"ab") and re.fullmatch("[ab]{6}b*", outcome.text)
    assert generate(engine, "x", Sampling(regex="a+", min_tokens=9, logit_bias={EOS: 99})).text == "a" * 9
    assert generate(engine, "x", Sampling(regex="a", min_tokens=9)).text == "a"


@pytest.mark.parametrize("bad", [259, 2**31 - 1])
@pytest.mark.parametrize("field", ["allowed_token_ids", "stop_token_ids", "negative_prompt", "logit_bias"])
def test_an_id_outside_the_vocabulary_fails_before_the_device_sees_it(engine, field, bad):
    sampling = {field: {bad: 1} if field == "logit_bias" else [1, bad], "guidance_scale": 2}
    with pytest.raises(JobFailed, match=f"{bad} in {field}"):
        engine.prepare("job", Request(prompt="x", sampling=sampling))


def test_a_gbnf_grammar_can_name_the_models_tokens(engine):
    outcome = generate(engine, "x", Sampling(grammar='root ::= "a" <s> !<s> "b"', logit_bias={ord("z"): 100}))
    assert outcome.token_ids == [ord("a"), BOS, *b"zb"]


def chain(link, last, length):
    return "".join(link.format(number, number + 1) for number in range(length)) + last.format(length)


REFERENCES = {str(number): {"$ref": f"#/$defs/{number + 1}"} for number in range(7500)} | {"7500": {"type": "null"}}


@pytest.mark.parametrize(
    ("constraint", "expected"),
    [
        ({"grammar": "start: r0\n" + chain('r{}: "a" r{}\n', 'r{}: "b"', 13_000)}, "aaaa"),
        ({"json_schema": {"$ref": "#/$defs/0", "$defs": REFERENCES}}, "null"),
    ],
    ids=["rules", "references"],
)
def test_a_very_deep_grammar_does_not_overflow_the_stack(engine, constraint, expected):
    assert generate(engine, "x", Sampling(max_tokens=4, **constraint)).text.startswith(expected)
