"""A healthy worker keeps its jobs, whatever its connections, its jobs' sizes or Redis's clock do."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from redis import Redis
from rq.job import Job
from rq.serializers import JSONSerializer

from genq import Client, JobFailed, Sampling
from genq_protocol.store import Endpoint
from tests.support.engines import PATIENCE, generate, load, random_ids, user
from tests.support.fleet import MODEL, Fleet, claim_and_die, eventually
from tests.support.proxy import Proxy
from tests.support.servers import Pair

on_fakeredis = pytest.mark.parametrize("endpoint", ["fakeredis"], indirect=True)


@pytest.fixture
def step_clock(monkeypatch):
    """fakeredis tells the time by `time.time`, which a worker never reads."""
    real_time = time.time
    return lambda seconds: monkeypatch.setattr(time, "time", lambda: real_time() + seconds)


def wait_for_renewals(redis, job, milliseconds):
    first = eventually(lambda: redis.zscore("genq:leases", job.id))
    eventually(lambda: (redis.zscore("genq:leases", job.id) or 0) > first + milliseconds)


@on_fakeredis
def test_a_step_forward_in_the_clock_is_no_death(client, fleet, redis, step_clock):
    # The watcher beats far more often, so it is the first to see the new time.
    owner, job = fleet.start(writes="abc", gated=True, lease=2), client.submit("a")
    owner.gate.wait_until_held()
    fleet.start(model="watcher", lease=1)
    wait_for_renewals(redis, job, 1200)
    step_clock(10)
    wait_for_renewals(redis, job, 11_500)
    owner.gate.open()
    assert (job.result(PATIENCE).attempts, job.result().worker) == (1, owner.name)


@on_fakeredis
def test_a_step_back_in_the_clock_delays_no_takeover(client, fleet, redis, step_clock):
    dead, job = fleet.start(writes="abc", gated=True, lease=0.5), client.submit("a")
    dead.gate.wait_until_held()
    dead.disconnect()
    step_clock(-3600)
    other = fleet.start(writes="abc", lease=0.5)
    assert job.result(PATIENCE).worker == other.name
    eventually(lambda: [worker.name for worker in client.workers()] == [other.name])
    dead.reconnect()


def test_a_job_whose_only_worker_died_is_queued_and_not_running(client, endpoint):
    job = client.submit("a")
    claim_and_die(endpoint)
    eventually(lambda: job.status() == "queued")
    assert [(queue.queued, queue.running) for queue in client.queues()] == [(1, 0)]


def test_a_suspect_that_is_always_lost_before_its_trial_fails_in_the_end(client, endpoint, fleet, redis):
    job = client.submit("a")
    fleet.start(model="watcher", lease=0.2)
    for deaths in range(1, 6):
        claim_and_die(endpoint)
        eventually(lambda deaths=deaths: redis.hget(f"rq:job:{job.id}", "genq_crashes") == b"%d" % deaths)
    with pytest.raises(JobFailed) as failure:
        job.result(PATIENCE)
    assert failure.value.code == "worker_lost"


def test_half_open_connections_cost_a_live_worker_no_job(start_server, tiny):
    server = start_server()
    with (
        Proxy(server) as proxy,
        Client(server.url, model=MODEL) as client,
        Fleet(Endpoint.from_url(proxy.url), tiny) as behind_proxy,
        Fleet(Endpoint.from_url(server.url), tiny) as direct,
    ):
        owner, job = behind_proxy.start(writes="abc", gated=True, lease=2), client.submit("a")
        direct.start(model="watcher", lease=2)
        wait_for_renewals(server.redis, job, 2000)
        proxy.go_half_open()
        wait_for_renewals(server.redis, job, 2500)
        owner.gate.open()
        assert (job.result(PATIENCE).text, job.result().attempts) == ("abc", 1)


def test_a_request_that_takes_longer_than_a_lease_to_fetch_holds_up_no_other_job(start_server, tiny):
    server = start_server()
    with (
        Proxy(server) as proxy,
        Client(server.url, model=MODEL) as client,
        Fleet(Endpoint.from_url(proxy.url), tiny) as fleet,
    ):
        fleet.start(writes="abc", lease=1)
        proxy.rate = 200_000
        padding = {"unused": os.urandom(500_000).hex()}
        large = client.submit(messages=user("a"), chat_template_kwargs=padding)
        small = client.submit("a")
        assert [job.result(PATIENCE).text for job in (small, large)] == ["abc", "abc"]
        assert small.result().timings.queue < large.result().timings.queue
        assert (large.result().attempts, [event.type for event in large.stream()].count("started")) == (1, 1)


@pytest.mark.parametrize("endpoint", ["redis-server"], indirect=True)
def test_a_large_log_is_resumed_and_summed_up_without_keeping_its_scores_as_objects(
    client, fleet, tiny, redis_url, monkeypatch
):
    monkeypatch.setattr("genq_worker.jobs.reports.REPORT_BYTES", 1)
    prompt, sampling = random_ids(2000), Sampling(max_tokens=9, seed=1, logprobs=2, prompt_logprobs=20)
    first, job = fleet.start(gated=True), client.submit(prompt, sampling=sampling)
    first.gate.allow(6)
    next(event for event in job.stream(idle_timeout=PATIENCE) if event.type == "prefill" and event.done == 6 * 256)
    transcript = first.service.active_jobs.get(job.id).transcript
    assert [getattr(event, "logprobs", None) for event in transcript.events] == [None] * 7
    first.hand_back()
    fleet.start()
    result = job.result(PATIENCE)
    assert [entry.id for entry in result.prompt_logprobs] == prompt
    assert [entry.id for entry in result.logprobs] == result.token_ids
    assert result.token_ids == generate(load(tiny), prompt, sampling).token_ids
    with Redis.from_url(redis_url) as connection:
        assert Job.fetch(job.id, connection, JSONSerializer).return_value() == result.model_dump(mode="json")


def test_a_worker_that_finishes_loading_during_a_failover_waits_for_the_new_primary(redis_program, tiny):
    with (
        Pair(redis_program) as pair,
        Fleet(Endpoint.from_url(pair.url), tiny) as fleet,
        ThreadPoolExecutor() as threads,
    ):
        pair.swap_roles()
        starting = threads.submit(fleet.start, writes="abc", saw_primary=True)
        eventually(lambda: pair.proxy.accepted >= 2 or starting.done())
        pair.move_address()
        with Client(pair.url, model=MODEL) as client:
            assert client.submit("a").result(PATIENCE).worker == starting.result().name
