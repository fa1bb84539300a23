"""bfloat16 with speculation, which is how models are served.

Each run must equal, to the bit, the same job run alone with no speculation. It must also be close to
transformers in float32.
"""

import random
import re

import pytest

from genq_engine import Progress
from genq_protocol import Request, Sampling
from tests.features.test_constraints import Owner
from tests.features.test_together import FEW, assert_same, relay
from tests.support.engines import PATIENCE, Wrapper, add, before_forward, drain, generate, greedy, load
from tests.support.models import Truth

ROUNDING = 0.2  # In a log-probability, bfloat16 is off by up to about 0.06, and a wrong row by more than 1.
TOKENS = 80
# With three likely tokens, some drafts are right and many are wrong.
REPETITIVE = {"logit_bias": dict.fromkeys(FEW, 12), "logprobs": 0}
PROMPTS = [random.Random(n).choices(FEW, k=length) for n, length in enumerate([40, 17, 33, 48])]


class Drafts:
    """Counts the drafted tokens that an engine accepts and rejects."""

    def __init__(self, engine):
        self.proposed = self.accepted = 0
        self._executor = engine.executor
        Wrapper(engine, sample=self._sample)

    def _sample(self, logits, entries):
        self.proposed += sum(len(entry.draft) for entry in entries if not entry.accepted)
        self.accepted += sum(entry.accepted > 0 for entry in entries)
        return self._executor.sample(logits, entries)

    @property
    def were_right_and_wrong(self):
        return 0 < self.accepted < self.proposed


def load_as_served(model, **settings):
    return load(model, dtype="bfloat16", speculation=True, **settings)


def sampled(seed, **settings):
    return Sampling(**REPETITIVE | {"seed": seed, "max_tokens": TOKENS, "ignore_eos": True} | settings)


@pytest.fixture(scope="module")
def truth(tiny):
    return Truth(tiny)


@pytest.fixture(scope="module")
def undisturbed(tiny):
    engine = load(tiny, dtype="bfloat16")
    return [generate(engine, prompt, sampled(n)) for n, prompt in enumerate(PROMPTS)]


def assert_scored_as_transformers(truth, prompt, outcome):
    """Each token was drawn from the logits that follow the text before it. Returns the true distributions."""
    expected = truth.logits(prompt + outcome.token_ids)[len(prompt) - 1 : -1].log_softmax(dim=1)
    of_tokens = [row[token_id].item() for row, token_id in zip(expected, outcome.token_ids, strict=True)]
    assert [entry.id for entry in outcome.logprobs] == outcome.token_ids
    assert [entry.logprob for entry in outcome.logprobs] == pytest.approx(of_tokens, abs=ROUNDING)
    return expected


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("kv_cache_tokens", [4096, 256])
def test_batched_and_preempted_jobs_follow_the_model(tiny, truth, undisturbed, kv_cache_tokens, overlap):
    engine = load_as_served(tiny, kv_cache_tokens=kv_cache_tokens, chunk_size=16, overlap=overlap)
    drafts = Drafts(engine)
    for n, prompt in enumerate(PROMPTS):
        add(engine, str(n), prompt, sampled(n))
    outcomes = drain(engine)
    assert drafts.were_right_and_wrong
    assert bool(engine.scheduler.preemptions) == (kv_cache_tokens == 256)
    for n, prompt in enumerate(PROMPTS):
        assert (len(outcomes[str(n)].token_ids), outcomes[str(n)].ending) == (TOKENS, "length")
        assert_scored_as_transformers(truth, prompt, outcomes[str(n)])
        assert_same(outcomes[str(n)], undisturbed[n])


def test_a_greedy_job_takes_the_best_token_but_for_rounding(tiny, truth):
    engine = load_as_served(tiny)
    drafts = Drafts(engine)
    outcome = generate(engine, PROMPTS[0], greedy(TOKENS, allowed_token_ids=FEW, logprobs=0))
    expected = assert_scored_as_transformers(truth, PROMPTS[0], outcome)
    assert drafts.were_right_and_wrong
    for row, token_id in zip(expected, outcome.token_ids, strict=True):
        assert row[FEW].max() - row[token_id] < ROUNDING


