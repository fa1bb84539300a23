"""The whole command, against a mock of an OpenAI-compatible server."""

import json
import subprocess
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from benchmarks.__main__ import main
from genq_engine import Engine
from tests.support.fleet import eventually
from tests.support.models import save_tiny


class Completions(BaseHTTPRequestHandler):
    """The first part of the path says how to behave."""

    def do_POST(self) -> None:
        behaviour = self.path.removesuffix("/v1/completions").strip("/")
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((behaviour, body))
        self.server.on_request(behaviour)
        usage = {
            "prompt_tokens": len(body["prompt"]) - (behaviour == "truncates"),
            "completion_tokens": body["max_tokens"] - (behaviour == "stops-early"),
        }
        events = [{"choices": [{"text": "a"}], "usage": None}]
        if behaviour != "no-usage":
            events.append({"choices": [], "usage": usage})
        self.send_response(404 if behaviour == "refuses" else 200)
        self.end_headers()
        for data in [*map(json.dumps, events), "[DONE]"]:
            self.wfile.write(f"data: {data}\n\n".encode())

    def log_message(self, *_: object) -> None:
        pass


@pytest.fixture
def server() -> Iterator[ThreadingHTTPServer]:
    with ThreadingHTTPServer(("127.0.0.1", 0), Completions) as server:
        server.requests = []
        server.on_request = lambda _behaviour: None
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def run(server: ThreadingHTTPServer, *behaviours: str, flags: tuple[str, ...] = ()) -> None:
    peers = [f"--peer={name}=http://127.0.0.1:{server.server_port}/{name}/v1" for name in behaviours]
    main(["--targets", "--workloads", "long", "--rounds", "2", *peers, *flags])


def test_targets_take_turns_on_the_same_fresh_prompts(server, capsys):
    run(server, "a", "b")
    names, bodies = zip(*server.requests[-4:], strict=True)
    assert names == ("a", "b", "b", "a")
    assert bodies[0] == bodies[1] != bodies[2] == bodies[3]
    assert bodies[0]["stream"] and bodies[0]["ignore_eos"]
    output = capsys.readouterr().out
    assert output.startswith("CPU: ")
    assert "Speed of a against" in output


@pytest.mark.parametrize(
    ("behaviour", "message"),
    [
        ("stops-early", "wrote 3, but should have read 64 and written 4"),
        ("truncates", "read 63 tokens"),
        ("no-usage", "no token counts"),
        ("refuses", "HTTP 404"),
    ],
)
def test_a_peer_that_skips_work_gets_no_figure(server, capsys, behaviour, message):
    with pytest.raises(SystemExit, match=f"{behaviour}: .*{message}"):
        run(server, behaviour)
    assert capsys.readouterr().out == ""


def test_a_peer_is_frozen_while_another_is_timed_and_runs_again_after_an_error(server):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as peer:

        def wait_for(stopped):
            eventually(lambda: (psutil.Process(peer.pid).status() == psutil.STATUS_STOPPED) == stopped)

        server.on_request = lambda behaviour: wait_for(stopped=behaviour != "a")
        run(server, "a", "b", flags=(f"--freeze=a={peer.pid}", "--smaller"))
        assert len(server.requests[-1][1]["prompt"]) == 2048
        with pytest.raises(SystemExit, match="HTTP 404"):
            run(server, "a", "refuses", flags=(f"--freeze=a={peer.pid}",))
        wait_for(stopped=False)


def test_a_draft_model_goes_to_the_engine_that_speculates(tmp_path, monkeypatch, capsys):
    model, asked, real = save_tiny(tmp_path, vocab_size=30_000), [], Engine.load
    monkeypatch.setattr(Engine, "load", lambda settings: asked.append(settings.draft_model) or real(settings))
    flags = ["--model", model, "--draft-model", model, "--rounds", "1"]
    main(["--targets", "engine", "no-speculation", "--workloads", "prose", *flags])
    assert asked == [model, None]
    assert f"draft model was {model}" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        main(["--workloads", "single", *flags])
    assert "--draft-model is for edit and prose" in capsys.readouterr().err
