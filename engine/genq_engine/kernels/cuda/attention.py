"""Attention that reads the paged cache in place.

A program takes a tile: a few consecutive tokens of one span, and all the query heads that share a KV head. Narrow
tiles serve decoding and drafts, and wide ones serve prompts. In a small batch, several programs split a narrow tile's
context between them, and a second kernel merges their results. The launch grids depend only on the tensors' shapes,
which a CUDA graph requires.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from genq_engine.kernels.batch import AttentionLayer, Batch, LayerCache
from genq_engine.kernels.cuda.card import Card

# A narrow batch has at most this many tokens beyond one for each span. That is enough for drafts or a short prompt.
_FEW_EXTRA_TOKENS = 128
_MAX_SPLITS = 32
_PROGRAMS_PER_MULTIPROCESSOR = 4  # Contexts are split until there are about this many.
_SMALLEST_DOT = 16
_ANY_LENGTH = 2**30
_LOG2_E = tl.constexpr(math.log2(math.e))
_FLOOR = tl.constexpr(-1e30)  # The initial best score. With -inf, a row that sees no token would give NaN.


class Tile(NamedTuple):
    rows: int  # Tokens times the query heads of a group.
    keys: int  # How many keys are read at a time.
    stages: int
    warps: int


def is_narrow(batch: Batch) -> bool:
    """Whether narrow tiles suit the whole batch. They reread the context every few tokens, so long spans are slow."""
    return len(batch.token_ids) - len(batch.block_tables) <= _FEW_EXTRA_TOKENS


def choose_tile(rows: int, layer: AttentionLayer, dtype: torch.dtype, card: Card) -> Tile:
    """A tile that fits in registers and shared memory. It has at most `rows` rows, or one whole group of heads."""
    row_bytes = _padded(layer.head_dim) * dtype.itemsize
    if dtype == torch.float32 or row_bytes > 256:
        rows = min(rows, 32 if dtype == torch.float32 else 64)
    rows = max(rows, _padded(layer.heads // layer.kv_heads))
    keys = 64 if row_bytes <= 256 else 32
    stages = 3
    if (rows + 2 * (stages - 1) * keys) * row_bytes > 0.8 * card.shared_memory:
        keys //= 2
        stages = 2
    warps = 8 if rows >= 128 or rows * row_bytes >= 2**15 else 4
    return Tile(rows, keys, stages, warps)


def attend(
    query: Tensor, layer: AttentionLayer, cache: LayerCache, batch: Batch, block_size: int, card: Card
) -> Tensor:
    tokens = len(query)
    group = layer.heads // layer.kv_heads
    out = torch.empty_like(query)
    spans, table_width = batch.block_tables.shape
    wanted_splits = _PROGRAMS_PER_MULTIPROCESSOR * card.multiprocessors // (tokens * layer.kv_heads)
    splits = min(max(wanted_splits, 1), _MAX_SPLITS) if is_narrow(batch) else 1
    parts_shape = (tokens, layer.heads, splits) if splits > 1 else (1,)
    parts = query.new_empty((*parts_shape, layer.head_dim), dtype=torch.float32)
    log_masses = query.new_empty(parts_shape, dtype=torch.float32)

    def launch(tile: Tile, shortest: int, longest: int) -> None:
        _attend[(spans + triton.cdiv(tokens, tile.rows // group), layer.kv_heads, splits)](
            out, parts, log_masses, query, cache.keys, cache.values, parts if layer.sinks is None else layer.sinks,
            batch.positions, batch.slots, batch.token_spans, batch.span_starts, batch.block_tables,
            spans, table_width, shortest, longest, group, layer.window or _ANY_LENGTH,
            float(layer.scale), float(layer.softcap), bool(layer.softcap), layer.sinks is not None,
            layer.kv_heads, layer.head_dim, _padded(layer.head_dim), block_size, tile.rows, tile.keys,
            num_stages=tile.stages, num_warps=tile.warps,
        )  # fmt: skip

    narrow = choose_tile(_SMALLEST_DOT, layer, query.dtype, card)
    if is_narrow(batch):
        launch(narrow, 1, _ANY_LENGTH)
    else:
        launch(narrow, 1, narrow.rows // group)
        launch(choose_tile(128, layer, query.dtype, card), narrow.rows // group + 1, _ANY_LENGTH)
    if splits > 1:
        _merge[(tokens * layer.heads,)](
            out, parts, log_masses, splits, layer.head_dim, _padded(layer.head_dim), _MAX_SPLITS
        )
    return out


def _padded(size: int) -> int:
    return max(1 << (size - 1).bit_length(), _SMALLEST_DOT)


# By default, Triton compiles a new variant when a number is 1 or a multiple of 16, or when an address is unaligned.
@triton.jit(
    do_not_specialize=["spans", "table_width", "shortest", "longest", "group", "window"],
    do_not_specialize_on_alignment=["sinks", "positions", "slots", "token_spans", "span_starts", "block_tables"],
)
def _attend(
    out: tl.tensor, parts: tl.tensor, log_masses: tl.tensor,
    query: tl.tensor, keys: tl.tensor, values: tl.tensor, sinks: tl.tensor,
    positions: tl.tensor, slots: tl.tensor, token_spans: tl.tensor, span_starts: tl.tensor, block_tables: tl.tensor,
    spans: tl.tensor, table_width: tl.tensor, shortest: tl.tensor, longest: tl.tensor,
    group: tl.tensor, window: tl.tensor, scale: tl.tensor, softcap: tl.tensor,
    HAS_SOFTCAP: tl.constexpr, HAS_SINKS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Serves the spans whose length is from `shortest` to `longest`. Scores are logarithms to base 2."""
    tile, kv_head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    # A tile begins at each span's first token, and at each multiple of `tile_tokens`, so no search is needed.
    # The first `spans` programs take the tiles of the first kind.
    tile_tokens = ROWS // group
    opens_span = tile < spans
    multiple = tl.maximum(tile - spans, 0) * tile_tokens
    span = tl.where(opens_span, tile, tl.load(token_spans + multiple).to(tl.int32))
    span_start = tl.load(span_starts + span).to(tl.int32)
    span_end = tl.load(span_starts + span + 1).to(tl.int32)
    length = span_end - span_start
    if (length < shortest) | (length > longest) | ((tile >= spans) & (multiple == span_start)):
        return
    first = tl.where(opens_span, span_start, multiple)
    count = tl.minimum((first // tile_tokens + 1) * tile_tokens, span_end) - first
    position = tl.load(positions + first).to(tl.int32)

    # The cached tokens that any row sees, and this split's share of them.
    begin = tl.maximum(position + 1 - window, 0)
    end = tl.where(tl.load(slots + first) >= 0, position + count, begin)
    share = tl.cdiv(end - begin, splits * KEYS) * KEYS
    begin += split * share
    end = tl.minimum(begin + share, end)

    rows, dims = tl.arange(0, ROWS), tl.arange(0, PADDED_DIM)[None, :]
    row_tokens = rows // group
    row_heads = kv_head * group + rows % group
    row_offsets = (first + row_tokens).to(tl.int64) * (KV_HEADS * group) + row_heads
    is_row, is_dim = row_tokens < count, dims < HEAD_DIM
    inside = is_row[:, None] & is_dim
    queries = tl.load(query + row_offsets[:, None] * HEAD_DIM + dims, inside, 0.0)

    best, mass = tl.full([ROWS], _FLOOR, tl.float32), tl.zeros([ROWS], tl.float32)
    if HAS_SINKS:
        best = tl.where(split == 0, tl.maximum(tl.load(sinks + row_heads) * _LOG2_E, _FLOOR), best)
        mass = tl.where(best > _FLOOR, 1.0, mass)
    total = tl.zeros([ROWS, PADDED_DIM], tl.float32)
    table = block_tables + span.to(tl.int64) * table_width
    for start in range(begin, end, KEYS):
        seen = start + tl.arange(0, KEYS)
        is_written = seen < end  # Later slots may hold anything, even NaN.
        seen_slots = tl.load(table + seen // BLOCK_SIZE, is_written, 0) * BLOCK_SIZE + seen % BLOCK_SIZE
        offsets = (seen_slots * KV_HEADS + kv_head)[:, None] * HEAD_DIM + dims
        readable = is_written[:, None] & is_dim
        scores = tl.dot(queries, tl.trans(tl.load(keys + offsets, readable, 0.0)), input_precision="ieee")
        if HAS_SOFTCAP:
            scores = (2 / (1 + tl.exp(scores * (-2 * scale / softcap))) - 1) * (softcap * _LOG2_E)  # tanh
        else:
            scores *= scale * _LOG2_E
        distance = (position + row_tokens)[:, None] - seen[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights = tl.exp2(scores - new_best[:, None])
        decay = tl.exp2(best - new_best)
        best = new_best
        mass = mass * decay + tl.sum(weights, 1)
        seen_values = tl.load(values + offsets, readable, 0.0)
        total = tl.dot(weights.to(seen_values.dtype), seen_values, total * decay[:, None], input_precision="ieee")

    mass = tl.where(mass == 0, 1.0, mass)  # A row that saw no token has a total of 0, and must not give NaN.
    total /= mass[:, None]
    if splits == 1:
        tl.store(out + row_offsets[:, None] * HEAD_DIM + dims, total, inside)
    else:
        part_offsets = row_offsets * splits + split
        tl.store(parts + part_offsets[:, None] * HEAD_DIM + dims, total, inside)
        tl.store(log_masses + part_offsets, best + tl.log2(mass), is_row)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    out: tl.tensor, parts: tl.tensor, log_masses: tl.tensor, splits: tl.tensor,
    HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr, MAX_SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """Averages the splits' results for one row, each weighted by its share of the softmax."""
    row = tl.program_id(0).to(tl.int64)
    split_ids, dims = tl.arange(0, MAX_SPLITS), tl.arange(0, PADDED_DIM)
    offsets = row * splits + split_ids
    is_split, is_dim = split_ids < splits, dims < HEAD_DIM
    logs = tl.load(log_masses + offsets, is_split, float("-inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    results = tl.load(parts + offsets[:, None] * HEAD_DIM + dims[None, :], is_split[:, None] & is_dim[None, :], 0.0)
    tl.store(out + row * HEAD_DIM + dims, tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0), is_dim)
