"""Real worker processes that are killed, frozen, drained, or given a job that harms them."""

import signal
import time

import pytest

from genq import Client, JobFailed, Request, Sampling
from genq_protocol.store import Endpoint
from tests.support.engines import PATIENCE, generate, load
from tests.support.fleet import MODEL, claim_and_die, eventually
from tests.support.processes import Processes, send

LONG = Sampling(max_tokens=400, ignore_eos=True, seed=1, dry_multiplier=0.8)


@pytest.fixture
def server(start_server):
    return start_server()


@pytest.fixture
def client(server):
    with Client(server.url, model=MODEL) as client:
        yield client


@pytest.fixture
def workers(server, tiny):
    with Processes(server.url, tiny, step_seconds=0.002) as workers:
        yield workers


@pytest.fixture(scope="module")
def undisturbed(tiny):
    return generate(load(tiny), "Hi", LONG).text


def starts(job):
    return [event.worker for event in job.stream(idle_timeout=PATIENCE) if event.type == "started"]


def test_a_frozen_worker_is_replaced_and_writes_nothing_when_it_wakes(client, workers, undisturbed):
    first, job = workers.start(), client.submit("Hi", sampling=LONG)
    next(job.text(idle_timeout=PATIENCE))
    send(first, signal.SIGSTOP)
    second, text = workers.start(), ""
    for event in job.stream(idle_timeout=PATIENCE):
        text += event.text if event.type == "content" else ""
        if event.type == "started" and event.worker == second.name:
            send(first, signal.SIGCONT)
    assert (text, starts(job), job.result().attempts) == (undisturbed, [first.name, second.name], 2)
    second.kill()
    assert client.submit("Hi", sampling=Sampling(max_tokens=1)).result(PATIENCE).worker == first.name


def test_a_job_comes_back_when_its_worker_dies_just_after_the_claim(client, server, workers):
    job = client.submit("Hi", sampling=Sampling(max_tokens=1))
    claim_and_die(Endpoint.from_url(server.url), lease_ms=1000)
    assert job.status() == "running"
    workers.start()
    assert job.result(PATIENCE).attempts == 2
    assert eventually(lambda: server.immortal_keys() == [])


def test_sigterm_claims_no_more_and_lets_a_job_finish(client, workers, undisturbed):
    worker, job = workers.start(grace=PATIENCE), client.submit("Hi", sampling=LONG)
    next(job.text(idle_timeout=PATIENCE))
    worker.terminate()
    eventually(lambda: all(info.draining for info in client.workers()))
    late = client.submit("Hi")
    worker.join(PATIENCE)
    assert (worker.exitcode, job.result(0).text, late.status(), client.workers()) == (0, undisturbed, "queued", [])


def test_a_second_signal_hands_jobs_back_at_the_front_in_order(client, server, workers):
    worker = workers.start(grace=3600)
    jobs = client.submit_many([Request(prompt="Hi", sampling=Sampling(ignore_eos=True, max_tokens=1000))] * 3)
    for job in jobs:
        next(job.text(idle_timeout=PATIENCE))
    worker.terminate()
    eventually(lambda: client.workers()[0].draining)
    jobs.append(client.submit("Hi"))
    worker.terminate()
    worker.join(PATIENCE)
    assert worker.exitcode == 0
    assert server.redis.lrange(f"rq:queue:genq:{MODEL}:normal", 0, -1) == [job.id.encode() for job in jobs]


def test_a_rolling_restart_under_load_fails_no_job_and_spends_no_attempt(client, workers, undisturbed):
    fleet = [workers.start(grace=0, lease=4) for _ in range(2)]
    jobs = []
    for _ in range(4):
        fleet.append(workers.start(grace=0, lease=4))
        eventually(lambda: len(client.workers()) == 3)
        jobs += client.submit_many([Request(prompt="Hi", sampling=LONG)] * 6)
        next(jobs[-1].text(idle_timeout=PATIENCE))
        fleet[0].terminate()
        fleet.pop(0).join(PATIENCE)
    assert {(job.result(PATIENCE).text, job.result().attempts) for job in jobs} == {(undisturbed, 1)}
    assert any(len(starts(job)) > 1 for job in jobs)


@pytest.mark.parametrize("harm", ["kills", "hangs"])
def test_a_job_that_harms_its_workers_fails_and_those_beside_it_finish(client, server, workers, undisturbed, harm):
    sampling = Sampling(max_tokens=50, ignore_eos=True)
    before = client.submit_many([Request(prompt="Hi", sampling=LONG)] * 3)
    poison = client.submit("Hi", sampling=sampling, job_id=harm)
    others = before + client.submit_many([Request(prompt="Hi", sampling=LONG)] * 3)

    def supervise():
        if not workers.alive:
            workers.start(lease=0.5, step_timeout=1)
        time.sleep(0.05)
        return all(job.status() in ("finished", "failed") for job in [poison, *others])

    eventually(supervise)
    with pytest.raises(JobFailed, match="running it alone") as failure:
        poison.result()
    assert failure.value.code == "worker_lost"
    assert {job.result().text for job in others} == {undisturbed}
    assert [worker.exitcode for worker in workers.started] == [-signal.SIGKILL if harm == "kills" else 1] * 4 + [None]
    assert server.immortal_keys() == []


def test_a_suspect_that_lands_on_a_hung_worker_is_not_blamed(client, server, workers):
    hung = workers.start(step_timeout=PATIENCE)
    next(client.submit("Hi", sampling=LONG, job_id="hangs").text(idle_timeout=PATIENCE))
    time.sleep(0.2)
    server.redis.set("rq:suspended", 1)
    suspect = client.submit("Hi", sampling=Sampling(max_tokens=1))
    server.redis.hset(f"rq:job:{suspect.id}", "genq_suspicion", 3)
    server.redis.delete("rq:suspended")
    eventually(lambda: suspect.status() == "running")
    time.sleep(0.3)
    hung.kill()
    workers.start(model="bystander")
    eventually(lambda: server.redis.llen(f"rq:queue:genq:{MODEL}:normal") == 2)
    assert [server.redis.hget(f"rq:job:{job_id}", "genq_suspicion") for job_id in (suspect.id, "hangs")] == [b"3", b"1"]


def test_a_hang_that_holds_the_gil_still_ends_the_process(client, workers):
    worker = workers.start(step_timeout=0.5)
    client.submit("Hi", sampling=LONG, job_id="hogs")
    worker.join(PATIENCE)
    assert worker.exitcode == 1
