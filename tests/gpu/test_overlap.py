"""Launching a step before the last one is recorded changes when updates come, and nothing else.

These run on a CPU, which does the work in the order in which it is given, as a GPU does.
"""

import random

import pytest

from genq_protocol import Sampling
from tests.features.test_together import FEW, SETTINGS, assert_same
from tests.support.engines import (
    Outcome,
    Wrapper,
    add,
    audit,
    count_passes,
    drain,
    generate,
    greedy,
    load,
    load_drafting,
    note_passes,
    poisoned,
    random_ids,
    script,
)


@pytest.fixture(scope="module")
def plain(tiny):
    return load(tiny)


def note_order(engine):
    calls, executor = note_passes(engine, lambda _plan: "launch"), engine.executor
    Wrapper(engine, collect=lambda result: calls.append("wait") or executor.collect(result))
    return calls


@pytest.mark.parametrize("speculation", [False, True])
def test_each_step_is_launched_before_the_last_is_waited_for(tiny, speculation):
    engine = script(load(tiny, overlap=True, speculation=speculation), "abcd")
    calls = note_order(engine)
    assert generate(engine, "x", greedy(4)).text == "abcd"
    assert calls == ["launch", *["launch", "wait"] * 3, "wait"]


@pytest.mark.parametrize(("kv_cache_tokens", "speculation"), [(4096, False), (192, False), (256, True)])
def test_any_mix_of_arrivals_cancels_and_preemptions_writes_the_same(tiny, plain, kv_cache_tokens, speculation):
    engine = load(tiny, overlap=True, kv_cache_tokens=kv_cache_tokens, chunk_size=16, speculation=speculation)
    rng, shared, jobs, waiting = random.Random(kv_cache_tokens), random.Random(0).choices(FEW, k=40), {}, []
    for n, fields in enumerate([*SETTINGS, {"stop": "ab"}, {"stop_token_ids": FEW[:1]}, {"prompt_logprobs": 0}] * 2):
        common = {"logit_bias": dict.fromkeys(FEW, 9), "logprobs": rng.choice([None, 1]), "min_tokens": 0}
        sampling = Sampling(seed=n, max_tokens=rng.choice([0, 1, 2, 25, 40]), **fields | common)
        waiting.append((str(n), shared[: rng.choice([1, 16, 33, 40])], sampling))
    expected = {name: generate(plain, prompt, sampling) for name, prompt, sampling in waiting}

    overlapped = 0
    while waiting or engine.busy:
        if waiting and rng.random() < 0.4:
            name, prompt, sampling = waiting.pop()
            jobs[name] = add(engine, name, prompt, sampling, priority=rng.choice(["high", "normal", "low"]))
        if jobs and rng.random() < 0.1:
            engine.cancel(rng.choice(list(jobs)))
        engine.step()
        audit(engine)
        overlapped += any(job.awaits_token for job in engine.scheduler.jobs)

    for name, outcome in drain(engine).items():
        assert jobs[name].usage.completion_tokens == len(outcome.token_ids)
        if outcome.ending == "cancelled":
            assert outcome.token_ids == expected[name].token_ids[: len(outcome.token_ids)]
        else:
            assert_same(outcome, expected[name])
            assert outcome.ending == expected[name].ending
    assert overlapped > 20 and bool(engine.scheduler.preemptions) == (kv_cache_tokens < 4096)


def test_a_job_preempted_with_its_token_in_flight_keeps_it(tiny, plain):
    engine, prompt = load(tiny, overlap=True, max_jobs=1), random_ids(20)
    add(engine, "low", prompt, greedy(5), priority="low")
    engine.step()
    add(engine, "high", random_ids(3), greedy(2), priority="high")
    outcome = drain(engine)["low"]
    assert engine.scheduler.preemptions == 1
    assert outcome.token_ids == generate(plain, prompt, greedy(5)).token_ids
    assert [update.prefilled for update in outcome.updates] == [20, None, None, None, None]


def test_a_placeholder_token_never_names_a_cached_block(tiny, plain):
    block_size = plain.scheduler.pool.block_size
    engine, prompt = load(tiny, overlap=True), random_ids(block_size - 1)
    written = generate(engine, prompt, greedy(3)).token_ids
    for following, cached in ((written[0], block_size), (0, 0)):
        job = add(engine, "next", [*prompt, following, 1], sampling := greedy(2, logprobs=0))
        assert_same(drain(engine)["next"], generate(plain, [*prompt, following, 1], sampling))
        assert job.cached_tokens == cached


def test_jobs_that_arrive_together_still_compute_their_prefix_once(tiny):
    engine = load(tiny, overlap=True)
    jobs = [add(engine, str(n), [*random_ids(64), n], greedy(2)) for n in range(3)]
    drain(engine)
    assert [job.cached_tokens for job in jobs] == [0, 64, 64]


@pytest.mark.parametrize("poison_at", [32, 61, 150])
def test_a_job_that_makes_nan_fails_alone(tiny, tmp_path, plain, poison_at):
    engine, clean = load(poisoned(tiny, tmp_path), overlap=True, chunk_size=64), random_ids(200, below=255)
    add(engine, "bad", [*clean[:poison_at], 255, *clean[poison_at:]], greedy(5))
    add(engine, "sibling", sibling := clean[: poison_at + 1], greedy(3))
    outcomes, expected = drain(engine), generate(plain, sibling, greedy(3)).token_ids
    assert (outcomes["bad"].ending.code, outcomes["bad"].token_ids) == ("non_finite_logits", [])
    assert outcomes["sibling"].token_ids == expected == generate(engine, sibling, greedy(3)).token_ids


def test_a_paused_job_gets_the_token_that_was_in_flight(tiny, plain):
    engine = load(tiny, overlap=True)
    add(engine, "paused", "Once", greedy(6))
    engine.step()
    engine.run_only("suspect")
    add(engine, "suspect", "Twice", greedy(2))
    while engine.busy:
        engine.step()
    first = Outcome([update for update in engine.take_updates() if update.job_id == "paused"]).token_ids
    engine.run_only(None)
    assert len(first) == 1
    assert first + drain(engine)["paused"].token_ids == generate(plain, "Once", greedy(6)).token_ids


def test_overlap_gives_way_to_drafts_for_a_job_that_copies_its_prompt(tiny):
    text = random_ids(200, below=128)
    engine = script(load(tiny, overlap=True, speculation=True), text)
    passes = count_passes(engine)
    assert generate(engine, text, greedy(200)).token_ids == text
    assert len(passes) < len(text) / 6


def test_steps_still_overlap_where_a_draft_model_would_not_pay(tiny):
    engine = script(load_drafting(tiny, tiny, overlap=True), "abcd")
    calls = note_order(engine)
    for n in range(16):
        add(engine, str(n), "x", greedy(4))
    drain(engine)
    assert calls == ["launch", *["launch", "wait"] * 3, "wait"]
