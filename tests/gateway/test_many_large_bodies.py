"""Large bodies that arrive together take a bounded amount of memory, and all are answered."""

import asyncio
import json
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from starlette.requests import Request

from genq.gateway import request_body
from genq.gateway.budget import Budget
from genq.gateway.request_body import BodyReader, Reservation
from genq.openai_api import COMPLETIONS, ApiError
from genq_protocol.limits import MAX_REQUEST_BYTES
from tests.gateway.test_load import ask, choices_in, peak_memory
from tests.support import logs
from tests.support.fleet import eventually

MIB = 2**20


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_calls_that_wait_for_a_worker_are_all_queued_in_less_memory_than_their_bodies(start_gateway, server, client):
    gateway = start_gateway(server, "--model", "asleep")
    name, calls = uuid.uuid4().hex, 48
    body = json.dumps({"messages": [{"role": "user", "content": "a" * 8 * MIB}], "request_id": name}).encode()
    at_rest = peak_memory(gateway.process)
    with ThreadPoolExecutor(calls) as pool:
        replies = [pool.submit(gateway.http.post, "/v1/chat/completions", content=body) for _ in range(calls)]
        eventually(lambda: len(client.jobs(f"gateway:{name}")) == calls)
        client.cancel_group(f"gateway:{name}")
    assert {reply.result().json()["choices"][0]["finish_reason"] for reply in replies} == {"cancelled"}
    assert peak_memory(gateway.process) - at_rest < calls * len(body) * 0.75


def test_a_refused_body_gives_its_room_back(gateway):
    """Each is sent in chunks, so it is given room for the largest body. There is room for two of those."""
    padding = b" " * MIB
    for ending, status in [(b"{", 400), (b'{"model": "none", "prompt": "a"}', 404), (padding * 64, 413)] * 3:
        assert gateway.http.post("/v1/completions", content=iter([padding, ending])).status_code == status


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("echo", [False, True])
def test_a_large_prompt_is_still_echoed_and_counted_in_the_offsets(gateway, client, redis, echo, stream):
    prompt = "é" * MIB
    body = {"prompt": prompt, "echo": echo, "logprobs": 0, "stream": stream}
    events = [logs.started(logprobs=0), logs.content("b", logprobs=logs.scores(0, 1, top=0)), logs.end()]
    choices = choices_in(ask(gateway, client, redis, body, events))
    assert "".join(choice["text"] for choice in choices) == (prompt + "b" if echo else "b")
    assert [offset for choice in choices for offset in choice["logprobs"]["text_offset"]] == [len(prompt)]


def test_a_sender_that_goes_silent_loses_its_room(monkeypatch):
    monkeypatch.setattr(request_body, "_STALL_SECONDS", 0.01)

    async def read():
        parts = asyncio.Queue()
        parts.put_nowait({"type": "http.request", "body": b" " * MIB, "more_body": True})
        request = Request({"type": "http", "headers": [(b"content-length", b"%d" % MAX_REQUEST_BYTES)]}, parts.get)
        await BodyReader("m").read_call(COMPLETIONS, request, Reservation())

    with pytest.raises(ApiError) as raised:
        asyncio.run(read())
    assert raised.value.status == 408


def test_shares_come_in_order_and_one_that_stops_waiting_blocks_nobody():
    async def contend():
        budget = Budget(10)
        held = await budget.take(6)
        leaving, huge, small = (asyncio.create_task(budget.take(size)) for size in (5, 99, 1))
        await asyncio.sleep(0)
        leaving.cancel()
        held.release()
        held.release()
        share = await huge
        await asyncio.sleep(0)
        assert not small.done()
        share.shrink(9)
        await small

    asyncio.run(asyncio.wait_for(contend(), 10))
