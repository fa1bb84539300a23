"""Fitting a card's memory, and telling its failures from others. A stand-in gives the card's figures."""

from types import SimpleNamespace

import pytest
import torch

from genq_engine import EngineSettings
from genq_engine.executor import hardware, profiling
from genq_engine.executor.draft_loading import load_draft
from genq_engine.executor.hardware import is_device_error
from genq_engine.kernels import Kernels
from genq_engine.kernels.batch import AttentionLayer, StepLimits
from genq_protocol import ModelError
from tests.support.engines import Wrapper, add, greedy, load
from tests.support.vision import save_tiny_vision

GIB = 2**30
CARD = torch.device("cuda:1")
KERNELS = SimpleNamespace(device=CARD, block_size=16, new_cache=Kernels(torch.device("cpu"), torch.bfloat16).new_cache)
LAYERS = [AttentionLayer(32, 8, 128, 0.1)] * 32  # 2 MiB a block.


@pytest.fixture
def card(monkeypatch):
    card = SimpleNamespace(free=12 * GIB)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (card.free, 24 * GIB))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
    return card


def test_the_cache_gets_most_of_what_the_worst_step_and_an_image_leave(card, monkeypatch):
    def take_a_gib(*_):
        card.free -= GIB

    monkeypatch.setattr(profiling, "run_worst_step", take_a_gib)
    monkeypatch.setattr(profiling, "encode_large_image", take_a_gib)
    for_steps = profiling.working_memory(None, KERNELS, SimpleNamespace(images=SimpleNamespace(tower=None)), None)
    card.free = 12 * GIB
    assert hardware.count_blocks(EngineSettings(model="any"), LAYERS, KERNELS, 4096, for_steps) == 9 * 512


def test_room_is_left_for_the_draft_models_worst_pass(card, monkeypatch):
    def take_a_gib(*_):
        card.free -= GIB

    monkeypatch.setattr(profiling, "run_worst_step", take_a_gib)
    monkeypatch.setattr(profiling, "run_worst_drafting", take_a_gib)
    assert profiling.working_memory(None, KERNELS, SimpleNamespace(images=None), None, draft="a model") == 2 * GIB


@pytest.mark.parametrize(("chunk_size", "max_jobs", "shape"), [(128, 5, (128, 5)), (16, 99, (160, 32))])
def test_the_worst_drafting_has_a_full_chunk_and_a_row_for_each_job(tiny, chunk_size, max_jobs, shape):
    engine, batches = load(tiny, max_context=50), []
    draft = load_draft(tiny, engine.checkpoint, engine.executor.kernels, StepLimits(50, 0))

    def decoder(batch, caches):
        batches.append(batch)
        return draft.decoder(batch, caches)

    decoder.layers = draft.decoder.layers
    sizes = hardware.StepSizes(max_jobs, chunk_size, max_scored=1, draft_budget=32, replayed_tokens=0, overlaps=False)
    profiling.run_worst_drafting(draft._replace(decoder=decoder), sizes)
    assert [(len(batch.token_ids), len(batch.logit_rows)) for batch in batches] == [shape]


def test_what_does_not_fit_is_refused_with_the_sizes(card, monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError

    with pytest.raises(ModelError, match=r"weights need 16\.0 GiB, and cuda:1 has 12\.0 GiB free of 24\.0 GiB"):
        hardware.check_weights_fit(torch.nn.Linear(2**16, 2**16, device="meta"), CARD)
    with pytest.raises(ModelError, match=r"90112 tokens needs 11\.0 GiB, a step up to 2\.0 GiB more, and 12\.0 GiB"):
        hardware.count_blocks(EngineSettings(model="any", kv_cache_tokens=90112), LAYERS, KERNELS, 4096, 2 * GIB)
    monkeypatch.setattr(profiling, "run_worst_step", run_out)
    sizes = hardware.size_steps(EngineSettings(model="any"), CARD, 1000)
    with pytest.raises(ModelError, match=r"leave 12\.0 GiB.*256 jobs and 2048 prompt tokens"):
        profiling.working_memory(None, KERNELS, SimpleNamespace(images=None), sizes)


@pytest.mark.parametrize("max_context", [50, 1024])
def test_the_worst_step_has_every_token_and_row_that_the_scheduler_allows(tmp_path, max_context):
    engine = load(save_tiny_vision(tmp_path), max_context=max_context)
    executor, batches = engine.executor, []

    def decoder(batch, caches):
        batches.append(batch)
        return executor.decoder(batch, caches)

    decoder.layers = executor.decoder.layers
    sizes = hardware.StepSizes(5, chunk_size=128, max_scored=70, draft_budget=0, replayed_tokens=0, overlaps=False)
    profiling.run_worst_step(decoder, executor.kernels, engine.checkpoint, sizes)
    worst = batches[-1]
    assert (len(worst.token_ids), len(worst.logit_rows), worst.positions.max()) == (138, 80, max_context - 1)
    assert len(torch.cat(profiling.encode_large_image(engine.checkpoint.images.tower))) == 5 * 16


@pytest.mark.parametrize(
    ("error", "is_the_cards"),
    [
        (torch.AcceleratorError("CUDA error: an illegal memory access was encountered"), True),
        (torch.OutOfMemoryError("CUDA out of memory."), True),
        (RuntimeError("Triton Error [CUDA]: unspecified launch failure"), True),
        (RuntimeError("The block pool is inconsistent"), False),
    ],
)
def test_after_a_step_fails_its_jobs_can_be_let_go_without_the_device(tiny, error, is_the_cards):
    def fail(*_):
        raise error

    engine = load(tiny, overlap=True)
    job = add(engine, "job", "Once", greedy(9))
    engine.step()
    engine.step()
    Wrapper(engine, forward=fail, collect=fail)
    with pytest.raises(RuntimeError) as raised:
        engine.step()
    assert is_device_error(raised.value) == is_the_cards
    assert engine.cancel("job") and job.usage.completion_tokens == 1
    assert [len(update.token_ids) for update in engine.take_updates()] == [1, 0]
