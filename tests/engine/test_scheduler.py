"""The scheduler and block pool in the real step loop, with a fake executor that notes what each cache slot holds."""

import random
import subprocess
import sys
from collections import Counter

import pytest

from genq_engine.core.block_pool import BlockPool
from genq_engine.core.job import Job
from genq_engine.core.loop import StepLoop
from genq_engine.core.plan import ResultEntry
from genq_engine.core.scheduler import Scheduler
from genq_engine.core.sequence import Sequence
from genq_protocol import Sampling

BLOCK = 4
MAX_SCORED = 6
HIGH, NORMAL, LOW = range(3)


class Inert:
    """Stands in for a job's sampler chain and for its text output, which play no part in scheduling."""

    mu = None
    stopped = has_called = False

    def push(self, *_, **__):
        return []

    adapt = finish = push


class FakeExecutor:
    """Checks each plan, and that every job reads only the keys that its own prefix wrote."""

    def __init__(self, scheduler):
        self.passes = self.tokens_computed = 0
        self.during_forward = lambda: None
        self._scheduler = scheduler
        self._slots = {}

    def forward(self, plan):
        self.passes += 1
        prefills = [entry for entry in plan.entries if not entry.job.decoding]
        assert sum(job.running for job in self._scheduler.jobs) <= self._scheduler.max_jobs
        assert sum(sum(entry.chunk.lengths) for entry in prefills) <= self._scheduler.chunk_size + 1
        assert sum(len(entry.scored_ids) for entry in plan.entries) <= MAX_SCORED
        for entry in plan.entries:
            self._check(entry)
            for segment in entry.segments:
                self._write(segment)
        self.during_forward()

    def sample(self, _logits, entries):
        return [ResultEntry(entry, self._draw(entry), prompt_logprobs=entry.scored_ids) for entry in entries]

    def collect(self, _result):
        pass

    def _draw(self, entry):
        return sum(entry.job.sequence.token_ids) % 3 if entry.draws else None

    def _check(self, entry):
        assert entry.job.running, "a preempted job would write to blocks that it no longer has"
        assert entry.segments
        for sequence, length in zip(entry.job.sequences, entry.chunk.lengths, strict=True):
            assert sequence.computed <= sequence.reusable, "the cache would hide logits that are wanted"
            assert (sequence.pending == length) == entry.chunk.samples
        if entry.chunk.samples:
            assert len(entry.scored_ids) == len(entry.job.sequence.unscored)

    def _write(self, segment):
        self.tokens_computed += len(segment.token_ids)
        token_ids = segment.sequence.token_ids[: segment.start] + segment.token_ids
        for position in range(len(token_ids)):
            slot = (segment.blocks[position // BLOCK], position % BLOCK)
            meaning = (segment.sequence.cache_scope, token_ids[: position + 1])
            if position >= segment.start:
                self._slots[slot] = meaning
            assert self._slots[slot] == meaning, "a job would read another prefix's keys"


class Bench:
    def __init__(self, blocks=64, max_jobs=8, chunk_size=16, break_even=1000):
        self.pool = BlockPool(blocks, BLOCK)
        self.scheduler = Scheduler(self.pool, max_jobs, chunk_size, MAX_SCORED, break_even)
        self.executor = FakeExecutor(self.scheduler)
        self.loop = StepLoop(self.scheduler, self.executor)
        self.added = []
        self.endings = Counter()

    def add(self, prompt, new_tokens=1, rank=NORMAL, scope=None, negative=None, scored=False):
        job = Job(
            id=str(len(self.added)),
            sequences=[Sequence(list(ids), scope) for ids in (prompt, negative) if ids],
            rank=rank,
            sampling=Sampling(),
            prompt_tokens=len(prompt),
            max_tokens=new_tokens,
            stop_ids=frozenset(),
            chain=Inert(),
            output=Inert(),
            images={},
            unsent_logprobs=[],
            **dict.fromkeys(["needs_to_go_on", "prompt_time", "constraint", "drafter"]),
        )
        job.sequence.unscored = range(len(prompt) - 1 if scored else 0)
        self.added.append(job)
        self.loop.add_job(job)
        return job

    def end(self, job):
        assert self.loop.cancel(job.id)
        self._count_endings()

    def step(self, cancel_midway=()):
        expected_passes = self.executor.passes + bool(self.scheduler.jobs)
        self.executor.during_forward = lambda: [self.end(job) for job in cancel_midway]
        self.loop.step()
        assert self.executor.passes == expected_passes, "deadlock"
        self._count_endings()
        self.pool.audit(sequence for job in self.scheduler.jobs for sequence in job.sequences)

    def finish(self):
        for _ in range(20_000):
            if not self.scheduler.jobs:
                return
            self.step()
        raise AssertionError("livelock")

    def _count_endings(self):
        self.endings.update(self.added[int(update.job_id)] for update in self.loop.take_updates() if update.ending)


def test_the_loop_needs_no_tensor_library():
    program = "import sys, genq_engine.core.loop; print({'torch', 'numpy', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


@pytest.mark.parametrize("seed", range(150))
def test_random_arrivals_and_cancels_leak_nothing_and_end_each_job_once(seed, monkeypatch):
    monkeypatch.setattr("genq_protocol.priorities.LOW_PRIORITY_INTERVAL", [1, 2, 16][seed % 3])
    rng = random.Random(seed)
    blocks = rng.randint(2, 16)
    max_jobs, chunk_size = rng.randint(1, 6), rng.choice([1, 2, 8, 32])
    bench = Bench(blocks, max_jobs, chunk_size, break_even=[5, 1000][seed % 2])
    stems = [rng.choices(range(3), k=blocks * BLOCK) for _ in range(2)]
    for _ in range(80):
        for _ in range(rng.choice([0, 0, 0, 1, 3])):
            total = rng.randint(2, blocks * BLOCK)
            length = rng.randint(1, total - 1)
            shared = rng.randint(0, length)
            prompt = rng.choice(stems)[:shared] + rng.choices(range(3), k=length - shared)
            negative = rng.choice(stems)[: rng.randint(1, total)] if rng.random() < 0.5 else None
            if negative and (room := bench.pool.room_after([length, len(negative)])) > 0:
                total = min(total, length + room)
            else:
                negative = None
            scope = rng.choice([None, None, "other"])
            bench.add(prompt, total - length, rng.randrange(3), scope, negative, scored=rng.random() < 0.2)
        if bench.scheduler.jobs and rng.random() < 0.15:
            bench.end(rng.choice(bench.scheduler.jobs))
        if rng.random() < 0.03:
            bench.pool.forget_idle()
        bench.step(cancel_midway=[job for job in bench.scheduler.jobs if rng.random() < 0.02])
    bench.finish()
    assert bench.endings == Counter(bench.added)
    assert bench.pool.free == blocks


def test_a_long_prompt_does_not_stall_a_decoding_job():
    bench = Bench()
    talker = bench.add([1, 2], new_tokens=50)
    bench.step()
    long = bench.add(range(100))
    for step in range(1, 6):
        bench.step()
        assert (len(talker.sequence.token_ids), long.sequence.computed) == (3 + step, 16 * step)


def chunks_of(bench, job):
    lengths = []
    while not job.decoding:
        before = job.sequence.computed
        bench.step()
        lengths.append(job.sequence.computed - before)
    return lengths


@pytest.mark.parametrize(
    ("beside", "expected"),
    [(None, [16] * 7), (NORMAL, [16] * 2 + [8] * 8 + [4] * 4), (HIGH, [4] * 8 + [2] * 32 + [1] * 15)],
)
def test_chunks_shrink_with_depth_beside_a_stream_and_more_beside_an_urgent_one(beside, expected):
    bench = Bench(blocks=100, break_even=32)
    if beside is not None:
        bench.add([200], 200, beside)
        bench.step()
    assert chunks_of(bench, bench.add(range(112), new_tokens=5)) == expected


def test_short_prompts_pass_a_long_one_which_keeps_half_of_the_steps():
    bench = Bench(blocks=100)
    long = bench.add(range(300))
    bench.step()
    assert bench.scheduler.room(NORMAL) == (7, 16, 16)
    short = [bench.add([n] * 16) for n in range(5)]
    for _ in range(10):
        bench.step()
    assert [bench.endings[job] for job in short] == [1] * 5 and long.sequence.computed == 16 * 6


def test_jobs_that_arrive_together_compute_their_prefix_once():
    bench = Bench(chunk_size=256)
    jobs = [bench.add([*range(40), 100 + n]) for n in range(5)]
    bench.finish()
    assert bench.executor.tokens_computed == 40 + 5
    assert [job.cached_tokens for job in jobs] == [0, 40, 40, 40, 40]


def test_generated_tokens_are_reused_and_the_last_prompt_token_never_is():
    bench = Bench()
    first = bench.add(range(6), new_tokens=11)
    bench.finish()
    next_turn, exact = bench.add(first.sequence.token_ids), bench.add(first.sequence.token_ids[:16])
    bench.finish()
    assert (next_turn.cached_tokens, exact.cached_tokens) == (16, 12)


def test_a_prompt_dropped_before_its_forward_pass_leaves_nothing_to_reuse():
    bench = Bench()
    dropped = bench.add(range(13))
    bench.scheduler.schedule()
    bench.end(dropped)
    again = bench.add(range(13))
    bench.finish()
    assert again.cached_tokens == 0


def test_equal_hashes_and_other_scopes_reuse_nothing():
    one, other = [0, 1, 2, 3, 9], [2**61 - 1, 1, 2, 3, 9]
    assert hash(tuple(one[:BLOCK])) == hash(tuple(other[:BLOCK]))
    bench = Bench()
    bench.add(one)
    bench.finish()
    jobs = [bench.add(other), bench.add(one, scope="a"), bench.add(one, scope="b"), bench.add(one)]
    bench.finish()
    assert [job.cached_tokens for job in jobs] == [0, 0, 0, 4]


def test_cancelling_a_waiting_job_that_matches_a_prefix_leaves_the_counts_alone():
    bench = Bench(max_jobs=1)
    bench.add(range(12), new_tokens=3)
    bench.step()
    bench.step()
    before = bench.pool.free
    waiting = bench.add([*range(12), 7])
    bench.scheduler.schedule()
    assert len(bench.pool.cached_prefix(waiting.sequence)) == 3
    bench.end(waiting)
    assert bench.pool.free == before


def test_the_least_urgent_job_is_preempted_when_blocks_run_out():
    bench = Bench(blocks=6)
    low, high = bench.add([1] * 4, 16, LOW), bench.add([2] * 4, 16, HIGH)
    while not bench.scheduler.preemptions:
        bench.step()
    assert high.running and not low.running


def test_a_promoted_job_does_not_preempt_one_that_is_already_in_the_step(monkeypatch):
    monkeypatch.setattr("genq_protocol.priorities.LOW_PRIORITY_INTERVAL", 1)
    bench = Bench(max_jobs=2)
    jobs = [bench.add([rank] * 3, 2, rank) for rank in (LOW, HIGH, NORMAL)]
    bench.finish()
    assert bench.endings == Counter(jobs)


def test_nobody_is_preempted_for_a_job_that_still_would_not_fit():
    bench = Bench(blocks=10, chunk_size=64)
    bench.add([1] * 17, 3, HIGH)
    low = bench.add([2], 3, LOW)
    bench.step()
    big = bench.add([3] * 24, 1, HIGH)
    bench.step()
    assert low.running and not big.running


def test_an_urgent_job_preempts_and_a_flood_of_them_starves_nobody():
    bench = Bench(max_jobs=2)
    background = [bench.add([n], 20, rank) for n, rank in enumerate([LOW, NORMAL])]
    bench.step()
    urgent = bench.add([9], 2, HIGH)
    bench.step()
    assert urgent.running
    for _ in range(200):
        while len(bench.scheduler.jobs) < 6:
            bench.add([9], 2, HIGH)
        bench.step()
    assert [bench.endings[job] for job in background] == [1, 1]


def test_room_counts_less_urgent_work_and_cached_prefixes_as_free():
    bench = Bench(blocks=10, max_jobs=2, chunk_size=16)
    bench.add(range(14), 10, LOW)
    bench.step()
    assert bench.scheduler.room(HIGH) == (2, 40, 32)
    assert bench.scheduler.room(LOW) == (1, 20, 32)
    bench.add([*range(12), 50, 51], 1, LOW)
    assert bench.scheduler.room(LOW) == (0, 12, 30)


def test_small_jobs_pass_one_that_does_not_fit_and_cannot_delay_it():
    bench = Bench(blocks=40, chunk_size=256)
    elder = bench.add([1] * 60, new_tokens=30)
    large = bench.add([2] * 120)
    while not bench.endings[elder]:
        if bench.scheduler.room(NORMAL).cache_tokens >= 16 and len(bench.scheduler.jobs) < 4:
            bench.add([3 + len(bench.added)] * 4, new_tokens=40)
        bench.step()
    assert [job.running for job in bench.scheduler.jobs] == [False, True, True]
    assert bench.pool.free < bench.pool.blocks_for(large.sequence)
    bench.step()
    assert bench.endings[large] == 1
    bench.finish()
