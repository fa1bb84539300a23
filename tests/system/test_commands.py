"""The `genq` command and embedded mode, with real processes."""

import json
import multiprocessing
import os
import signal
import subprocess
from contextlib import ExitStack

import psutil
import pytest

import genq_worker
from genq import Client, RedisUnavailable, Sampling
from genq_engine import Engine
from genq_worker.redis.private_server import run_server
from tests.support.commands import GENQ, genq
from tests.support.engines import generate, greedy, load, user
from tests.support.fleet import MODEL, eventually
from tests.support.models import save_tiny


@pytest.fixture(scope="module")
def untemplated(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("untemplated"), chat_template=None, max_position_embeddings=64)


def test_run_streams_what_the_engine_writes_for_those_flags(tiny):
    settings = {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "seed": 3, "max_tokens": 12}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    expected = generate(load(tiny), "Hi", Sampling(**settings, ignore_eos=True)).text
    assert genq("run", "Hi", "--raw", "--model", tiny, "--ignore-eos", *flags) == (0, expected + "\n", "")


def test_run_continues_the_prompt_when_the_model_cannot_chat(untemplated):
    status, out, err = genq("run", "Hi", "--model", untemplated, "--temperature=0", "--max-tokens=5", "--ignore-eos")
    assert (status, out) == (0, generate(load(untemplated), "Hi", greedy(5)).text + "\n")
    assert "no chat template" in err


def test_run_reads_its_variables_and_standard_input_and_prints_a_result(tiny, monkeypatch):
    for name, value in {"MODEL": tiny, "MAX_TOKENS": "6", "TEMPERATURE": "0", "IGNORE_EOS": "1"}.items():
        monkeypatch.setenv(f"GENQ_{name}", value)
    status, out, err = genq("run", "-", "--json", stdin=b"Hi")
    assert (status, json.loads(out)["text"], err) == (0, generate(load(tiny), user("Hi"), greedy(6)).text, "")


@pytest.mark.parametrize(("flags", "speculates"), [([], True), (["--no-speculation"], False)])
def test_run_can_turn_speculation_off(tiny, monkeypatch, flags, speculates):
    asked, real = [], Engine.load
    monkeypatch.setattr(Engine, "load", lambda settings: asked.append(settings.speculation) or real(settings))
    assert (genq("run", "Hi", "--model", tiny, "--max-tokens=1", *flags).status, asked) == (0, [speculates])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([""], "prompt is empty"),
        (["x" * 100, "--raw"], "too long"),
        (["Hi", "--chat"], "no chat template"),
        (["Hi", "--system=Be brief."], "no chat template"),
        (["Hi", "--raw", "--stop-token-ids=9999"], "outside this model's vocabulary"),
        (["Hi", "--top-p=2"], "top_p"),
        (["Hi", "--dtype=int4"], "dtype"),
        (["Hi", "--device=abacus"], "abacus"),
        (["Hi", "--model=./no/such/folder"], "./no/such/folder: it is neither a folder nor a model"),
    ],
)
def test_run_gives_one_line_that_names_the_cause(untemplated, arguments, cause):
    status, out, err = genq("run", "--model", untemplated, *arguments)
    assert (status != 0, out, len(err.splitlines())) == (True, "", 1), err
    assert cause in err


def test_a_worker_without_redis_says_so_before_it_loads_a_model(tmp_path):
    status, _, err = genq("worker", "--model=unused", f"--redis-url=unix://{tmp_path}/nothing")
    assert (status, len(err.splitlines())) == (1, 1)
    assert f"Redis at {tmp_path}/nothing is unavailable" in err


@pytest.mark.parametrize("server", ["redis-server", "fakeredis"])
def test_embedded_mode_runs_jobs_and_leaves_no_process(request, monkeypatch, tiny, server):
    program = request.getfixturevalue("redis_program") if server == "redis-server" else None
    monkeypatch.setattr("genq_worker.redis.private_server.find_server", lambda: program)
    before = psutil.Process().children(recursive=True)
    with genq_worker.embedded(tiny, dtype="float32") as client:
        assert client.submit("Hi", sampling=greedy(8)).result().text == generate(load(tiny), "Hi", greedy(8)).text
        client.submit("left running", sampling=greedy(8000))
    assert psutil.Process().children(recursive=True) == before


def test_the_private_server_stops_although_a_forked_child_lives_on(redis_program):
    with ExitStack() as outer:
        with run_server(redis_program) as url:
            outer.enter_context(multiprocessing.get_context("fork").Pool(1))
        with Client(url) as client, pytest.raises(RedisUnavailable):
            client.workers()


def test_an_embedded_worker_that_fails_leaves_nobody_waiting(monkeypatch, tiny):
    monkeypatch.setattr("genq_engine.Engine.step", lambda _self: 1 / 0)
    with (
        pytest.RaisesGroup(ZeroDivisionError),
        genq_worker.embedded(tiny) as client,
        pytest.raises(RedisUnavailable),
    ):
        client.submit("Hi").result()


def test_a_job_outlives_one_workers_sigkill_and_anothers_sigterm(redis_url, tiny):
    environment = os.environ | {"GENQ_MODEL": tiny, "GENQ_REDIS_URL": redis_url, "GENQ_DTYPE": "float32"}
    sampling = Sampling(max_tokens=6000, ignore_eos=True, seed=1)
    with ExitStack() as stack:
        client = stack.enter_context(Client(redis_url, model=MODEL))
        processes = {}
        for _ in range(3):
            command = [GENQ, "worker", "--name", MODEL, "--threads=1", "--grace=0"]
            process = stack.enter_context(subprocess.Popen(command, env=environment, stderr=subprocess.PIPE))
            stack.callback(process.kill)
            processes[json.loads(process.stderr.readline())["worker"]] = process
        eventually(lambda: len(client.workers()) == 3)

        job, signals, text, owner = client.submit("Hi", sampling=sampling), [signal.SIGKILL, signal.SIGTERM], "", None
        for event in job.stream(idle_timeout=60):
            if event.type == "started":
                owner = processes[event.worker]
            elif event.type == "content":
                text += event.text
                if owner and signals:
                    owner.send_signal(signals.pop(0))
                    owner = None
        assert {process.poll() for process in processes.values()} == {-signal.SIGKILL, 0, None}
        assert job.result().attempts == 2
        assert text == generate(load(tiny, kv_cache_tokens=8192), "Hi", sampling).text
