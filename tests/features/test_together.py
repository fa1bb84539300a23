"""Every feature in one batch: alone, preempted, and handed from worker to worker through Redis."""

import threading

import pytest

from genq import JobFailed, Request, Sampling
from genq_engine.constraints import constraint
from tests.features.test_constraints import Owner
from tests.features.test_replies import BROKEN, CALL
from tests.support.chats import TOOLS, WEATHER
from tests.support.engines import PATIENCE, add, drain, generate, load, random_ids, user
from tests.support.fleet import eventually

FEW = list(b"abc")  # So that there are repeats to penalise.
SETTINGS = [
    {},
    {"dry_multiplier": 2, "dry_sequence_breakers": ["cc"], "allowed_token_ids": FEW, "temperature": 2},
    {"repeat_penalty": 1.5, "presence_penalty": 1, "penalize_prompt": False, "repeat_last_n": 8},
    {"typical_p": 0.8, "xtc_probability": 0.5, "dynatemp_range": 0.5, "top_n_sigma": 2},
    {"mirostat": 1, "mirostat_tau": 2, "mirostat_eta": 0.5},
    {"mirostat": 2, "mirostat_tau": 2, "mirostat_eta": 0.5, "logprobs": 2},
    {"guidance_scale": 2, "negative_prompt": "Never", "min_tokens": 50, "prompt_logprobs": 1},
    {"regex": "([a-c]{3}é){20}", "guidance_scale": 1.5},
    {"json_schema": Owner},
]
SAMPLINGS = [Sampling(seed=n, max_tokens=60, ignore_eos=True, **fields) for n, fields in enumerate(SETTINGS)]
PROMPT = random_ids(40)


@pytest.fixture(scope="module")
def alone(tiny):
    return [generate(load(tiny), PROMPT, sampling) for sampling in SAMPLINGS]


def assert_same(got, expected):
    assert (got.token_ids, got.text) == (expected.token_ids, expected.text)
    assert (got.logprobs or []) == expected.logprobs
    assert (got.prompt_logprobs or []) == expected.prompt_logprobs


@pytest.mark.parametrize("kv_cache_tokens", [4096, 288])
def test_each_job_writes_the_same_in_a_mixed_batch_and_when_preempted(tiny, alone, kv_cache_tokens):
    engine = load(tiny, kv_cache_tokens=kv_cache_tokens, chunk_size=16)
    for n, sampling in enumerate(SAMPLINGS):
        add(engine, str(n), PROMPT, sampling)
    outcomes = drain(engine)
    assert bool(engine.scheduler.preemptions) == (kv_cache_tokens == 288)
    for n, expected in enumerate(alone):
        assert_same(outcomes[str(n)], expected)


def relay(fleet, client, make_engine, steps, **options):
    """Start workers in turn, each of which takes every job and runs so many steps."""
    for count in steps:
        worker = fleet.start(make_engine(), gated=True, **options)
        eventually(lambda worker=worker: worker.engine.busy)
        worker.gate.allow(count)
        worker.gate.wait_until_held()
        worker.hand_back()
        eventually(lambda: not client.workers())
    fleet.start(make_engine(), **options)


def test_each_job_writes_the_same_when_workers_hand_it_on(client, fleet, tiny, alone):
    jobs = client.submit_many(Request(prompt=PROMPT, sampling=sampling) for sampling in SAMPLINGS)
    relay(fleet, client, lambda: load(tiny), [10, 15])
    for job, expected in zip(jobs, alone, strict=True):
        assert_same(job.result(PATIENCE), expected)
    assert all(sum(event.type == "started" for event in job.stream()) > 1 for job in jobs)
    assert jobs[-1].result().sampling.json_schema == SAMPLINGS[-1].json_schema


def test_a_prompt_that_is_handed_on_half_scored_is_scored_once(client, fleet, tiny):
    sampling = Sampling(max_tokens=0, prompt_logprobs=1)
    job = client.submit(PROMPT, sampling=sampling)
    relay(fleet, client, lambda: load(tiny, chunk_size=8), [1, 2])
    assert_same(job.result(PATIENCE), generate(load(tiny), PROMPT, sampling))


