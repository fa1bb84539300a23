"""Real models' steps on tensors with shapes and no values: kernels compile, and nothing can be read back."""

import re
import subprocess
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.gpu.shapes import SHAPES
from genq_engine.kernels.batch import AttentionLayer, Batch, Span
from genq_engine.models.fused import FusedDecoder
from genq_engine.sampling.sampler import Sampler
from tests.gpu.backends import compiling_for
from tests.support.sampling import make_chain

pytestmark = pytest.mark.triton

META = torch.device("meta")
H100 = (132, 232448)
USUAL = [{"top_k": 40, "top_p": 0.95}, {"temperature": 0}, {"top_p": 0.9}, {}, {"top_k": 20, "repeat_penalty": 1.1}]


@pytest.fixture(scope="module")
def kernels():
    from genq_engine.kernels.cuda import CudaKernels
    from genq_engine.kernels.cuda.card import Card

    return CudaKernels(META, torch.bfloat16, Card(*H100))


def batch_of(lengths, context):
    spans = [Span([0] * length, context, [0] * -(-(context + length) // 16), 1) for length in lengths]
    return Batch.pack(spans, 16, META)


def registers_and_stack(kernel, folder):
    from triton import knobs

    (folder / "cubin").write_bytes(kernel.asm["cubin"])
    report = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", folder / "cubin"], text=True)
    return tuple(map(int, re.search(r"REG:(\d+) STACK:(\d+)", report).groups()))


def assert_fit_an_h100(compiled, folder):
    for kernel in compiled:
        registers, stack = registers_and_stack(kernel, folder)
        assert kernel.metadata.shared <= H100[1], kernel.name
        assert registers * 32 * kernel.metadata.num_warps <= 2**16 and not stack, kernel.name


@pytest.mark.parametrize("shape", SHAPES)
@torch.inference_mode()
def test_each_kernel_compiles_for_an_h100_once_however_ragged_the_step(kernels, shape, tmp_path):
    config = SHAPES[shape].config(layers=1)
    with META:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    layer = AttentionLayer(config.num_attention_heads, config.num_key_value_heads, config.head_dim, 0.088)
    decoder, cache = FusedDecoder(model, [layer], kernels, 16384), kernels.new_cache(layer, 200_000)
    with compiling_for(90) as compiled:
        for lengths, context in [([1], 0), ([1] * 16, 255), ([1] * 255, 30), ([5, 2], 9), ([2048], 0), ([1, 777], 99)]:
            decoder(batch := batch_of(lengths, context), [cache])
            key = torch.empty(layer.kv_heads, sum(lengths), layer.head_dim, device=META).transpose(0, 1)
            kernels.store(key, key, layer, cache, batch)
    once = ["_add_norm", "_gate", "_rotate_and_store", "_store", "_merge"]
    assert Counter(kernel.name for kernel in compiled) == Counter([*once, "_attend", "_attend"])
    assert any("wgmma" in kernel.asm["ptx"] for kernel in compiled)
    assert_fit_an_h100(compiled, tmp_path)


@torch.inference_mode()
def test_the_usual_settings_are_sampled_with_no_read_back_and_no_recompiling(kernels, tmp_path, monkeypatch):
    monkeypatch.setattr("genq_engine.kernels.reference._rank_keys", None)  # Which ranks the whole vocabulary.
    rows = [make_chain(settings, 151936, prompt=[1, 2]).next_row() for settings in USUAL]
    with compiling_for(90) as compiled:
        for chosen in (rows[:1], rows[1:2], rows[2:3], rows[:2] * 8, rows * 3):
            logits = torch.empty(len(chosen), 151936, dtype=torch.bfloat16, device=META)
            assert Sampler(kernels).draw(logits, chosen).shape == (len(chosen), 2)
    for_each_dtype = ["_best_of_groups", "_keys_of_groups"] * 2
    assert Counter(kernel.name for kernel in compiled) == Counter([*for_each_dtype, "_draw", "_keep_nucleus"])
    assert_fit_an_h100(compiled, tmp_path)
