"""Cancels, time limits, retries and retention."""

import pytest

from genq import JobConflict, JobFailed, JobNotFound, Request, Sampling
from tests.support.engines import load, random_ids
from tests.support.fleet import MODEL, eventually, wait_for_text


def assert_all_blocks_free(worker):
    assert worker.engine.stats().cache_use == 0


def test_a_cancel_with_no_worker_takes_effect_at_once(client):
    job = client.submit("a")
    assert client.cancel(job.id) is True
    assert (job.status(), client.cancel(job.id)) == ("cancelled", False)
    assert [event.finish_reason for event in job.stream()] == ["cancelled"]
    assert [queue.queued for queue in client.queues()] == [0]


def test_a_cancel_on_a_worker_with_no_free_slot_takes_effect_at_once(client, fleet, tiny):
    worker = fleet.start(load(tiny, max_jobs=1), gated=True)
    running, waiting = client.submit("a"), client.submit("b")
    worker.gate.wait_until_held()
    assert waiting.cancel() and waiting.status() == "cancelled"
    assert running.cancel() and running.result().finish_reason == "cancelled"


@pytest.mark.parametrize("how", ["call", "plain SET"])
@pytest.mark.parametrize(("steps", "text"), [(0, ""), (2, ""), (3, ""), (7, " Ali")])
def test_a_cancel_in_prefill_or_decode_does_not_wait_for_the_step(client, fleet, redis, tiny, steps, text, how):
    worker = fleet.start(load(tiny, chunk_size=64), writes=" Alice: hello", gated=True)
    job = client.submit(random_ids(256), sampling=Sampling(stop="Alice:"))
    worker.gate.allow(steps)
    worker.gate.wait_until_held()
    assert client.cancel(job.id) if how == "call" else redis.set(f"genq:cancel:{job.id}", 1)
    result = job.result()
    assert (result.finish_reason, result.text, result.token_ids) == ("cancelled", text, list(text.encode()))
    assert_all_blocks_free(worker)
    assert not redis.exists(f"genq:cancel:{job.id}")
    events = list(job.stream())
    worker.gate.open()
    worker.close()
    assert worker.gate.steps_begun == steps + 1
    assert list(job.stream()) == events
    assert [event.type for event in events].count("end") == 1


def test_a_plain_set_cancels_a_queued_job_before_it_runs(client, fleet, redis):
    job = client.submit("a")
    redis.set(f"genq:cancel:{job.id}", 1)
    fleet.start(writes="abc")
    assert client.submit("b").result().text == "abc"
    assert (job.result().finish_reason, job.result().attempts) == ("cancelled", 0)


def test_a_stale_cancel_key_does_not_touch_a_new_job(client, fleet, redis):
    fleet.start(writes="abc")
    redis.set("genq:cancel:fresh", 1)
    assert client.submit("a", job_id="fresh").result().finish_reason == "stop"


def test_a_cancel_that_races_the_ending_tells_the_truth(client, fleet):
    worker = fleet.start(writes="", gated=True)
    for _ in range(20):
        job = client.submit("a")
        worker.gate.wait_until_held()
        worker.gate.allow(1)
        assert job.cancel() == (job.result().finish_reason == "cancelled")


def test_a_cancel_that_reaches_redis_first_beats_the_ending(client, fleet, redis):
    worker = fleet.start(writes="abc")
    take_updates = worker.engine.take_updates

    def cancel_as_it_ends():
        updates = take_updates()
        if any(update.ending == "stop" for update in updates):
            redis.set("genq:cancel:job", 1)
        return updates

    worker.engine.take_updates = cancel_as_it_ends
    result = client.submit("a", job_id="job").result()
    assert (result.finish_reason, result.text) == ("cancelled", "abc")


def test_a_preempted_job_can_be_cancelled(client, fleet, tiny):
    worker = fleet.start(load(tiny, max_jobs=1), writes="abcdef", gated=True)
    low = client.submit("a", priority="low")
    worker.gate.wait_until_held()
    high = client.submit("b", priority="high")
    next(high.stream())
    worker.gate.allow(2)
    wait_for_text(high, "a")
    assert worker.engine.stats().preemptions == 1
    low.cancel()
    assert (low.result().finish_reason, low.result().text) == ("cancelled", "a")
    worker.gate.open()
    assert high.result().text == "abcdef"


