"""Every kernel in plain torch. These run on any device, and define what the fast kernels must compute."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from genq_engine.kernels.batch import AttentionLayer, Batch, LayerCache, Norm, StepLimits, Summary
from genq_engine.kernels.chain.edits import Edit, JoinedEdits
from genq_engine.kernels.chain.saturation import LARGEST, saturated
from genq_engine.kernels.chain.settings import FilterSettings
from genq_engine.kernels.chain.shortlists import Candidates, Shortlists
from genq_engine.kernels.transfer import upload

Linear = Callable[[Tensor], Tensor]
Embedding = Callable[[Tensor], Tensor]
Forward = Callable[[Batch], Tensor]
Model = Callable[[Batch, list[LayerCache]], Tensor]

_SCORES_AT_ONCE = 2**26


class Kernels:
    """`dtype` is the dtype of the weights and the cache. A kernel's result has the dtype of its input."""

    block_size = 16
    logits_at_once = 2**25  # The most logits that the sampler handles at a time, when it must copy whole rows.
    finds_nucleus_unranked = False  # Whether `keep_nucleus` is faster than ranking more and more tokens.

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.activation_dtype = dtype  # The dtype of what one kernel passes to the next.

    def use_threads(self, threads: int) -> None:
        """Call this from the thread that runs the steps, because OpenMP keeps a count for each calling thread."""
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)

    def new_cache(self, layer: AttentionLayer, blocks: int) -> LayerCache:
        """The memory is not initialised, so no kernel may let an unwritten slot affect its result."""
        shape = (blocks * self.block_size, layer.kv_heads, layer.head_dim)
        return LayerCache(*torch.empty((2, *shape), dtype=self.dtype, device=self.device))

    def prepare(self, layers: list[AttentionLayer], limits: StepLimits) -> None:
        """Called once, before `bind`. Raises `ModelError` if these kernels give wrong results for the layers."""

    def bind(self, decoder: Model, caches: list[LayerCache]) -> Forward:
        """Return the function that runs a step. The logits that it returns are valid until its next call."""
        return lambda batch: decoder(batch, caches)

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """Prepare an [outputs, inputs] weight once, and return the function that applies it."""
        return partial(functional.linear, weight=weight, bias=bias)

    def embedding(self, weight: Tensor, tied_head: Linear | None = None) -> Embedding:
        """Return the function that looks up token ids. `tied_head` is a `linear` that was made from the same weight."""
        return lambda token_ids: weight[token_ids].to(self.activation_dtype)

    def new_residual(self, x: Tensor) -> Tensor:
        return torch.zeros_like(x, dtype=torch.float32)

    def logit_rows(self, x: Tensor, batch: Batch) -> Tensor:
        return x[batch.logit_rows]

    def add_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> Tensor:
        """Add `x` to the float32 `residual` in place, and return the sum's RMS norm."""
        return _rms_norm(residual.add_(x), norm).to(x.dtype)

    def gate(self, gate_up: Tensor) -> Tensor:
        """SiLU of each row's first half, times its second half."""
        gate, up = gate_up.chunk(2, dim=1)
        return functional.silu(gate) * up

    def rotate_and_store(
        self,
        qkv: Tensor,
        rope: Tensor,
        qk_norms: tuple[Norm, Norm] | None,
        layer: AttentionLayer,
        cache: LayerCache,
        batch: Batch,
    ) -> Tensor:
        """Norm and rotate queries and keys, cache keys and values, and return [tokens, heads, head_dim]."""
        heads = qkv.unflatten(1, (-1, layer.head_dim)).float()
        query, key, value = heads.split([layer.heads, layer.kv_heads, layer.kv_heads], dim=1)
        if qk_norms:
            query, key = _rms_norm(query, qk_norms[0]), _rms_norm(key, qk_norms[1])
        cos, sin = rope[batch.rope_positions, None].chunk(2, dim=2)
        self.store(_rotate(key, cos, sin), value, layer, cache, batch)
        return _rotate(query, cos, sin).to(qkv.dtype)

    def store(self, key: Tensor, value: Tensor, layer: AttentionLayer, cache: LayerCache, batch: Batch) -> None:
        """Cache [tokens, kv_heads, head_dim] keys and values."""
        cache.keys[batch.slots] = key.to(self.dtype)
        cache.values[batch.slots] = value.to(self.dtype)

    def attend(self, query: Tensor, layer: AttentionLayer, cache: LayerCache, batch: Batch) -> Tensor:
        """Causal attention of [tokens, heads, head_dim] queries. Their own keys must be in the cache already."""
        out = query.new_empty(query.shape)
        positions = batch.positions.tolist()
        for table, (start, end) in zip(batch.block_tables, pairwise(batch.span_starts.tolist()), strict=True):
            seen = torch.arange(positions[end - 1] + 1, device=self.device)
            slots = table[seen // self.block_size] * self.block_size + seen % self.block_size
            keys = cache.keys[slots].float()
            values = cache.values[slots].float()
            stride = max(1, _SCORES_AT_ONCE // (len(seen) * layer.heads))
            for first in range(start, end, stride):
                rows = slice(first, min(first + stride, end))
                distance = batch.positions[rows, None] - seen
                out[rows] = _attend(query[rows].float(), keys, values, distance, layer)
        return out

    def sample(self, logits: Tensor, settings: Sequence[FilterSettings]) -> Tensor:
        """Run each row's filters, and draw from the tokens that they keep. `logits` may be overwritten.

        Returns [rows, 2] float32: each token's id, and its probability among the kept tokens. A row that has a NaN,
        or whose best logit is not finite, gets the probability NaN and some id within the vocabulary.
        """
        return Shortlists(self).sample(logits, settings)

    def run_filters(self, logits: Tensor, settings: Sequence[FilterSettings]) -> Iterator[Candidates]:
        """The logits that `sample` draws from. A row may be yielded several times, and only the last one counts."""
        return Shortlists(self).run_filters(logits, settings)

    def log_probabilities(self, logits: Tensor, token_ids: Tensor, top_count: int) -> Tensor:
        """Score one token of each row, and its `top_count` best tokens.

        Each float32 row of the result has that token's id, the best tokens' ids, and then all their log-probabilities.
        Those are NaN if the row has a NaN, or if its best logit is not finite.
        """
        logprobs = logits.log_softmax(dim=1, dtype=torch.float32)
        _, top_ids = self.top_k(logits, top_count)
        ids = torch.cat([token_ids[:, None], top_ids], dim=1)
        values = logprobs.gather(1, ids).clamp_(min=-LARGEST)  # JSON has no infinity.
        return torch.cat([ids.float(), values], dim=1)

    def top_k(self, logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Each row's best logits as float32, and their ids. NaN ranks first, and the lower id wins a tie."""
        ids = _rank_keys(logits).topk(k, dim=1).indices
        return logits.gather(1, ids).float(), ids

    def remove_disallowed(self, logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
        """Set the float32 logits of disallowed tokens to -inf, in place.

        `allowed` has a bit mask for each of `rows`, as bytes with the lowest bit first.
        """
        bits = allowed[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=self.device) & 1
        logits[rows] = logits[rows].masked_fill_(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)

    def apply_edits(self, logits: Tensor, stages: Sequence[Mapping[int, Edit]]) -> None:
        """Change float32 logits in place, one stage after another. Each stage has at least one edit, by row."""
        for stage in stages:
            edits = JoinedEdits.of([stage])
            rows, token_ids = upload(edits.places, logits.device)
            repeat, amount = upload(edits.numbers, logits.device)
            before = logits[rows, token_ids]
            after = torch.where(before > 0, before / repeat, before * repeat) - amount
            logits[rows, token_ids] = saturated(after, before)

    def keep_nucleus(self, logits: Tensor, top_p: Tensor) -> None:
        """Keep the fewest best tokens whose probabilities add up to `top_p`, which is [rows, 1].

        The other float32 logits are set to -inf, in place.
        """
        ranked, ids = self.top_k(logits, logits.shape[1])
        mass = (ranked - ranked[:, :1]).exp_().cumsum_(dim=1)
        removed = functional.pad(mass[:, :-1] >= top_p * mass[:, -1:], (1, 0)) & (top_p < 1)
        logits.masked_fill_(removed.scatter(1, ids, removed), -torch.inf)

    def summarise(self, logits: Tensor) -> Summary:
        best = logits.amax(dim=1, keepdim=True).float()
        live = logits > -torch.inf
        count = _sum(live)
        gaps = (logits - best).clamp_(min=torch.finfo(torch.float32).min).mul_(live)
        weights = gaps.exp().mul_(live)
        mass = _sum(weights)
        weighted_gaps = _sum(weights.mul_(gaps))
        # The gaps are scaled down, so that even the square of a saturated logit is finite.
        scale = -gaps.amin(dim=1, keepdim=True).clamp_(max=-1)
        gaps.div_(scale)
        spread = gaps.sub_(_sum(gaps) / count).mul_(live).norm(dim=1, keepdim=True)
        return Summary(best, mass, weighted_gaps, spread / count.sqrt() * scale)

    def draw(self, logits: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        """Pick a column of each row: the first at which the cumulative probability exceeds the row's draw.

        `draws` are in [0, 1). Returns the columns and their probabilities. All three are [rows, 1]. The probability
        is NaN if the row has a NaN, or if its best logit is not finite.
        """
        weights = (logits - logits.amax(dim=1, keepdim=True)).exp_()
        # A GPU's parallel sum can rise slightly at a removed token, and such a token must never be drawn.
        mass = weights.cumsum(dim=1).masked_fill_(weights == 0, 0).cummax(dim=1).values
        columns = torch.searchsorted(mass, draws * mass[:, -1:], right=True).clamp_(max=logits.shape[1] - 1)
        return columns, weights.gather(1, columns) / mass[:, -1:]


def _sum(values: Tensor) -> Tensor:
    return values.sum(dim=1, keepdim=True, dtype=torch.float32)


def _rank_keys(logits: Tensor) -> Tensor:
    """A distinct int64 key for each logit, higher for a better rank, so that `topk` has no ties to break."""
    # Adding zero turns -0 into 0. A negative float sorts as an integer once all its bits but the sign are flipped.
    bits = (logits.float() + 0).view(torch.int32)
    ordered = (bits ^ (bits >> 31 & 0x7FFFFFFF)).masked_fill_(logits.isnan(), 0x7FFFFFFF)
    return (ordered.long() << 32) - torch.arange(logits.shape[1], device=logits.device)


def _rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return functional.rms_norm(x, norm.weight.shape, norm.weight, norm.epsilon)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, dim=2)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=2)


def _attend(query: Tensor, keys: Tensor, values: Tensor, distance: Tensor, layer: AttentionLayer) -> Tensor:
    """Subscripts: q query token, t cached token, h KV head, g query head within it, d dimension."""
    scores = torch.einsum("qhgd,thd->hgqt", query.unflatten(1, (layer.kv_heads, -1)), keys) * layer.scale
    if layer.softcap:
        scores = torch.tanh(scores / layer.softcap) * layer.softcap
    scores.masked_fill_((distance < 0) | (distance >= (layer.window or len(keys))), -torch.inf)
    if layer.sinks is not None:
        sinks = layer.sinks.view(layer.kv_heads, -1, 1, 1).expand(-1, -1, len(query), 1)
        scores = torch.cat([scores, sinks], dim=3)
    weights = scores.softmax(dim=3)[..., : len(keys)]
    return torch.einsum("hgqt,thd->qhgd", weights, values).flatten(1, 2)