def test_a_resumed_job_goes_on_from_its_text(tiny, truth, undisturbed):
    begun = undisturbed[0].token_ids[:25]
    engine = load_as_served(tiny)
    drafts = Drafts(engine)
    add(engine, "job", PROMPTS[0], sampled(0), Progress(begun))
    outcome = drain(engine)["job"]
    assert drafts.were_right_and_wrong and len(outcome.token_ids) == TOKENS - len(begun)
    assert_scored_as_transformers(truth, PROMPTS[0] + begun, outcome)
    assert outcome.logprobs == undisturbed[0].logprobs[len(begun) :]


def test_drafts_never_break_a_constraint(tiny, truth):
    engine, pattern = load_as_served(tiny), "([a-c]{3}é){15}"
    drafts = Drafts(engine)
    add(engine, "regex", PROMPTS[0], Sampling(regex=pattern, seed=0, **REPETITIVE))
    add(engine, "schema", PROMPTS[1], Sampling(json_schema=Owner, seed=0, logprobs=0))
    outcomes = drain(engine)
    assert drafts.were_right_and_wrong
    assert re.fullmatch(pattern, outcomes["regex"].text)
    Owner.model_validate_json(outcomes["schema"].text)
    assert_scored_as_transformers(truth, PROMPTS[0], outcomes["regex"])
    assert_scored_as_transformers(truth, PROMPTS[1], outcomes["schema"])


@pytest.mark.parametrize(
    ("limit", "text", "ending"),
    [
        ({"stop": "cabx"}, "abcabcabcab", "stop"),
        ({"stop_token_ids": [ord("x")]}, "abcabcabcabcab", "stop"),
        ({"max_tokens": 15}, "abcabcabcabcabx", "length"),
    ],
)
def test_a_job_ends_in_the_middle_of_a_right_draft(tiny, truth, limit, text, ending):
    """The regex fixes the text, and the prompt has it already, so the drafts run on past the ending."""
    whole = "abcabcabcabcabxyzxyzxyz"
    engine, prompt = load_as_served(tiny), list(f"-.{whole}-.".encode())
    drafts = Drafts(engine)
    outcome = generate(engine, prompt, Sampling(regex=whole, logprobs=0, **limit))
    assert (outcome.text, outcome.ending, len(outcome.token_ids)) == (text, ending, 15)
    assert drafts.accepted
    assert_scored_as_transformers(truth, prompt, outcome)


def test_a_job_cancelled_with_a_draft_in_the_step_leaves_the_cache_sound(tiny, truth, undisturbed):
    engine = load_as_served(tiny)

    def cancel_once_it_has_a_draft(plan):
        if any(
            entry.job.id == "cancelled" and entry.draft and entry.job.completion_tokens > 20 for entry in plan.entries
        ):
            assert engine.cancel("cancelled")

    before_forward(engine, cancel_once_it_has_a_draft)
    add(engine, "cancelled", PROMPTS[0], sampled(0))
    add(engine, "other", PROMPTS[1], sampled(1))
    outcomes = drain(engine)
    assert (outcomes["cancelled"].ending, outcomes["other"].ending) == ("cancelled", "length")
    assert_scored_as_transformers(truth, PROMPTS[0], outcomes["cancelled"])
    assert_scored_as_transformers(truth, PROMPTS[1], outcomes["other"])
    assert_same(outcomes["other"], undisturbed[1])

    longer = PROMPTS[0] + outcomes["cancelled"].token_ids
    job = add(engine, "next", longer, sampled(2))
    assert_same(drain(engine)["next"], generate(load(tiny, dtype="bfloat16"), longer, sampled(2)))
    assert job.cached_tokens > len(PROMPTS[0])


@pytest.mark.parametrize("endpoint", ["redis-server"], indirect=True)
def test_jobs_that_workers_hand_on_through_redis_follow_the_model(client, fleet, tiny, truth, undisturbed):
    drafts = []

    def make_engine():
        engine = load_as_served(tiny)
        drafts.append(Drafts(engine))
        return engine

    jobs = client.submit_many(Request(prompt=prompt, sampling=sampled(n)) for n, prompt in enumerate(PROMPTS))
    relay(fleet, client, make_engine, [10])
    for job, prompt, expected in zip(jobs, PROMPTS, undisturbed, strict=True):
        result = job.result(PATIENCE)
        assert (len(result.token_ids), result.finish_reason) == (TOKENS, "length")
        assert "".join(job.text()) == result.text == bytes(result.token_ids).decode(errors="replace")
        assert_scored_as_transformers(truth, prompt, result)
        assert_same(result, expected)
    assert any(sum(event.type == "started" for event in job.stream()) > 1 for job in jobs)
    assert drafts[-1].were_right_and_wrong
