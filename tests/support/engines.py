"""Ways to drive an engine, and to stand in for its model."""

import json
import random
import shutil
import threading
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file

from genq_engine import Engine, EngineSettings, Progress
from genq_engine.core.speculation.costs import PassCost
from genq_engine.interface import Text
from genq_protocol import FailedCall, Request, Sampling, ToolCall

PATIENCE = 60  # For things that must happen. Nothing waits this long unless the test is failing.


def load(model, **settings):
    """Speculation is off unless asked for, so that a step is a token."""
    usual = {"device": "cpu", "dtype": "float32", "kv_cache_tokens": 4096, "speculation": False}
    return Engine.load(EngineSettings(model=model, **usual | settings))


# A large model that is bound by memory up to 8 tokens, and a draft model that is twenty times as fast.
TARGET_COST, DRAFT_COST = PassCost([1, 8, 16], [1.0, 1.1, 2.0]), PassCost([1, 8, 16], [0.05, 0.055, 0.1])


def load_drafting(model, draft_model, load=load, **settings):
    """The passes are not timed, so the engine makes the same choices on every machine."""
    with patch("genq_engine.assembly.measure_pass_cost", side_effect=[TARGET_COST, DRAFT_COST]):
        return load(model, draft_model=draft_model, speculation=True, **settings)


@contextmanager
def threads_restored():
    """An engine's default thread count is torch's, so a test that changes it would affect later tests."""
    threads = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def random_ids(length, seed=0, below=256):
    return random.Random(f"{length} {seed}").choices(range(below), k=length)


def greedy(max_tokens, **settings):
    return Sampling(temperature=0, max_tokens=max_tokens, ignore_eos=True, **settings)


@dataclass
class Outcome:
    updates: list = field(default_factory=list)

    def __getattr__(self, name):
        """token_ids, logprobs, prompt_logprobs or pieces, from all the updates."""
        return [item for update in self.updates for item in getattr(update, name)]

    @property
    def ending(self):
        return self.updates[-1].ending if self.updates else None

    @property
    def text(self):
        return "".join(update.text for update in self.updates)

    @property
    def reasoning(self):
        return "".join(piece.text for piece in self.pieces if isinstance(piece, Text) and piece.kind == "reasoning")

    @property
    def calls(self):
        functions = (piece.function for piece in self.pieces if isinstance(piece, ToolCall))
        return [(function.name, json.loads(function.arguments)) for function in functions]

    @property
    def failed_calls(self):
        return [piece for piece in self.pieces if isinstance(piece, FailedCall)]


def audit(engine):
    engine.scheduler.pool.audit(sequence for job in engine.scheduler.jobs for sequence in job.sequences)


def drain(engine):
    """Step until idle, checking the block pool after every step."""
    while engine.busy:
        engine.step()
        audit(engine)
    outcomes = defaultdict(Outcome)
    for update in engine.take_updates():
        outcome = outcomes[update.job_id]
        assert outcome.ending is None, "an update followed the ending"
        outcome.updates.append(update)
    assert engine.scheduler.pool.free == engine.scheduler.pool.size
    return outcomes


def add(engine, job_id, prompt, sampling, progress=None, **fields):
    """`prompt` is text, ids or messages."""
    form = "messages" if isinstance(prompt[0], dict) else "prompt"
    engine.add(engine.prepare(job_id, Request(**{form: prompt}, sampling=sampling, **fields), progress))
    return engine.jobs[job_id]


def prompts_of(engine, request):
    """The token ids that the model would read: the prompt's, and under guidance the negative prompt's."""
    return [sequence.token_ids for sequence in engine.intake.prepare("job", request, Progress(), bool).sequences]


def job_id_in(execution_id):
    """A worker names each job to its engine by the job's id and the claim's."""
    return execution_id.partition(":")[0]


def generate(engine, prompt, sampling, **fields):
    add(engine, "only", prompt, sampling, **fields)
    return drain(engine)["only"]


class Wrapper:
    """Takes the place of an engine's executor, and passes every call but these `methods` on to it."""

    def __init__(self, engine, **methods):
        self.wrapped = engine.executor
        vars(self).update(methods)
        engine.executor = self

    def __getattr__(self, name):
        return getattr(self.wrapped, name)


def before_forward(engine, hook):
    """Call `hook` with each step's plan, and then run the step as usual."""
    wrapped = engine.executor

    def forward(plan):
        hook(plan)
        return wrapped.forward(plan)

    Wrapper(engine, forward=forward)


def note_passes(engine, describe):
    """A list that gains `describe(plan)` for each forward pass from now on."""
    notes = []
    before_forward(engine, lambda plan: notes.append(describe(plan)))
    return notes


def segment_lengths(plan):
    return [len(segment.token_ids) for entry in plan.entries for segment in entry.segments]


def count_passes(engine):
    """A list that gains the number of tokens in each forward pass from now on."""
    return note_passes(engine, lambda plan: sum(segment_lengths(plan)))


def script(engine, output):
    """Make the model all but sure of `output` (text or ids) for every job, and then of EOS for ever."""
    tokenizer = engine.checkpoint.tokenizer
    token_ids = tokenizer.encode(output, add_special_tokens=False) if isinstance(output, str) else list(output)

    def forward(plan):
        logits = torch.zeros(plan.logit_rows, engine.checkpoint.vocabulary.size)
        for entry in plan.entries:
            written = entry.job.completion_tokens + entry.job.awaits_token
            for ahead in range(entry.draws + len(entry.draft)):
                at = written + ahead
                logits[entry.row + ahead, token_ids[at] if at < len(token_ids) else tokenizer.eos_token_id] = 1000
        return logits

    Wrapper(engine, forward=forward)
    return engine


def poisoned(model, folder, token_id=255):
    """A copy of a checkpoint in which this token's embedding is NaN."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    weights = load_file(f"{model}/model.safetensors")
    weights["model.embed_tokens.weight"][token_id] = torch.nan
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def user(content):
    return [{"role": "user", "content": content}]


class Gate:
    """Holds each step between its plan and its forward pass, until the test lets it through."""

    def __init__(self, engine):
        self.steps_begun = 0
        self._allowed = 0
        self._changed = threading.Condition()
        before_forward(engine, self._wait_until_allowed)

    def allow(self, steps):
        with self._changed:
            self._allowed += steps
            self._changed.notify_all()

    def open(self):
        self.allow(10**9)

    def wait_until_held(self):
        with self._changed:
            assert self._changed.wait_for(lambda: self.steps_begun > self._allowed, PATIENCE)

    def _wait_until_allowed(self, _plan):
        with self._changed:
            self.steps_begun += 1
            self._changed.notify_all()
            assert self._changed.wait_for(lambda: self.steps_begun <= self._allowed, 2 * PATIENCE)
