"""Seeded damage to requests, events and replies. Each is refused with our own error, or works."""

import copy
import json
import math
import random
import zlib
from collections import Counter

import pytest

from genq import Content, End, JobFailed, Prefill, Request, Result, Sampling, Started, ToolCalled, image_part
from genq_engine import Update
from genq_engine.frontend.replies.reply import Reply
from genq_protocol import limits
from genq_protocol.events import parse_event
from genq_protocol.store import records
from tests.support.chats import STYLES, TOOLS
from tests.support.engines import Outcome, audit, load, user

ODD = [None, True, False, 0, -1, 1, 2, 258, 999, 2**31, 2**70, 0.5, 1e-320, 1e308, -1e308, math.nan, math.inf]
ODD += ["", " ", "\0", "\ud800", "<think>", "{", "é" * 50, [], [[]], [0], ["a"], {}, {"type": {}}, {"$ref": "#"}]
CALL = {"id": "a", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
EVERYTHING = Sampling(dry_multiplier=1, logit_bias={1: 2}, stop="a", xtc_probability=0.5, logprobs=1).model_dump()
REQUESTS = [
    {"prompt": [1, 2, 1, 2], "sampling": EVERYTHING, "timeout": 5, "cache_scope": "a"},
    {"prompt": "Hi", "sampling": {"mirostat": 1, "mirostat_tau": 1, "mirostat_eta": 1, "prompt_logprobs": 1}},
    {"prompt": "Hi", "sampling": {"guidance_scale": 2, "negative_prompt": user("No"), "regex": "a+"}},
    {"messages": user("Hi"), "think": True, "sampling": {"json_schema": TOOLS[0]["function"]["parameters"]}},
    {"messages": [{"role": "assistant", "tool_calls": [CALL]}], "tools": TOOLS, "tool_choice": "required"},
    {
        "messages": [{"role": "system", "content": "<eot>"}, {"role": "assistant", "tool_calls": [CALL]}],
        "tools": TOOLS,
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}},
        "reasoning_effort": "low",
        "chat_template_kwargs": {"enable_thinking": False},
    },
    {"messages": user([{"type": "text", "text": "Hi"}, image_part(b"x")]), "sampling": {"grammar": 'root ::= "a"'}},
]


def damaged(rng, value):
    """A copy with a few of its parts replaced or dropped, as JSON in which some bytes may be too."""
    value = json.loads(json.dumps(value))
    for _ in range(rng.randint(1, 2)):
        part = value
        while part and isinstance(part, dict | list):
            parent, key = part, rng.choice(list(part) if isinstance(part, dict) else range(len(part)))
            part = parent[key] if rng.random() < 0.85 else None
        if rng.random() < 0.1 and len(parent) > 1:
            del parent[key]
        elif rng.random() < 0.1 and isinstance(parent, dict):
            parent[str(rng.choice(ODD))] = parent[key]
        else:
            parent[key] = copy.deepcopy(rng.choice(ODD))
    return scratched(rng, json.dumps(value).encode())


def scratched(rng, data):
    place = rng.randrange(len(data))
    return data if rng.random() < 0.9 else data[:place] + rng.randbytes(rng.randrange(3)) + data[place + 1 :]


def run_briefly(engine, most_tokens):
    """Returns how each job ends, when those that reach `most_tokens` are ended for their length."""
    written, endings = Counter(), {}
    while engine.busy:
        engine.step()
        audit(engine)
        while updates := engine.take_updates():
            for update in updates:
                assert update.job_id not in endings, "an update followed the ending"
                written[update.job_id] += len(update.token_ids)
                if update.ending:
                    endings[update.job_id] = update.ending
                elif written[update.job_id] >= most_tokens:
                    engine.cancel(update.job_id, "length")
    assert engine.stats().cache_use == 0
    return endings.values()


def test_a_request_is_refused_or_runs_and_can_be_logged(chat_models):
    rng, engine, endings = random.Random(0), load(chat_models("qwen3")), []
    for number in range(2500):
        data = b'["genq.generate", null, [], %s]' % damaged(rng, rng.choice(REQUESTS))
        try:
            request = records.read_request(scratched(rng, zlib.compress(data)))
            job = engine.prepare(str(number), request)
        except JobFailed as failure:
            endings.append(failure.code)
            failure.message.encode()
            continue
        engine.add(job)
        started = Started(seq=1, elapsed=0, worker="a", attempt=1, sampling=job.sampling, prompt_tokens=1)
        assert parse_event(started.model_dump_json(exclude_none=True).encode()).sampling == job.sampling
    endings += run_briefly(engine, most_tokens=4)
    assert {"invalid_request", "invalid_constraint", "length"} <= set(endings)


