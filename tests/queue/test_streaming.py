"""Events and results, as readers see them."""

import asyncio
import json
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest

from genq import AsyncClient, Client, JobConflict, JobFailed, JobNotFound, RedisUnavailable, Request, Sampling
from genq_protocol.events import parse_event
from genq_protocol.store import Endpoint
from tests.support.engines import load
from tests.support.fleet import MODEL, eventually, wait_for_text
from tests.support.models import EOS

ANSWER = 'Héllo, "wörld" 🎉\n\x00 done'
only_real_redis = pytest.mark.parametrize("endpoint", ["redis-server"], indirect=True)


def test_a_stream_is_numbered_ends_once_and_agrees_with_the_result(client, fleet):
    worker = fleet.start(writes=ANSWER)
    job = client.submit("Hi", sampling=Sampling(temperature=0))
    events, result = list(job.stream()), job.result()
    assert [event.seq for event in events] == list(range(1, len(events) + 1))
    assert [event.type for event in events] == ["started", "prefill", *["content"] * (len(events) - 3), "end"]
    assert (events[0].worker, events[1].done, events[1].total) == (worker.name, 3, 3)
    assert "".join(job.text()) == result.text == ANSWER
    assert result.token_ids == [*ANSWER.encode(), EOS]
    assert dict(result.usage) == {"prompt_tokens": 3, "cached_tokens": 0, "completion_tokens": len(result.token_ids)}
    assert (result.finish_reason, result.model, result.worker, result.attempts) == ("stop", MODEL, worker.name, 1)
    assert (result.sampling.temperature, result.sampling.top_p) == (0, 1) and result.sampling.seed >= 0
    assert 0 <= result.timings.queue <= result.timings.first_token <= events[-1].elapsed
    assert result.message == {"role": "assistant", "content": ANSWER}
    assert job.status() == "finished"


def test_live_late_and_returning_readers_all_get_the_whole_stream(client, endpoint, fleet):
    worker = fleet.start(writes="abcdef", gated=True)
    job = client.submit("Hi")
    live = job.stream()
    worker.gate.allow(2)
    seen = [next(live) for _ in range(3)]
    assert job.status() == "running"
    with Client(endpoint) as other:
        late, returning = other.job(job.id).stream(), other.job(job.id).stream(after=2)
        firsts = next(late), next(returning)
        worker.gate.open()
        seen += live
        assert [firsts[0], *late] == seen
        assert [firsts[1], *returning] == seen[2:]
    assert list(job.stream(after=seen[-1].seq)) == []
    with pytest.raises(JobFailed, match="no longer holds"):
        list(job.stream(after=seen[-1].seq + 1))


def test_tokens_go_out_over_pub_sub(client, fleet, monkeypatch):
    monkeypatch.setattr("genq.following.waiting._POLL_INTERVAL", 10_000)
    worker = fleet.start(writes="abcdef", gated=True)
    text = client.submit("Hi").text(idle_timeout=10_000)
    for letter in "abcdef":
        worker.gate.allow(1)
        assert next(text) == letter


def test_leaving_a_stream_cancels_nothing_and_unsubscribes(client, fleet, redis):
    worker = fleet.start(writes="abcdef", gated=True)
    job = client.submit("Hi")
    worker.gate.allow(1)
    wait_for_text(job, "a")
    eventually(lambda: not redis.pubsub_channels("genq:0:events:*"))
    worker.gate.open()
    assert job.result().text == "abcdef"


def test_a_stalled_reader_catches_up_from_the_log(client, fleet, monkeypatch):
    monkeypatch.setattr("genq.following.cursor._MOST_UNREAD", 2)
    worker = fleet.start(writes="abcdefgh", gated=True)
    job = client.submit("Hi")
    worker.gate.allow(1)
    stalled = job.text()
    first = next(stalled)
    for length in range(2, 9):
        worker.gate.allow(1)
        wait_for_text(job, "abcdefgh"[:length])
    worker.gate.open()
    assert first + "".join(stalled) == "abcdefgh"


@only_real_redis
def test_dropped_connections_lose_and_repeat_nothing(client, fleet, redis):
    worker = fleet.start(writes="abcdefgh", gated=True)
    text = client.submit("Hi").text()
    for letter in "abcdefgh":
        redis.client_kill_filter(_type="pubsub")
        redis.client_kill_filter(_type="normal")
        worker.gate.allow(1)
        assert next(text) == letter
    worker.gate.open()
    assert list(text) == []


def test_a_reader_is_told_when_the_log_no_longer_holds_what_it_read(client, fleet, redis):
    worker = fleet.start(writes="abcdef", gated=True)
    job = client.submit("Hi")
    text = job.text()
    worker.gate.allow(1)
    next(text)
    redis.rpop(f"genq:log:{job.id}")
    with pytest.raises(JobFailed, match="no longer holds"):
        next(text)


def test_a_reader_that_missed_a_retry_does_not_splice_two_texts(client, fleet, monkeypatch):
    monkeypatch.setattr("genq.following.cursor._MOST_UNREAD", 0)
    worker = fleet.start(writes="abcdef", gated=True)
    job = client.submit("Hi")
    text = job.text()
    worker.gate.allow(1)
    next(text)
    job.cancel()
    job.result()
    job.retry()
    for reader in text, job.stream(after=3):
        with pytest.raises(JobConflict, match="retried"):
            next(reader)


