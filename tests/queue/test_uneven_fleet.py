"""Workers of different sizes under one name. A job's outcome does not depend on which of them claims it."""

import pytest

from genq import JobFailed, Request, Sampling
from genq_protocol.store import layout
from tests.support.engines import PATIENCE, generate, load, random_ids
from tests.support.fleet import MODEL, eventually

QUEUE = layout.KEYS["queue"] + layout.queue_name(MODEL, "normal")


@pytest.fixture(params=["max_context", "kv_cache_tokens"])
def small(request, tiny):
    return load(tiny, **{request.param: 64})


def writing(tokens, **settings):
    return Sampling(max_tokens=tokens, ignore_eos=True, seed=1, **settings)


def workers_of(job):
    return [event.worker for event in job.stream(idle_timeout=PATIENCE) if event.type == "started"]


def occupied(fleet, client, engine):
    """A worker whose only slot is taken until its gate opens, so that the other worker sees each job first."""
    worker = fleet.start(engine, gated=True)
    client.submit("a", sampling=writing(2))
    worker.gate.wait_until_held()
    return worker


def test_long_prompts_wait_for_the_large_worker_in_order_and_short_ones_pass(client, fleet, redis, tiny, small):
    large = occupied(fleet, client, load(tiny, max_jobs=1))
    # Each character is a token, so the first three are longer than their estimate.
    long = [client.submit(prompt, sampling=writing(3)) for prompt in ("a" * 99, "b" * 99, "c" * 99, "d" * 999)]
    short = client.submit("a", sampling=writing(3))
    worker = fleet.start(small)
    assert short.result(PATIENCE).worker == worker.name
    eventually(lambda: redis.lrange(QUEUE, 0, -1) == [job.id.encode() for job in long])
    large.gate.open()
    assert [(workers_of(job), job.result().attempts) for job in long] == [([large.name], 1)] * 4


@pytest.mark.parametrize(
    "sampling",
    [
        writing(150, logprobs=1, stop=[chr(code) + "never" for code in range(1, 128)]),
        writing(None, min_tokens=100),
        writing(150, guidance_scale=2, negative_prompt="No"),
    ],
    ids=["holding text back", "no limit", "guided"],
)
def test_an_answer_that_outgrows_its_worker_goes_on_elsewhere(client, fleet, tiny, small, sampling):
    large = occupied(fleet, client, load(tiny, max_jobs=1, max_context=200))
    first, job = fleet.start(small), client.submit("Hi", sampling=sampling)
    next(job.stream(idle_timeout=PATIENCE))
    eventually(lambda: job.status() == "queued")
    large.gate.open()
    result, expected = job.result(PATIENCE), generate(load(tiny, max_context=200), "Hi", sampling)
    assert (result.token_ids, result.text) == (expected.token_ids, expected.text)
    assert (workers_of(job), result.attempts) == ([first.name, large.name], 1)
    assert result.sampling.min_tokens == sampling.min_tokens


def test_the_largest_worker_ends_an_answer_at_its_limit_and_refuses_a_longer_prompt(client, fleet, tiny):
    large = occupied(fleet, client, load(tiny, max_jobs=1, max_context=128))
    fleet.start(load(tiny, max_context=64))
    endless, too_long = client.submit_many([Request(prompt="Hi", sampling=writing(None)), Request(prompt="a" * 150)])
    next(endless.stream(idle_timeout=PATIENCE))
    large.gate.open()
    result = endless.result(PATIENCE)
    assert (result.finish_reason, result.usage.prompt_tokens + len(result.token_ids)) == ("length", 128)
    with pytest.raises(JobFailed, match="holds 128"):
        too_long.result(PATIENCE)


def test_a_prompt_fails_once_no_live_worker_has_room_for_it(client, fleet, tiny):
    large = occupied(fleet, client, load(tiny, max_jobs=1))
    fleet.start(load(tiny, max_context=64))
    job = client.submit(random_ids(100))
    large.hand_back()
    with pytest.raises(JobFailed, match="holds 64"):
        job.result(PATIENCE)


def half_written(client, fleet, tokens):
    large, job = fleet.start(gated=True), client.submit("Hi", sampling=writing(150))
    large.gate.allow(tokens)
    large.gate.wait_until_held()
    large.hand_back()
    return job


@pytest.mark.parametrize("tokens", [20, 100])
def test_a_half_written_answer_waits_for_its_large_worker_to_restart(client, fleet, redis, tiny, tokens):
    job = half_written(client, fleet, tokens)
    fleet.start(load(tiny, max_context=64))
    eventually(lambda: redis.hget(f"rq:job:{job.id}", "genq_needs_context"))
    client.submit("a", sampling=writing(1)).result(PATIENCE)
    assert job.status() == "queued"
    fleet.start()
    assert job.result(PATIENCE).token_ids == generate(load(tiny), "Hi", writing(150)).token_ids


def test_it_does_not_wait_for_ever(client, fleet, tiny):
    job = half_written(client, fleet, 100)
    fleet.start(load(tiny, max_context=64), wait_for_larger=0.2)
    with pytest.raises(JobFailed, match="already written"):
        job.result(PATIENCE)


def test_a_queue_timeout_still_holds_after_a_small_worker_has_passed_the_job_on(client, fleet, tiny):
    occupied(fleet, client, load(tiny, max_jobs=1))
    fleet.start(load(tiny, max_context=64))
    job = client.submit("a" * 99, queue_timeout=1)  # It is longer than its estimate.
    assert job.result(PATIENCE).finish_reason == "timeout"
