"""Replayed steps against the same steps run from Python."""

import random

import pytest
import torch

from genq_engine.kernels.cpu import launch
from genq_protocol import Sampling
from tests.support.engines import Wrapper, add, drain, load, random_ids
from tests.support.models import save_tiny


@pytest.mark.parametrize(("dtype", "threads"), [("float32", 1), ("bfloat16", 2), ("float16", 2)])
def test_a_replayed_step_gives_the_same_logits_as_jobs_come_and_go(tmp_path, monkeypatch, dtype, threads):
    before = torch.get_num_threads()
    engine = load(save_tiny(tmp_path, intermediate_size=70), dtype=dtype, threads=threads, speculation=True)
    executor, run, launches, replayed = engine.executor, launch.run, [], set()
    monkeypatch.setattr(launch, "run", lambda *arguments: (launches.append(1), run(*arguments)))

    @torch.inference_mode()
    def compared(plan):
        launches.clear()
        logits = executor.forward(plan)
        assert len(launches) == 1
        replayed.add(len(logits))
        assert torch.equal(logits, executor.decoder(executor.pack(plan), executor.caches)[:, : logits.shape[1]])
        return logits

    Wrapper(engine, forward=compared)
    rng = random.Random(0)
    for number in range(8):
        sampling = Sampling(max_tokens=rng.randint(5, 120), temperature=number % 2, seed=0, ignore_eos=True)
        add(engine, str(number), random_ids(rng.randint(1, 40) + 60 * (number == 0), number), sampling)
    drain(engine)
    torch.set_num_threads(before)
    assert len(replayed) > 5
