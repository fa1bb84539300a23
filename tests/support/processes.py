"""Workers in processes of their own. They fork from a server that has imported torch, and so start in a moment."""

import ctypes
import multiprocessing
import os
import signal
import time
import uuid
from contextlib import ExitStack

from genq_protocol.store import Endpoint
from genq_worker.observe.logs import make_logger
from genq_worker.runtime.process import serve_and_exit
from genq_worker.service import Worker
from genq_worker.settings import WorkerSettings
from tests.support.engines import PATIENCE, before_forward, load
from tests.support.fleet import MODEL

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload([__name__, "transformers.models.llama.modeling_llama"])


def misbehave(engine, step_seconds):
    """Steps take a while. A job past its fifth token does as its id says: `kills`, `hangs` or `hogs`."""

    def make_trouble(plan):
        time.sleep(step_seconds)
        for job in (entry.job for entry in plan.entries if entry.job.completion_tokens >= 5):
            if job.id.startswith("kills"):
                os.kill(os.getpid(), signal.SIGKILL)
            if job.id.startswith("hangs"):
                time.sleep(3600)
            if job.id.startswith("hogs"):
                ctypes.PyDLL(None).sleep(3600)  # With the GIL held.

    before_forward(engine, make_trouble)
    return engine


def _work(url, checkpoint, step_seconds, engine_settings, settings):
    engine = misbehave(load(checkpoint, threads=1, **engine_settings), step_seconds)
    log = make_logger()
    serve_and_exit(Worker(engine, Endpoint.from_url(url), WorkerSettings(**settings), log), log)


class Processes(ExitStack):
    def __init__(self, url, checkpoint, step_seconds=0.0, engine=None, **settings):
        super().__init__()
        self._common = url, checkpoint, step_seconds
        self._engine = engine or {}
        self._settings = {"model": MODEL, "lease": 1} | settings
        self.started = []
        self.callback(self._kill_all)

    def start(self, engine=None, **settings):
        name = f"worker-{uuid.uuid4().hex[:8]}"
        arguments = *self._common, self._engine | (engine or {}), self._settings | settings | {"name": name}
        process = FORKS.Process(target=_work, args=arguments, name=name)
        process.start()
        self.started.append(process)
        return process

    @property
    def alive(self):
        return [process for process in self.started if process.is_alive()]

    def _kill_all(self):
        for process in self.alive:
            process.kill()
            process.join(PATIENCE)


def send(process, signal_number):
    os.kill(process.pid, signal_number)
