"""Who takes which job, and what happens when a worker leaves."""

import json
import pickle
import threading
import zlib
from collections import Counter

import pytest

from genq import JobFailed, Request, Sampling
from genq_protocol.priorities import LOW_PRIORITY_INTERVAL
from genq_protocol.store import layout
from tests.support.engines import PATIENCE, job_id_in, load, random_ids
from tests.support.fleet import MODEL, eventually, wait_for_text
from tests.support.models import save_tiny


def running(client):
    return sum(queue.running for queue in client.queues())


def recording_starts(engine):
    add, order = engine.add, []
    engine.add = lambda job, arrival: (order.append(job_id_in(job.id)), add(job, arrival))
    return engine, order


def test_a_worker_runs_many_jobs_in_one_step_and_takes_no_more_than_it_can(client, fleet, tiny):
    worker = fleet.start(load(tiny, max_jobs=5), writes="abc", gated=True)
    jobs = client.submit_many([Request(prompt="a")] * 8)
    eventually(lambda: worker.engine.stats().jobs == 5)
    worker.gate.allow(2)
    for job in jobs[:5]:
        wait_for_text(job, "a")
    assert [job.status() for job in jobs] == ["running"] * 5 + ["queued"] * 3
    worker.gate.open()
    assert {job.result().text for job in jobs} == {"abc"}


@pytest.mark.parametrize("limit", [{"chunk_size": 64}, {"kv_cache_tokens": 320}], ids=str)
def test_a_prompt_that_cannot_start_yet_is_left_for_a_new_worker(client, fleet, tiny, limit):
    first = fleet.start(load(tiny, **limit), writes="abc", gated=True)
    client.submit(random_ids(200, 1))
    first.gate.wait_until_held()
    left = client.submit(random_ids(200, 2))
    second = fleet.start(writes="abc")
    assert left.result().worker == second.name


def test_two_workers_share_a_burst_and_neither_runs_another_models_job(client, fleet):
    workers = [fleet.start(writes="ours", gated=True) for _ in range(2)]
    stranger = fleet.start(writes="theirs", model="other")
    jobs = client.submit_many([Request(prompt="a")] * 10)
    eventually(lambda: running(client) == 10)
    for worker in workers:
        worker.gate.open()
    assert Counter(job.result().worker for job in jobs).keys() == {worker.name for worker in workers}
    assert client.submit("a", model="other").result().worker == stranger.name
    assert sorted(worker.model for worker in client.workers()) == ["other", MODEL, MODEL]


def test_urgent_jobs_go_first_and_the_others_keep_a_share(client, fleet, tiny):
    priorities = ["low", "normal", *["high"] * 3 * LOW_PRIORITY_INTERVAL]
    jobs = client.submit_many(Request(prompt="a", priority=priority) for priority in priorities)
    engine, order = recording_starts(load(tiny, max_jobs=1))
    fleet.start(engine, writes="")
    list(client.as_completed(jobs))
    low, normal, high = (order.index(job.id) for job in jobs[:3])
    assert high == 0 and LOW_PRIORITY_INTERVAL - 1 <= low < normal < 3 * LOW_PRIORITY_INTERVAL


@pytest.mark.parametrize("slots", [1, 4])
def test_a_flood_of_normal_jobs_does_not_starve_a_low_one(client, fleet, tiny, slots):
    low = client.submit("a", priority="low")
    flood = client.submit_many([Request(prompt="a")] * 3 * LOW_PRIORITY_INTERVAL)
    engine, order = recording_starts(load(tiny, max_jobs=slots))
    fleet.start(engine, writes="abc")
    list(client.as_completed([low, *flood]))
    assert order.index(low.id) < 2 * LOW_PRIORITY_INTERVAL


def test_a_step_longer_than_the_lease_loses_no_job(client, fleet, redis):
    slow = fleet.start(writes="abc", gated=True, lease=1)
    job = client.submit("a")
    slow.gate.wait_until_held()
    fleet.start(writes="abc", lease=1)
    first_lease = redis.zscore("genq:leases", job.id)
    eventually(lambda: redis.zscore("genq:leases", job.id) > first_lease + 2500)
    slow.gate.open()
    assert (job.result().worker, job.result().attempts) == (slow.name, 1)


