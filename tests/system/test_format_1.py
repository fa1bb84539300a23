"""What the first release stored still opens whole, and what it left unfinished is finished with the right text."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
from rq.job import Job as RqJob
from rq.serializers import JSONSerializer

from genq import Client, JobFailed, Request
from genq_protocol.store import Endpoint
from tests.support.commands import genq
from tests.support.engines import PATIENCE, load
from tests.support.fleet import MODEL, Fleet
from tests.support.pinned_model import save_pinned
from tests.support.snapshots import restore

DATA = Path(__file__).parents[1] / "data" / "format_1"
SNAPSHOT = (DATA / "redis.json").read_text(encoding="utf-8")
KEYS = json.loads(SNAPSHOT)["keys"]
ENDED = json.loads((DATA / "ended.json").read_text(encoding="utf-8"))
UNDISTURBED = json.loads((DATA / "undisturbed.json").read_text(encoding="utf-8"))
INTERRUPTED = [job_id for job_id in UNDISTURBED if job_id.startswith("half-")]
WAITING = ["queued", "queued-chat", "handed-back"]


@pytest.fixture(scope="module")
def pinned(tmp_path_factory):
    return save_pinned(tmp_path_factory.mktemp("pinned"))


@pytest.fixture
def output(tmp_path):
    return tmp_path.resolve() / "out.jsonl"


@pytest.fixture
def server(start_server, output):
    """A batch's group is named for the path of its output, so the snapshot's gets the name that it would have here."""
    (recorded_group,) = (key.removeprefix("genq:group:") for key in KEYS if key.startswith("genq:group:batch-"))
    token = (DATA / "batch_token.txt").read_bytes()
    group = f"batch-{hashlib.sha256(token + bytes(output)).hexdigest()[:16]}"
    server = start_server()
    restore(server.redis, json.loads(SNAPSHOT.replace(recorded_group, group)))
    return server


@pytest.fixture
def client(server):
    with Client(server.url, model=MODEL) as client:
        yield client


@pytest.fixture
def fleet(server, pinned):
    with Fleet(Endpoint.from_url(server.url), pinned) as fleet:
        yield fleet


def stored_log(job_id):
    return KEYS.get(f"genq:log:{job_id}", {"value": []})["value"]


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_holds(actual, recorded, where):
    """`actual` has all that was recorded. It may have further fields, and its floats may be rounded differently."""
    if isinstance(recorded, dict):
        for name, value in recorded.items():
            assert_holds(actual[name], value, f"{where}.{name}")
    elif isinstance(recorded, list):
        assert len(actual) == len(recorded), where
        for index, value in enumerate(recorded):
            assert_holds(actual[index], value, f"{where}[{index}]")
    elif isinstance(recorded, float):
        assert actual == pytest.approx(recorded, abs=1e-3), where
    else:
        assert actual == recorded, where


def outcome_of(job):
    try:
        return job.result(PATIENCE).model_dump(mode="json")
    except JobFailed as failure:
        return {"error": {"code": failure.code, "message": failure.message}}


def events_of(job):
    return [event.model_dump(mode="json") for event in job.stream(idle_timeout=PATIENCE)]


def test_the_model_has_the_fingerprint_that_the_release_stored(pinned):
    assert load(pinned).checkpoint.fingerprint == KEYS["rq:job:half-plain"]["value"]["genq_fingerprint"]


def test_ended_jobs_have_the_results_and_events_that_the_release_stored(client, server):
    for job_id, recorded in ENDED.items():
        job = client.job(job_id)
        assert job.status() == job_id.split("-")[0]
        assert_holds(outcome_of(job), recorded, job_id)
        assert_holds(events_of(job), stored_log(job_id), job_id)
    rq_job = RqJob.fetch("finished", connection=server.redis, serializer=JSONSerializer)
    assert rq_job.return_value()["text"] == ENDED["finished"]["text"]


def test_submitting_a_stored_job_again_gives_the_same_job(client):
    for job_id in ENDED | UNDISTURBED:
        *_, fields = KEYS[f"rq:job:{job_id}"]["value"]["data"]
        status = client.job(job_id).status()
        (job,) = client.submit_many([Request(**fields, job_id=job_id)])
        assert (job.id, job.status()) == (job_id, status)


def test_a_stored_group_can_be_listed_cancelled_and_deleted(client, server):
    assert [job.id for job in client.jobs("nightly")] == ["finished", "failed", "half-plain", "queued"]
    assert client.cancel_group("nightly") == 2
    cancelled = client.job("half-plain").result(PATIENCE)
    written = "".join(event.get("text", "") for event in stored_log("half-plain"))
    assert (cancelled.finish_reason, cancelled.text) == ("cancelled", written)
    assert client.delete_group("nightly") == 4
    for job_id in ["finished", "failed", "half-plain", "queued"]:
        assert server.redis.keys(f"*:{job_id}") == []


def test_a_worker_finishes_stored_jobs_with_the_text_of_an_undisturbed_run(client, fleet):
    assert {client.job(job_id).status() for job_id in WAITING} == {"queued"}
    fleet.start(lease=1)
    for job_id in INTERRUPTED + WAITING:
        job = client.job(job_id)
        attempts = 2 if job_id in INTERRUPTED else 1
        assert_holds(outcome_of(job), UNDISTURBED[job_id] | {"attempts": attempts}, job_id)
        events, stored = events_of(job), stored_log(job_id)
        assert_holds(events[: len(stored)], stored, job_id)
        assert [event["seq"] for event in events] == list(range(1, len(events) + 1))


def test_stored_jobs_that_were_cancelled_can_be_retried(client, fleet):
    fleet.start()
    for job_id in ["cancelled", "cancelled-in-queue"]:
        assert_holds(outcome_of(client.job(job_id).retry()), UNDISTURBED[job_id], job_id)


def answer_in(row):
    """The part of an output row that is the same in every run."""
    if response := row.get("response"):
        return row["custom_id"], row["id"], response["body"]["choices"]
    return row["custom_id"], row["id"], row.get("text"), row.get("finish_reason"), row.get("error")


def test_a_half_done_batch_is_finished_and_no_row_runs_twice(server, fleet, output):
    shutil.copy(DATA / "batch_out.jsonl", output)
    shutil.copy(DATA / "batch_token.txt", output.with_name(".out.jsonl.genq"))
    fleet.start(name="today")
    ran = genq("batch", DATA / "batch_in.jsonl", "-o", output, "--redis-url", server.url, "--model", MODEL)
    assert ran.status == 1, ran.err  # One row has a misspelt field.
    assert list(map(answer_in, rows_of(output))) == list(map(answer_in, rows_of(DATA / "batch_undisturbed.jsonl")))
    assert set((DATA / "batch_out.jsonl").read_text().splitlines()) < set(output.read_text().splitlines())
    workers = {row["custom_id"]: row["worker"] for row in rows_of(output) if "worker" in row}
    assert workers == {"written": "stopped", "uncollected": "stopped", "half": "today", "queued": "today"}
    assert server.redis.keys("*batch-*") == []
    assert list(output.parent.glob(".*")) == []
