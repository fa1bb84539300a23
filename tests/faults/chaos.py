"""Many jobs on real workers and a real Redis, under seeded random faults: `python -m tests.faults.chaos`."""

import argparse
import asyncio
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress

from genq import AsyncClient, RedisUnavailable, Request, Sampling
from genq_worker.redis.private_server import find_server
from tests.support.chats import TOOLS, save_chat_model
from tests.support.engines import Outcome, drain, load, threads_restored, user
from tests.support.fleet import MODEL, eventually
from tests.support.processes import Processes, send
from tests.support.servers import Pair

AT_ONCE, LEASE = 60, 1.0
TIMEOUT = 1.5 * LEASE  # Longer than the lease, as it is by default, and shorter than some stalls.
FAULTS = ["kill", "freeze", "drain", "restart redis", "stall redis", "drop connections", "failover", "half-open"]

# A fault strikes one worker at a time, so one of the two large workers is always there for a long job.
SMALL = 768  # Tokens.
LARGE_WORKERS = [{"kv_cache_tokens": 3072}] * 2
SMALL_WORKERS = [{"kv_cache_tokens": SMALL}, {"kv_cache_tokens": 3072, "max_context": SMALL}]
WORKERS = LARGE_WORKERS + SMALL_WORKERS

THINK, END_THINK, CALL, END_CALL = range(259, 263)
FEW = list("aboz€".encode())  # Repeats, half-written characters and half-matched stops are then common.
KINDS = [
    {"sampling": {"allowed_token_ids": FEW, "dry_multiplier": 1, "repeat_penalty": 1.2, "stop": "ozzo"}},
    {"sampling": {"mirostat": 1, "mirostat_tau": 4, "logprobs": 1}},
    {"sampling": {"mirostat": 2, "prompt_logprobs": 0}},
    {"sampling": {"guidance_scale": 2, "negative_prompt": "No", "top_p": 0.9, "xtc_probability": 0.3}},
    {"sampling": {"regex": "([a-z]{2}[é🎉]){8}", "logit_bias": {THINK: 5, END_THINK: 4}}},
    {"sampling": {"logit_bias": {CALL: 3, END_CALL: 3}}, "tools": TOOLS[1:]},
    {"sampling": {"max_tokens": 90}, "tools": TOOLS[:1], "tool_choice": "required", "think": False},
]


def make_requests(rng, count):
    for number in range(count):
        kind = rng.choice(KINDS)
        sampling = Sampling(**{"max_tokens": rng.randint(1, 80), "seed": number} | kind["sampling"])
        # Some long prompts are too long for a small worker. Others fit, until their answers grow.
        padding = rng.randint(SMALL - 120, SMALL) if rng.random() < 0.15 else rng.randrange(40)
        yield Request(
            **kind | {"sampling": sampling},
            messages=user("x" * padding + str(number)),
            priority=rng.choice(["high", "normal", "normal", "low"]),
            job_id=f"job-{number}",
        )


@threads_restored()
def undisturbed(checkpoint, dtype, requests):
    """Unlike the workers, this engine does not speculate, and it has larger chunks and batches."""
    engine, outcomes = load(checkpoint, dtype=dtype, kv_cache_tokens=2**15, threads=1), {}
    for first in range(0, len(requests), 64):
        for request in requests[first : first + 64]:
            engine.add(engine.prepare(request.job_id, request))
        while engine.busy:  # `drain` would audit the cache after each step, which takes most of the time.
            engine.step()
        outcomes |= drain(engine)
    return outcomes


