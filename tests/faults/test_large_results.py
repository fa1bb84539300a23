"""A large result reaches Redis apart from the worker's reports, and whatever happens meanwhile loses nothing."""

import asyncio
import base64
import json
import threading

import pytest

from genq import Client, Sampling
from genq_protocol.store import Endpoint, Store
from tests.support.engines import PATIENCE, generate, load, random_ids
from tests.support.fleet import MODEL, Fleet, eventually

PROMPT = random_ids(900)  # Its scores come to over a megabyte.
SCORED = Sampling(max_tokens=3, seed=1, ignore_eos=True, logprobs=1, prompt_logprobs=20)


class Pause:
    """Holds each upload before its command is sent, or after it is answered."""

    def __init__(self, monkeypatch, after=False):
        self.reached, self.over = threading.Event(), threading.Event()
        run_command = Store.run_command

        async def held(store, *command):
            reply = await run_command(store, *command) if after else None
            self.reached.set()
            while not self.over.is_set():
                await asyncio.sleep(0.005)
            return reply if after else await run_command(store, *command)

        monkeypatch.setattr(Store, "run_command", held)


def assert_whole(job, redis, tiny):
    result = job.result(PATIENCE)
    assert [entry.id for entry in result.prompt_logprobs] == PROMPT
    assert (result.token_ids, result.attempts) == (generate(load(tiny), PROMPT, SCORED).token_ids, 1)
    ((_, outcome),) = redis.xrange(f"rq:results:{job.id}")
    assert json.loads(base64.b64decode(outcome[b"return_value"])) == result.model_dump(mode="json")
    assert redis.ttl(f"rq:results:{job.id}") == pytest.approx(redis.ttl(f"rq:job:{job.id}"), abs=2)
    assert redis.keys("genq:upload:*") == []


def test_other_jobs_go_on_while_it_is_sent(client, fleet, redis, tiny, monkeypatch):
    pause, job = Pause(monkeypatch), client.submit(PROMPT, sampling=SCORED, result_ttl=600)
    fleet.start()
    assert pause.reached.wait(PATIENCE)
    assert client.submit("a", sampling=Sampling(max_tokens=2)).result(PATIENCE).token_ids
    assert job.status() == "running"
    pause.over.set()
    assert_whole(job, redis, tiny)


@pytest.mark.parametrize("endpoint", ["redis-server"], indirect=True)
@pytest.mark.parametrize("trouble", ["the worker stops", "Redis loses it"])
def test_a_job_whose_upload_comes_to_nothing_is_finished_again(client, fleet, redis, tiny, monkeypatch, trouble):
    pause, job = Pause(monkeypatch, after=True), client.submit(PROMPT, sampling=SCORED)
    worker = fleet.start()
    assert pause.reached.wait(PATIENCE)
    if trouble == "the worker stops":
        worker.close()
        fleet.start()
    else:
        redis.delete(*redis.keys("genq:upload:*"))
    pause.over.set()
    assert_whole(job, redis, tiny)


@pytest.mark.parametrize("endpoint", ["redis-server"], indirect=True)
def test_a_job_that_is_cancelled_meanwhile_leaves_no_result(client, fleet, redis, monkeypatch):
    pause, job = Pause(monkeypatch), client.submit(PROMPT, sampling=SCORED)
    worker = fleet.start()
    assert pause.reached.wait(PATIENCE)
    assert job.cancel()
    assert job.result(PATIENCE).finish_reason == "cancelled"
    pause.over.set()
    worker.close()
    assert redis.keys("genq:upload:*") + redis.keys("rq:results:*") == []


def test_a_full_redis_still_lets_the_job_end(start_server, tiny, monkeypatch):
    server, pause = start_server(), Pause(monkeypatch)
    with Client(server.url, model=MODEL) as client, Fleet(Endpoint.from_url(server.url), tiny) as fleet:
        job = client.submit(PROMPT, sampling=SCORED)
        fleet.start()
        assert pause.reached.wait(PATIENCE)
        with server.full():
            pause.over.set()
            eventually(lambda: job.status() == "finished")
        assert_whole(job, server.redis, tiny)
