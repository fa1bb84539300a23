"""What a batch makes of its input."""

import importlib
import json
from inspect import signature
from pathlib import Path

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from genq import Result, Sampling
from genq.batch.errors import TRANSIENT_CODES
from genq.batch.lines import Line
from genq.batch.row_store import Entry
from genq.batch.rows import read_row
from genq.batch.window import Window
from genq.cli.batch import batch
from genq_protocol import WorkerInfo
from tests.batch.rows import codes, ids, row, rows
from tests.support.engines import generate, load, user
from tests.support.fleet import MODEL


def call(custom_id, url, **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": MODEL, "max_tokens": 3} | body}


def test_each_row_gets_what_the_engine_writes_for_it_in_the_order_of_the_input(bench, tiny):
    engine = load(tiny)
    samplings = [{"max_tokens": 9 - n, "seed": n, "temperature": 0.8, "ignore_eos": True} for n in range(3)]
    prompts = ["one\N{LINE SEPARATOR}two\x85", [5, 6, 7], user("Hi")]
    given = [
        {"custom_id": "é \x1b[2J \ud800", "prompt": prompts[0], "think": None, **samplings[0]},
        {"custom_id": 7, "prompt": prompts[1], "sampling": samplings[1]},
        {"custom_id": 7, "messages": prompts[2], "priority": "high", **samplings[2]},
    ]
    bench.write([json.dumps(given[0]).replace("\\u2028", "\u2028").replace("\\u0085", "\x85"), *given[1:]])
    bench.start_worker()
    ran = bench.run()
    assert (ran.status, ids(ran.rows)) == (0, ids(given))
    for answer, prompt, sampling in zip(ran.rows, prompts, samplings, strict=True):
        assert Result.model_validate(answer).token_ids == generate(engine, prompt, Sampling(**sampling)).token_ids
    assert sorted(request.priority for request in bench.started) == ["high", "low", "low"]
    assert "Of 3 rows, 3 with results, 0 with errors" in ran.stderr
    assert bench.output.read_bytes().isascii()
    bench.assert_nothing_left()


def test_a_bad_row_gets_an_error_that_names_its_line_and_harms_no_other(bench):
    bad = {
        '{"custom_id": "torn", "prompt": "Hi': "not valid JSON",
        "[": "spans lines",
        "[1, 2]": "not a JSON object",
        '{"custom_id": ' + "[" * 900 + "]" * 900 + "}": "nested too deep",
        json.dumps(row(1, max_new_tokens=1)): "use max_tokens",
        json.dumps(row(2, tempreature=1)): "tempreature",
        json.dumps(row(3, sampling={"temperature": 1})): "temperature: it is both",
        json.dumps(row(4, prompt="\ud800")): "prompt",
        json.dumps(row(5, prompt=[10**6])): "vocabulary",
        json.dumps(row(6, model="typo")): "'typo'",
        json.dumps(row(7, prompt="caf@")): "not valid UTF-8",
    }
    bench.write([row(0), "", *bad, row(8)])
    bench.source.write_bytes(bench.source.read_bytes().replace(b"@", b"\xe9"))
    bench.start_worker()
    ran = bench.run()
    assert ran.status == 1
    assert ids(ran.rows) == ["r0", "row-2", "row-3", "row-4", "row-5", *(f"r{n}" for n in range(1, 9))]
    assert "text" in ran.rows[0] and "text" in ran.rows[-1]
    for line, (answer, cause) in enumerate(zip(ran.rows[1:-1], bad.values(), strict=True), 3):
        assert answer["error"]["message"].startswith(f"line {line}: ") and cause in answer["error"]["message"]
    assert "line 3: it is not valid JSON" in ran.stderr and "2 with results, 11 with errors" in ran.stderr
    bench.assert_nothing_left()


def test_files_as_people_save_them_give_the_same_results_as_a_clean_one(bench):
    lines = [json.dumps({"prompt": text, "max_tokens": 3, "seed": 1}, ensure_ascii=False) for text in "é世é"]
    clean = "\n".join(lines) + "\n"
    saved = [
        clean.encode(),
        clean.encode("utf-8-sig"),
        clean.replace("\n", "\r\n").encode("utf-16"),
        clean.encode("utf-16-be"),
        clean.replace("\n", "\r").encode(),
        ("\n" + "\n \t\n".join(lines)).encode(),
        b"".join(f"{line}\r\n".encode("utf-8-sig") for line in lines) + b"\x1a",
    ]
    bench.start_worker()
    outcomes = []
    for data in saved:
        bench.source.write_bytes(data)
        bench.output.unlink(missing_ok=True)
        outcomes.append([(each["custom_id"], each["id"], each["token_ids"]) for each in bench.run().rows])
    assert [custom_id for custom_id, *_ in outcomes[0]] == ["row-1", "row-2", "row-3"]
    assert outcomes == outcomes[:1] * len(saved)


def test_rows_in_the_form_of_openai_are_answered_in_kind(bench, tiny):
    bench.write(
        [
            call("chat", "/v1/chat/completions", messages=user("Hi"), n=3, seed=1, temperature=1.5),
            call("text", "/v1/completions", prompt=["One", "Two"], temperature=0),
            call("url", "/v1/embeddings", input="Hi"),
            call("stream", "/v1/completions", prompt="Hi", stream=True),
            call("long", "/v1/completions", prompt=[5] * 9000),
            "junk",
        ]
    )
    bench.start_worker()
    chat, text, *failed = bench.run("--window", "2").rows
    assert (chat["error"], chat["response"]["status_code"]) == (None, 200)
    choices = ChatCompletion.model_validate(chat["response"]["body"]).choices
    assert len({choice.message.content for choice in choices}) == 3
    engine = load(tiny)
    expected = [generate(engine, prompt, Sampling(max_tokens=3, temperature=0)).text for prompt in ["One", "Two"]]
    assert [choice.text for choice in Completion.model_validate(text["response"]["body"]).choices] == expected
    assert codes(failed) == ["unknown_url", "invalid_request", "context_length_exceeded", "invalid_request"]
    assert [each["response"] for each in failed] == [None] * 4
    assert {request.priority for request in bench.started} == {"low"}
    bench.assert_nothing_left()


@pytest.mark.parametrize(
    "prefix", ["/v1/", "/", "", "v1/", " /V1/", "https://example.com/v1/", "/openai/deployments/gpt/", None]
)
@pytest.mark.parametrize("suffix", ["", "/", "?api-version=2024-10-21"])
def test_a_url_is_known_in_its_usual_spellings(prefix, suffix):
    for route, body in [("chat/completions", {"messages": user("Hi")}), ("completions", {"prompt": "Hi"})]:
        given = {"url": None if prefix is None else prefix + route + suffix, "body": body}
        read = read_row(Entry(1, "key", 1, None), Line.parse(1, json.dumps(given).encode()), MODEL, "low")
        assert read.call.is_chat == ("messages" in body)


def test_the_templates_settings_reach_the_request_from_a_row_in_either_form():
    fields = {"messages": user("Hi"), "reasoning_effort": "high", "chat_template_kwargs": {"style": "terse"}}
    for given in [fields, {"url": "/v1/chat/completions", "body": fields}]:
        read = read_row(Entry(1, "key", 1, None), Line.parse(1, json.dumps(given).encode()), MODEL, "low")
        assert (read.requests[0].reasoning_effort, read.requests[0].chat_template_kwargs) == (
            "high",
            {"style": "terse"},
        )


def test_a_row_keeps_its_own_model_group_and_job_id_and_leaves_another_job_with_that_id_alone(bench):
    bench.start_worker()
    bench.start_worker(model="other")
    theirs = bench.client.submit("Not the batch's", job_id="taken", sampling=Sampling(max_tokens=1))
    before = theirs.result()
    bench.write([row(0, model="other"), row(1, job_id="own", group="g"), row(2, job_id="own"), row(3, job_id="taken")])
    ran = bench.run()
    assert codes(ran.rows) == [None, None, "job_conflict", "job_conflict"]
    assert [each["model"] for each in ran.rows[:2]] == ["other", MODEL]
    assert "g" in [request.group for request in bench.started]
    assert (bench.jobs(), theirs.result()) == (["taken"], before)


def test_with_no_redis_it_runs_embedded_and_loads_no_model_when_nothing_is_left(bench, tiny, monkeypatch):
    bench.write([row(0, model=str(tiny)), row(1), row(2, prompt=[10**6]), row(3, model="another"), "junk"])
    command = ["batch", bench.source, "-o", bench.output, "--dtype", "float32", "--kv-cache-tokens", "4096"]
    first = bench.run_exactly(*command)
    assert codes(first.rows) == [None, None, "invalid_token_id", "model_not_found", "invalid_request"]
    assert first.rows[1]["text"] == generate(load(tiny), "Row 1", Sampling(max_tokens=2, temperature=0)).text
    monkeypatch.delattr(importlib.import_module("genq_worker.embedded"), "embedded")
    again = bench.run_exactly(*command)
    assert (again.status, again.rows) == (1, first.rows)
    bench.assert_nothing_left()


def test_answers_are_known_by_the_model_that_ran_whether_or_not_it_was_named(bench, tiny):
    bench.write([row(0, model=str(tiny)), row(1)])
    command = ["batch", bench.source, "-o", bench.output, "--kv-cache-tokens", "4096"]
    first = bench.run_exactly(*command)
    assert bench.run_exactly(*command, "--model", tiny).rows == first.rows != []
    bench.write([row(1), row(2, model="another")])
    assert bench.run_exactly(*command).status == 2


def test_an_embedded_run_leaves_alone_the_record_of_jobs_in_a_redis(bench, tiny):
    bench.write([row(0)])
    (claim := bench.output.with_name(f".{bench.output.name}.genq")).write_text("token")
    ran = bench.run_exactly("batch", bench.source, "-o", bench.output, "--model", tiny, "--kv-cache-tokens", "4096")
    assert (ran.status, claim.read_text()) == (0, "token") and "left jobs in a Redis" in ran.stderr


def test_the_rows_in_the_manual_run_and_it_names_every_option_and_passing_error(bench):
    page = (Path(__file__).parents[2] / "docs/batch.md").read_text()
    bench.write(given := [line for line in page.splitlines() if line.startswith('{"custom_id"') and "…" not in line])
    bench.start_worker()
    bench.start_worker(model="M")
    assert codes(bench.run().rows) == [None] * len(given) != []
    options = [f"--{name.replace('_', '-')}" for name in signature(batch).parameters if name != "source"]
    assert [name for name in [*options, *TRANSIENT_CODES] if f"`{name}`" not in page] == []


def test_an_empty_input_gives_an_empty_output(bench):
    bench.write([])
    assert (bench.run().status, bench.output.read_bytes()) == (0, b"")


@pytest.mark.parametrize(
    "theirs",
    [b"Notes", b'{"custom_id": "r0", "prompt": "Hi"}', b'{"id": "batch_req_1", "error": null}\n', b"\x89PNG\n"],
)
def test_a_file_that_is_no_output_of_a_batch_is_refused_and_left_as_it_was(bench, theirs):
    bench.write(rows(1))
    bench.output.write_bytes(theirs)
    ran = bench.run("--prune")
    assert (ran.status, bench.output.read_bytes()) == (2, theirs)
    assert "did not write line 1" in ran.stderr
    bench.assert_nothing_left()


def test_files_and_options_that_cannot_work_are_usage_errors(bench):
    bench.write(rows(1))
    before = bench.source.read_bytes()
    (link := bench.folder / "link").hardlink_to(bench.source)
    for output, cause in [(link, "is the input"), ("-", "regular file"), (bench.folder / "no" / "out", "no folder")]:
        ran = bench.run(output=output)
        assert ran.status == 2 and cause in ran.stderr
    for source, cause in [(bench.source, "--model"), (bench.folder / "missing", "Cannot read")]:
        ran = bench.run_exactly("batch", source, "-o", bench.output, "--redis-url", bench.server.url)
        assert ran.status == 2 and cause in ran.stderr
    assert bench.source.read_bytes() == before and not bench.output.exists()


def test_the_window_grows_with_the_fleet_that_serves_it_and_is_bounded_in_bytes():
    def fill(slots, prompt):
        def worker(model):
            details = {"name": "w", "device": "cpu", "dtype": "float32", "running": 0, "draining": False}
            return WorkerInfo(model=model, revision=None, max_jobs=slots, max_context=9, **details)

        window = Window(None)
        window.fit_to([worker(MODEL), worker(MODEL), worker("another")])
        one = read_row(Entry(1, "key", 1, None), Line.parse(1, json.dumps({"prompt": prompt}).encode()), MODEL, "low")
        while window.has_room:
            window.add(one.in_batch(f"g{len(window.rows)}"))
        return len(window.rows)

    assert 800 < fill(slots=1, prompt="Hi") <= 1000
    assert 3600 < fill(slots=500, prompt="Hi") <= 4000
    assert fill(slots=500, prompt="x" * 2**20) == 128
    assert fill(slots=500, prompt=[1] * 100_000) < 100
