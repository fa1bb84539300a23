import io
import json
import subprocess
import sys
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import pytest

from genq import Client
from genq.cli.main import main
from genq_protocol.store import Endpoint
from tests.support.engines import load
from tests.support.fleet import MODEL, Fleet

GENQ = str(Path(sys.executable).with_name("genq"))


class Ran(NamedTuple):
    status: int
    stderr: str
    rows: list


class Bench(ExitStack):
    """A folder with a batch's two files, a Redis, and the workers that a test starts."""

    def __init__(self, folder, server, checkpoint, monkeypatch):
        super().__init__()
        self.folder, self.server = folder, server
        self.source, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.redis = server.redis
        self.client = self.enter_context(Client(server.url, model=MODEL))
        self.started = []  # The request of each job that a worker began.
        self._fleet = self.enter_context(Fleet(Endpoint.from_url(server.url), checkpoint))
        self._checkpoint, self._monkeypatch = checkpoint, monkeypatch

    def start_worker(self, gated=False, model=MODEL, **settings):
        engine = load(self._checkpoint, **settings)
        prepare = engine.prepare

        def noting(job_id, request, *rest):
            self.started.append(request)
            return prepare(job_id, request, *rest)

        engine.prepare = noting
        return self._fleet.start(engine, gated=gated, model=model)

    def write(self, rows):
        self.source.write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows))

    def arguments(self, *flags, output=None):
        files = [str(self.source), "-o", str(output or self.output)]
        return ["batch", *files, "--redis-url", self.server.url, "--model", MODEL, *flags]

    def run(self, *flags, output=None):
        return self.run_exactly(*self.arguments(*flags, output=output))

    def run_exactly(self, *arguments):
        """In this process."""
        self._monkeypatch.setattr(sys, "argv", ["genq", *map(str, arguments)])
        stdout, stderr = io.StringIO(), io.StringIO()
        with redirect_stdout(stdout), redirect_stderr(stderr), pytest.raises(SystemExit) as stopped:
            main()
        assert stdout.getvalue() == ""
        return Ran(stopped.value.code, stderr.getvalue(), self.rows() if stopped.value.code < 2 else [])

    def spawn(self, *flags, output=None, before=(), **options):
        options = {"stderr": subprocess.PIPE, "text": True} | options
        process = self.enter_context(
            subprocess.Popen([*before, GENQ, *self.arguments(*flags, output=output)], **options)
        )
        self.callback(process.kill)
        return process

    def rows(self, output=None):
        output = output or self.output
        return list(map(json.loads, output.read_text().splitlines())) if output.exists() else []

    def written(self):
        return self.output.read_bytes().count(b"\n") if self.output.exists() else 0

    def jobs(self):
        return [key.decode().removeprefix("rq:job:") for key in self.redis.keys("rq:job:*")]

    def assert_nothing_left(self):
        kept = (b"rq:queues", b"rq:worker", b"genq:served", b"genq:affinity")
        assert [key for key in self.redis.scan_iter() if not key.startswith(kept)] == []
        assert list(self.folder.glob(".*")) == []


@pytest.fixture
def bench(tmp_path, start_server, tiny, monkeypatch):
    with Bench(tmp_path, start_server(), tiny, monkeypatch) as bench:
        yield bench
