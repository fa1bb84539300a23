"""Our jobs and workers, seen through RQ's own classes."""

import re
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest
from redis import Redis
from rq import Callback, Queue, Retry, SimpleWorker, Worker
from rq.command import send_shutdown_command, send_stop_job_command
from rq.job import Job
from rq.serializers import JSONSerializer
from rq.suspension import resume, suspend

from genq import JobFailed, JobNotFound
from tests.support.engines import load
from tests.support.fleet import MODEL, eventually, wait_for_text

pytestmark = pytest.mark.parametrize("endpoint", ["redis-server"], indirect=True)

QUEUE = f"genq:{MODEL}:normal"


@pytest.fixture
def rq(redis_url):
    with Redis.from_url(redis_url) as connection:
        yield {"connection": connection, "serializer": JSONSerializer}


def test_rq_sees_the_worker_its_jobs_and_their_results(client, fleet, rq, redis_url):
    worker = fleet.start(writes="abc", gated=True)
    jobs = [client.submit("secret"), client.submit("b")]
    eventually(lambda: Queue(QUEUE, **rq).started_job_registry.count == 2)
    (seen,) = Worker.all(**rq)
    record = Job.fetch(jobs[0].id, **rq)
    assert (seen.name, record.worker_name, record.get_status()) == (worker.name, worker.name, "started")
    assert [execution.worker_name for execution in record.get_executions()] == [worker.name]
    assert "secret" not in record.description
    info = subprocess.run([sys.executable, "-m", "rq.cli", "info", "-u", redis_url], capture_output=True, text=True)
    assert worker.name in info.stdout and "2 executing" in info.stdout
    worker.gate.open()
    result = jobs[0].result()
    assert Job.fetch(jobs[0].id, **rq).return_value() == result.model_dump(mode="json")


def test_ended_jobs_leave_the_keys_and_fields_that_rqs_own_worker_does(client, fleet, rq):
    connection = rq["connection"]

    def layout():
        keys = {key.decode() for key in connection.keys("rq:*") if not re.match(rb"rq:(worker|clean)", key)}
        fields = {
            job_id: {name: value for name, value in connection.hgetall(f"rq:job:{job_id}").items() if value}
            for job_id in ("good", "bad")
        }
        return keys, {
            job_id: (record[b"status"], {name for name in record if not name.startswith((b"genq_", b"last_heart"))})
            for job_id, record in fields.items()
        }

    queue = Queue(QUEUE, **rq)
    queue.enqueue("math.sqrt", 4, job_id="good", result_ttl=99, failure_ttl=99)
    queue.enqueue("math.sqrt", -4, job_id="bad", result_ttl=99, failure_ttl=99)
    stock = SimpleWorker([queue], **rq)
    stock.subscribe = lambda: None  # Its command thread can take a minute to stop.
    stock.work(burst=True)
    theirs = layout()
    connection.flushall()
    with fleet.start(writes="abc"):
        list(client.as_completed([client.submit("a", job_id="good"), client.submit([999], job_id="bad")]))
    connection.hdel("rq:job:bad", "ttl")  # Ours alone: it keeps a job that RQ queues again from expiring.
    assert layout() == theirs
    assert "invalid_token_id" in Job.fetch("bad", **rq).latest_result().exc_string


def test_a_plain_rq_queue_can_enqueue_and_suspension_holds(client, fleet, rq):
    suspend(rq["connection"])
    fleet.start(writes="abc")
    job = client.job(Queue(QUEUE, **rq).enqueue("genq.generate", kwargs={"prompt": "Hi"}).id)
    with pytest.raises(TimeoutError):
        job.result(timeout=0.5)
    resume(rq["connection"])
    assert job.result().text == "abc"


