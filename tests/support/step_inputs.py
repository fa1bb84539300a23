"""Two steps of four tokens that differ in every input, with those inputs worked out by hand."""

from genq_engine.kernels.batch import Span

BLOCK_SIZE = 16
EARLIER = [Span([9], 40, [7, 8, 9], 1), Span([9], 1, [6], 1), Span([9], 2, [3], 1), Span([9], 3, [1], 1)]
LATER = [Span([5, 6, 7], 15, [4, 2], 3, rope_positions=[30, 30, 31]), Span([8], 0, [5], 1)]
LATER_INPUTS = {
    "token_ids": [5, 6, 7, 8],
    "positions": [15, 16, 17, 0],
    "rope_positions": [30, 30, 31, 0],
    "slots": [79, 32, 33, 80],
    "token_spans": [0, 0, 0, 1],
    "span_starts": [0, 3, 4],
    "block_tables": [[4, 2], [5, 0]],
    "logit_rows": [0, 1, 2, 3],
}


def inputs_of(batch):
    """Every field but `embedded`, whether or not it is declared, so that a field with no declaration is noticed."""
    return {name: tensor.tolist() for name, tensor in batch._asdict().items() if name != "embedded"}


def used_part(batch):
    """`inputs_of` a batch of fixed-size buffers, without the part of its block tables that `LATER` leaves stale."""
    return inputs_of(batch._replace(block_tables=batch.block_tables[:2, :2]))