def test_the_time_limit_ends_a_job_with_its_text_so_far(client, fleet):
    worker = fleet.start(writes="abcdef", gated=True)
    worker.gate.allow(2)
    job = client.submit("a", timeout=1)
    result = job.result()
    assert (result.finish_reason, result.text, job.status()) == ("timeout", "ab", "cancelled")
    assert_all_blocks_free(worker)


def test_the_queue_timeout_stops_counting_once_a_job_starts(client, fleet):
    worker = fleet.start(writes="abc", gated=True)
    job = client.submit("a", queue_timeout=1)
    worker.gate.wait_until_held()
    assert client.submit("b", queue_timeout=1, model="unserved").result().finish_reason == "timeout"
    worker.close()
    fleet.start(writes="abc")
    assert job.result().text == "abc"


def test_a_retry_starts_a_fresh_log_whose_seq_goes_on(client, fleet, redis):
    worker = fleet.start(writes="abcdef", gated=True)
    job = client.submit("a")
    worker.gate.allow(2)
    wait_for_text(job, "ab")
    with pytest.raises(JobConflict, match="running"):
        job.retry()
    job.cancel()
    *_, old_end = job.stream()
    job.retry()
    assert redis.ttl(f"rq:job:{job.id}") == -1
    worker.gate.open()
    assert (job.result().text, job.result().attempts) == ("abcdef", 1)
    assert next(job.stream()).seq == old_end.seq + 1
    with pytest.raises(JobConflict, match="finished"):
        job.retry()


def test_a_failed_job_can_be_retried_on_a_worker_that_suits_it(client, fleet, tiny):
    with fleet.start(load(tiny, max_context=8)):
        job = client.submit("a long prompt")
        with pytest.raises(JobFailed):
            job.result()
    fleet.start(writes="abc")
    assert job.retry().result().text == "abc"


def test_deleting_a_running_job_ends_its_stream_and_frees_its_id(client, fleet, redis):
    worker = fleet.start(writes="abcdef", gated=True)
    job = client.submit("a", job_id="reused", group="g")
    stream = job.stream()
    next(stream)
    client.delete(job.id)
    with pytest.raises(JobNotFound):
        job.status()
    assert not redis.keys("*reused*") and set(redis.keys("genq:*")) <= {b"genq:served"}
    try:
        ending = [event.finish_reason for event in stream]
    except JobNotFound:  # A reader that had just subscribed checks the log first.
        ending = "not found"
    assert ending in (["cancelled"], "not found")
    again = client.submit("another", job_id="reused")
    worker.gate.open()
    assert (again.result().text, again.result().usage.prompt_tokens) == ("abcdef", 8)


def test_every_key_of_an_ended_job_expires_and_none_of_a_queued_one(client, fleet, redis):
    with fleet.start(writes="abc"):
        jobs = [client.submit(prompt, group="g") for prompt in ("finishes", [999])]
        jobs.append(client.submit("a", model="unserved", queue_timeout=0.01, group="g"))
        list(client.as_completed(jobs))
    lifetimes = {key: redis.ttl(key) for key in redis.keys("*") if key not in (b"rq:queues", b"genq:served")}
    assert all(86_000 < seconds <= 86_401 for seconds in lifetimes.values()), lifetimes
    waiting = client.submit("a", group="g")
    assert redis.ttl(f"rq:job:{waiting.id}") == redis.ttl("genq:group:g") == -1


def test_an_expired_job_is_gone_and_its_id_is_free(client, redis):
    client.submit("a", job_id="brief", group="g", result_ttl=0.05).cancel()
    eventually(lambda: redis.keys() == [b"rq:queues"])
    assert client.submit("b", job_id="brief").status() == "queued"
    assert client.jobs(group="g") == []


@pytest.mark.parametrize("endpoint", ["redis-server"], indirect=True)
def test_a_large_group_is_swept_from_its_queue_and_the_rest_keep_their_order(client, redis):
    jobs = client.submit_many(Request(prompt="a", group="most" if n % 7 else "few") for n in range(3500))
    assert client.cancel_group("most") == 3000
    assert redis.lrange(f"rq:queue:genq:{MODEL}:normal", 0, -1) == [job.id.encode() for job in jobs[::7]]
