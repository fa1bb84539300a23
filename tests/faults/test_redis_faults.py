"""A real Redis that restarts, stalls, loses replies or writes, fills up, or is set up in other ways."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import trustme

from genq import Client, JobFailed, JobNotFound, RedisUnavailable, Request, Sampling
from genq_protocol.store import Endpoint
from genq_worker.runtime import stepper
from tests.support.engines import PATIENCE, generate, load
from tests.support.fleet import MODEL, Fleet, eventually, wait_for_text
from tests.support.servers import LossyProxy, free_port

LONG = Sampling(max_tokens=600, ignore_eos=True, seed=1)
DURABLE = ("--appendonly", "yes", "--appendfsync", "always")


@pytest.fixture
def connect(tiny, start_server):
    """A client and a fleet for a URL. They close before the servers do."""
    with ExitStack() as stack:
        yield lambda url: (
            stack.enter_context(Client(url, model=MODEL)),
            stack.enter_context(Fleet(Endpoint.from_url(url), tiny)),
        )


@pytest.mark.parametrize("fault", ["down", "frozen", "full"])
def test_an_outage_longer_than_the_lease_pauses_the_worker_and_costs_nothing(start_server, connect, tiny, fault):
    server = start_server(*DURABLE)
    client, fleet = connect(server.url)
    worker, job = fleet.start(gated=True, lease=1), client.submit("Hi", sampling=LONG)
    worker.gate.allow(9)
    text = next(pieces := job.text(idle_timeout=PATIENCE))
    fleet.start(lease=1)  # It would take the job, given the chance.
    with getattr(server, fault)():
        worker.gate.open()
        eventually(lambda: worker.gate.steps_begun >= stepper.MOST_UNREPORTED_STEPS)
        time.sleep(1.5)
        assert worker.gate.steps_begun <= stepper.MOST_UNREPORTED_STEPS + 10
    assert text + "".join(pieces) == generate(load(tiny), "Hi", LONG).text
    assert [event.worker for event in job.stream() if event.type == "started"] == [worker.name]


def test_a_worker_that_starts_during_an_outage_waits_for_redis(start_server, connect):
    server = start_server()
    client, fleet = connect(server.url)
    with ThreadPoolExecutor() as threads, server.down():
        starting = threads.submit(fleet.start, writes="abc")
        time.sleep(0.5)
    assert client.submit("a").result(PATIENCE).worker == starting.result().name


def test_a_full_redis_refuses_new_jobs_whole_and_still_lets_room_be_made(start_server, connect):
    server = start_server()
    client, _ = connect(server.url)
    server.redis.config_set("maxmemory", server.redis.info("memory")["used_memory"] + 2**20)
    with pytest.raises(RedisUnavailable, match=r"out of memory.*of the 5000 jobs were queued") as refusal:
        client.submit_many([Request(prompt="a", group="all")] * 5000)
    with server.full():
        with pytest.raises(RedisUnavailable, match="maxmemory"):
            client.submit("a")
        assert [job.id for job in client.jobs("all")] == refusal.value.job_ids
        assert client.cancel(refusal.value.job_ids[0])
        assert client.delete_group("all") == len(refusal.value.job_ids)
    assert server.redis.keys() == [b"rq:queues"]


def test_a_backlog_cannot_fill_redis_so_far_that_it_never_drains(start_server, connect):
    server = start_server()
    client, fleet = connect(server.url)
    fleet.start(writes="abc")
    server.redis.set("rq:suspended", 1)
    server.redis.config_set("maxmemory", server.redis.info("memory")["used_memory"] + 2**23)
    with pytest.raises(RedisUnavailable, match="out of memory"):
        while True:
            client.submit("a", sampling=Sampling(stop=[os.urandom(500).hex() for _ in range(16)]), result_ttl=0.01)
    server.redis.delete("rq:suspended")
    eventually(lambda: not any(queue.queued + queue.running for queue in client.queues()))


def test_on_a_full_redis_jobs_can_be_cancelled_and_handed_back(start_server, connect):
    server = start_server()
    client, fleet = connect(server.url)
    worker, jobs = fleet.start(writes="abc", gated=True), client.submit_many([Request(prompt="a")] * 2)
    eventually(lambda: worker.engine.stats().jobs == 2)
    with server.full():
        assert jobs[0].cancel() and jobs[0].result(PATIENCE).finish_reason == "cancelled"
        worker.hand_back()
        assert jobs[1].status() == "queued"
    fleet.start(writes="abc")
    assert jobs[1].result(PATIENCE).attempts == 1


def test_a_submit_waits_out_a_restart_and_one_whose_reply_is_lost_makes_one_job(start_server, connect):
    server = start_server(*DURABLE)
    with LossyProxy(server) as proxy, Client(proxy.url, model=MODEL) as client:
        proxy.lose(b'"check_only":false')
        assert (client.submit("a").status(), proxy.lost, client.queues()[0].queued) == ("queued", 1, 1)
    client, _ = connect(server.url)
    client.workers()
    with ThreadPoolExecutor() as threads, server.down():
        submitting = threads.submit(client.submit, "b")
        time.sleep(0.3)
    assert (client.job(submitting.result().id).status(), client.queues()[0].queued) == ("queued", 2)


@pytest.mark.parametrize(
    ("call_has", "reply_has"),
    [(b"offers", b"the-job"), (rb"\"started", b""), (rb"\"content", b""), (rb"\"end", b"")],
)
def test_a_workers_lost_reply_repeats_nothing_and_spends_no_attempt(start_server, connect, tiny, call_has, reply_has):
    server = start_server()
    client, _ = connect(server.url)
    with LossyProxy(server) as proxy, Fleet(Endpoint.from_url(proxy.url), tiny) as fleet:
        proxy.lose(call_has, reply_has)
        fleet.start(writes="abc")
        job = client.submit("a", job_id="the-job")
        events = list(job.stream(idle_timeout=PATIENCE))
    assert (proxy.lost, job.result().text, job.result().attempts) == (1, "abc", 1)
    assert [event.seq for event in events] == list(range(1, len(events) + 1))
    assert server.redis.xlen("rq:results:the-job") == 1


@pytest.mark.parametrize("ended", [False, True])
def test_lost_writes_are_an_error_for_whoever_read_them_and_the_job_still_ends_whole(start_server, connect, ended):
    server = start_server()
    client, fleet = connect(server.url)
    worker, job = fleet.start(writes="abcdef", gated=True, lease=1), client.submit("a")
    worker.gate.allow(2)
    wait_for_text(job, "ab")
    roll_back = server.mark()
    worker.gate.allow(5 if ended else 2)
    reader = job.stream(idle_timeout=PATIENCE)
    seen = next(event for event in reader if event.type == "content" and set(event.text) & set("def"))
    if ended:
        job.result(PATIENCE)
    roll_back()
    with pytest.raises(JobFailed, match="no longer holds"):
        next(job.stream(after=seen.seq + ended))
    worker.gate.open()
    assert (job.result(PATIENCE).text, job.result().attempts) == ("abcdef", 1)
    if not ended:
        with pytest.raises(JobFailed) as failure:
            list(reader)
        assert failure.value.code == "log_lost"


def test_a_job_that_redis_lost_is_an_error_for_its_readers_and_is_dropped_by_its_worker(start_server, connect):
    server = start_server()
    client, fleet = connect(server.url)
    worker, job = fleet.start(writes="abc", gated=True), client.submit("a")
    next(reader := job.stream(idle_timeout=PATIENCE))
    with server.down():
        pass
    for wait in (lambda: list(reader), lambda: job.result(PATIENCE)):
        with pytest.raises(JobNotFound, match="Redis lost it"):
            wait()
    eventually(lambda: not worker.engine.busy)
    worker.gate.open()
    assert client.submit("b").result(PATIENCE).text == "abc"


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        (["--maxmemory-policy", "allkeys-lru"], "maxmemory-policy noeviction"),
        (["--maxmemory-policy", "volatile-ttl"], "maxmemory-policy noeviction"),
        (["--cluster-enabled", "yes", "--bind", "127.0.0.1", "--port", "FREE", "--cluster-port", "FREE"], "enabled no"),
    ],
)
def test_a_worker_refuses_a_redis_that_could_drop_jobs(start_server, tiny, options, fix):
    server = start_server(*(str(free_port()) if option == "FREE" else option for option in options))
    with pytest.raises(RedisUnavailable, match=fix), Fleet(Endpoint.from_url(server.url), tiny) as fleet:
        fleet.start()


def test_a_redis_that_begins_to_evict_takes_no_more_jobs(start_server, connect):
    server = start_server()
    client, _ = connect(server.url)
    server.redis.config_set("maxmemory", 2**30, "maxmemory-policy", "allkeys-lru")
    with pytest.raises(RedisUnavailable, match="maxmemory-policy to noeviction"):
        client.submit("a")


def test_a_replica_is_named_as_the_cause(start_server, connect, tiny):
    server = start_server()
    client, _ = connect(server.url)
    job = client.submit("a")
    start_server("--bind", "127.0.0.1", "--port", str(port := free_port()), "--repl-diskless-sync-delay", "99")
    server.redis.replicaof("127.0.0.1", port)
    with pytest.raises(TimeoutError, match="Use its primary"):
        job.result(0.1)
    with pytest.raises(RedisUnavailable, match="Use its primary"), Fleet(Endpoint.from_url(server.url), tiny) as fleet:
        fleet.start()


def test_a_misspelt_url_option_is_named_and_its_value_is_not(tmp_path):
    with pytest.raises(ValueError, match="pasword") as refusal:
        Client(f"unix://{tmp_path}/nothing?pasword=s3cret")
    assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize(
    "rules", ["+@all -@dangerous +info ~genq:* ~rq:* &genq:* &rq:*", "+@all -info ~* resetchannels"]
)
def test_an_acl_user_works_and_a_wrong_password_is_never_shown(start_server, connect, capfd, rules):
    server = start_server()
    server.redis.execute_command("ACL", "SETUSER", "ann", "on", ">s3cret/pw", *rules.split())
    server.redis.config_set("requirepass", "another")
    url = server.url.replace("://", "://ann:s3cret%2Fpw@")
    client, fleet = connect(url)
    with fleet.start(writes="abc"):
        job = client.submit("a", group="some")
        assert ("".join(job.text()), client.delete_group("some"), len(client.workers())) == ("abc", 1, 1)
        server.redis.execute_command("ACL", "SETUSER", "ann", "resetpass")
        server.redis.client_kill_filter(user="ann")
        with pytest.raises(RedisUnavailable, match="invalid username-password") as refusal:
            client.submit("a")
        log = eventually(lambda seen=[]: seen.append(capfd.readouterr().err) or ("unavailable" in seen[-1] and seen))
    assert "s3cret" not in "".join([*log, str(refusal.getrepr(style="native").reprcrash), repr(Endpoint.from_url(url))])


def test_a_server_that_quotes_the_password_back_does_not_get_it_into_an_error(start_server):
    server = start_server("--rename-command", "AUTH", "")
    with Client(server.url.replace("://", "://:s3cret@")) as client, pytest.raises(RedisUnavailable) as refusal:
        client.workers()
    assert "AUTH" in str(refusal.value) and "s3cret" not in str(refusal.value) and not refusal.value.__cause__


def test_tls_with_a_password(start_server, connect, tmp_path):
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(ca := str(tmp_path / "ca.pem"))
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := str(tmp_path / "server.pem"))
    files = ["--tls-cert-file", pem, "--tls-key-file", pem, "--tls-auth-clients", "no"]
    start_server("--bind", "127.0.0.1", "--tls-port", str(port), "--requirepass", "pw", *files)
    client, fleet = connect(f"rediss://:pw@127.0.0.1:{port}/1?ssl_ca_certs={ca}")
    fleet.start(writes="abc")
    assert "".join(client.submit("a").text()) == "abc"
    with Client(f"rediss://:pw@127.0.0.1:{port}") as untrusting, pytest.raises(RedisUnavailable, match="certificate"):
        untrusting.workers()
