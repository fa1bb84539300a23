"""Ctrl-C, pipes and terminals, with the command in a process of its own."""

import json
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.commands import GENQ, genq
from tests.support.engines import load
from tests.support.fleet import eventually

HOSTILE = "\x1b]0;title\x07\x9b2J\r\x7f\u202e[blink]:smile:"
DEFUSED = r"\x1b]0;title\x07\x9b2J\x0d\x7f\u202e[blink]:smile:"


@pytest.mark.parametrize("leave", ["ctrl-c", "close the pipe"])
@pytest.mark.parametrize(("command", "left"), [("submit", "cancelled"), ("stream", "running")])
def test_leaving_cancels_a_submitted_job_and_only_detaches_from_a_stream(spawn, fleet, client, command, left, leave):
    worker = fleet.start(writes="abcdef", gated=True)
    if command == "submit":
        process = spawn("submit", "Hi", "--stream", "--id=a")
    else:
        process = spawn("stream", client.submit("Hi", job_id="a").id)
    worker.gate.allow(1)
    assert process.stdout.read(1) == b"a"
    if leave == "ctrl-c":
        process.send_signal(signal.SIGINT)
    else:
        process.stdout.close()
        worker.gate.allow(1)
    assert process.wait() == (130 if leave == "ctrl-c" else 141)
    notes = process.stderr.read().decode().splitlines()
    assert all(line.startswith("genq: ") for line in notes)
    assert len(notes) == (command == "submit") + (leave == "ctrl-c")
    assert client.cancel("a") == (left == "running")
    assert client.job("a").result().finish_reason == "cancelled"


def test_ctrl_c_ends_run_and_its_private_server(spawn, tiny):
    process = spawn("run", "Hi", "--model", tiny, "--threads=1", "--ignore-eos", "--logit-bias", '{"97": 100}')
    assert process.stdout.read(1) == b"a"
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGINT)
    out, err = process.communicate()
    assert (process.returncode, out[-1:], err.count(b"\n")) == (130, b"\n", 1), err.decode()
    assert b"was cancelled" in err and not any(child.is_running() for child in children)


def test_ctrl_c_ends_run_quietly_while_it_loads(spawn, tiny):
    process = spawn("run", "Hi", "--model", tiny)
    eventually(lambda: any("torch" in each.path for each in psutil.Process(process.pid).memory_maps()))
    process.send_signal(signal.SIGINT)
    assert (*process.communicate(), process.returncode) == (b"", b"", 130)


def test_a_terminal_sees_the_prompts_progress_and_no_control_from_the_model(spawn, terminal, fleet, chat_models):
    engine = load(chat_models("qwen3"), chunk_size=64)
    worker = fleet.start(engine, writes=f"<think>1{HOSTILE}</think>2{HOSTILE}\n\té", gated=True)
    process = spawn("submit", "x" * 100, "--stream", terminal=terminal)
    worker.gate.allow(1)
    terminal.wait_for("Reading the prompt")
    terminal.wait_for("64/1")
    worker.gate.open()
    eventually(lambda: terminal.received and process.poll() == 0)
    assert terminal.received.endswith(f"1{DEFUSED}\n2{DEFUSED}\n\té\n")


def test_no_name_controls_a_terminal_through_status(spawn, terminal, fleet, client):
    fleet.start(writes=HOSTILE, model=f"model{HOSTILE}\n", name=f"worker{HOSTILE}")
    job = client.submit("Hi", model=f"model{HOSTILE}\n")
    client.submit("Hi", model=f"queue{HOSTILE}")
    job.result()
    watch = spawn("status", "--watch", "--interval=0.05", terminal=terminal)
    terminal.wait_for("\x1b[2K")  # It has redrawn.
    watch.send_signal(signal.SIGINT)
    eventually(lambda: terminal.received and watch.poll() == 130)
    for shown in terminal.received, genq("status").out + genq("status", job.id).out:
        assert all(name in shown for name in (f"model{DEFUSED}\\x0a", f"worker{DEFUSED}", f"queue{DEFUSED}"))
        assert not set("\x07\x9b\x7f\u202e") & set(shown)
    for command in ["status"], ["status", job.id], ["result", job.id], ["stream", job.id]:
        out = genq(*command, "--json").out
        assert out.isascii() and out.replace("\n", "").isprintable() and json.dumps(HOSTILE)[1:-1] in out


def test_submit_does_not_wait_for_a_prompt_from_a_terminal(terminal, endpoint):
    ran = subprocess.run([GENQ, "submit"], stdin=terminal.device, capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (2, "genq: Give a prompt, as an argument or on standard input.\n")


def test_a_script_gets_text_in_any_locale_and_pays_for_no_heavy_import(fleet, endpoint, monkeypatch):
    fleet.start(writes="né")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    command = [sys.executable, "-X", "importtime", GENQ, "submit", "Hi", "--stream"]
    ran = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert (ran.stdout, "redis" in imported) == ("n\\xe9\n", True)
    assert not imported & {"rich", "genq_worker", "numpy", "torch"}
