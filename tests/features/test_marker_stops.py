"""Stop strings that contain a special token or a marker."""

import functools
import random

import pytest

from genq_engine import Progress
from genq_protocol import Sampling
from tests.features.test_replies import ANALYSIS, CALL, OSLO
from tests.support.chats import TOOLS
from tests.support.engines import Outcome, add, drain, generate, load, script, user


@pytest.fixture(scope="module")
def engines(chat_models):
    return functools.cache(lambda style: load(chat_models(style)))


@pytest.mark.parametrize("prompt", ["Hi", user("Hi")], ids=["prompt", "chat"])
@pytest.mark.parametrize(
    ("written", "sampling", "text", "tokens"),
    [
        ("ab<s>cd", {"stop": "<s>"}, "ab", 3),
        ("ab<s>cd", {"stop": "b<s>c"}, "a", 4),
        ("ab<s>cd", {"stop": "b<s>x"}, "abcd", 6),
        ("a<s><s>b", {"stop": "<s><s>"}, "a", 3),
        ("ab<eot>", {"stop": "b<eot>"}, "a", 3),
        ("ab<eot>cd", {"stop": "<eot>", "ignore_eos": True}, "ab", 3),
        ("ab<s>cd", {"stop": ["bx", "<s>"]}, "ab", 3),
        ("ab<s>cd", {"stop": "bc"}, "a", 4),
        ("ab<s>cd", {"stop": "<"}, "abcd", 6),
        ("ab<s>cd", {"stop": "<s"}, "ab", 3),
        ("ab<s>cd", {"stop": "b<s"}, "a", 3),
        ("ab<s>cd", {"stop": ["bx", "<s"]}, "ab", 3),
        ("ab<s>cd", {"stop": ["b<", "s>"]}, "abcd", 6),
        ("a<s>b<s>c", {"stop": "<s", "min_tokens": 2}, "ab", 4),
        ("a<s>b<s>c", {"stop": "<s>", "min_tokens": 2}, "ab", 4),
    ],
)
def test_a_stop_with_a_special_token_matches(engines, prompt, written, sampling, text, tokens):
    outcome = generate(script(engines("llama3"), written), prompt, Sampling(**sampling))
    assert (outcome.text, len(outcome.token_ids), outcome.ending) == (text, tokens, "stop")


def test_the_text_is_all_that_came_before_the_first_stop(engines):
    rng, engine = random.Random(0), engines("llama3")
    for _ in range(60):
        written = "".join(rng.choices(["a", "é", "<s>"], k=8))
        stop = "".join(rng.sample([*rng.choices(["a", "é"], k=2), "<s>"], k=3))
        outcome = generate(script(engine, written), "Hi", Sampling(stop=stop))
        assert outcome.text == written.partition(stop)[0].replace("<s>", "")


REGIONS = [
    ("qwen3", "<think>A<s>B</think>C", "<s>", ("A", "", [], 0)),
    ("qwen3", "<think>A<s>B</think>C<s>D", "<s", ("AB", "C", [], 0)),
    ("qwen3", "<think>A\n</think>\n\nC", "</think>", ("A", "", [], 0)),
    ("qwen3", "<think>A</think>\n\nCD", "</think>\n\nD", ("A", "CD", [], 0)),
    ("spelt-out", "<think>A</think>C", "</think>", ("A", "", [], 0)),
    ("qwen3", f"So.{CALL}", "<tool_call>", ("", "So.", [], 0)),
    ("qwen3", CALL * 2, "</tool_call>", ("", "", [OSLO], 0)),
    ("qwen3", '<tool_call>{"na<s>me"', "<s>", ("", '<tool_call>{"na', [], 1)),
    ("harmony", f"{ANALYSIS}<|channel|>final<|message|>B", "<|start|>", ("Hm.", "", [], 0)),
    ("harmony", f"{ANALYSIS}<|channel|>final<|message|>B", "<|channel|>final", ("Hm.", "", [], 0)),
    ("harmony", f"{ANALYSIS}<|channel|>final<|message|>B", "assistant<|channel|>", ("Hm.", "", [], 0)),
    ("harmony", f"{ANALYSIS}<|channel|>final json<|message|>B", "<|message|>B", ("Hm.", "", [], 0)),
    ("xml", "<use weather><city>Oslo</><s></use>", "<s>", ("", "<use weather><city>Oslo</>", [], 1)),
    ("xml", "<use weather><city>Oslo</></use>So.", "</use>", ("", "", [OSLO], 0)),
    ("unheard-of", "<|muse|>A<|/muse|>B", "<|/muse|>", ("A", "", [], 0)),
]


def summary(outcome):
    return outcome.reasoning, outcome.text, outcome.calls, len(outcome.failed_calls)


@pytest.mark.parametrize(("style", "written", "stop", "expected"), REGIONS)
def test_it_matches_in_any_region_of_a_reply_and_across_a_resume(engines, style, written, stop, expected):
    engine, sampling = script(engines(style), written), Sampling(stop=stop)
    whole = generate(engine, user("Hi"), sampling, tools=TOOLS)
    assert (summary(whole), whole.ending) == (expected, "tool_calls" if whole.calls else "stop")
    steps = [update for update in whole.updates if update.token_ids]
    for count in range(max(len(steps) - 4, 1), len(steps)):
        add(engine, "job", user("Hi"), sampling, Progress(whole.token_ids[:count]), tools=TOOLS)
        joined = Outcome(steps[:count] + drain(engine)["job"].updates)
        assert (summary(joined), joined.token_ids) == (expected, whole.token_ids)


def test_a_constraint_starts_on_time_while_a_stop_holds_the_end_of_the_thought_back(engines):
    engine = script(engines("qwen3"), "<think>A</think>No")
    outcome = generate(engine, user("Hi"), Sampling(regex="42", stop="</think>No!"))
    assert (outcome.reasoning, outcome.text) == ("A", "42")
