"""A client that has only docs/protocol.md and plain Redis commands, against a real worker."""

import builtins
import json
import time

import pytest
from redis import Redis
from rq.job import Job
from rq.serializers import JSONSerializer

from genq_protocol.events import parse_event
from genq_protocol.store import DEFAULT_REDIS_URL, Endpoint
from tests.support.engines import generate, greedy, load
from tests.support.fleet import eventually
from tests.support.models import SMOL
from tests.system.test_docs import examples

ODD_NAME = "org/né 7b:v1,x"


@pytest.fixture
def endpoint(redis_url):
    return Endpoint.from_url(redis_url)


@pytest.fixture
def page(redis_url, fleet):
    """Runs the page's examples, and returns the functions that they define."""

    def import_neither_genq_nor_rq(name, *arguments):
        assert not name.startswith(("genq", "rq"))
        return __import__(name, *arguments)

    names = {"__builtins__": vars(builtins) | {"__import__": import_neither_genq_nor_rq}}
    with fleet.start(writes="Hello", model=SMOL):
        exec(examples("docs/protocol.md").replace(DEFAULT_REDIS_URL, redis_url), names)
    yield names
    names["server"].close()


def test_the_pages_examples_stream_read_and_cancel(capsys, page):
    first, second = capsys.readouterr().out.splitlines()
    assert first.startswith("Hello{'text': 'Hello', 'finish_reason': 'stop'") and first.endswith(" finished")
    assert second == "cancelled"


def test_such_a_job_is_like_any_other_to_workers_to_genq_and_to_rq(page, fleet, client, tiny, redis_url):
    job_id = page["submit"](ODD_NAME, {"prompt": "Hi", "sampling": greedy(9).model_dump(mode="json")}, "low")
    assert page["redis"]("HGET", f"rq:job:{job_id}", "genq_format") == "1"
    page["redis"]("HSET", f"rq:job:{job_id}", "genq_ttl", 60_000, "genq_size", 1)
    eventually(lambda: [(q.model, q.priority) for q in client.queues() if q.oldest_wait] == [(ODD_NAME, "low")])
    fleet.start(model=ODD_NAME)
    assert page["result"](job_id)["text"] == generate(load(tiny), "Hi", greedy(9)).text
    assert [parse_event(json.dumps(event)) for event in page["stream"](job_id)] == [*client.job(job_id).stream()]
    assert 0 < page["redis"]("TTL", f"genq:log:{job_id}") <= 60
    with Redis.from_url(redis_url) as connection:
        record = Job.fetch(job_id, connection, JSONSerializer)
        assert record.return_value()["finish_reason"] == "length"
        assert abs(record.created_at.timestamp() - time.time()) < 300


def test_a_plain_cancel_stops_a_running_job_and_a_wrong_request_fails_with_its_reason(page, fleet):
    worker = fleet.start(writes="abc", gated=True, model="m", lease=1)
    job_id = page["submit"]("m", {"prompt": "Hi"})
    worker.gate.allow(1)
    next(event for event in page["stream"](job_id) if event["type"] == "content")
    page["cancel"](job_id)
    result = page["result"](job_id)
    assert (result["text"], result["finish_reason"]) == ("a", "cancelled")
    worker.gate.open()
    with pytest.raises(RuntimeError, match=r"invalid_request.*promt"):
        page["result"](page["submit"]("m", {"promt": "Hi"}))
    with pytest.raises(LookupError):
        page["result"]("unknown")


def test_the_pages_sample_events_are_real_ones():
    assert [parse_event(line).type for line in examples("docs/protocol.md", "json").splitlines()] == ["content", "end"]
