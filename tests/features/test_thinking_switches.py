"""`think`, `chat_template_kwargs` and `reasoning_effort` can each turn thinking on or off."""

import functools

import pytest

from genq_protocol import JobFailed, Sampling
from tests.features.test_replies import CALL, OSLO
from tests.support.chats import TOOLS
from tests.support.engines import generate, load, script, user

OFF = [{"think": False}, {"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}]
ON = [
    {},
    {"reasoning_effort": "low"},
    {"reasoning_effort": "none", "think": True},
    {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}},
]
MINIMAL = {"reasoning_effort": "minimal"}
# One template closes the thought in the prompt when told to. The other ignores the switch.
THOUGHTS = [("qwen3", "<think>A</think>"), ("brackets", "[THINK]A[/THINK]")]


@pytest.fixture(scope="module")
def engines(chat_models):
    return functools.cache(lambda style: load(chat_models(style)))


@pytest.mark.parametrize(("style", "thought"), THOUGHTS)
@pytest.mark.parametrize("fields", [*ON, *OFF, MINIMAL], ids=str)
def test_a_thought_may_come_before_a_constrained_answer_unless_thinking_is_off(engines, style, thought, fields):
    outcome = generate(script(engines(style), f"{thought}42"), user("Hi"), Sampling(regex="42"), **fields)
    assert (outcome.reasoning, outcome.text) == ("A" if fields in ON else "", "42")


@pytest.mark.parametrize("fields", OFF, ids=str)
def test_a_forced_call_comes_at_once_when_thinking_is_off(engines, fields):
    engine, forced = engines("brackets"), {"tools": TOOLS, "tool_choice": "required"}
    assert generate(script(engine, CALL), user("Hi"), Sampling(), **forced, **fields).calls == [OSLO]
    outcome = generate(script(engine, "[THINK]A[/THINK]"), user("Hi"), Sampling(max_tokens=3), **forced, **fields)
    assert outcome.reasoning == ""


@pytest.mark.parametrize("fields", [*OFF, {"think": False} | MINIMAL], ids=str)
def test_a_model_that_always_thinks_names_the_field_that_it_cannot_obey(engines, fields):
    with pytest.raises(JobFailed, match=f"cannot turn thinking off. Leave out {next(iter(fields))}"):
        generate(engines("always-thinks"), user("Hi"), Sampling(), **fields)


def test_a_minimal_effort_lets_a_model_that_always_thinks_do_so(engines):
    outcome = generate(script(engines("always-thinks"), "A</think>42"), user("Hi"), Sampling(regex="42"), **MINIMAL)
    assert (outcome.reasoning, outcome.text) == ("A", "42")
