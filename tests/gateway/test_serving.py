"""Cancelling, models, access, outages and stopping."""

import json
import re
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import openai
import pytest

from genq import Client
from genq.cli.main import main
from tests.support.fleet import MODEL, eventually

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # The SDK, of /v1/completions.

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def name():
    return uuid.uuid4().hex


def jobs_of(client, name):
    return eventually(lambda: client.jobs(f"gateway:{name}"))


def all_become(jobs, status):
    return eventually(lambda: {job.status() for job in jobs} == {status})


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("state", ["queued", "running"])
def test_a_disconnect_cancels_every_job_of_the_call(gateway, client, redis, serve, name, stream, state):
    worker = serve("abc", gated=True) if state == "running" else None
    body = {"model": worker.settings.model if worker else "asleep", "prompt": "a", "n": 2, "request_id": name}
    connection = HTTPConnection(gateway.url.removeprefix("http://"))
    connection.request("POST", "/v1/completions", json.dumps(body | {"stream": stream}))
    jobs = jobs_of(client, name)
    all_become(jobs, state)
    connection.close()
    if worker:
        eventually(lambda: all(redis.exists(f"genq:cancel:{job.id}") or job.status() == "cancelled" for job in jobs))
        worker.gate.open()
    assert [job.result(timeout=60).finish_reason for job in jobs] == ["cancelled"] * 2


@pytest.mark.parametrize("how", ["http", "client", "close"])
def test_a_stream_that_has_begun_can_be_cancelled(gateway, client, how):
    stream = gateway.openai.chat.completions.create(
        model=MODEL, messages=HI, stream=True, extra_body={"ignore_eos": True}
    )
    job = client.job(next(stream).id)
    if how == "close":
        stream.close()
    else:
        url = f"/v1/chat/completions/{job.id}/cancel"
        assert gateway.http.post(url).json()["cancelled"] if how == "http" else job.cancel()
        assert list(stream)[-1].choices[0].finish_reason == "cancelled"
    assert job.result(timeout=60).finish_reason == "cancelled"


def test_a_call_that_is_not_streamed_is_cancelled_by_the_id_that_its_caller_chose(gateway, client, name):
    with ThreadPoolExecutor() as pool:
        asked = {"model": "asleep", "prompt": "a", "n": 3, "extra_body": {"request_id": name}}
        waiting = pool.submit(gateway.openai.completions.create, **asked)
        jobs_of(client, name)
        replies = [gateway.http.post(f"/v1/completions/{name}/cancel").json()["cancelled"] for _ in range(2)]
    assert (replies, waiting.result().id) == ([True, False], name)
    assert [choice.finish_reason for choice in waiting.result().choices] == ["cancelled"] * 3


def test_the_jobs_of_other_producers_cannot_be_cancelled(gateway, client, name):
    job = client.submit("a", model="asleep", job_id=name, group=name)
    assert (gateway.http.post(f"/v1/completions/{name}/cancel").status_code, job.cancel()) == (404, True)


def test_one_choice_failing_cancels_the_others(api, client, name):
    with pytest.raises(openai.BadRequestError):
        extra = {"request_id": name, "ignore_eos": True, "max_tokens": -1}
        api.completions.create(model=MODEL, prompt=[[5], [99_999]], extra_body=extra)
    assert client.job(min(job.id for job in jobs_of(client, name))).result(timeout=60).finish_reason == "cancelled"


def test_a_call_that_redis_took_only_part_of_leaves_nothing_queued(api, client, server, name):
    """Jobs are submitted in slices, and the first few take Redis past its limit."""
    prompts = ["".join(uuid.uuid4().hex for _ in range(400)) for _ in range(8)]
    server.redis.config_set("maxmemory", int((server.redis.info()["used_memory"] + 4 * 2**20) / 0.9))
    try:
        with pytest.raises(openai.InternalServerError, match="out of memory"):
            api.completions.create(model="asleep", prompt=prompts, n=128, extra_body={"request_id": name})
        jobs = jobs_of(client, name)
        assert len(jobs) < 8 * 128 and all_become(jobs[::50], "cancelled")
    finally:
        server.redis.config_set("maxmemory", 0)
    assert eventually(lambda: not any(queue.queued for queue in client.queues() if queue.model == "asleep"))


def test_records_last_minutes_and_the_log_holds_no_text(gateway, redis):
    answer = gateway.openai.completions.create(model=MODEL, prompt="A secret", max_tokens=1)
    assert 0 < redis.ttl(f"rq:job:{answer.id}") <= 300
    eventually(lambda: f"{answer.id} answered 200" in gateway.log.read_text())
    assert "secret" not in gateway.log.read_text()


