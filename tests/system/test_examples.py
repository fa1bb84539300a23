"""The programs in examples/ do what they say, with a real Redis and a model whose words are scripted."""

import csv
import io
import json
import runpy
import socket
import subprocess
import sys
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import httpx
import pytest

from genq_protocol.store import Endpoint
from tests.support.engines import PATIENCE, load, script, user
from tests.support.fleet import MODEL, Fleet

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def fleet(redis_url, tiny, monkeypatch):
    monkeypatch.setenv("GENQ_REDIS_URL", redis_url)
    monkeypatch.setenv("GENQ_MODEL", MODEL)
    with Fleet(Endpoint.from_url(redis_url), tiny) as fleet:
        yield fleet


def run(name, argument):
    """Runs an example as a program, and returns what it printed."""
    with patch.object(sys, "argv", [name, str(argument)]), redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return printed.getvalue()


def table(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_every_row_of_the_table_gains_the_models_columns(fleet):
    analysis = {"summary": 'Fine, "mostly"', "sentiment": "mixed"}
    fleet.start(writes=json.dumps(analysis))
    source = EXAMPLES / "reviews.csv"
    rows = table(run("enrich_table.py", source))
    assert len(rows) == 3
    assert rows == [row | analysis | {"error": ""} for row in table(source.read_text())]


def test_a_row_that_fails_gets_its_reason_and_spares_the_others(fleet, tmp_path):
    fleet.start(writes=json.dumps({"summary": "Short", "sentiment": "positive"}))
    source = tmp_path / "reviews.csv"
    source.write_text(f"review\n{'long ' * 2000}\nGood\n")
    too_long, good = table(run("enrich_table.py", source))
    assert (too_long["sentiment"], good["sentiment"], good["error"]) == ("", "positive", "")
    assert "prompt" in too_long["error"]


def call(**arguments):
    return f"<tool_call>{json.dumps({'name': 'count_stock', 'arguments': arguments})}</tool_call>"


def start_scripted_chat(fleet, checkpoint, replies):
    """A worker that answers each job with the next of `replies`. Returns the list of the requests that it gets."""
    engine, requests = load(checkpoint), []
    prepare = engine.prepare

    def prepare_with_next_reply(job_id, request, *rest):
        script(engine, replies[len(requests)])
        requests.append(request)
        return prepare(job_id, request, *rest)

    engine.prepare = prepare_with_next_reply
    fleet.start(engine)
    return requests


def test_the_tool_loop_gives_the_model_each_output_until_it_answers(fleet, chat_models):
    replies = [call(item="lamp"), call(product="lamp") + call(product="sofa"), "Seven lamps."]
    requests = start_scripted_chat(fleet, chat_models("qwen3"), replies)
    assert run("tool_loop.py", "Lamps and sofas?") == "Seven lamps.\n"
    messages = requests[-1].messages
    assert [message.role for message in messages] == ["user", "assistant", "tool", "assistant", "tool", "tool"]
    wrong, lamp, sofa = (message for message in messages if message.role == "tool")
    assert wrong.content.startswith("Wrong arguments")
    assert lamp.content == "7 in stock"
    assert sofa.content.startswith("There is no such product")
    assert [lamp.tool_call_id, sofa.tool_call_id] == [each.id for each in messages[3].tool_calls]


@pytest.mark.parametrize(
    ("reply", "complaint"),
    [(call(product="lamp"), "still calling tools after 5 rounds"), ("<tool_call>{]</tool_call>", "nor a usable call")],
)
def test_the_tool_loop_gives_up_on_a_model_that_never_answers(fleet, chat_models, reply, complaint):
    fleet.start(load(chat_models("qwen3")), writes=reply)
    with pytest.raises(SystemExit, match=complaint):
        run("tool_loop.py", "Lamps?")


@contextmanager
def chat_server():
    """Yields an HTTP client for a server in a process of its own, which is killed at the end."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = ["--app-dir", EXAMPLES, "--fd", str(listener.fileno())]
        command = [sys.executable, "-m", "uvicorn", "chat_server:app", *options]
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        process = subprocess.Popen(command, pass_fds=[listener.fileno()])
    try:
        with httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as browser:
            yield browser
    finally:
        process.kill()
        process.wait()


def read_events(browser, url, **options):
    """Yields the id, name and data of each server-sent event."""
    with browser.stream("GET", url, **options) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        fields = {}
        for line in response.iter_lines():
            if line:
                name, _, value = line.partition(": ")
                fields[name] = value
            else:
                yield fields["id"], fields["event"], json.loads(fields["data"])


def text_in(events):
    return "".join(data["text"] for _, name, data in events if name == "content")


def test_a_chat_reply_survives_a_page_reload_and_a_server_restart(fleet):
    reply = "One,\n\ntwo and thrée."
    worker = fleet.start(writes=reply, gated=True)
    with chat_server() as browser:
        assert "EventSource" in browser.get("/").text
        assert browser.put("/replies/a", json=user("Count.")).status_code == 202
        worker.gate.allow(3)
        stream = read_events(browser, "/replies/a")
        first = last_id, _, _ = next(stream)
        stream.close()

    with chat_server() as browser:
        assert browser.put("/replies/a", json=user("Count.")).status_code == 202  # As the reloaded page does.
        worker.gate.open()
        reloaded = list(read_events(browser, "/replies/a"))
        reconnected = list(read_events(browser, "/replies/a", headers={"Last-Event-ID": last_id}))
    assert text_in(reloaded) == reply
    assert [first, *reconnected] == reloaded


def test_a_chat_reply_can_be_stopped_and_a_bad_request_gets_its_status(fleet):
    with chat_server() as browser:
        browser.put("/replies/a", json=user("Count."))
        assert browser.delete("/replies/a").status_code == 204
        ((_, name, data),) = read_events(browser, "/replies/a")
        assert (name, data["finish_reason"]) == ("end", "cancelled")
        assert browser.put("/replies/a", json=user("Something else.")).status_code == 409
        assert browser.put("/replies/b", json=[]).status_code == 400
        assert browser.put("/replies/b", content="not JSON").status_code == 400
        assert browser.get("/replies/b").status_code == 404
