"""What a worker says of its own load."""

import json

from genq_protocol import WorkerInfo
from genq_worker.observe.meter import Rate
from tests.support.engines import load, random_ids
from tests.support.fleet import eventually


def test_a_worker_reports_its_speed_and_the_share_of_its_cache_that_jobs_hold(client, fleet, tiny):
    worker = fleet.start(load(tiny, kv_cache_tokens=1024), writes="abc", gated=True, lease=0.2)
    job = client.submit(random_ids(250))
    worker.gate.allow(2)
    assert eventually(lambda: (info := client.workers()) and info[0].tokens_per_second and info[0]).cache_use == 0.25
    worker.gate.open()
    job.result()
    eventually(lambda: [info.cache_use for info in client.workers()] == [0])


def test_a_rate_covers_the_last_three_seconds_and_falls_to_zero():
    rate = Rate()
    counts = [0, 30, 60, 90, 90, 90, 90, 96]
    assert [rate.update(second, count) for second, count in enumerate(counts)] == [0, 30, 30, 30, 20, 10, 0, 2]


def test_an_older_workers_record_still_reads():
    record = {"name": "a", "model": "m", "revision": None, "device": "cpu", "dtype": "float32"}
    record |= {"max_jobs": 1, "max_context": 2, "running": 0, "draining": False}
    info = WorkerInfo.model_validate_json(json.dumps(record))
    assert (info.tokens_per_second, info.cache_use) == (0, 0)