def test_a_reply_streams_as_events_and_its_call_ids_survive_a_resume(client, fleet, chat_models):
    written = f"<think>\nHm.\n</think>\n\nSo.\n{CALL}\n{BROKEN}{CALL}"
    job = client.submit(messages=user("Hi"), tools=TOOLS, sampling=Sampling(logprobs=0))
    relay(fleet, client, lambda: load(chat_models("qwen3"), chunk_size=1024), [4, 100], writes=written)
    result, events = job.result(PATIENCE), list(job.stream())

    assert (result.reasoning, result.text, result.finish_reason) == ("Hm.", f"So.{BROKEN}", "tool_calls")
    assert "".join(job.text()) == result.text and job.status() == "finished"
    assert [event.type for event in events if event.type in ("started", "tool_call")] == [
        *["started", "started", "tool_call", "started", "tool_call"]
    ]
    assert [event.tool_call for event in events if event.type == "tool_call"] == result.tool_calls
    assert len({call.id for call in result.tool_calls}) == 2
    assert [(failed.text, "not valid JSON" in failed.reason) for failed in result.failed_tool_calls] == [(BROKEN, True)]
    assert "".join(entry.text for entry in result.logprobs) == written + "</s>"

    answers = [{"role": "tool", "tool_call_id": call.id, "content": "Rain"} for call in result.tool_calls]
    assert result.message["tool_calls"][0]["function"] == {"name": "weather", "arguments": '{"city": "Oslo"}'}
    following = client.submit(messages=[*user("Hi"), result.message, *answers], tools=TOOLS).result(PATIENCE)
    assert following.usage.cached_tokens >= result.usage.prompt_tokens - 32


def test_a_long_tool_call_is_not_a_silent_stream(client, fleet, chat_models):
    worker = fleet.start(load(chat_models("qwen3"), chunk_size=1024), writes="<tool_call>" + "x" * 99, gated=True)
    job = client.submit(messages=user("Hi"), tools=[WEATHER])
    worker.gate.allow(40)
    event = next(event for event in job.stream(idle_timeout=PATIENCE) if event.type == "content")
    assert event.text == "" and len(event.token_ids) >= 32


def test_parse_raises_unless_the_answer_is_complete(client, fleet):
    fleet.start()
    assert client.submit("x", sampling=Sampling(json_schema=Owner)).result(PATIENCE).parse(Owner).pets
    with pytest.raises(ValueError, match="length"):
        client.submit("x", sampling=Sampling(json_schema=Owner, max_tokens=5)).result(PATIENCE).parse(Owner)


def test_a_slow_compile_holds_up_no_other_job_and_can_be_cancelled_or_time_out(client, fleet, monkeypatch):
    released, answer_grammar = threading.Event(), constraint.answer_grammar

    def slowly(sampling, tokenizer):
        assert sampling.regex != "slow" or released.wait(PATIENCE)
        return answer_grammar(sampling, tokenizer)

    monkeypatch.setattr(constraint, "answer_grammar", slowly)
    slow = Request(prompt="x", sampling=Sampling(regex="slow"))
    others = [
        Request(prompt="x", sampling=sampling) for sampling in ({"max_tokens": 1}, {"regex": "a"}, {"regex": "("})
    ]
    waiting, cancelled, late, plain, quick, bad = client.submit_many(
        [slow, slow, slow.model_copy(update={"timeout": 0.05}), *others]
    )
    fleet.start()
    try:
        assert len(plain.result(PATIENCE).token_ids) == 1 and quick.result(PATIENCE).text == "a"
        with pytest.raises(JobFailed, match="unclosed group"):
            bad.result(PATIENCE)
        assert cancelled.cancel() and cancelled.result(PATIENCE).finish_reason == "cancelled"
        assert late.result(PATIENCE).finish_reason == "timeout"
    finally:
        released.set()
    assert waiting.result(PATIENCE).text == "slow"