def test_a_newer_workers_extra_fields_are_skipped():
    started = {"type": "started", "seq": 1, "elapsed": 0, "worker": "w", "attempt": 1, "prompt_tokens": 1, "new": 1}
    assert parse_event(json.dumps(started | {"sampling": {"top_k": 3, "new": 1}})).sampling == Sampling(top_k=3)


@only_real_redis
def test_a_stalled_redis_does_not_hold_a_reader_past_its_timeout(client, redis):
    job = client.submit("a")
    redis.client_pause(60_000, all=False)
    with pytest.raises(TimeoutError):
        job.result(timeout=0.1)
    redis.client_unpause()


def test_a_job_that_the_model_refuses_fails_alone_with_its_cause(client, fleet, tiny):
    worker = fleet.start(load(tiny, max_context=64), writes="fine", gated=True)
    good = client.submit("Hi")
    for fields, code, cause in [
        ({"prompt": "x" * 100_000}, "prompt_too_long", "100001 tokens.*holds 64"),
        ({"prompt": "x" * 20_000_000}, "prompt_too_long", "in its first 131072 characters"),
        ({"prompt": [1, 259]}, "invalid_token_id", "259 in prompt"),
        ({"prompt": "a", "sampling": Sampling(stop_token_ids=[999])}, "invalid_token_id", "999 in stop_token_ids"),
        ({"messages": [{"role": "judge", "content": "a"}]}, "chat_template_error", "unknown role"),
    ]:
        job = client.submit(**fields)
        for read in (job.result, lambda job=job: list(job.text())):
            with pytest.raises(JobFailed, match=cause) as failure:
                read()
            assert failure.value.code == code
        assert (job.status(), [event.error.code for event in job.stream()]) == ("failed", [code])
    worker.gate.open()
    assert good.result().text == "fine"


def test_as_completed_yields_each_job_once_however_it_ends(client, fleet):
    worker = fleet.start(writes="abc", gated=True)
    slow, failed, cancelled, deleted = client.submit_many(Request(prompt=p) for p in ["a", [999], "b", "c"])
    completed = client.as_completed([slow, failed, cancelled, deleted, slow])
    assert next(completed) is failed
    cancelled.cancel()
    assert next(completed) is cancelled
    deleted.delete()
    assert next(completed) is deleted
    worker.gate.open()
    assert list(completed) == [slow]
    assert list(client.as_completed([])) == []


async def test_the_async_client_has_the_same_interface(endpoint, fleet):
    fleet.start(writes=ANSWER)
    async with AsyncClient(endpoint, model=MODEL) as client:
        job = await client.submit("Hi", group="g")
        assert "".join([piece async for piece in job.text()]) == (await job.result()).text == ANSWER
        assert (await anext((await client.job(job.id)).stream(after=1))).seq == 2
        assert (await job.status(), await client.cancel(job.id)) == ("finished", False)
        many = await client.submit_many([Request(prompt="a", group="g")] * 3)
        assert {done async for done in client.as_completed(many)} == set(many)
        assert await client.jobs(group="g") == [job, *many]
        assert [worker.model for worker in await client.workers()] == [MODEL]
        assert (await client.cancel_group("g"), await client.delete_group("g")) == (0, 4)
        with pytest.raises(JobNotFound):
            await job.result()


@only_real_redis
async def test_many_streams_share_a_few_connections(endpoint, fleet, redis):
    worker = fleet.start(writes="abc", gated=True)

    async def read(job):
        return "".join([piece async for piece in job.text()])

    async with AsyncClient(endpoint, model=MODEL) as client:
        texts = asyncio.gather(*map(read, await client.submit_many([Request(prompt="a")] * 300)))
        await asyncio.to_thread(eventually, lambda: len(redis.pubsub_channels("genq:0:events:*")) == 300)
        assert len(redis.client_list()) <= 5 + 5 + 1
        worker.gate.open()
        assert await texts == ["abc"] * 300


async def test_a_cancelled_call_gives_nobody_else_its_reply(endpoint):
    async with AsyncClient(endpoint, model=MODEL) as client:
        queued, cancelled = await client.submit("a"), await client.submit("b")
        await cancelled.cancel()
        for turns in range(30):
            abandoned = asyncio.create_task(cancelled.status())
            for _ in range(turns):
                await asyncio.sleep(0)
            abandoned.cancel()
            assert await queued.status() == "queued"


def test_threads_share_a_client_and_closing_it_wakes_them(client, fleet):
    fleet.start(writes="abc")
    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(lambda n: client.submit(str(n)).result().text, range(24))) == {"abc"}
        waiting = threads.submit(client.submit("a", model="unserved").result)
        eventually(waiting.running)
        client.close()
        with pytest.raises(RedisUnavailable, match="closed"):
            waiting.result()


def test_a_client_works_in_a_forked_child(redis_url):
    with Client(redis_url, model=MODEL) as client:
        job = client.submit("a")
        child = multiprocessing.get_context("fork").Process(target=job.cancel)
        child.start()
        child.join()
        assert (child.exitcode, job.status()) == (0, "cancelled")


@only_real_redis
def test_one_id_in_two_databases_is_two_streams(client, fleet, redis_url):
    fleet.start(writes="abc")
    with Client(Endpoint.from_url(redis_url + "?db=1"), model=MODEL) as other, ThreadPoolExecutor() as threads:
        waiting = threads.submit(list, other.submit("a", job_id="same").stream())
        client.submit("a", job_id="same").result()
        other.cancel("same")
        assert [event.finish_reason for event in waiting.result()] == ["cancelled"]
