"""A conversation's turns go to the worker that has its cache, and nothing else is held up or pinned."""

from collections import Counter

import pytest

from genq import Request
from genq_engine.interface import Room
from genq_protocol.store import records, scripts
from tests.support.engines import PATIENCE, load, user
from tests.support.fleet import eventually

SYSTEM = {"role": "system", "content": "Be brief. " * 100}
REPLY = {"role": "assistant", "content": "ok"}


def key(model="m", **fields):
    return records.job_fields("id", model, Request(**fields)).get("genq_affinity")


def test_the_key_is_shared_by_a_conversations_turns_and_by_nothing_else():
    first = [SYSTEM, *user("one")]
    assert key(messages=first) == key(messages=[*first, REPLY, *user("more")], priority="high")
    assert key(prompt="a" * 512) == key(prompt="a" * 512 + "b") and key(prompt=[1] * 128) == key(prompt=[1] * 300)
    others = [key(messages=[SYSTEM, *user("two")]), key(messages=first, cache_scope="s"), key("n", messages=first)]
    assert len({key(messages=first), key(prompt="a" * 512), key(prompt=[1] * 128), None, *others}) == 7
    assert key(prompt="short") is key(prompt=[1, 2]) is None


@pytest.fixture
def patient(monkeypatch):
    """Jobs wait for their cache for as long as a test lasts, so that no outcome depends on the clock."""
    source = scripts.source
    monkeypatch.setattr(scripts, "source", lambda *given: source(*given).replace("WAIT = 40", "WAIT = 10 ^ 9"))


def prompt(conversation, turn=0):
    return [conversation] * 128 + [7] * 16 * turn


def stop_claiming(worker):
    worker.engine.room = lambda _: Room(0, 0, 0)


def test_every_later_turn_finds_its_prefix_cached(patient, client, fleet):
    for _ in range(3):
        fleet.start(writes="ok")
    for turn in range(3):
        results = [job.result() for job in client.submit_many(Request(prompt=prompt(n, turn)) for n in range(9))]
        assert turn == 0 or min(result.usage.cached_tokens for result in results) >= 128
    assert len({result.worker for result in results}) > 1


def test_a_popular_prefix_is_shared_out(patient, client, fleet):
    workers = [fleet.start(writes="", gated=True)]
    workers[0].gate.allow(1)
    client.submit(prompt(1)).result()
    workers.append(fleet.start(writes="", gated=True))
    jobs = client.submit_many([Request(prompt=prompt(1, turn=1))] * 6)
    eventually(lambda: {job.status() for job in jobs} == {"running"})
    for worker in workers:
        worker.gate.open()
    assert Counter(job.result().worker for job in jobs).keys() == {worker.name for worker in workers}


@pytest.mark.parametrize("holder_is", ["full", "gone", "without affinity"])
def test_a_turn_does_not_wait_for_a_worker_that_cannot_take_it(patient, client, fleet, tiny, holder_is):
    holder = fleet.start(load(tiny, max_jobs=1), writes="", gated=True, affinity=holder_is != "without affinity")
    holder.gate.allow(1)
    client.submit(prompt(1)).result()
    if holder_is == "full":
        client.submit("a")
        holder.gate.wait_until_held()
    elif holder_is == "gone":
        holder.close()
    else:
        stop_claiming(holder)
    other = fleet.start(writes="")
    assert client.submit(prompt(1, turn=1)).result().worker == other.name


def unable_to_claim(fleet, client):
    """A worker that has served conversation 1 and has free slots, but takes nothing more."""
    holder = fleet.start(writes="")
    client.submit(prompt(1)).result()
    stop_claiming(holder)
    return holder


def test_jobs_behind_a_waiting_turn_go_ahead(patient, client, fleet):
    holder = unable_to_claim(fleet, client)
    fleet.start(writes="")
    waiting, behind = client.submit_many([Request(prompt=prompt(1, turn=1)), Request(prompt=prompt(2))])
    behind.result()
    assert waiting.status() == "queued"
    del holder.engine.room
    assert waiting.result().worker == holder.name


def test_a_job_that_only_begins_alike_does_not_wait(patient, client, fleet):
    unable_to_claim(fleet, client)
    other = fleet.start(writes="")
    assert client.submit(prompt(1)).result(PATIENCE).worker == other.name


def test_the_wait_ends(client, fleet):
    unable_to_claim(fleet, client)
    other = fleet.start(writes="")
    assert client.submit(prompt(1, turn=1)).result().worker == other.name