@pytest.mark.parametrize("tool", ["cancel", "stop"])
def test_readers_learn_that_rq_ended_a_job(client, fleet, rq, tool):
    worker = fleet.start(writes="abc", gated=True)
    job = client.submit("a")
    worker.gate.wait_until_held()
    if tool == "cancel":
        Job.fetch(job.id, **rq).cancel()
    else:
        eventually(lambda: rq["connection"].pubsub_channels("rq:pubsub:*"))
        send_stop_job_command(job_id=job.id, **rq)
    assert job.result().finish_reason == "cancelled"
    eventually(lambda: not worker.engine.busy)


def test_a_queued_job_that_rq_cancels_ends_and_expires_although_nobody_reads_it(client, fleet, rq):
    suspend(rq["connection"])
    job, other = client.submit("a"), client.submit("a")
    Job.fetch(job.id, **rq).cancel()
    other.cancel()
    fleet.start(lease=0.4)
    eventually(lambda: rq["connection"].ttl(f"rq:job:{job.id}") > 0)
    assert job.result().finish_reason == "cancelled"


def test_rq_requeue_runs_a_failed_job_afresh(client, fleet, rq, redis_url, tiny):
    job = client.submit("a" * 100)
    with fleet.start(load(tiny, max_context=50)), pytest.raises(JobFailed, match="too long"):
        job.result()
    command = ["requeue", "-u", redis_url, "--serializer", "json", "--queue", QUEUE, "--all"]
    subprocess.run([sys.executable, "-m", "rq.cli", *command], check=True, capture_output=True)
    assert job.status() == "queued" and rq["connection"].ttl(f"rq:job:{job.id}") == -1
    fleet.start(writes="abc")
    assert ("".join(job.text()), Job.fetch(job.id, **rq).return_value()["text"]) == ("abc", "abc")


def test_rqs_shutdown_command_drains_the_worker(client, fleet, rq):
    worker, job = fleet.start(writes="abc", gated=True, grace=60), client.submit("a")
    worker.gate.wait_until_held()
    eventually(lambda: rq["connection"].pubsub_channels("rq:pubsub:*"))
    send_shutdown_command(rq["connection"], worker.name)
    eventually(lambda: client.workers()[0].draining)
    worker.gate.open()
    assert job.result().text == "abc"
    eventually(lambda: Worker.all(**rq) == [])


def test_a_running_job_that_rq_deletes_is_dropped_and_leaves_nothing(client, fleet, rq):
    worker, job = fleet.start(writes="abc", gated=True, lease=0.4), client.submit("a")
    next(reader := job.stream())
    Job.fetch(job.id, **rq).delete()
    with pytest.raises(JobNotFound):
        list(reader)
    eventually(lambda: not worker.engine.busy)
    eventually(
        lambda: (
            [
                key
                for key in rq["connection"].keys("*")
                if not re.match(rb"genq:served|rq:(queues|workers|worker:[^:]*$)", key)
            ]
            == []
        )
    )


def test_callbacks_retries_and_other_functions_are_never_run(client, fleet, rq, tmp_path):
    queue, marker = Queue(QUEUE, **rq), tmp_path / "ran"
    extras = {"on_success": Callback("this.s"), "on_failure": Callback("this.s"), "retry": Retry(3), "result_ttl": 70}
    jobs = [
        queue.enqueue("genq.generate", kwargs={"prompt": "Hi"}, **extras),
        queue.enqueue("os.mkdir", str(marker), **extras),
        Queue(QUEUE, connection=rq["connection"]).enqueue("os.mkdir", str(marker)),  # A pickle.
        queue.enqueue("genq.generate", "Hi"),
    ]
    fleet.start(writes="abc")
    good, *junk = (client.job(job.id) for job in jobs)
    assert good.result().text == "abc" and 0 < rq["connection"].ttl(f"rq:job:{good.id}") <= 70
    for job, reason in zip(junk, ["another function", "JSON serializer", "positional"], strict=True):
        with pytest.raises(JobFailed, match=reason):
            job.result()
    assert not marker.exists() and "this" not in sys.modules


