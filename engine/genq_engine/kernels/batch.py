"""The data that kernels work on."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from genq_engine.kernels.transfer import upload, upload_together


class AttentionLayer(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int = 0  # Tokens a query sees, itself included. 0 is all of them.
    softcap: float = 0.0
    sinks: Tensor | None = None  # [heads], float32: a logit that joins each softmax and has no value.


class LayerCache(NamedTuple):
    """One layer's keys and values, laid out as the kernels that made it prefer."""

    keys: Tensor
    values: Tensor


class Norm(NamedTuple):
    weight: Tensor  # float32
    epsilon: float


class Summary(NamedTuple):
    """Of rows of logits, each a [rows, 1] float32. A gap is a logit less its row's best, and -inf is left out."""

    best: Tensor
    mass: Tensor  # The sum of exp(gap).
    weighted_gaps: Tensor  # The sum of exp(gap) * gap.
    deviation: Tensor  # The population's standard deviation.


class StepLimits(NamedTuple):
    context: int
    replayed_tokens: int  # The largest step that is worth a graph. With 0, none is.


class Embedded(NamedTuple):
    """Rows that are given their embeddings, such as an image's, in place of their tokens' own."""

    rows: Tensor
    values: Tensor


class Span(NamedTuple):
    """Consecutive tokens of one sequence, of which the last `logits` need logits."""

    token_ids: list[int]
    start: int
    blocks: list[int]
    logits: int
    embedded: Sequence[Embedded] = ()


class Batch(NamedTuple):
    """Spans packed end to end with no padding. Every index is int64."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]: block * block_size + offset, where the token's key and value go.
    token_spans: Tensor  # [tokens]: which span each token is in.
    span_starts: Tensor  # [spans + 1]: each span's first row, then the number of tokens.
    block_tables: Tensor  # [spans, most blocks]
    logit_rows: Tensor  # [rows of logits]
    embedded: Embedded | None = None

    @classmethod
    def pack(cls, spans: list[Span], block_size: int, device: torch.device) -> Self:
        token_ids: list[int] = []
        positions: list[int] = []
        logit_rows: list[int] = []
        embedded: list[Embedded] = []
        starts = [0]
        tables = np.zeros((len(spans), max(len(span.blocks) for span in spans)), dtype=np.int64)
        for index, span in enumerate(spans):
            embedded += (Embedded(rows + len(token_ids), values) for rows, values in span.embedded)
            token_ids += span.token_ids
            positions += range(span.start, span.start + len(span.token_ids))
            logit_rows += range(len(token_ids) - span.logits, len(token_ids))
            starts.append(len(token_ids))
            tables[index, : len(span.blocks)] = span.blocks
        columns, offsets = np.divmod(positions, block_size)
        token_spans = np.repeat(np.arange(len(spans)), np.diff(starts))
        slots = tables[token_spans, columns] * block_size + offsets
        fields = (token_ids, positions, slots, token_spans, starts, tables, logit_rows)
        indices = upload_together([np.asarray(field, dtype=np.int64) for field in fields], device)
        joined = [torch.cat(parts) for parts in zip(*embedded, strict=True)]
        return cls._make([*indices, Embedded(upload(joined[0], device), joined[1].to(device)) if joined else None])

    def embed(self, token_embeddings: Tensor) -> Tensor:
        """Overwrite the rows that have embeddings of their own."""
        if self.embedded:
            token_embeddings[self.embedded.rows] = self.embedded.values.to(token_embeddings.dtype)
        return token_embeddings