class Chaos:
    def __init__(self, servers, url, workers, seed):
        self.counts = Counter()
        self._servers, self._url, self._workers = servers, url, workers
        self._rng = random.Random(seed)
        self._fleet = []

    async def run(self, requests, expected, faults):
        """The faults are spread evenly over the jobs, so that each one finds work in flight."""
        slots, every = asyncio.Semaphore(AT_ONCE), len(requests) / (faults + 1)
        self._fleet = [await asyncio.to_thread(self._workers.start, size) for size in WORKERS]
        await asyncio.to_thread(self._wait_for_large_workers)
        plan = [FAULTS[n % len(FAULTS)] for n in range(faults)]
        self._rng.shuffle(plan)
        cancels = {r.job_id: self._rng.randint(0, 6) for r in requests if self._rng.random() < 0.1}
        async with AsyncClient(self._url, model=MODEL) as client, asyncio.TaskGroup() as tasks:
            await client.workers()
            troubling = None
            for number, request in enumerate(requests):
                await slots.acquire()
                following = self._follow(client, request, expected[request.job_id], cancels.get(request.job_id))
                tasks.create_task(following).add_done_callback(lambda _: slots.release())
                if plan and number >= (faults - len(plan) + 1) * every:
                    await (troubling or asyncio.sleep(0))
                    troubling = tasks.create_task(asyncio.to_thread(self._trouble, plan.pop()))
        for worker in self._fleet:
            self._drain(worker)

    def _trouble(self, fault):
        rng, server = self._rng, self._servers.primary
        self.counts[fault] += 1
        self._wait_for_large_workers()
        worker = self._fleet[place := rng.randrange(len(WORKERS))]
        if fault == "freeze":
            send(worker, signal.SIGSTOP)
            time.sleep(rng.uniform(0.5, 2.5) * LEASE)
            send(worker, signal.SIGCONT)
        elif fault in ("kill", "drain"):
            worker.kill() if fault == "kill" else self._drain(worker)
            self._fleet[place] = self._workers.start(WORKERS[place])
        elif fault == "drop connections":
            for kind in ("normal", "pubsub"):
                server.redis.client_kill_filter(_type=kind)
        elif fault == "failover":
            for each in self._fleet:  # One that starts against a replica refuses to run.
                self._wait_until_live(each)
            self._servers.swap_roles()
            time.sleep(rng.uniform(0, 2) * LEASE)
            self._servers.move_address()
        elif fault == "half-open":
            self._servers.proxy.go_half_open()
        else:
            with server.down() if fault == "restart redis" else server.frozen():
                time.sleep(rng.uniform(0, 2) * LEASE)

    def _wait_until_live(self, worker):
        eventually(lambda: self._servers.primary.redis.exists(f"rq:worker:{worker.name}"))

    def _wait_for_large_workers(self):
        for worker in self._fleet[: len(LARGE_WORKERS)]:
            self._wait_until_live(worker)

    def _drain(self, worker):
        self._wait_until_live(worker)
        worker.terminate()
        worker.join(60)
        assert worker.exitcode == 0

    async def _follow(self, client, request, expected: Outcome, cancel_after):
        (job,) = await client.submit_many([request])
        events, stopped = [], False
        async for event in job.stream(idle_timeout=300):
            events.append(event)
            if event.seq == cancel_after:
                stopped = None  # If the reply is lost, it may or may not have worked.
                with suppress(RedisUnavailable):
                    stopped = await job.cancel()
        result = await job.result(60)

        assert [event.seq for event in events] == list(range(1, len(events) + 1)), job.id
        assert [event.type == "end" for event in events] == [False] * (len(events) - 1) + [True], job.id
        assert events == [event async for event in job.stream()], job.id
        assert stopped in (None, result.finish_reason == "cancelled"), job.id
        if result.finish_reason == "cancelled":
            assert result.token_ids == expected.token_ids[: len(result.token_ids)], job.id
        else:
            calls = [call.function for call in result.tool_calls]
            got = result.token_ids, result.text, result.reasoning, calls, result.finish_reason
            calls = [piece.function for piece in expected.pieces if hasattr(piece, "function")]
            assert got == (expected.token_ids, expected.text, expected.reasoning, calls, expected.ending), job.id
            assert (result.logprobs or [], result.prompt_logprobs or []) == (
                expected.logprobs,
                expected.prompt_logprobs,
            )
        self.counts["jobs"] += 1
        self.counts["cancelled"] += result.finish_reason == "cancelled"
        self.counts["resumed"] += sum(event.type == "started" for event in events) > 1
        self.counts["outlived a crash"] += result.attempts > 1
        self.counts["needed a large worker"] += result.usage.prompt_tokens + result.usage.completion_tokens > SMALL


def run_chaos(program, checkpoint, seed, jobs, faults, dtype):
    """Raises if the promise is broken. Returns counts of what happened."""
    requests = list(make_requests(random.Random(seed), jobs))
    expected = undisturbed(checkpoint, dtype, requests)
    engine = {"dtype": dtype, "max_jobs": 16, "chunk_size": 64, "speculation": True}
    with ExitStack() as stack:
        servers = stack.enter_context(Pair(program, "--appendonly", "yes", "--appendfsync", "always"))
        url = f"{servers.url}?socket_timeout={TIMEOUT}"
        workers = stack.enter_context(
            Processes(url, checkpoint, step_seconds=0.003, engine=engine, lease=LEASE, grace=0.05)
        )
        chaos = Chaos(servers, url, workers, seed)
        asyncio.run(chaos.run(requests, expected, faults))
        server = servers.primary
        assert server.immortal_keys() == []
        assert {server.redis.xlen(f"rq:results:{request.job_id}") for request in requests} <= {0, 1}
        assert {worker.exitcode for worker in workers.started} <= {0, -signal.SIGKILL}
    return chaos.counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.faults.chaos", description=__doc__)
    for name, default in {"seed": 0, "jobs": 10_000, "faults": 120}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    with tempfile.TemporaryDirectory() as folder:
        print(dict(run_chaos(find_server(), save_chat_model(folder, "qwen3"), **vars(parser.parse_args()))))
