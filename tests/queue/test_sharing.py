"""Calls that are made at the same moment share a run of their script, and each still gets its own answer."""

import asyncio
import threading

import pytest

from genq import AsyncClient, JobConflict, JobNotFound, RedisUnavailable, Request
from genq.following import read_so_far
from genq.operations.inspecting import read_statuses
from genq_protocol.store import records
from genq_protocol.store.connection import Connection
from tests.support import logs
from tests.support.fleet import MODEL

only_real_redis = pytest.mark.parametrize("endpoint", ["redis-server"], indirect=True)


@pytest.fixture
async def client(endpoint):
    async with AsyncClient(endpoint, model=MODEL) as client:
        await client.submit("a", job_id="first")  # The first submit also asks which workers there are.
        yield client


@pytest.fixture
def replies(client, monkeypatch):
    """What each run of a script has returned."""
    replies, run_script = [], Connection.run_script

    async def recording(*arguments):
        reply = await run_script(*arguments)
        if threading.current_thread() is threading.main_thread():  # Another test's worker may be on another thread.
            replies.append(reply)
        return reply

    monkeypatch.setattr(Connection, "run_script", recording)
    return replies


def together(*calls):
    return asyncio.gather(*calls, return_exceptions=True)


def queued_prompts(redis):
    ids = redis.lrange(f"rq:queue:genq:{MODEL}:normal", 0, -1)
    return {id.decode(): records.read_request(redis.hget(b"rq:job:" + id, "data")).prompt for id in ids}


async def test_concurrent_submits_are_queued_in_order_by_one_run(client, redis, replies):
    prompts = [f"prompt {number}" for number in range(50)]
    jobs = await together(*map(client.submit, prompts))
    assert len(replies) == 1
    assert list(queued_prompts(redis).items())[1:] == [
        (job.id, prompt) for job, prompt in zip(jobs, prompts, strict=True)
    ]


async def test_a_conflict_fails_only_its_own_caller(client, redis, replies):
    clashing = [Request(prompt="b", job_id="innocent"), Request(prompt="b", job_id="first")]
    outcomes = await together(
        client.submit_many(clashing),
        client.submit("c", job_id="twin"),
        client.submit("d", job_id="twin"),
        client.submit("c", job_id="twin"),
        client.submit("e", job_id="last"),
    )
    assert len(replies) == 1
    assert [isinstance(outcome, JobConflict) for outcome in outcomes] == [True, False, True, False, False]
    assert queued_prompts(redis) == {"first": "a", "twin": "c", "last": "e"}


async def test_a_caller_that_only_checks_ids_does_not_shift_the_requests_of_the_others(client, redis, monkeypatch):
    monkeypatch.setattr("genq.operations.submitting._BATCH_BYTES", 1)
    in_two_calls = [Request(prompt="b", job_id="b"), Request(prompt="c", job_id="c")]
    await together(client.submit_many(in_two_calls), client.submit("d", job_id="d"))
    assert queued_prompts(redis) == {"first": "a", "b": "b", "c": "c", "d": "d"}


@only_real_redis
async def test_a_full_redis_refuses_only_the_callers_with_new_jobs(client, redis):
    redis.config_set("maxmemory", 1)
    try:
        new, repeated = await together(client.submit("b"), client.submit("a", job_id="first"))
    finally:
        redis.config_set("maxmemory", 0)
    assert isinstance(new, RedisUnavailable) and "out of memory" in str(new) and new.job_ids == []
    assert repeated.id == "first"


async def test_a_cancelled_caller_does_not_cancel_the_others(client):
    leaving, staying = (asyncio.create_task(client.submit(prompt)) for prompt in "bc")
    await asyncio.sleep(0)
    leaving.cancel()
    assert await (await staying).status() == "queued"


async def test_a_missing_job_fails_only_its_own_reader(client, replies):
    missing, found = await together(read_so_far(client.store, "missing"), read_so_far(client.store, "first"))
    assert len(replies[0]) == 2
    assert isinstance(missing, JobNotFound)
    assert found == (f"genq:{MODEL}:normal", [])


async def test_each_caller_gets_the_statuses_of_its_own_jobs(client, replies):
    many = ["missing"] * 300
    asked = [["first"], ["missing", "first"], many, ["first", "first"]]
    statuses = await together(*(read_statuses(client.store, ids) for ids in asked))
    assert statuses == [["queued"], [None, "queued"], [None] * 300, ["queued", "queued"]]
    assert len(replies[0]) == 3


async def test_readers_of_large_logs_do_not_add_up_to_one_large_reply(client, redis, replies):
    jobs = await client.submit_many([Request(prompt="a")] * 6)
    texts = [str(number) * 200_000 for number in range(6)]
    for job, text in zip(jobs, texts, strict=True):
        logs.finish(redis, job.id, logs.entries([logs.started(), logs.content(text), logs.end()]))
    replies.clear()
    results = await together(*(job.result(timeout=0) for job in jobs))
    assert [result.text for result in results] == texts
    assert max(map(len, replies)) == 2
