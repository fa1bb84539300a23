"""A real worker and engine with no model behind them: `python -m benchmarks.stand_in TINY_MODEL REDIS_URL`."""

import sys
import time

from genq_engine import Engine, EngineSettings
from genq_engine.core.plan import Plan, PlanEntry, ResultEntry, StepResult
from genq_protocol.store import Endpoint
from genq_worker.observe.logs import make_logger
from genq_worker.runtime.process import serve_and_exit
from genq_worker.runtime.stepper import REPORT_INTERVAL
from genq_worker.service import Worker
from genq_worker.settings import WorkerSettings

NAME = "stand-in"
SLOTS = 256
STEP_SECONDS = REPORT_INTERVAL  # So that each step is reported, which is the most that any worker sends.
TOKEN_ID = 100


class StandInExecutor:
    """Each step takes a fixed time, and every job draws the same token."""

    def forward(self, plan: Plan) -> None:
        time.sleep(STEP_SECONDS)

    def sample(self, logits: None, entries: list[PlanEntry]) -> StepResult:
        return [ResultEntry(entry, TOKEN_ID if entry.draws else None) for entry in entries]

    def collect(self, result: StepResult) -> None:
        """The result is already complete."""


if __name__ == "__main__":
    model, url = sys.argv[1:]
    settings = EngineSettings(model=model, threads=1, max_jobs=SLOTS, chunk_size=2048, speculation=False, overlap=False)
    engine = Engine.load(settings)
    engine.executor = StandInExecutor()
    log = make_logger()
    serve_and_exit(Worker(engine, Endpoint.from_url(url), WorkerSettings(NAME, grace=0), log), log)