@pytest.mark.parametrize("meddle", [Job.save, Job.cancel])
def test_a_stale_rq_handle_cannot_undo_an_ending(client, fleet, rq, meddle):
    handle = Queue(QUEUE, **rq).enqueue("genq.generate", kwargs={"prompt": "Hi"})
    worker, job = fleet.start(writes="abc", gated=True), client.job(handle.id)
    worker.gate.wait_until_held()
    handle.save()
    worker.gate.open()
    result = job.result(60)
    meddle(handle)
    assert (job.status(), job.result(), result.attempts) == ("finished", result, 1)
    assert rq["connection"].ttl(f"rq:job:{job.id}") > 0 and Queue(QUEUE, **rq).finished_job_registry.count == 1


@pytest.mark.parametrize("before", ["finished and deleted", "running"])
def test_an_id_that_rq_uses_again_starts_afresh(client, fleet, rq, before):
    def enqueue(max_tokens):
        kwargs = {"prompt": "Hi", "sampling": {"max_tokens": max_tokens}}
        return Queue(QUEUE, **rq).enqueue("genq.generate", kwargs=kwargs, job_id="again")

    worker, first, job = fleet.start(writes="abcdef", gated=True), enqueue(2), client.job("again")
    worker.gate.allow(1)
    wait_for_text(job, "a")
    if before != "running":
        worker.gate.open()
        job.result()
        first.delete()
    enqueue(5)
    worker.gate.open()
    assert (job.result().text, "".join(job.text())) == ("abcde", "abcde")


def test_a_reader_is_not_spliced_into_a_new_job_under_the_same_id(client, fleet, rq):
    with fleet.start(writes="a", gated=True) as worker:
        job = client.submit("a", job_id="again")
        worker.gate.allow(1)
        next(reader := job.text())
        Job.fetch("again", **rq).delete()
    worker = fleet.start(writes="zzzz", gated=True)
    client.submit("b", job_id="again")
    for count in range(1, 5):
        worker.gate.allow(1)
        wait_for_text(job, "z" * count)
    with pytest.raises(JobFailed, match="no longer holds"):
        next(reader)


@pytest.mark.parametrize(
    ("prompt", "lifetimes", "expected"),
    [
        ("Hi", {"result_ttl": -1, "failure_ttl": 50}, -1),
        ("Hi", {"result_ttl": 700, "failure_ttl": 50}, 700),
        ([999], {"result_ttl": 700, "failure_ttl": 300}, 300),
        ([999], {"result_ttl": 700, "failure_ttl": -1}, -1),
        ([999], {"result_ttl": 0}, 86_400),
    ],
)
def test_rqs_lifetimes_mean_what_they_do_in_rq(client, fleet, rq, prompt, lifetimes, expected):
    queue = Queue(QUEUE, **rq)
    job = client.job(queue.enqueue("genq.generate", kwargs={"prompt": prompt}, **lifetimes).id)
    fleet.start(writes="abc")
    list(client.as_completed([job]))
    for prefix in ("rq:job:", "genq:log:", "rq:results:"):
        assert rq["connection"].ttl(prefix + job.id) == pytest.approx(expected, rel=0.1)
    assert queue.finished_job_registry.get_job_ids() + queue.failed_job_registry.get_job_ids() == [job.id]


@pytest.mark.parametrize(("prompt", "lifetime"), [("Hi", "result_ttl"), ([999], "failure_ttl")])
def test_a_lifetime_of_zero_keeps_nothing(fleet, rq, prompt, lifetime):
    job = Queue(QUEUE, **rq).enqueue("genq.generate", kwargs={"prompt": prompt}, **{lifetime: 0})
    fleet.start(writes="abc")
    eventually(lambda: rq["connection"].keys(f"*{job.id}*") == [])


def test_a_job_that_rq_requeues_outlives_its_failure_with_nobody_to_notice(client, fleet, rq):
    job = client.submit([999], result_ttl=600)
    with fleet.start():
        list(client.as_completed([job]))
    Queue(QUEUE, **rq).failed_job_registry.requeue(job.id)
    assert rq["connection"].ttl(f"rq:job:{job.id}") > 365 * 86_400


