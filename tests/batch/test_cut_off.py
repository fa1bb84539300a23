"""Answers that were cut off, and what the summary says of them."""

import json

import pytest
from pydantic import RootModel

from genq import Request, Result, Sampling
from genq.batch.completeness import why_incomplete
from tests.batch.rows import codes, row
from tests.support.chats import TOOLS
from tests.support.engines import load, user
from tests.support.fleet import MODEL

WHOLE = {"const": {"a": "x", "b": "y"}}
STRICT = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
FAILED_CALL = [{"text": "{", "reason": "cut off"}]
STOPS = {"stop_token_ids": [9]}
ONE_CALL = {"finish_reason": "tool_calls", "tool_calls": [{"id": "a", "function": {"name": "a", "arguments": "{}"}}]}
SECOND_IS_CUT = {"failed_tool_calls": FAILED_CALL}


def totals(answers):
    usages = [each["response"]["body"]["usage"] if "response" in each else each["usage"] for each in answers]
    prompt, completion = (sum(usage[name] for usage in usages) for name in ("prompt_tokens", "completion_tokens"))
    return f"{prompt} prompt tokens and {completion} completion tokens"


def test_a_constrained_answer_that_is_cut_off_is_an_error_that_keeps_its_text_through_every_resume(bench):
    body = {"model": MODEL, "prompt": "Hi", "max_tokens": 3, "n": 2, "json_schema": WHOLE}
    given = [
        row(0, json_schema=WHOLE, max_tokens=3),
        row(1, regex="a{200}"),
        row(2, json_schema=WHOLE, max_tokens=99, stop="y"),
        row(3, json_schema=WHOLE, max_tokens=99),
        row(4, ignore_eos=True),
        row(5, max_tokens=0),
        {"custom_id": "r6", "url": "/v1/completions", "body": body},
    ]
    bench.write(given)
    bench.start_worker()
    first = bench.run()
    assert (first.status, codes(first.rows)) == (1, ["incomplete"] * 3 + [None] * 4)
    cut, whole = first.rows[0]["text"], first.rows[3]["text"]
    assert cut.startswith("{") and "y" not in cut and json.loads(whole) == WHOLE["const"]
    summary = f"5 rows were cut off, and the rows used {totals(first.rows)}."
    assert summary in first.stderr and "4 with results, 3 with errors" in first.stderr

    bench.started.clear()
    bench.write(["", *given])
    moved = bench.run()
    assert (moved.status, bench.started, moved.rows[0]["text"]) == (1, [], cut) and summary in moved.stderr
    assert moved.rows[0]["error"]["line"] == 2 and moved.rows[0]["error"]["message"].startswith("line 2: The ")

    bench.write([given[0] | {"max_tokens": 99}, *given[3:]])
    mended = bench.run()
    assert (mended.status, len(bench.started)) == (0, 1) and "2 rows were cut off" in mended.stderr


def test_a_stop_makes_a_row_incomplete_just_if_the_text_that_is_left_does_not_fit(bench, tiny):
    dash, letter_c = load(tiny).checkpoint.tokenizer.encode("-c", add_special_tokens=False)
    cases = [
        ({"regex": "abc-def", "stop": "-"}, "abc", "incomplete"),
        ({"regex": "abc-def", "stop": "def"}, "abc-", "incomplete"),
        ({"regex": "abc-def", "stop": "a"}, "", "incomplete"),
        ({"regex": "abc-def", "stop_token_ids": [dash]}, "abc", "incomplete"),
        ({"grammar": 'root ::= "é-def"', "stop": "-"}, "é", "incomplete"),
        ({"json_schema": {"const": 12345}, "stop": "4"}, "123", "incomplete"),
        ({"regex": "ab-(cd)?", "stop": "cd", "logit_bias": {letter_c: 100}}, "ab-", None),
        ({"regex": "abc-def", "stop": "fg"}, "abc-def", None),
        ({"grammar": 'root ::= "abc"', "stop": "-"}, "abc", None),
        ({"regex": "é(-def)?", "stop": "-", "ignore_eos": True, "logit_bias": {dash: 100}}, "é", None),
    ]
    bench.write([row(index, max_tokens=99, **fields) for index, (fields, _, _) in enumerate(cases)])
    bench.start_worker()
    rows = bench.run().rows
    assert [each["text"] for each in rows] == [text for _, text, _ in cases]
    assert codes(rows) == [code for _, _, code in cases]


def test_an_answer_that_a_stop_cut_short_is_not_parsed(fleet, client):
    fleet.start()
    result = client.submit("Hi", sampling=Sampling(json_schema={"const": 12345}, stop="4")).result()
    assert result.text == "123"
    with pytest.raises(ValueError, match="cut it short"):
        result.parse(RootModel[int])


@pytest.mark.parametrize(
    ("asked", "ended", "is_incomplete"),
    [
        ({"tools": TOOLS, "tool_choice": "required"}, {"finish_reason": "length"}, True),
        (
            {"tools": TOOLS, "tool_choice": "required", "sampling": STOPS},
            {"finish_reason": "stop", "stopped_early": True},
            True,
        ),
        ({"tools": STRICT}, {"finish_reason": "length", "failed_tool_calls": FAILED_CALL}, True),
        ({"tools": STRICT}, {"finish_reason": "length"}, False),
        ({"tools": STRICT, "sampling": STOPS}, {"finish_reason": "stop", "failed_tool_calls": FAILED_CALL}, True),
        ({"tools": STRICT, "sampling": STOPS}, {"finish_reason": "stop"}, False),
        ({"tools": TOOLS, "tool_choice": "required", "sampling": STOPS}, ONE_CALL, False),
        ({"tools": TOOLS, "tool_choice": "required", "sampling": STOPS}, ONE_CALL | SECOND_IS_CUT, True),
        ({"sampling": {"grammar": 'root ::= "a"'}}, {"finish_reason": "timeout"}, True),
        ({"sampling": {"json_schema": {}, "stop": "END"}}, {"finish_reason": "stop", "text": "[]"}, False),
        ({}, {"finish_reason": "timeout"}, False),
    ],
)
def test_only_an_answer_that_had_to_have_a_form_can_be_incomplete(asked, ended, is_incomplete):
    empty = dict.fromkeys(["logprobs", "prompt_logprobs", "revision", "worker"])
    empty |= {"text": "", "reasoning": "", "tool_calls": [], "failed_tool_calls": [], "token_ids": []}
    result = Result(**empty | ended, usage={}, timings={}, sampling=Sampling(), model=MODEL, attempts=1)
    assert bool(why_incomplete(Request(messages=user("Hi"), **asked), result)) == is_incomplete
