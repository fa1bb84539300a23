"""Jobs that a worker cannot take yet hold up no others, and are not starved by them."""

import pytest

from genq import Request, Sampling
from genq_protocol.store import layout
from tests.support.engines import PATIENCE, load, random_ids
from tests.support.fleet import MODEL, eventually

QUEUE = layout.KEYS["queue"] + layout.queue_name(MODEL, "normal")


def writing(tokens):
    return Sampling(max_tokens=tokens, ignore_eos=True)


def test_small_jobs_pass_prompts_that_do_not_fit_and_give_way_when_the_first_would(client, fleet, tiny):
    worker = fleet.start(load(tiny, kv_cache_tokens=1024, chunk_size=1024), gated=True)
    running = client.submit(random_ids(500), sampling=writing(2))
    worker.gate.wait_until_held()
    large = client.submit_many([Request(prompt=random_ids(800, seed), sampling=writing(1)) for seed in range(40)])
    small = client.submit(random_ids(300), sampling=writing(600))
    eventually(lambda: worker.engine.stats().jobs == 2)
    assert [job.status() for job in (large[0], small)] == ["queued", "running"]
    worker.gate.allow(2)
    running.result(PATIENCE)
    eventually(lambda: large[0].id in worker.added)
    worker.gate.allow(2)
    assert (large[0].result(PATIENCE).finish_reason, small.status()) == ("length", "running")
    worker.gate.open()
    assert len(small.result(PATIENCE).token_ids) == 600
    assert {job.result(PATIENCE).finish_reason for job in large} == {"length"}


@pytest.mark.parametrize("endpoint", ["redis-server"], indirect=True)
@pytest.mark.parametrize("field", [("genq_images", 1), ("genq_format", layout.FORMAT + 1)], ids=str)
def test_a_job_is_found_behind_thousands_that_the_worker_passes_over(client, fleet, redis, monkeypatch, field):
    monkeypatch.setattr("genq_worker.jobs.active.MOST_ENCODING", 0)
    ids = [job.id for job in client.submit_many([Request(prompt="a")] * 2500)]
    redis.eval("for _, id in ipairs(KEYS) do redis.call('HSET', 'rq:job:' .. id, unpack(ARGV)) end", 2500, *ids, *field)
    fleet.start(writes="abc")
    assert [client.submit("a").result(PATIENCE).text for _ in range(3)] == ["abc"] * 3
    assert redis.lrange(QUEUE, 0, -1) == [job_id.encode() for job_id in ids]
    redis.hdel(f"rq:job:{ids[100]}", field[0])
    assert client.job(ids[100]).result(PATIENCE).text == "abc"


def queue_for_other_workers(client, redis, count):
    for job in client.submit_many([Request(prompt="a")] * count):
        redis.hset(f"rq:job:{job.id}", "genq_format", layout.FORMAT + 1)


@pytest.fixture
def search_never_restarts(monkeypatch):
    monkeypatch.setattr("genq_worker.redis.queue_search._ENTRIES_RECHECKED_PER_SECOND", 0.001)


@pytest.mark.usefixtures("search_never_restarts")
def test_a_large_prompt_keeps_its_place_behind_jobs_for_other_workers(client, fleet, redis, tiny):
    queue_for_other_workers(client, redis, 40)
    worker = fleet.start(load(tiny, kv_cache_tokens=1024, chunk_size=1024), gated=True)
    client.submit(random_ids(500), sampling=writing(2))
    worker.gate.wait_until_held()
    large = client.submit(random_ids(800), sampling=writing(1))
    small = client.submit(random_ids(300), sampling=writing(600))
    eventually(lambda: worker.engine.stats().jobs == 2)
    worker.gate.allow(2)
    eventually(lambda: large.id in worker.added)
    worker.gate.allow(2)
    assert (large.result(PATIENCE).finish_reason, small.status()) == ("length", "running")


@pytest.mark.usefixtures("search_never_restarts")
def test_jobs_that_were_passed_over_for_lack_of_room_are_taken_once_there_is_some(client, fleet, redis, monkeypatch):
    queue_for_other_workers(client, redis, 40)
    with_images = client.submit_many([Request(prompt="a")] * 40)
    for job in with_images:
        redis.hset(f"rq:job:{job.id}", "genq_images", 1)
    monkeypatch.setattr("genq_worker.jobs.active.MOST_ENCODING", 0)
    fleet.start(writes="abc")
    client.submit("a").result(PATIENCE)
    monkeypatch.setattr("genq_worker.jobs.active.MOST_ENCODING", 2)
    assert {job.result(PATIENCE).text for job in with_images} == {"abc"}