def test_a_worker_saves_a_job_that_was_requeued_with_a_stale_handle(client, fleet, rq):
    handle = Queue(QUEUE, **rq).enqueue("genq.generate", kwargs={"prompt": [999]})
    fleet.start(lease=0.4)
    list(client.as_completed([client.job(handle.id)]))
    suspend(rq["connection"])
    handle.requeue()
    eventually(lambda: rq["connection"].ttl(f"rq:job:{handle.id}") == -1)


@pytest.mark.parametrize("state", ["queued", "handed back", "kept for ever"])
def test_rqs_delete_leaves_no_answer_and_no_group_behind(client, fleet, rq, state):
    job = client.submit("a", group="some")
    if state == "kept for ever":
        rq["connection"].hdel(f"rq:job:{job.id}", "genq_ttl")
        rq["connection"].hset(f"rq:job:{job.id}", "result_ttl", -1)
        with fleet.start(writes="abc"):
            job.result()
    elif state == "handed back":
        worker = fleet.start(writes="abc", gated=True)
        worker.gate.allow(1)
        wait_for_text(job, "a")
        worker.hand_back()
    Job.fetch(job.id, **rq).delete()
    fleet.start(lease=0.4)
    eventually(lambda: rq["connection"].keys("genq:*") == [b"genq:served"])


def test_a_job_that_rq_scheduled_says_so_and_runs_when_it_is_due(client, fleet, rq):
    queue = Queue(QUEUE, **rq)
    soon, later, cancelled = (
        client.job(queue.enqueue_in(timedelta(hours=1), "genq.generate", kwargs={"prompt": "Hi"}).id) for _ in range(3)
    )
    assert (soon.status(), cancelled.cancel()) == ("scheduled", True)
    fleet.start(writes="abc", lease=0.4)
    rq["connection"].zadd(queue.scheduled_job_registry.key, {soon.id: 1})
    eventually(lambda: Job.fetch(soon.id, **rq).is_finished)
    assert (soon.result().text, later.status(), cancelled.status()) == ("abc", "scheduled", "cancelled")
    assert queue.scheduled_job_registry.get_job_ids() == [later.id]


def test_a_scheduled_job_that_is_due_counts_in_the_backlog_of_a_fleet_at_zero(client, rq):
    Queue(QUEUE, **rq).enqueue_in(timedelta(seconds=-5), "genq.generate", kwargs={"prompt": "Hi"})
    assert [queue.queued for queue in client.queues()] == [1]


def test_jobs_that_depend_on_ours_are_queued_when_all_of_those_finish(client, fleet, rq):
    good, bad = client.submit("a"), client.submit([999])
    queue, other = Queue(QUEUE, **rq), Queue("other", **rq)
    ours = client.job(queue.enqueue("genq.generate", kwargs={"prompt": "Hi"}, depends_on=good.id).id)
    theirs = other.enqueue("math.sqrt", 4, depends_on=[good.id, ours.id])
    never = other.enqueue("math.sqrt", 4, depends_on=[good.id, bad.id])
    assert ours.status() == "scheduled"
    fleet.start(writes="abc")
    assert ours.result(60).text == "abc"
    assert (other.job_ids, other.deferred_job_registry.get_job_ids()) == ([theirs.id], [never.id])


def test_an_ended_job_that_rq_schedules_runs_again(client, fleet, rq):
    queue, job = Queue(QUEUE, **rq), client.submit("a")
    job.cancel()
    queue.schedule_job(Job.fetch(job.id, **rq), datetime.now(UTC) + timedelta(hours=1))
    assert job.status() == "scheduled"
    rq["connection"].zadd(queue.scheduled_job_registry.key, {job.id: 1})
    fleet.start(writes="abc")
    assert job.result(60).text == "abc"
