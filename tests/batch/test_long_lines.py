"""Lines of the input and the output that are too long to parse whole."""

import json
import resource
from functools import partial

import pytest

from genq.batch import lines, records
from tests.batch.rows import codes, ids, row, rows

MIB = 2**20


def capped(bench, **options):
    cap = partial(resource.setrlimit, resource.RLIMIT_DATA, (384 * MIB, 384 * MIB))
    process = bench.spawn(preexec_fn=cap, **options)
    return process.communicate()[1], process.returncode


def test_a_huge_row_gets_an_error_in_little_memory_and_its_neighbours_run(bench):
    with bench.source.open("w") as file:
        print(json.dumps(row(0)), file=file)
        print('{"custom_id": "long", "prompt": "😀' + "a" * 168 * MIB + '"}', file=file)
        print('{"custom_id": "many", "body": {"messages": [' + "{}," * 10_000_000 + "{}]}}", file=file)
        print("[" + "[]," * 1_000_000 + "[]]", file=file)
        print(json.dumps(row(1)), file=file)
    bench.start_worker()
    with bench.source.open("rb") as source:
        bench.source.unlink()
        bench.source = "-"
        stderr, status = capped(bench, stdin=source)
    answers = bench.rows()
    assert (status, ids(answers)) == (1, ["r0", "long", "many", "row-4", "r1"]), stderr
    assert codes(answers) == [None, *["invalid_request"] * 3, None] and answers[2]["response"] is None
    assert "line 2: it is too large" in stderr and "jq -c" in answers[3]["error"]["message"]


def test_another_programs_huge_line_is_refused_as_an_output_in_little_memory(bench):
    bench.write(rows(1))
    size = bench.output.write_bytes(b'{"custom_id": "a", "messages": [' + b"{}," * 10_000_000 + b"{}]}")
    stderr, status = capped(bench)
    assert (status, bench.output.stat().st_size) == (2, size) and "did not write line 1" in stderr


@pytest.mark.parametrize("debris", [b"", b"\0" * 300, None], ids=["whole", "zeros", "torn"])
def test_lines_that_are_read_in_many_pieces_resume_as_short_ones_do(bench, monkeypatch, debris):
    given = [{"prompt": f"Row é {number}", "max_tokens": 2, "logprobs": 2} for number in range(3)]
    bench.write(given)
    bench.start_worker()
    first = bench.run().rows
    whole = bench.output.read_bytes()
    bench.output.write_bytes(whole + (whole[:200] if debris is None else debris))
    monkeypatch.setattr(records, "_PIECE_BYTES", 40)
    monkeypatch.setattr(lines, "_PIECE_CHARACTERS", 7)
    bench.write(given[::-1])
    again = bench.run()
    assert again.rows == [each | {"custom_id": f"row-{place}"} for place, each in enumerate(first[::-1], 1)]
    assert len(bench.started) == 3 and "6 completion tokens" in again.stderr
