"""A stop ends a constrained job just as a whole answer does, so the job notes when the answer is not whole."""

import pytest

from genq_engine import Progress
from genq_protocol import Sampling
from tests.features.test_replies import CALL
from tests.support.chats import TOOLS
from tests.support.engines import add, drain, load, script, user

LINES = 'root ::= ([a-z]+ ";\\n")+'


@pytest.fixture(scope="module")
def engine(chat_models):
    return load(chat_models("qwen3"))


@pytest.mark.parametrize(
    ("written", "sampling", "text", "is_early"),
    [
        ("ab-cd", {"regex": "ab-cd", "stop": "-"}, "ab", True),
        ("ab-cd", {"regex": "ab-cd", "stop": "cd"}, "ab-", True),
        ("ab-cd", {"regex": "ab-cd", "stop": "dx"}, "ab-cd", False),
        ("ab-cd", {"regex": "[a-z-]+", "stop": "-"}, "ab", False),
        ("ab-cd", {"regex": "ab-cd", "stop_token_ids": [ord("-")]}, "ab", True),
        ("ab-cd", {"regex": "[a-z-]+", "stop_token_ids": [ord("-")]}, "ab", False),
        ("a;\nb;\n", {"grammar": LINES, "stop": "\n"}, "a;", True),
        ("a;\nb;\n", {"grammar": LINES, "stop": "b"}, "a;\n", False),
        ("123", {"json_schema": {"type": "integer", "minimum": 100}, "stop": "3"}, "12", True),
        ("<think>A</think>42", {"regex": "42", "stop": "</think>"}, "", True),
        ("<think>A</think>42!", {"regex": "42!?", "stop": "!"}, "42", False),
        ("ab-cd", {"stop": "-"}, "ab", False),
    ],
)
def test_a_stop_is_early_if_the_text_before_it_does_not_fit(engine, written, sampling, text, is_early):
    job = add(script(engine, written), "job", user("Hi"), Sampling(**sampling))
    outcome = drain(engine)["job"]
    assert (outcome.text, outcome.ending, job.stopped_early) == (text, "stop", is_early)
    resumed = add(engine, "job", user("Hi"), Sampling(**sampling), Progress(outcome.token_ids[:2]))
    drain(engine)
    assert resumed.stopped_early == is_early


@pytest.mark.parametrize(("stop", "is_early"), [("<tool_call>", True), ("</tool_call>", False)])
def test_a_stop_before_a_forced_call_is_whole_is_early(engine, stop, is_early):
    job = add(script(engine, CALL), "job", user("Hi"), Sampling(stop=stop), tools=TOOLS, tool_choice="required")
    assert (bool(drain(engine)["job"].calls), job.stopped_early) == (not is_early, is_early)
