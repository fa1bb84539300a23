"""Ways to drive an engine, and to stand in for its model."""

import random
import threading
from collections import defaultdict
from dataclasses import dataclass, field

from genq_engine import Engine, EngineSettings
from genq_protocol import Request, Sampling
from tests.support.models import EOS

PATIENCE = 60  # For things that must happen. Nothing waits this long unless the test is failing.


def load(model, **settings):
    return Engine.load(EngineSettings(model=model, **{"dtype": "float32", "kv_cache_tokens": 4096} | settings))


def random_ids(length, seed=0, below=256):
    return random.Random(f"{length} {seed}").choices(range(below), k=length)


def greedy(max_tokens, **settings):
    return Sampling(temperature=0, max_tokens=max_tokens, ignore_eos=True, **settings)


@dataclass
class Outcome:
    token_ids: list = field(default_factory=list)
    pieces: list = field(default_factory=list)
    ending: object = None

    @property
    def text(self):
        return "".join(self.pieces)


def audit(engine):
    engine.scheduler.pool.audit(job.sequence for job in engine.scheduler.jobs)


def drain(engine):
    """Step until idle, checking the block pool after every step."""
    while engine.busy:
        engine.step()
        audit(engine)
    outcomes = defaultdict(Outcome)
    for update in engine.take_updates():
        outcome = outcomes[update.job_id]
        assert outcome.ending is None, "an update followed the ending"
        outcome.token_ids += update.token_ids
        outcome.pieces.append(update.text)
        outcome.ending = update.ending
    assert engine.scheduler.pool.free == engine.scheduler.pool.size
    return outcomes


def add(engine, job_id, prompt, sampling, **fields):
    job = engine.prepare(job_id, Request(prompt=prompt, sampling=sampling, **fields))
    engine.add(job)
    return job


def generate(engine, prompt, sampling, **fields):
    add(engine, "only", prompt, sampling, **fields)
    return drain(engine)["only"]


def script(engine, output):
    """Make the model write `output` (text or ids) for every job, and then EOS for ever."""
    token_ids = list(output.encode() if isinstance(output, str) else output)
    engine.runner.run = lambda work: [token_ids[at] if at < len(token_ids) else EOS for at in work.positions]
    return engine


class Gate:
    """Holds each step in the middle of its forward pass until the test lets it through."""

    def __init__(self, engine):
        self.steps_begun = 0
        self._allowed = 0
        self._changed = threading.Condition()
        self._run, engine.runner.run = engine.runner.run, self._run_when_allowed

    def allow(self, steps):
        with self._changed:
            self._allowed += steps
            self._changed.notify_all()

    def open(self):
        self.allow(10**9)

    def wait_until_held(self):
        with self._changed:
            assert self._changed.wait_for(lambda: self.steps_begun > self._allowed, PATIENCE)

    def _run_when_allowed(self, work):
        with self._changed:
            self.steps_begun += 1
            self._changed.notify_all()
            assert self._changed.wait_for(lambda: self.steps_begun <= self._allowed, 2 * PATIENCE)
        return self._run(work)
