"""The data that kernels work on."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from genq_engine.kernels.inputs import Input, Padding, Per, declared_inputs
from genq_engine.kernels.transfer import upload, upload_together

NO_SLOT = -1  # The slot of a token that only pads a batch. Such a token writes nothing and attends to nothing.


class AttentionLayer(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int = 0  # How many tokens a query sees, itself included. 0 means all of them.
    softcap: float = 0.0
    sinks: Tensor | None = None  # [heads], float32: an extra score in each head's softmax, with no value vector.


class LayerCache(NamedTuple):
    """One layer's keys and values, laid out as the kernels that made it prefer."""

    keys: Tensor
    values: Tensor


class Norm(NamedTuple):
    weight: Tensor  # float32
    epsilon: float


class Summary(NamedTuple):
    """Statistics of rows of logits, each a [rows, 1] float32 tensor.

    A gap is a logit minus the best logit of its row. Logits of -inf are left out.
    """

    best: Tensor
    mass: Tensor  # The sum of exp(gap).
    weighted_gaps: Tensor  # The sum of exp(gap) * gap.
    deviation: Tensor  # The population standard deviation of the logits.


class StepLimits(NamedTuple):
    context: int
    replayed_tokens: int  # The most tokens that a step may have to run from a CUDA graph. 0 turns graphs off.


class Embedded(NamedTuple):
    """Embeddings, such as an image's, that replace those of the tokens in `rows`."""

    rows: Tensor
    values: Tensor


class Span(NamedTuple):
    """Consecutive tokens of one sequence."""

    token_ids: list[int]
    start: int  # The first token's position in the sequence's cache.
    blocks: list[int]
    logits: int  # How many of the last tokens need logits.
    embedded: Sequence[Embedded] = ()
    rope_positions: Sequence[int] | None = None  # One for each token. By default, they are the cache positions.


class Batch(NamedTuple):
    """A step's inputs: its spans, packed end to end.

    To add an input, declare it here and give it its values in `pack`. Eager runs, CPU replay and CUDA graphs all
    follow the declarations.
    """

    token_ids: Annotated[Tensor, Input(Per.TOKEN, np.int64, padding=0)]
    # Each token's position in its sequence's cache, which decides what the token attends to.
    positions: Annotated[Tensor, Input(Per.TOKEN, np.int64, padding=0)]
    # The position that the model encodes for each token, by rope or by a learned embedding.
    rope_positions: Annotated[Tensor, Input(Per.TOKEN, np.int64, padding=0)]
    # Where each token's key and value are stored: block * block_size + offset.
    slots: Annotated[Tensor, Input(Per.TOKEN, np.int64, padding=NO_SLOT)]
    # The index of each token's span.
    token_spans: Annotated[Tensor, Input(Per.TOKEN, np.int64, padding=Padding.SPAN_COUNT)]
    # The index of each span's first token, and then the number of tokens.
    span_starts: Annotated[Tensor, Input(Per.SPAN_BOUNDARY, np.int64, padding=Padding.TOKEN_COUNT)]
    block_tables: Annotated[Tensor, Input(Per.BLOCK, np.int64, padding=Padding.NEVER_READ)]
    # The indices of the tokens that need logits.
    logit_rows: Annotated[Tensor, Input(Per.LOGIT_ROW, np.int64, padding=0)]
    # This has no fixed shape, so it is not declared, and a batch that has it always runs eagerly.
    embedded: Embedded | None = None

    @classmethod
    def pack(cls, spans: list[Span], block_size: int, device: torch.device) -> Self:
        token_ids: list[int] = []
        span_starts = [0]
        logit_rows: list[int] = []
        embedded: list[Embedded] = []
        block_tables = np.zeros((len(spans), max(len(span.blocks) for span in spans)), dtype=np.int64)
        for index, span in enumerate(spans):
            if span.embedded:
                embedded += (Embedded(rows + len(token_ids), values) for rows, values in span.embedded)
            token_ids += span.token_ids
            span_starts.append(len(token_ids))
            logit_rows += range(len(token_ids) - span.logits, len(token_ids))
            block_tables[index, : len(span.blocks)] = span.blocks
        token_spans = np.arange(len(spans)).repeat([len(span.token_ids) for span in spans])
        positions = _cache_positions(spans)
        columns, offsets = np.divmod(positions, block_size)
        values: dict[str, Any] = {
            "token_ids": token_ids,
            "positions": positions,
            "rope_positions": _rope_positions(spans, span_starts, positions),
            "slots": block_tables[token_spans, columns] * block_size + offsets,
            "token_spans": token_spans,
            "span_starts": span_starts,
            "block_tables": block_tables,
            "logit_rows": logit_rows,
        }
        arrays = {name: np.asarray(values[name], declared.dtype) for name, declared in INPUTS.items()}
        return cls(**upload_together(arrays, device), embedded=_upload_embedded(embedded, device))

    def embed(self, token_embeddings: Tensor) -> Tensor:
        """Overwrite the rows of `token_embeddings` that `embedded` replaces."""
        if self.embedded:
            token_embeddings[self.embedded.rows] = self.embedded.values.to(token_embeddings.dtype)
        return token_embeddings


INPUTS = declared_inputs(Batch)


def _cache_positions(spans: list[Span]) -> np.ndarray:
    positions: list[int] = []
    for span in spans:
        positions += range(span.start, span.start + len(span.token_ids))
    return np.array(positions, dtype=np.int64)


def _rope_positions(spans: list[Span], span_starts: list[int], cache_positions: np.ndarray) -> np.ndarray:
    positions = cache_positions.copy()
    for index, span in enumerate(spans):
        if span.rope_positions is not None:
            if len(span.rope_positions) != len(span.token_ids):
                raise ValueError("A span must have one rope position for each of its tokens.")
            positions[span_starts[index] : span_starts[index + 1]] = span.rope_positions
    return positions


def _upload_embedded(parts: list[Embedded], device: torch.device) -> Embedded | None:
    if not parts:
        return None
    rows = torch.cat([part.rows for part in parts])
    values = torch.cat([part.values for part in parts])
    return Embedded(upload(rows, device), values.to(device))