def test_a_silent_workers_job_goes_on_elsewhere_and_its_late_writes_are_refused(client, fleet):
    first = fleet.start(writes="ozone", gated=True, lease=1)
    job = client.submit("a", sampling=Sampling(stop="ozzy"))
    first.gate.wait_until_held()
    next(job.stream())
    first.disconnect()
    first.gate.allow(3)
    second = fleet.start(writes="othere", gated=True, lease=1)
    second.gate.allow(2)
    wait_for_text(job, "ot")
    first.reconnect()
    eventually(lambda: not first.engine.busy)
    second.gate.open()
    result = job.result()
    assert ("".join(job.text()), result.attempts, result.worker) == ("othere", 2, second.name)


def test_a_job_that_keeps_losing_its_worker_fails(client, fleet):
    first = fleet.start(gated=True, lease=0.5)
    job = client.submit("a")
    first.gate.wait_until_held()
    first.disconnect()
    fleet.start(model="bystander", lease=0.5, attempts=1)
    with pytest.raises(JobFailed) as failure:
        job.result()
    assert failure.value.code == "worker_lost"
    first.reconnect()


def test_a_stopped_worker_hands_back_its_jobs_and_the_seeded_text_goes_on(client, fleet):
    first = fleet.start(gated=True)
    job = client.submit("a", sampling=Sampling(max_tokens=300, ignore_eos=True))
    first.gate.allow(20)
    next(job.text())
    first.hand_back()
    behind = client.submit("b", sampling=Sampling(max_tokens=1))
    assert (job.status(), client.workers()) == ("queued", [])
    fleet.start()
    result = job.result()
    assert result.token_ids == client.submit("a", sampling=result.sampling).result().token_ids
    assert ([event.type for event in job.stream()].count("started"), result.attempts) == (2, 1)
    assert behind.result().finish_reason == "length"


@pytest.mark.parametrize("new_weights_held_it_first", [False, True])
def test_other_weights_never_continue_a_text(client, fleet, tmp_path, new_weights_held_it_first):
    new_weights, job = save_tiny(tmp_path, seed=5), client.submit("a")
    if new_weights_held_it_first:
        first = fleet.start(load(new_weights), writes="🎉", gated=True)
        next(job.stream())
        first.hand_back()
    old = fleet.start(writes="old", gated=True)
    old.gate.allow(1)
    wait_for_text(job, "o")
    old.hand_back()
    fleet.start(load(new_weights), writes="new")
    with pytest.raises(JobFailed) as failure:
        job.result()
    assert failure.value.code == "model_changed"
    assert job.retry().result().text == "new"


def test_a_newer_formats_job_is_left_on_the_queue(client, fleet, redis):
    for newer in client.submit_many([Request(prompt="a")] * 70):
        redis.hset(f"rq:job:{newer.id}", "genq_format", layout.FORMAT + 1)
    fleet.start(writes="abc")
    assert (client.submit("b").result().text, newer.status()) == ("abc", "queued")


@pytest.mark.parametrize(
    "data",
    [
        pickle.dumps(("os.getcwd", None, (), {})),
        b'["os.getcwd", null, [], {}]',
        b'["genq.generate", null, [], 7]',
        b"{",
    ],
)
def test_junk_on_the_queue_fails_alone(client, fleet, redis, data):
    junk = client.submit("a")
    redis.hset(f"rq:job:{junk.id}", "data", zlib.compress(data))
    redis.lpush(f"rq:queue:genq:{MODEL}:normal", "no such job", b"\xff", "no-hash")
    redis.set("rq:job:no-hash", 1)
    fleet.start(writes="abc")
    assert client.submit("b").result().text == "abc"
    with pytest.raises(JobFailed) as failure:
        junk.result()
    assert failure.value.code == "invalid_request"


@pytest.mark.parametrize("entry", ["secret {", '{"type": "unheard of", "text": "secret"}', '{"token_ids": 5}'])
def test_a_damaged_log_fails_its_job_alone_and_can_still_be_cancelled(client, fleet, redis, entry):
    damaged, cancelled = client.submit("a"), client.submit("a")
    for job in damaged, cancelled:
        redis.rpush(f"genq:log:{job.id}", entry)
    assert cancelled.cancel()
    fleet.start(writes="abc")
    assert client.submit("b").result().text == "abc"
    with pytest.raises(JobFailed, match="cannot read") as failure:
        damaged.result()
    assert damaged.status() == "failed" and "secret" not in str(failure.value)
    assert damaged.retry().result().text == "abc"