def test_an_event_is_refused_or_can_be_summed_up():
    rng, place = random.Random(0), {"seq": 1, "elapsed": 0}
    scores = [{"id": 1, "text": "a", "logprob": -1, "top": [{"id": 1, "text": "a", "logprob": -1}]}]
    end = End(finish_reason="stop", usage={}, **place)
    events = [
        Started(worker="a", attempt=1, sampling=EVERYTHING, prompt_tokens=1, **place),
        Prefill(done=1, total=1, logprobs=scores, **place),
        Content(text="a", token_ids=[1], logprobs=scores, mirostat_mu=1, **place),
        ToolCalled(tool_call=CALL, **place),
        end,
    ]
    read = 0
    for _ in range(5000):
        try:
            event = parse_event(damaged(rng, rng.choice(events).model_dump()))
            Result.from_log([events[0], event] + [end] * (event.type != "end"), "a", Sampling()).model_dump_json()
            read += 1
        except JobFailed as failure:
            assert failure.code == "internal_error"
    assert 500 < read < 4500


@pytest.mark.parametrize("style", STYLES)
def test_any_jumble_of_markers_parses_the_same_however_it_is_split(chat_models, style):
    checkpoint, rng = load(chat_models(style)).checkpoint, random.Random(style)
    prompt, shape = (
        checkpoint.template.render(Request(messages=user("Hi")).messages),
        checkpoint.reply_format.call_shape,
    )
    bits = [*checkpoint.tokenizer.get_added_vocab(), "<think>", "</think>", "<use clock>", "</use>", *'\n\n a<{}";']
    if shape:
        bits += [shape.write("clock", "{}"), shape.before_name, shape.before_arguments, shape.after, "clock"] * 2

    def parse(parts):
        reply = Reply(checkpoint.reply_format, prompt, TOOLS)
        pieces = [piece for part in parts for piece in reply.push(part)] + reply.finish(True)
        outcome = Outcome([Update("job", pieces=pieces)])
        return outcome.reasoning, outcome.text, outcome.calls, outcome.failed_calls

    for _ in range(300):
        parts = rng.choices(bits, k=rng.randint(1, 10))
        assert parse(parts) == parse(["".join(parts)]) == parse("".join(parts)), parts


def nested(depth):
    return {"items": nested(depth - 1)} if depth > 1 else {}


@pytest.mark.parametrize(
    ("make", "most"),
    [
        (lambda n: {"prompt": [1] * n}, limits.MAX_PROMPT_IDS),
        (lambda n: {"messages": user("a") * n}, limits.MAX_MESSAGES),
        (lambda n: {"sampling": {"json_schema": nested(n)}}, limits.MAX_JSON_DEPTH),
        (lambda n: {"sampling": {"json_schema": {"title": "a" * (n - 13)}}}, limits.MAX_GRAMMAR_BYTES),
        (lambda n: {"sampling": {"grammar": "a" * n}}, limits.MAX_GRAMMAR_BYTES),
        (lambda n: {"sampling": {"stop": ["a"] * n}}, limits.MAX_STOPS),
        (lambda n: {"sampling": {"stop": "a" * n}}, limits.MAX_STOP_LENGTH),
        (lambda n: {"sampling": {"dry_sequence_breakers": ["a"] * n}}, limits.MAX_BREAKERS),
        (lambda n: {"sampling": {"allowed_token_ids": [1] * n}}, limits.MAX_TOKEN_IDS),
    ],
)
def test_each_limit_is_accepted_and_one_more_is_refused_by_its_number(make, most):
    def request(size):
        fields = make(size)
        return Request(**fields if "messages" in fields else {"prompt": "a"} | fields)

    request(most)
    with pytest.raises(ValueError, match=str(most)):
        request(most + 1)


def test_a_request_past_the_size_limit_is_refused_at_both_ends():
    text = "a" * limits.MAX_REQUEST_BYTES
    with pytest.raises(ValueError, match=f"at most {limits.MAX_REQUEST_BYTES}"):
        records.job_fields("job", "model", Request(prompt=text))
    with pytest.raises(JobFailed, match=f"more than {limits.MAX_REQUEST_BYTES}"):
        records.read_request(
            zlib.compress(json.dumps(["genq.generate", None, [], {"prompt": text + "a" * 99}]).encode(), 1)
        )
