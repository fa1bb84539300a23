"""A body's limits are checked before its memory is spent."""

import json
import random
import resource
import sys

import pytest

from genq.sizes import json_size
from genq.sizes.json_size import measure_json

HI = b'"messages": [{"role": "user", "content": "Hi"}], '


def random_json(rng, depth):
    def text():
        return "".join(rng.choices('\\\\""{[,é\n', k=rng.randrange(6)))

    kind = rng.randrange(4 if depth else 2)
    if kind < 2:
        return text() if kind else rng.random()
    children = [random_json(rng, depth - 1) for _ in range(rng.randrange(1, 4))]
    return children if kind == 2 else {f"{index}{text()}": child for index, child in enumerate(children)}


def leaves_and_items(value):
    if not isinstance(value, dict | list):
        return 1, isinstance(value, str)
    counts = [leaves_and_items(child) for child in (value.values() if isinstance(value, dict) else value)]
    keys = len(value) if isinstance(value, dict) else 0
    return sum(leaves for leaves, _ in counts), 1 + keys + sum(items for _, items in counts)


@pytest.mark.parametrize("slice_bytes", [1, 2, 7, 1000])
def test_the_count_is_that_of_the_parsed_value_wherever_the_text_is_sliced(slice_bytes, monkeypatch):
    monkeypatch.setattr(json_size, "_SLICE_BYTES", slice_bytes)
    rng = random.Random(slice_bytes)
    for _ in range(200):
        value = random_json(rng, 4)
        assert measure_json(json.dumps(value, ensure_ascii=False).encode()) == leaves_and_items(value)


@pytest.mark.skipif(sys.platform != "linux", reason="prlimit is Linux's")
def test_millions_of_anything_are_refused_by_name_within_half_a_gibibyte(server, start_gateway):
    gateway = start_gateway(server, "--model", "asleep")
    resource.prlimit(gateway.process.pid, resource.RLIMIT_DATA, (2**29, 2**29))
    for field, opening, each, count, closing in [
        ("messages", b'"messages": [', b'{"role":"user","content":"a"},', 2_000_000, b"{}]"),
        ("messages", b'"messages": [{"content": [', b"{},", 6_000_000, b"{}]}]"),
        ("tools", HI + b'"tools": [', b"[],", 6_000_000, b"[]]"),
        ("stop_token_ids", HI + b'"stop_token_ids": [', b"999,", 6_000_000, b"1]"),
        (None, b'"messages": ', b"[", 6_000_000, b""),
    ]:
        reply = gateway.http.post("/v1/chat/completions", content=b"{" + opening + each * count + closing + b"}")
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)
        assert "too large" in reply.text


def test_punctuation_inside_a_text_counts_for_nothing(gateway):
    body = {"prompt": "a", "max_tokens": 1, "metadata": {"note": '{"a": [1, "\\"], ' * 500_000}}
    assert gateway.http.post("/v1/completions", json=body).status_code == 200
