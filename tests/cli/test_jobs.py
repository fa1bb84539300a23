"""Reading and cancelling jobs, and the status that each way of ending gives."""

import pytest

from tests.support.commands import genq
from tests.support.engines import load, user
from tests.support.fleet import wait_for_text

READERS = ["stream", "result"]


def test_only_the_answer_goes_to_standard_output(fleet, chat_models):
    writes = '<think>Hm.</think>Look.<tool_call>{"name": "now", "arguments": {}}</tool_call>'
    fleet.start(load(chat_models("qwen3")), writes=writes)
    tools = '[{"type": "function", "function": {"name": "now"}}]'
    streamed = genq("submit", "Hi", "--stream", "--id=a", "--tools", tools)
    assert "genq: Job a\n" in streamed.err
    for status, out, err in [streamed, genq("stream", "a"), genq("result", "a")]:
        assert (status, out) == (0, "Look.\n")
        assert "Hm." in err and "genq: The model calls now with {}\n" in err


def test_json_has_the_logs_events_and_the_clients_result(fleet, client):
    fleet.start(writes="né\x1b")
    streamed = genq("submit", "Hi", "--stream", "--json", "--id=a")
    job = client.job("a")
    events = [{"id": "a"} | event.model_dump(mode="json", exclude_none=True) for event in job.stream()]
    assert streamed.objects == genq("stream", "a", "--json").objects == events
    assert genq("stream", "a", "--json", "--after=1").objects == events[1:]
    assert genq("stream", "a", "--after", len(events))[:2] == (0, "")
    assert genq("result", "a", "--json").objects == [{"id": "a"} | job.result().model_dump(mode="json")]
    assert genq("result", "a").out == "né\x1b\n"


def test_a_failed_job_gives_status_1_and_its_code(fleet, client):
    fleet.start()
    job = client.submit([9999])
    for reader in READERS:
        status, out, err = genq(reader, job.id)
        assert (status, out, "failed with invalid_token_id" in err) == (1, "", True)
    ran = genq("result", job.id, "--json")
    assert (ran.status, ran.objects[0]["error"]["code"]) == (1, "invalid_token_id")


def test_giving_up_gives_6_and_leaves_the_job_and_a_cancelled_one_gives_4_with_its_text(fleet, client):
    worker = fleet.start(writes="abc", gated=True)
    job = client.submit(messages=user("Hi"))
    worker.gate.allow(2)
    wait_for_text(job, "ab")
    assert genq("stream", job.id, "--idle-timeout=0.05")[:2] == (6, "ab\n")
    assert genq("result", job.id, "--timeout=0")[:2] == (6, "")
    assert job.status() == "running"
    assert genq("cancel", job.id)[:2] == (0, "")
    assert [genq(reader, job.id)[:2] for reader in READERS] == [(4, "ab\n")] * 2


def test_a_job_that_runs_out_of_time_gives_5(endpoint):
    assert genq("submit", "Hi", "--id=a", "--stream", "--queue-timeout=0.001")[:2] == (5, "")
    assert genq("result", "a")[:2] == (5, "")


@pytest.mark.parametrize("command", [*READERS, "cancel", "status"])
def test_an_unknown_job_gives_3_and_an_absent_redis_7(endpoint, tmp_path, command):
    for job_id, url, expected in [("a", [], 3), ("\udcff", [], 3), ("a", [f"--redis-url=unix://{tmp_path}/none"], 7)]:
        status, out, err = genq(command, job_id, *url)
        assert (status, out, len(err.splitlines())) == (expected, "", 1)


def test_cancel_goes_on_past_an_unknown_id(client):
    ended, first, last = (client.submit("Hi", job_id=name) for name in ("ended", "first", "last"))
    ended.cancel()
    ran = genq("cancel", "first", "typo", "ended", "last", "first", "--json")
    assert ran.objects == [{"cancelled": ["first", "last"], "already_ended": ["ended"], "not_found": ["typo"]}]
    assert (ran.status, first.status(), last.status()) == (3, "cancelled", "cancelled")


def test_cancel_takes_a_group_only_when_it_is_spelt_out(client, monkeypatch):
    jobs = [client.submit("Hi", group=group) for group in ("g", "g", "other")]
    monkeypatch.setenv("GENQ_GROUP", "other")
    wrong = [[], [jobs[2].id, "--group=g"], ["--group="], ["--group=typo"]]
    assert [genq("cancel", *arguments).status for arguments in wrong] == [2, 2, 2, 3]
    assert genq("cancel", "--group=g") == (0, "", "genq: Cancelled 2; 0 had already ended.\n")
    assert [job.status() for job in jobs] == ["cancelled", "cancelled", "queued"]
