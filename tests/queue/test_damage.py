"""A damaged key or field harms no other job, and is never taken for an outage."""

import pytest

from genq_protocol.store import layout
from tests.support.engines import PATIENCE
from tests.support.fleet import MODEL

QUEUE = layout.queue_name(MODEL, "normal")
KEYS = ["genq:log:hurt", "rq:results:hurt", "rq:executions:hurt", "genq:group:some", "genq:affinity", "genq:leases"]
KEYS += ["genq:deadlines", "genq:unexpiring", "rq:job:hurt:dependents", f"rq:finished:{QUEUE}", f"rq:wip:{QUEUE}"]
FIELDS = ["size", "submitted", "queued", "claimed", "ended", "crashes", "suspicion", "ran", "ttl", "patience"]
FIELDS += ["images", "final", "role", "affinity", "missed_trials", "needs_context", "needs_cache", "waits_until"]


def both_finish(client, fleet, capfd, damage):
    chat = [{"role": "user", "content": "a"}]  # A chat has an affinity key.
    hurt = client.submit(messages=chat, job_id="hurt", group="some")
    damage()
    worker, bystander = fleet.start(writes="abc", gated=True), client.submit("a")
    for job in hurt, bystander:
        next(job.stream(idle_timeout=PATIENCE))
    damage()
    worker.gate.open()
    assert [job.result(PATIENCE).text for job in (bystander, hurt)] == ["abc", "abc"]
    worker.close()
    assert "redis_unavailable" not in capfd.readouterr().err


@pytest.mark.parametrize("key", KEYS)
def test_a_key_of_the_wrong_type_is_moved_aside(client, fleet, redis, capfd, key):
    both_finish(client, fleet, capfd, lambda: redis.set(key, "junk"))
    assert redis.get(f"genq:damaged:{key}") == b"junk" and redis.ttl(f"genq:damaged:{key}") > 0


@pytest.mark.parametrize("junk", ["junk", "nan", "1e300", "-7", b"\xff"])
def test_junk_in_a_record_is_ignored(client, fleet, redis, capfd, junk):
    fields = {f"genq_{name}": junk for name in FIELDS} | {"result_ttl": junk, "failure_ttl": junk}
    both_finish(client, fleet, capfd, lambda: redis.hset("rq:job:hurt", mapping=fields))
