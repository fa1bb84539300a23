"""A worker's metrics agree with what its jobs' results say."""

from genq import Request
from genq_engine import Update
from genq_protocol.store import layout
from genq_worker.observe.meter import Meter
from tests.support.engines import greedy, load, random_ids
from tests.support.fleet import MODEL, eventually, wait_for_text


def test_tokens_cache_hits_and_outcomes_add_up_to_the_results(client, fleet, watch):
    worker = fleet.start()
    metrics = watch(worker)
    results = [client.submit(random_ids(100), sampling=greedy(tokens)).result() for tokens in (5, 9, 0)]
    client.submit([10**6])
    eventually(lambda: metrics.value("genq_worker_jobs_total", outcome="failed") == 1)

    assert metrics.value("genq_worker_jobs_total", model=MODEL, outcome="length") == 3
    assert metrics.value("genq_worker_output_tokens_total") == 14
    assert metrics.value("genq_worker_prompt_tokens_total") == 300
    cached = sum(result.usage.cached_tokens for result in results)
    assert metrics.value("genq_worker_cached_prompt_tokens_total") == cached > 0
    assert metrics.value("genq_worker_first_token_seconds_count") == 2
    assert metrics.value("genq_worker_running_jobs") == metrics.value("genq_worker_kv_cache_use_ratio") == 0
    assert [value for value in vars(worker.service.meter).values() if type(value) is dict] == [{}, {}]


def test_the_first_token_is_timed_from_submission_and_each_later_one_is_a_gap(client, fleet, watch, redis):
    job = client.submit("a")
    redis.hincrby(layout.KEYS["job"] + job.id, "genq_submitted", -200_000)
    worker = fleet.start(writes="abcd", gated=True)
    metrics = watch(worker)
    for text in ("a", "ab", "abc"):
        worker.gate.allow(1)
        wait_for_text(job, text)
    assert [metrics.value("genq_worker_first_token_seconds_bucket", le=le) for le in ("120.0", "300.0")] == [0, 1]
    assert metrics.value("genq_worker_token_gap_seconds_count") == 2
    assert metrics.value("genq_worker_running_jobs") == 1
    assert metrics.value("genq_worker_kv_cache_use_ratio") > 0


def test_each_job_has_its_own_gaps_and_tokens_that_come_together_share_one(tiny, monkeypatch):
    meter = Meter(load(tiny))
    for now, job_ids in [(1, "abc"), (1.5, "aab"), (3.5, "abc")]:
        with monkeypatch.context() as patch:
            patch.setattr("time.monotonic", lambda now=now: now)
            meter.note_updates([Update("prefilling", prefilled=1), *(Update(job_id, [7]) for job_id in job_ids)])
    gaps = meter.token_gaps
    assert {bound: count for bound, count in zip(gaps.bounds, gaps.counts, strict=False) if count} == {
        0.25: 2,
        0.5: 1,
        2.5: 3,
    }
    assert (gaps.total, meter.output_tokens) == (0.5 + 0.5 + 2 + 2 + 2.5, 9)


def test_a_job_that_makes_way_for_an_urgent_one_is_a_preemption(client, fleet, watch, tiny):
    worker = fleet.start(load(tiny, max_jobs=1), writes="abc", gated=True)
    low = client.submit("a", priority="low")
    worker.gate.wait_until_held()
    client.submit("b", priority="high")
    eventually(lambda: worker.engine.stats().jobs == 2)
    worker.gate.open()
    low.result()
    assert watch(worker).value("genq_worker_preemptions_total") == 1


def test_drafted_and_accepted_tokens_are_counted(client, fleet, watch, tiny):
    worker = fleet.start(load(tiny, speculation=True))
    client.submit([5, 6, 7] * 20, sampling=greedy(60)).result()
    stats, metrics = worker.engine.stats(), watch(worker)
    assert metrics.value("genq_worker_drafted_tokens_total") == stats.drafted_tokens > 0
    assert metrics.value("genq_worker_accepted_draft_tokens_total") == stats.accepted_tokens <= stats.drafted_tokens


def test_a_job_that_was_handed_back_is_resumed_with_no_second_first_token(client, fleet, watch):
    first = fleet.start(writes="abc", gated=True)
    job = client.submit("a")
    first.gate.allow(1)
    wait_for_text(job, "a")
    first.hand_back()
    metrics = watch(fleet.start(writes="abc"))
    assert job.result().text == "abc"
    names = ["resumptions_total", "recoveries_total", "first_token_seconds_count"]
    assert [metrics.value(f"genq_worker_{name}") for name in names] == [1, 0, 0]


def test_a_silent_workers_jobs_are_recoveries(client, fleet, watch, abandon):
    jobs = client.submit_many([Request(prompt="a")] * 2)
    abandon(2)
    metrics = watch(fleet.start(writes="abc", lease=0.5))
    assert [job.result().attempts for job in jobs] == [2, 2]
    assert metrics.value("genq_worker_recoveries_total") == 2
