"""A real worker whose engine only emits tokens: `python -m benchmarks.stand_in TINY_MODEL REDIS_URL`."""

import sys
import time

from genq_engine import Engine, EngineSettings, Update
from genq_engine.interface import Text
from genq_protocol.store import Endpoint
from genq_worker.observe.logs import make_logger
from genq_worker.runtime.process import serve_and_exit
from genq_worker.runtime.stepper import REPORT_INTERVAL
from genq_worker.service import Worker
from genq_worker.settings import WorkerSettings

NAME = "stand-in"
SLOTS = 256
STEP_SECONDS = REPORT_INTERVAL  # So that each step is reported, which is the most that any worker sends.


class StandIn(Engine):
    def step(self) -> None:
        time.sleep(STEP_SECONDS)
        with self._lock:
            for chunk in self.scheduler.schedule():
                job = chunk.job
                self.scheduler.mark_written(chunk)
                job.note_prefill(update := Update(job.id), job.sequence.computed, [])
                if chunk.samples:
                    job.sequence.token_ids.append(100)
                    update.token_ids, update.pieces = [100], [Text("content", " word")]
                if job.completion_tokens == job.max_tokens:
                    self._end(job, update, "length")
                else:
                    self._updates.append(update)


if __name__ == "__main__":
    model, url = sys.argv[1:]
    engine = StandIn.load(EngineSettings(model=model, threads=1, max_jobs=SLOTS, chunk_size=2048))
    log = make_logger()
    serve_and_exit(Worker(engine, Endpoint.from_url(url), WorkerSettings(NAME, grace=0), log), log)