def test_logs_are_json_with_ids_and_hold_no_text(client, capfd, fleet):
    with fleet.start(writes="secret answer") as worker:
        jobs = [client.submit("secret prompt"), client.submit(messages=[{"role": "judge", "content": "secret"}])]
        list(client.as_completed(jobs))
    output = capfd.readouterr().err
    records = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    assert "secret" not in output
    assert {record["worker"] for record in records} == {worker.name}
    outcomes = {record["job_id"]: record["outcome"] for record in records if record["event"] == "job_left"}
    assert outcomes == {jobs[0].id: "stop", jobs[1].id: "failed"}


@pytest.mark.parametrize(
    "field", ["size", "submitted", "queued", "base", "crashes", "suspicion", "ran", "ttl", "format"]
)
def test_a_damaged_number_in_a_record_does_not_jam_the_queue(client, fleet, redis, field):
    job = client.submit("a")
    redis.hset(f"rq:job:{job.id}", f"genq_{field}", "junk")
    fleet.start(writes="abc")
    assert job.result().text == "abc"


def test_a_huge_prompt_that_is_being_read_holds_up_no_other_job(client, fleet, tiny):
    engine, released = load(tiny), threading.Event()
    prepare = engine.prepare
    engine.prepare = lambda job_id, *rest: (
        (job_id_in(job_id) != "huge" or released.wait(PATIENCE)) and prepare(job_id, *rest)
    )
    huge, small = client.submit("a" * 10**6, job_id="huge"), client.submit("a")
    fleet.start(engine, writes="abc")
    try:
        assert small.result(PATIENCE).text == "abc"
    finally:
        released.set()
    with pytest.raises(JobFailed, match="too long"):
        huge.result()


def test_a_suspect_runs_alone_until_it_has_passed_and_then_the_others_go_on(client, fleet, redis):
    worker = fleet.start(writes="a" * 99, gated=True)
    bystander = client.submit("a")
    worker.gate.wait_until_held()
    redis.set("rq:suspended", 1)
    suspect = client.submit("a", priority="low")
    redis.hset(f"rq:job:{suspect.id}", mapping={"genq_suspicion": 2, "genq_crashes": 2})
    redis.delete("rq:suspended")
    eventually(lambda: suspect.status() == "running" and worker.service.active_jobs.get(suspect.id))
    worker.gate.allow(20)
    wait_for_text(suspect, "a" * 19)
    assert redis.hget(f"rq:job:{bystander.id}", "genq_role") == b"paused"
    assert [worker.service.active_jobs.get(job.id).completion_tokens for job in (suspect, bystander)] == [19, 1]
    worker.gate.allow(14)
    eventually(lambda: redis.hmget(f"rq:job:{suspect.id}", "genq_role", "genq_suspicion") == [None, None])
    eventually(lambda: redis.hget(f"rq:job:{bystander.id}", "genq_role") is None)  # The worker has had Redis's reply.
    worker.gate.allow(5)
    wait_for_text(bystander, "aa")
    worker.gate.open()
    assert [job.result().text for job in (bystander, suspect)] == ["a" * 99] * 2


def test_a_suspect_is_not_held_up_by_the_paused_prompt_of_a_more_urgent_job(client, fleet, redis, tiny):
    worker = fleet.start(load(tiny, chunk_size=16), writes="abc", gated=True)
    bystander = client.submit("a" * 200, priority="high")
    worker.gate.wait_until_held()
    redis.set("rq:suspended", 1)
    suspect = client.submit("a", priority="low")
    redis.hset(f"rq:job:{suspect.id}", mapping={"genq_suspicion": 2, "genq_crashes": 2})
    redis.delete("rq:suspended")
    eventually(lambda: worker.service.active_jobs.get(suspect.id))
    worker.gate.open()
    assert [job.result(PATIENCE).text for job in (suspect, bystander)] == ["abc"] * 2
