"""Workers on threads of the test's own process."""

import asyncio
import time
from contextlib import ExitStack
from dataclasses import replace

from redis import ConnectionError as RedisConnectionError
from redis.asyncio import Redis

from genq.threads.loop_thread import LoopThread
from genq_protocol.store import Store, layout
from genq_worker.embedded import in_background
from genq_worker.observe.logs import make_logger
from genq_worker.service import Worker
from genq_worker.settings import WorkerSettings
from tests.support.engines import PATIENCE, Gate, job_id_in, load, script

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


def claim_and_die(endpoint, jobs=1, lease_ms=1):
    """Claim jobs as a worker would, and then fall silent."""
    offer = {"queue": layout.queue_name(MODEL, "normal"), "jobs": jobs, "with_images": 0}
    offer |= {"cache_tokens": 1000, "prefill_tokens": 1000}
    worker = {"worker": "dead", "execution": "dead-1", "fingerprint": "", "size": {"context": 1000, "cache": 1000}}

    async def claim():
        store = Store(endpoint)
        try:
            await store.run(
                "claim", offers=[offer], lease=lease_ms, slots=jobs, suspect_at=2, can_quarantine=True, **worker
            )
        finally:
            await store.close()

    asyncio.run(claim())


class RunningWorker(ExitStack):
    def __init__(self, engine, endpoint, gated, **settings):
        super().__init__()
        self.engine = engine
        self.endpoint = endpoint
        self.settings = WorkerSettings(**{"model": MODEL, "grace": 0} | settings)
        self.name = self.settings.name
        self.gate = Gate(engine) if gated else None
        self.added = []  # The ids of the jobs that the worker has given its engine.
        self._record_added_jobs()
        self._is_disconnected = False
        self.service = Worker(engine, replace(endpoint, open_pool=self._open_pool), self.settings, make_logger())
        self.enter_context(in_background(self.service))
        if self.gate:
            self.callback(self.gate.open)

    def hand_back(self):
        """Stop a gated worker without letting its jobs go any further."""
        self.engine.step = lambda: None
        self.close()

    def disconnect(self):
        """Nothing that the worker sends reaches Redis until `reconnect`. Unlike a proxy, this works on fakeredis."""
        self._is_disconnected = True

    def reconnect(self):
        self._is_disconnected = False

    def _open_pool(self, **options):
        pool, worker = self.endpoint.open_pool(**options), self

        class Connection(pool.connection_class):
            async def send_packed_command(self, *arguments, **keywords):
                if worker._is_disconnected:
                    raise RedisConnectionError("The test has disconnected this worker.")
                await super().send_packed_command(*arguments, **keywords)

        pool.connection_class = Connection
        return pool

    def _record_added_jobs(self):
        add = self.engine.add

        def add_and_record(prepared, arrival=None):
            add(prepared, arrival)
            self.added.append(job_id_in(prepared.id))

        self.engine.add = add_and_record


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
