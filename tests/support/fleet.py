"""Workers on threads of the test's own process."""

import time
from contextlib import ExitStack

from redis.asyncio import Redis

from genq.loop_thread import LoopThread
from genq_worker.embedded import in_background
from genq_worker.observe.logs import make_logger
from genq_worker.service import Worker
from genq_worker.settings import WorkerSettings
from tests.support.engines import PATIENCE, Gate, load, script

MODEL = "tiny"


def eventually(condition):
    give_up = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < give_up, "the condition never came true"
        time.sleep(0.005)
    return value


def wait_for_text(job, text):
    """Read the stream until it has shown `text`."""
    seen = ""
    for piece in job.text(idle_timeout=PATIENCE):
        if (seen := seen + piece).startswith(text):
            return
    raise AssertionError(f"the job wrote {seen!r}, not {text!r}")


class RunningWorker(ExitStack):
    def __init__(self, engine, endpoint, gated, **settings):
        super().__init__()
        self.engine = engine
        self.endpoint = endpoint
        self.settings = WorkerSettings(**{"model": MODEL, "grace": 0} | settings)
        self.name = self.settings.name
        self.gate = Gate(engine) if gated else None
        self.service = Worker(engine, endpoint, self.settings, make_logger())
        self.enter_context(in_background(self.service))
        if self.gate:
            self.callback(self.gate.open)

    def hand_back(self):
        """Stop a gated worker without letting its jobs go any further."""
        self.engine.step = lambda: None
        self.close()


class Fleet(ExitStack):
    def __init__(self, endpoint, default_checkpoint):
        super().__init__()
        self._endpoint = endpoint
        self._default_checkpoint = default_checkpoint

    def start(self, engine=None, *, writes=None, gated=False, **settings):
        engine = engine or load(self._default_checkpoint)
        if writes is not None:
            script(engine, writes)
        return self.enter_context(RunningWorker(engine, self._endpoint, gated, **settings))


class RawRedis:
    """Plain commands, on either kind of server."""

    def __init__(self, endpoint):
        self._loop = LoopThread("raw-redis")
        self._redis = Redis.from_pool(endpoint.open_pool(protocol=2))

    def __getattr__(self, command):
        return lambda *args, **options: self._loop.run(getattr(self._redis, command)(*args, **options))

    def close(self):
        self._loop.stop_after(self._redis.aclose())
        self._loop.thread.join()
