"""A step's declared inputs in eager runs and CPU replay. tests/gpu/test_graph_inputs.py covers CUDA graphs."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from genq_engine.kernels import Kernels
from genq_engine.kernels.batch import INPUTS, Batch, Span
from genq_engine.kernels.cpu import CpuKernels
from genq_engine.kernels.cpu.replay import Replayer
from genq_engine.kernels.transfer import upload_together
from genq_engine.models.decoder import build_decoder
from tests.support.models import Truth, save_tiny
from tests.support.step_inputs import BLOCK_SIZE, EARLIER, LATER, LATER_INPUTS, inputs_of

CPU = torch.device("cpu")


def test_every_declared_input_reaches_an_eager_run():
    batch = Batch.pack(LATER, BLOCK_SIZE, CPU)
    assert inputs_of(batch) == LATER_INPUTS
    assert {name: getattr(batch, name).numpy().dtype for name in LATER_INPUTS} == {
        name: declared.dtype for name, declared in INPUTS.items()
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_declared_input_reaches_a_replayed_step(dtype):
    kernels = CpuKernels(dtype)
    embedding = kernels.embedding(torch.arange(10, dtype=dtype)[:, None])
    recorded = []

    def forward(batch):
        recorded.append(batch)
        return kernels.logit_rows(embedding(batch.token_ids), batch)

    replayer = Replayer(forward)
    replayer(Batch.pack(EARLIER, BLOCK_SIZE, CPU))
    embeddings = replayer(Batch.pack(LATER, BLOCK_SIZE, CPU))
    (buffers,) = recorded  # The second step was replayed.
    used = {name: getattr(buffers, name)[tuple(map(slice, np.shape(values)))] for name, values in LATER_INPUTS.items()}
    assert inputs_of(Batch(**used)) == LATER_INPUTS
    assert embeddings.flatten().tolist() == LATER_INPUTS["token_ids"]


def test_inputs_of_several_dtypes_keep_their_dtypes_and_shapes_on_a_device():
    arrays = {"a": np.zeros(3, np.int64), "b": np.zeros((2, 5), np.float32), "c": np.zeros(1, np.int64)}
    tensors = upload_together(arrays, torch.device("meta"))
    assert {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()} == {
        "a": (torch.int64, (3,)),
        "b": (torch.float32, (2, 5)),
        "c": (torch.int64, (1,)),
    }


def test_a_span_needs_a_rope_position_for_each_token():
    with pytest.raises(ValueError, match="one rope position for each"):
        Batch.pack([Span([1, 2], 0, [0], 1, rope_positions=[0])], BLOCK_SIZE, CPU)


@pytest.mark.parametrize("family", ["llama", "gpt2"], ids=["fused", "general"])
@pytest.mark.parametrize("fast", [False, True], ids=["reference", "cpu"])
@torch.inference_mode()
def test_rope_positions_that_differ_from_cache_positions_give_transformers_logits(tmp_path, family, fast):
    folder = save_tiny(tmp_path, family)
    token_ids = [11, 12, 13, 14, 15, 16, 17]
    rope_positions = [0, 1, 1, 1, 40, 3, 90]
    kernels = CpuKernels(torch.float32) if fast else Kernels(CPU, torch.float32)
    decoder = build_decoder(AutoModelForCausalLM.from_pretrained(folder), kernels, max_context=128)
    forward = kernels.bind(decoder, [kernels.new_cache(layer, 1) for layer in decoder.layers])
    logits = []
    for start, end in [(0, 4), (4, 5), (5, 6), (6, 7)]:
        span = Span(token_ids[start:end], start, [0], end - start, rope_positions=rope_positions[start:end])
        logits.append(forward(Batch.pack([span], kernels.block_size, CPU)).clone())
    ids = torch.tensor([token_ids])
    expected = Truth(folder).model(
        ids, attention_mask=torch.ones_like(ids), position_ids=torch.tensor([rope_positions])
    )
    torch.testing.assert_close(torch.cat(logits), expected.logits[0], atol=1e-4, rtol=1e-4)
