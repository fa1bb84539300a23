"""The client with no worker: what is accepted, refused, listed and removed."""

import warnings

import pytest

from genq import Client, JobConflict, JobNotFound, NoWorkerWarning, RedisUnavailable, Request, Sampling
from tests.support.fleet import MODEL, eventually


def queued(client):
    return {(queue.model, queue.priority): queue.queued for queue in client.queues() if queue.queued}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"prompt": ""}, "prompt is empty"),
        ({"prompt": []}, "prompt is empty"),
        ({"prompt": [5, -1]}, r"prompt\.ids\.1"),
        ({"prompt": "\ud800"}, "prompt"),
        ({}, "prompt or messages"),
        ({"prompt": "a", "messages": [{"role": "user", "content": "a"}]}, "not both"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "content"),
        ({"prompt": "a", "priority": "urgent"}, "priority"),
        ({"prompt": "a", "job_id": "a:b"}, "job_id"),
        ({"prompt": "a", "job_id": "a\n"}, "job_id"),
        ({"prompt": "a", "timeout": 0}, "timeout"),
        ({"prompt": "a", "result_ttl": 1e30}, "result_ttl"),
        ({"prompt": "a", "sampling": {"max_tokens": -1}}, "max_tokens"),
        ({"prompt": "a", "sampling": {"stop": [""]}}, "stop"),
        ({"prompt": "a", "sampling": {"stop_token_ids": [-1]}}, "stop_token_ids"),
        ({"prompt": "a", "sampling": {"temprature": 1}}, "temprature"),
        ({"prompt": "a", "max_tokens": 1}, "max_tokens belongs in sampling"),
        ({"prompt": "a", "colour": 1}, "colour"),
        ({"prompt": [{"role": "user", "content": "a"}]}, "a chat goes in messages"),
        ({"prompt": Request(prompt="a")}, "submit_many"),
    ],
)
def test_a_wrong_field_is_refused_by_name_before_redis_is_touched(tmp_path, fields, named):
    with Client(f"unix://{tmp_path}/nothing", model=MODEL) as client, pytest.raises(ValueError, match=named):
        client.submit(**fields)


def test_the_url_and_model_come_from_the_environment(redis_url, monkeypatch):
    monkeypatch.setenv("GENQ_REDIS_URL", redis_url)
    with Client() as client, pytest.raises(ValueError, match="GENQ_MODEL"):
        client.submit("a")
    monkeypatch.setenv("GENQ_MODEL", "from-env")
    with Client() as client:
        client.submit("a")
        assert queued(client) == {("from-env", "normal"): 1}


def test_an_unreachable_redis_is_named_without_its_password(tmp_path):
    with Client(f"unix://user:hunter2@{tmp_path}/nothing", model=MODEL) as client:
        with pytest.raises(RedisUnavailable, match=f"Redis at {tmp_path}/nothing") as refusal:
            client.submit("a")
        assert "hunter2" not in str(refusal.value)
    for url in ["redis://user:hunter2/x@localhost", "redis://hunter2:1#x@localhost", "unix://:x/hunter2@/socket"]:
        with pytest.raises(ValueError, match="not valid") as refusal:
            Client(url)
        assert "hunter2" not in str(refusal.value)


def test_each_model_and_priority_has_its_own_queue(client):
    odd = "org/a,b: c\x1b[0m"
    job = client.submit("a")
    client.submit([1, 2], priority="high")
    client.submit(messages=[{"role": "user", "content": "a"}], model=odd, priority="low")
    assert job.status() == "queued"
    assert queued(client) == {(MODEL, "normal"): 1, (MODEL, "high"): 1, (odd, "low"): 1}


def test_an_unserved_model_warns_once_and_names_those_served(client, fleet):
    fleet.start()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", NoWorkerWarning)
        for model in [MODEL, "typo", "typo"]:
            client.submit("a", model=model, sampling=Sampling(max_tokens=1))
    (warning,) = [str(w.message) for w in caught if w.category is NoWorkerWarning]
    assert "'typo'" in warning and f"Workers serve '{MODEL}'" in warning


def test_submitting_is_idempotent_by_id_in_every_state(client):
    job = client.submit("a", job_id="order-17")
    assert client.submit("a", job_id="order-17", priority="normal", model=MODEL) == job
    assert queued(client) == {(MODEL, "normal"): 1}
    job.cancel()
    assert client.submit("a", job_id="order-17").status() == "cancelled"
    with pytest.raises(JobConflict, match="order-17"):
        client.submit("b", job_id="order-17")


def test_submit_many_keeps_order_and_queues_nothing_unless_all_is_well(client, redis):
    requests = [Request(prompt="a", job_id=f"job-{n}") for n in range(210)]
    client.submit("a", job_id="taken", priority="low")
    for bad, error in [
        (Request(prompt="b", job_id="taken"), JobConflict),
        (Request(prompt="b", job_id="job-0"), JobConflict),
        ("not a request", ValueError),
    ]:
        with pytest.raises(error):
            client.submit_many([*requests, bad])
    assert queued(client) == {(MODEL, "low"): 1}
    ids = [job.id for job in client.submit_many(iter(requests))]
    assert ids == [request.job_id for request in requests]
    assert redis.lrange(f"rq:queue:genq:{MODEL}:normal", 0, -1) == [id.encode() for id in ids]
    assert client.submit_many([]) == []


@pytest.mark.parametrize("job_id", ["unknown", "not an id", ""])
def test_an_unknown_id_raises_and_stores_nothing(client, redis, job_id):
    for call in (client.job, client.cancel, client.delete):
        with pytest.raises(JobNotFound):
            call(job_id)
    assert redis.keys() == []


def test_another_programs_rq_job_is_left_alone(client, redis):
    redis.hset("rq:job:theirs", mapping={"origin": "default", "status": "queued"})
    with pytest.raises(JobNotFound):
        client.delete("theirs")
    with pytest.raises(JobConflict):
        client.submit("a", job_id="theirs")
    assert redis.hlen("rq:job:theirs") == 2


def test_a_group_is_listed_in_order_cancelled_and_deleted(client, redis):
    group = "nightly * ✓\n"
    jobs = client.submit_many([Request(prompt="a", group=group) for _ in range(12)])
    outsider = client.submit("a", group="nightly")
    assert client.jobs(group=group) == jobs
    jobs[3].cancel()
    assert client.cancel_group(group) == 11
    assert {job.status() for job in client.jobs(group=group)} == {"cancelled"}
    assert client.delete_group(group) == 12
    assert (client.jobs(group=group), outsider.status()) == ([], "queued")
    outsider.delete()
    assert redis.keys() == [b"rq:queues"]


def test_a_queue_timeout_holds_with_no_worker(client):
    result = client.submit("a", queue_timeout=0.05, sampling=Sampling(top_k=3)).result()
    assert (result.finish_reason, result.text, result.attempts, result.sampling.top_k) == ("timeout", "", 0, 3)
    client.submit("nobody asks after this one", queue_timeout=0.05)
    eventually(lambda: not queued(client))


def test_waiting_can_time_out_and_leaves_the_job_queued(client):
    job = client.submit("a")
    for wait in (
        lambda: job.result(timeout=0.05),
        lambda: job.result(timeout=0),
        lambda: list(job.text(idle_timeout=0.05)),
        lambda: list(client.as_completed([job], timeout=0.05)),
    ):
        with pytest.raises(TimeoutError):
            wait()
    assert job.status() == "queued"
