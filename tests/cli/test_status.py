"""`genq status`, for the fleet and for a job."""

import json
import re
import signal

from tests.support.commands import genq
from tests.support.engines import load
from tests.support.fleet import MODEL, eventually, wait_for_text


def test_the_fleet_shows_its_queues_and_what_its_workers_are_doing(fleet, client):
    worker = fleet.start(writes="abc", gated=True, lease=1)
    running = client.submit("x" * 200)
    client.submit("Hi", model="idle", priority="low")
    worker.gate.allow(2)
    wait_for_text(running, "ab")
    eventually(lambda: all(each.tokens_per_second and each.cache_use for each in client.workers()))

    (seen,) = genq("status", "--json").objects
    (info,) = seen["workers"]
    assert (seen["queued"], seen["running"], info["name"]) == (1, 1, worker.name)
    assert seen["oldest_wait"] > 0 and seen["tokens_per_second"] == info["tokens_per_second"] > 0
    totals, _, _, idle, busy, _, _, row = genq("status").out.splitlines()
    assert totals.startswith("Workers: 1  Running: 1  Queued: 1")
    assert (idle.split()[:4], busy.split()[:4]) == (["idle", "low", "1", "0"], [MODEL, "normal", "0", "1"])
    assert re.fullmatch(rf"{worker.name} +tiny +cpu +1/64 +\d+\.\d +5%", row)
    (only,) = genq("status", "--json", "--model=idle").objects
    assert (only["queued"], only["running"], only["workers"]) == (1, 0, [])


def test_a_job_shows_how_far_it_has_got(fleet, client, tiny):
    def status(*fields):
        (seen,) = genq("status", job.id, "--json").objects
        return [seen[field] for field in ("status", *fields)]

    job = client.submit([1] * 40, priority="high")
    assert status("model", "priority", "worker") == ["queued", MODEL, "high", None]
    worker = fleet.start(load(tiny, chunk_size=32), writes="abc", gated=True)
    worker.gate.allow(1)
    next(event for event in job.stream() if event.type == "prefill")
    assert status("worker", "prompt_tokens", "prompt_tokens_read") == ["running", worker.name, 40, 32]
    worker.gate.open()
    watched = genq("status", job.id, "--watch", "--interval=0.05", "--json")
    assert (watched.status, watched.objects[-1]["status"]) == (0, "finished")
    assert status("prompt_tokens_read", "completion_tokens", "finish_reason") == ["finished", 40, 4, "stop"]
    failed = client.submit([9999])
    assert re.search(r"status +failed\n(.*\n)*error +invalid_token_id: ", genq("status", failed.id, "--watch").out)


def test_a_job_whose_worker_died_is_queued_and_has_no_worker(fleet, client, redis):
    worker = fleet.start(writes="abc", gated=True, lease=600)
    job = client.submit("Hi")
    worker.gate.allow(2)
    wait_for_text(job, "ab")
    redis.zadd("genq:leases", {job.id: 1})
    (seen,) = genq("status", job.id, "--json").objects
    assert (seen["status"], seen["worker"], seen["attempts"], seen["completion_tokens"]) == ("queued", None, 1, 2)
    worker.gate.open()


def test_a_watch_sits_out_an_outage_and_ends_on_ctrl_c(spawn, start_server):
    server = start_server()
    watch = spawn("status", "--watch", "--json", "--interval=0.05", "--redis-url", server.url)
    assert json.loads(watch.stdout.readline())["queued"] == 0
    with server.down():
        assert b"Trying again" in watch.stderr.readline()
    server.redis.rpush("rq:queue:genq:m:low", "a")
    server.redis.sadd("rq:queues", "rq:queue:genq:m:low")
    assert any(json.loads(line)["queued"] == 1 for line in watch.stdout)
    watch.send_signal(signal.SIGINT)
    assert (watch.communicate()[1], watch.returncode) == (b"", 130)
