"""A step's declared inputs in the buffers that CUDA graphs read."""

import torch

from genq_engine.kernels.batch import Batch, Span, StepLimits
from tests.support.step_inputs import BLOCK_SIZE, EARLIER, LATER, LATER_INPUTS, used_part


def graphs_and_buffers(gpu):
    """Graphs for up to eight tokens, and by size, the padded batch that each was recorded with."""
    from genq_engine.kernels import cuda
    from genq_engine.kernels.cuda.graphs import with_graphs

    buffers = {}

    def forward(batch):
        buffers.setdefault(len(batch.token_ids), batch)
        return batch.token_ids[batch.logit_rows, None].float()

    limits = StepLimits(context=64, replayed_tokens=8)
    return with_graphs(forward, gpu.kernels(torch.float32), limits, cuda.Recorder(gpu.device)), buffers


@torch.inference_mode()
def test_every_declared_input_reaches_a_graph(gpu):
    graphs, buffers = graphs_and_buffers(gpu)
    graphs(Batch.pack(EARLIER, BLOCK_SIZE, gpu.device))
    logits = graphs(Batch.pack(LATER, BLOCK_SIZE, gpu.device))
    assert used_part(buffers[4]) == LATER_INPUTS | {"span_starts": [0, 3, 4, 4, 4]}
    assert logits.flatten().tolist() == LATER_INPUTS["token_ids"]


@torch.inference_mode()
def test_padding_is_one_more_span_with_no_slots_whatever_the_last_step_left(gpu):
    graphs, buffers = graphs_and_buffers(gpu)
    assert buffers[8].span_starts.tolist() == [0] + [8] * 8
    assert buffers[8].slots.tolist() == [-1] * 8
    graphs(Batch.pack(EARLIER * 2, BLOCK_SIZE, gpu.device))
    graphs(Batch.pack([*LATER, Span([3], 1, [6], 0)], BLOCK_SIZE, gpu.device))
    assert used_part(buffers[8]) == {
        "token_ids": [5, 6, 7, 8, 3, 0, 0, 0],
        "positions": [15, 16, 17, 0, 1, 0, 0, 0],
        "rope_positions": [30, 30, 31, 0, 1, 0, 0, 0],
        "slots": [79, 32, 33, 80, 97, -1, -1, -1],
        "token_spans": [0, 0, 0, 1, 2, 3, 3, 3],
        "span_starts": [0, 3, 4, 5, 8, 8, 8, 8, 8],
        "block_tables": [[4, 2], [5, 0]],
        "logit_rows": [0, 1, 2, 3, 0, 0, 0, 0],
    }
