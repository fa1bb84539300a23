"""Cancelling, the cache and limits, on the engine alone."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from genq_engine import Progress
from genq_engine.executor import hardware
from genq_protocol import JobFailed, ModelError, Request, Sampling
from tests.support.engines import Gate, add, audit, drain, generate, greedy, load, poisoned, random_ids


@pytest.fixture
def engine(tiny):
    return load(tiny, chunk_size=64)


def test_cancelling_long_prompts_as_they_begin_frees_blocks_once(engine, tiny):
    pool = engine.scheduler.pool
    for repeat in range(4):
        for name in "ab":
            add(engine, name, random_ids(500, name), greedy(5))
        for _ in range(repeat):
            engine.step()
        assert [engine.cancel(name) for name in "aabb"] == [True, False, True, False]
        assert pool.free == pool.size
        assert [outcome.ending for outcome in drain(engine).values()] == ["cancelled"] * 2
    prompt = random_ids(500, "a")
    assert generate(engine, prompt, greedy(20)).token_ids == generate(load(tiny), prompt, greedy(20)).token_ids


def test_a_cancel_during_the_last_chunks_forward_pass_ends_the_job_once(engine):
    gate, pool = Gate(engine), engine.scheduler.pool
    add(engine, "job", random_ids(40), greedy(5))
    with ThreadPoolExecutor() as threads:
        step = threads.submit(engine.step)
        gate.wait_until_held()
        assert engine.cancel("job")
        assert pool.free == pool.size
        again = add(engine, "job", random_ids(40), greedy(5))
        gate.open()
        step.result()
    assert [(update.token_ids, update.ending) for update in engine.take_updates()] == [([], "cancelled")]
    assert len(drain(engine)["job"].token_ids) == 5
    assert again.cached_tokens == 0


def test_a_prepared_job_that_was_replaced_or_cancelled_is_refused(engine):
    first, second = (engine.prepare("a", Request(prompt=random_ids(n), sampling=greedy(1))) for n in (3, 7))
    with pytest.raises(ValueError, match="prepared again"):
        engine.add(first)
    engine.add(second)
    engine.step()
    assert engine.take_updates()[0].prefilled == 7
    cancelled = engine.prepare("b", Request(prompt=[1]))
    engine.cancel("b")
    with pytest.raises(ValueError, match="cancelled"):
        engine.add(cancelled)


def test_nan_in_free_blocks_changes_nothing(engine, tiny):
    for cache in engine.executor.caches:
        for part in cache:
            part.fill_(torch.nan)
    prompt = random_ids(37)
    assert generate(engine, prompt, greedy(40)).token_ids == generate(load(tiny), prompt, greedy(40)).token_ids


@pytest.mark.parametrize("poison_at", [16, 32, 48, 61, 150])
def test_a_job_that_makes_nan_fails_alone(tiny, tmp_path, poison_at):
    engine = load(poisoned(tiny, tmp_path), chunk_size=64)
    clean = random_ids(200, below=255)
    bad, sibling = [*clean[:poison_at], 255, *clean[poison_at:]], clean[: poison_at + 1]
    add(engine, "bad", bad, greedy(5))
    add(engine, "sibling", sibling, greedy(3))
    outcomes = drain(engine)
    assert outcomes["bad"].ending.code == "non_finite_logits"
    expected = generate(load(tiny), sibling, greedy(3)).token_ids
    assert outcomes["sibling"].token_ids == expected == generate(engine, sibling, greedy(3)).token_ids


def test_a_seed_gives_the_same_tokens_alone_batched_and_preempted(tiny):
    def sampling(seed):
        return Sampling(seed=seed, max_tokens=100, top_p=0.95, ignore_eos=True)

    alone = [generate(load(tiny), "Once", sampling(seed)).token_ids for seed in range(3)]
    cramped = load(tiny, kv_cache_tokens=192)
    for seed in range(3):
        add(cramped, str(seed), "Once", sampling(seed))
    outcomes = drain(cramped)
    assert cramped.scheduler.preemptions
    assert [outcomes[str(seed)].token_ids for seed in range(3)] == alone
    assert alone[0] != alone[1]


def test_prefill_reports_each_chunk_of_a_power_of_two(tiny):
    engine = load(tiny, chunk_size=50)
    add(engine, "job", random_ids(150), greedy(2))
    for _ in range(4):
        engine.step()
        audit(engine)
    assert [update.prefilled for update in engine.take_updates()] == [64, 128, 150, None]


@pytest.mark.parametrize(("limit", "name"), [({"max_context": 64}, "context"), ({"kv_cache_tokens": 64}, "KV cache")])
def test_a_job_fills_the_room_and_a_prompt_that_leaves_none_is_refused(tiny, limit, name):
    engine = load(tiny, **limit)
    for length in (3, 63):
        outcome = generate(engine, random_ids(length), Sampling(ignore_eos=True, max_tokens=1000))
        assert (len(outcome.token_ids), outcome.ending) == (64 - length, "length")
    with pytest.raises(JobFailed, match=f"64 tokens.*{name} holds 64"):
        engine.prepare("job", Request(prompt=random_ids(64)))


@pytest.mark.parametrize("token_id", [-1, 10**9])
def test_a_damaged_log_cannot_make_the_kernels_read_outside_the_embeddings(engine, token_id):
    with pytest.raises(JobFailed, match="outside the vocabulary"):
        engine.prepare("job", Request(prompt="a"), Progress([97, token_id]))


def test_the_cache_is_sized_within_a_containers_memory(tiny, tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text(f"{10 * 2**20}\n")
    (tmp_path / "memory.stat").write_text(f"anon {2 * 2**20}\nfile 99999999\n")
    monkeypatch.setattr(hardware, "CGROUP", tmp_path)
    caches = load(tiny, kv_cache_tokens=None, device="cpu").executor.caches
    assert 0.9 * 2 * 2**20 < sum(part.nbytes for cache in caches for part in cache) <= 2 * 2**20
    with pytest.raises(ModelError, match="GiB is free"):
        load(tiny, kv_cache_tokens=10**7, device="cpu")


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000"}, 16),
        ({"cpu.max": "250000 100000"}, 2),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
    ],
)
def test_threads_stay_within_a_containers_cpu_limit(tmp_path, monkeypatch, files, threads):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(hardware, "CGROUP", tmp_path)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    assert hardware.default_threads() == threads


def test_the_first_engine_in_a_process_keeps_to_its_threads(tiny):
    program = f"""
import torch
from tests.support.engines import generate, greedy, load
generate(load({str(tiny)!r}, threads=1), "Hi", greedy(2))
print(torch.get_num_threads())
"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, cwd=Path(__file__).parents[2])
    assert ran.stdout == b"1\n"