def test_a_model_that_was_served_queues_at_zero_and_a_typo_is_never_a_model(api, client, fleet, serve, name):
    with serve("abc") as worker:
        model = worker.settings.model
    client.submit("a", model="tiyn").cancel()
    listed = {each.id for each in api.models.list()}
    assert {MODEL, "asleep", model} <= listed and "tiyn" not in listed
    assert api.models.retrieve(model).id == model
    with pytest.raises(openai.NotFoundError):
        api.completions.create(model="tiyn", prompt="a")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(api.completions.create, model=model, prompt="a", extra_body={"request_id": name})
        all_become(jobs_of(client, name), "queued")
        fleet.start(writes="woken", model=model)
    assert waiting.result().choices[0].text == "woken"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:8000"}, 200),
        ({"host": "[::1]:8000"}, 200),
        ({"host": "127.0.0.1.example.com:8000"}, 403),
        ({"origin": "https://example.com"}, 403),
        ({"origin": "null"}, 403),
    ],
)
def test_without_a_key_web_pages_are_refused(gateway, headers, status):
    reply = gateway.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1}, headers=headers)
    assert reply.status_code == status and "access-control-allow-origin" not in reply.headers


def test_a_key_guards_all_but_the_probes_which_follow_redis(start_gateway, start_server):
    server = start_server()
    gateway = start_gateway(server, "--model", "asleep", key="sesame\n")
    for wrong in (b"", b"Bearer sesam", b"Basic sesame", b"Bearer \xff"):
        for method, path in [("GET", "models"), ("POST", "completions"), ("POST", "completions/a/cancel")]:
            assert gateway.http.request(method, f"/v1/{path}", headers={"authorization": wrong}).status_code == 401
    page = {"authorization": "Bearer sesame", "origin": "https://example.com", "host": "example.com"}
    assert gateway.http.get("/v1/models", headers=page).headers["access-control-allow-origin"] == "*"

    def probes():
        return [gateway.http.get(path).status_code for path in ("/healthz", "/readyz")]

    with server.down():
        assert probes() == [200, 503]
        with pytest.raises(openai.InternalServerError) as raised:
            gateway.openai.completions.create(model="asleep", prompt="a", stream=True)
    assert (raised.value.status_code, probes()) == (503, [200, 200])
    assert [model.id for model in gateway.openai.models.list()] == ["asleep"]
    assert "sesame" not in gateway.log.read_text()


def test_a_caller_that_leaves_during_an_outage_has_its_job_cancelled_after_it(start_gateway, start_server):
    server = start_server()
    gateway = start_gateway(server, "--model", "asleep", "--keep-alive", "0.02")
    stream = gateway.openai.completions.create(model="asleep", prompt="a", stream=True)
    server.redis.save()
    with server.down():
        stream.close()
        eventually(lambda: "disconnected" in gateway.log.read_text())
    with Client(server.url) as client:
        assert client.job(stream.response.headers["x-request-id"]).result(timeout=60).finish_reason == "cancelled"


def test_stopping_lets_calls_finish_and_cancels_those_that_outlast_the_grace(start_gateway, server, client, serve):
    worker = serve("abc", gated=True)
    gateway = start_gateway(server, "--model", "asleep", "--grace", "2", "--keep-alive", "0.02")
    # Each returns only once a keep-alive has brought its headers.
    running, queued = (
        gateway.openai.completions.create(model=model, prompt="a", stream=True)
        for model in (worker.settings.model, "asleep")
    )
    gateway.process.terminate()
    eventually(lambda: "Shutting down" in gateway.log.read_text())
    worker.gate.open()
    assert "".join(chunk.choices[0].text for chunk in running) == "abc"
    with pytest.raises(openai.APIError, match="gateway is stopping"):
        list(queued)
    assert gateway.process.wait() == 0 and "Traceback" not in gateway.log.read_text()
    assert client.job(queued.response.headers["x-request-id"]).status() == "cancelled"


@pytest.mark.parametrize(
    ("flags", "status", "says"),
    [
        (["--host", "0.0.0.0"], 2, "GENQ_API_KEY"),
        (["--host", "", "--api-key", ""], 2, "GENQ_API_KEY"),
        (["--api-key", " "], 2, "blank"),
        ([], 1, "gateway extra"),
    ],
)
def test_the_command_says_why_it_will_not_start(monkeypatch, capsys, server, flags, status, says):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    monkeypatch.delitem(sys.modules, "genq.gateway.server", raising=False)
    monkeypatch.setattr(sys, "argv", ["genq", "gateway", "--redis-url", server.url, *flags])
    with pytest.raises(SystemExit) as stopped:
        main()
    assert stopped.value.code == status and says in capsys.readouterr().err


def test_the_manuals_examples_run(gateway, capsys):
    page = (Path(__file__).parents[2] / "docs/gateway.md").read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    exec(code.replace("http://localhost:8000", gateway.url).replace("HuggingFaceTB/SmolLM2-135M-Instruct", MODEL), {})
    assert "'cancelled': True" in capsys.readouterr().out
