"""Many calls at once, and very large answers."""

import asyncio
import json
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from genq import AsyncClient
from genq.gateway.catalog import Catalog
from genq.gateway.writer import Writer
from genq.openai_api import ApiError
from genq.pacing import SLICE_BYTES
from tests.support import logs
from tests.support.fleet import eventually

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 20}
ECHO = {"prompt": "Hi", "echo": True, "logprobs": 20}
SCORES = logs.scores(0, 250, top=20)


def ask(gateway, client, redis, body, events):
    """The response to a call, each of whose jobs writes these events."""
    name, log = uuid.uuid4().hex, logs.entries(events)
    url = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    with ThreadPoolExecutor() as pool:
        response = pool.submit(gateway.http.post, url, json=body | {"model": "asleep", "request_id": name})
        for job in eventually(lambda: client.jobs(f"gateway:{name}")):
            logs.finish(redis, job.id, log)
    return response.result()


def choices_in(response):
    if response.headers["content-type"] == "application/json":
        return response.json()["choices"]
    *events, done, _ = response.content.split(b"\n\n")
    assert done == b"data: [DONE]" and response.content.isascii()
    return [choice for event in events for choice in json.loads(event.removeprefix(b"data: "))["choices"]]


def peak_memory(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def as_chat_token(token):
    spelling = token.get("raw_bytes") or list(token["text"].encode())
    return {"token": token["text"], "logprob": token["logprob"], "bytes": spelling}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("body", [CHAT, ECHO], ids=["chat", "echo"])
def test_a_large_answer_is_whole_and_takes_a_small_multiple_of_its_size(
    start_gateway, server, client, redis, body, stream
):
    gateway = start_gateway(server, "--model", "asleep")
    scored = logs.prefill(SCORES) if body is ECHO else logs.content("a", logprobs=SCORES)
    repeats = 16 if body is ECHO else 6
    events = [logs.started(logprobs=20), *[scored] * repeats, logs.end()]
    before = peak_memory(gateway.process)
    response = ask(gateway, client, redis, body | {"n": 2, "stream": stream}, events)
    assert len(response.content) > 2**22
    assert peak_memory(gateway.process) - before < 6 * len(response.content)
    choices = choices_in(response)
    for index in range(2):
        parts = [choice["logprobs"] for choice in choices if choice["index"] == index]
        if body is CHAT:
            expected = [
                as_chat_token(each) | {"top_logprobs": list(map(as_chat_token, each["top"]))} for each in SCORES
            ]
            assert [entry for part in filter(None, parts) for entry in part["content"]] == expected * repeats
        else:
            assert parts[0]["tokens"] == [entry["text"] for entry in SCORES] * repeats
            assert parts[0]["token_logprobs"] == [entry["logprob"] for entry in SCORES] * repeats
            likeliest = [{rival["text"]: rival["logprob"] for rival in reversed(each["top"])} for each in SCORES]
            assert parts[0]["top_logprobs"] == likeliest * repeats


@pytest.mark.parametrize("stream", [False, True])
def test_a_newer_workers_events_are_skipped_and_its_finish_reason_passed_on(gateway, client, redis, stream):
    events = [logs.started(), {"type": "citation", "text": "no"}, logs.content("yes"), logs.end(finish_reason="new")]
    choices = choices_in(ask(gateway, client, redis, {"prompt": "a", "stream": stream}, events))
    assert ("".join(choice["text"] for choice in choices), choices[-1]["finish_reason"]) == ("yes", "new")


async def test_an_error_never_lands_in_the_middle_of_a_large_event():
    sent = []

    async def send(message):
        sent.append(message.get("body", b""))
        if len(sent) == 3:
            writing.cancel()

    writer = Writer(send, "id")
    writing = asyncio.create_task(writer.send_events([{"choices": [{"logprobs": {"tokens": iter(range(99_000))}}]}]))
    await asyncio.wait([writing])
    await writer.end_events([{"error": "Another choice failed."}])
    large, error, _done, _ = (event.removeprefix(b"data: ") for event in b"".join(sent).split(b"\n\n"))
    assert writing.cancelled() and max(map(len, sent)) < 2 * SLICE_BYTES
    assert json.loads(large)["choices"][0]["logprobs"]["tokens"] == list(range(99_000))
    assert json.loads(error) == {"error": "Another choice failed."}


async def test_calls_that_arrive_together_share_one_lookup_and_a_new_model_is_found_at_once(start_server):
    server = start_server()
    async with AsyncClient(server.url) as client:
        catalog = Catalog(client.store, {"configured"})
        await catalog.check("configured")
        server.redis.config_resetstat()
        await asyncio.gather(*(catalog.check("configured") for _ in range(6000)))
        assert server.redis.info("commandstats")["cmdstat_evalsha"]["calls"] == 1
        with pytest.raises(ApiError, match="does not exist"):
            await catalog.check("new")
        server.redis.zadd("genq:served", {"genq:new:normal": "inf"})
        await catalog.check("new")
        server.redis.set("genq:served", "damaged")
        assert await catalog.names() == ["configured"]


async def test_a_burst_of_streams_is_all_queued_and_then_all_cancelled_by_a_stop(start_gateway, start_server):
    server = start_server()
    gateway = start_gateway(server, "--model", "asleep", "--keep-alive", "0.5", "--grace", "0")
    body = b'{"prompt": "a", "stream": true}'

    async def open_stream():
        reader, writer = await asyncio.open_connection(*gateway.url.removeprefix("http://").split(":"))
        writer.write(
            b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n" % len(body) + body
        )
        return await reader.readline(), writer

    streams = await asyncio.gather(*(open_stream() for _ in range(500)))
    assert {status for status, _ in streams} == {b"HTTP/1.1 200 OK\r\n"}
    assert server.redis.llen("rq:queue:genq:asleep:normal") == 500
    gateway.process.terminate()
    assert gateway.process.wait() == 0
    assert server.redis.zcard("rq:canceled:genq:asleep:normal") == 500
    for _, writer in streams:
        writer.close()
