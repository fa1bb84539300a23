"""What a newer worker writes is skipped or passed on, and damage is reported."""

import json
import zlib

import pytest

from genq import JobFailed, Sampling
from genq.cli import answers
from genq_protocol.events import parse_event
from tests.support import logs
from tests.support.fleet import eventually

NEWER = {"type": "citation", "text": "never shown", "token_ids": [9], "logprobs": "another shape"}


def test_unknown_events_are_skipped_in_a_stored_log_and_their_seq_counts(client, redis):
    job = client.submit("a")
    log = [NEWER, logs.started(), logs.content("a"), NEWER, NEWER, logs.content("b"), NEWER, logs.end()]
    logs.finish(redis, job.id, logs.entries(log))
    assert [event.seq for event in job.stream()] == [2, 3, 6, 8]
    assert [event.seq for event in job.stream(after=4)] == [6, 8]
    result = job.result()
    assert (result.text, result.token_ids, result.timings.queue) == ("ab", [1, 1], 0.002)


def test_a_live_reader_skips_unknown_events_and_junk_on_its_channel(client, redis):
    job = client.submit("a")
    log = logs.entries([logs.started(), NEWER, logs.content("a"), NEWER, logs.end()])
    stream = job.stream()
    logs.append(redis, job.id, log[:1])
    assert next(stream).seq == 1
    eventually(lambda: redis.pubsub_channels("genq:0:events:*"))
    logs.append(redis, job.id, log[1:3])
    assert next(stream).text == "a"
    redis.publish(f"genq:0:events:{job.id}", "junk")
    logs.finish(redis, job.id, log[3:])
    assert [event.seq for event in stream] == [5]


def test_an_unknown_finish_reason_is_passed_on(client, redis, capsys):
    job = client.submit("a")
    logs.finish(redis, job.id, logs.entries([logs.started(), logs.content("a"), logs.end(finish_reason="filtered")]))
    assert [*job.stream()][-1].finish_reason == job.result().finish_reason == "filtered"
    answers.print_result(job, as_json=False)
    printed = capsys.readouterr()
    assert printed.out == "a\n" and "filtered" in printed.err


def test_an_unknown_error_code_is_passed_on(client, redis):
    job = client.submit("a")
    logs.finish(redis, job.id, logs.entries([logs.end(error={"code": "quota", "message": "No more."})]), "failed")
    with pytest.raises(JobFailed, match="No more") as failure:
        job.result()
    assert failure.value.code == "quota"


def test_a_newer_clients_job_that_never_started_has_a_result(client, redis):
    job = client.submit("a")
    request = ["genq.generate", None, [], {"prompt": "a", "new_field": 1}]
    redis.hset(f"rq:job:{job.id}", "data", zlib.compress(json.dumps(request).encode()))
    job.cancel()
    assert job.result().finish_reason == "cancelled"


def test_a_setting_beyond_its_known_range_is_left_out_and_one_of_the_wrong_type_is_damage():
    (entry,) = logs.entries([logs.started(top_k=3, mirostat=3, logprobs=100)])
    assert parse_event(entry).sampling == Sampling(top_k=3)
    with pytest.raises(JobFailed, match="cannot read"):
        parse_event(logs.entries([logs.started(seed="a")])[0])


@pytest.mark.parametrize(
    "damaged",
    [
        b"\xff secret",
        b'{"seq": 3, "elapsed": 0, "text": "secret"}',
        b'{"seq": 3, "elapsed": 0, "type": 7}',
        b'{"seq": 3, "elapsed": 0, "type": "content"}',
        b'{"elapsed": 0, "type": "citation"}',
        json.dumps({"seq": 7, "elapsed": 0} | logs.content("secret")).encode(),
    ],
)
def test_a_damaged_entry_is_an_error_after_the_text_before_it(client, redis, damaged):
    job = client.submit("a")
    logs.finish(redis, job.id, logs.entries([logs.started(), logs.content("a"), damaged, logs.end()]))
    text = job.text()
    assert next(text) == "a"
    for read in job.result, lambda: next(text):
        with pytest.raises(JobFailed, match="The job's log") as failure:
            read()
        assert failure.value.code == "internal_error" and "secret" not in str(failure.value)


@pytest.mark.parametrize("damage", [("rpop",), ("delete",), ("set", "not a list")])
def test_an_ended_job_whose_log_has_lost_its_end_says_so(client, redis, damage):
    job = client.submit("a")
    logs.finish(redis, job.id, logs.entries([logs.started(), logs.content("a"), logs.end()]))
    command, *arguments = damage
    getattr(redis, command)(f"genq:log:{job.id}", *arguments)
    for read in job.result, lambda: list(job.stream()):
        with pytest.raises(JobFailed, match="no longer holds") as failure:
            read()
        assert failure.value.code == "log_lost"


@pytest.mark.parametrize("damaged", [b"\xff", "{}"])
def test_one_workers_damaged_record_hides_no_other_and_stops_no_submit(client, fleet, redis, damaged):
    worker = fleet.start()
    eventually(client.workers)
    redis.hset("rq:worker:damaged", "genq_info", damaged)
    redis.sadd("rq:workers", "rq:worker:damaged")
    assert [info.name for info in client.workers()] == [worker.name]
    assert client.submit("a", model="unserved").status() == "queued"
