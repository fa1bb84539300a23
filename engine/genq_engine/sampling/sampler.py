"""From a batch of logits to a token for each row, with each row's own settings."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from genq_engine.kernels import Kernels
from genq_engine.sampling import filters, mirostat
from genq_engine.sampling.chain import Row
from genq_engine.sampling.edits import LARGEST, apply_edits
from genq_engine.sampling.filters import REMOVED, Tail
from genq_engine.sampling.knobs import Columns, Knobs, within_float32

NO_TOKEN = -1  # The row held a NaN, or had no finite best logit.

_SHORTLIST = 128
_WIDENING = 16


class Drawn(NamedTuple):
    token_id: int
    probability: float  # Among the tokens that the chain left.


class Candidates(NamedTuple):
    """What the chain leaves of some rows."""

    rows: list[int]
    knobs: Columns
    logits: Tensor
    token_ids: Tensor | None  # None if each column is its own id.


class _Route(NamedTuple):
    """Rows are filtered together only if they need the same work, so a costly one slows no other."""

    ranked: int  # How many of the best tokens to rank. With 0, the filters run over the vocabulary as it lies.
    is_exact: bool  # Top-k removes every other token. If not, more are ranked when these prove too few.
    mirostat: int
    costly_stages: tuple[bool, ...]

    @classmethod
    def of(cls, row: Knobs) -> "_Route":
        if 0 < row.top_k <= _SHORTLIST:
            return cls(_SHORTLIST if row.top_k > 1 else 1, True, 0, ())
        needs_order = row.typical_p < 1 or row.top_p < 1 or (row.min_p and row.min_keep > 1) or row.mirostat == 1
        ranked = 1 << (row.top_k - 1).bit_length() if row.top_k else _SHORTLIST if needs_order else 0
        stages = row.typical_p < 1, row.min_p > 0, row.xtc_threshold <= 1, row.dynatemp_range > 0, row.temperature != 1
        return cls(ranked, row.top_k > 0, row.mirostat, (*stages, row.min_keep > 1))


def guide(logits: Tensor, negative: Tensor, scales: list[float]) -> Tensor:
    scale = torch.tensor([within_float32(scale) for scale in scales], device=logits.device)[:, None]
    return (negative + scale * (logits - negative)).nan_to_num_(REMOVED, LARGEST, REMOVED)


class Sampler:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def sample(self, logits: Tensor, rows: list[Row]) -> list[Drawn]:
        """`logits` may be overwritten."""
        drawn = torch.empty(len(rows), 2, device=logits.device)
        for candidates in self.run_chain(logits, rows):
            drawn[_index(candidates.rows, len(rows))] = _draw(candidates)
        return [Drawn(int(token_id), probability) for token_id, probability in drawn.tolist()]

    def run_chain(self, logits: Tensor, rows: list[Row]) -> Iterator[Candidates]:
        """Every stage before the draw. A row that is yielded twice is right the second time."""
        if any(row.allowed is not None or any(row.edits) or row.knobs.top_n_sigma for row in rows):
            logits = logits.float()
            self._restrict(logits, {index: row.allowed for index, row in enumerate(rows) if row.allowed is not None})
            for stage in zip(*(row.edits for row in rows), strict=True):
                apply_edits(logits, {index: edit for index, edit in enumerate(stage) if edit})
            _cut_at_sigma(logits, {index: row.knobs for index, row in enumerate(rows) if row.knobs.top_n_sigma})
        routes: dict[_Route, list[int]] = defaultdict(list)
        for index, row in enumerate(rows):
            routes[_Route.of(row.knobs)].append(index)
        for route, members in routes.items():
            width = max(rows[index].knobs.top_k for index in members) or route.ranked
            while members:
                knobs = Columns([rows[index].knobs for index in members], logits.device)
                kept, token_ids, unsettled = self._filter(logits[_index(members, len(rows))], knobs, route, width)
                yield Candidates(members, knobs, kept, token_ids)
                members, width = [members[place] for place in unsettled], width * _WIDENING

    def _restrict(self, logits: Tensor, allowed: dict[int, np.ndarray]) -> None:
        if allowed:
            bits = torch.from_numpy(np.stack(list(allowed.values()))).to(logits.device)
            self._kernels.remove_disallowed(logits, torch.tensor(list(allowed), device=logits.device), bits)

    def _filter(
        self, logits: Tensor, knobs: Columns, route: _Route, width: int
    ) -> tuple[Tensor, Tensor | None, list[int]]:
        """Returns the logits left, their ids, and the rows that need more of their tokens ranked."""
        vocab_size = logits.shape[1]
        kept, token_ids = self._kernels.top_k(logits, min(width, vocab_size)) if width else (logits.float(), None)
        has_tail = 0 < width < vocab_size and not route.is_exact
        if route.mirostat:
            settled = _run_mirostat(kept, knobs, route.mirostat, vocab_size)
        else:
            tail = Tail.of(logits.float(), token_ids, knobs) if has_tail and token_ids is not None else Tail()
            settled = _run_filters(kept, knobs, tail)
        return kept, token_ids, (~settled).nonzero()[:, 0].tolist() if has_tail else []


def _run_filters(logits: Tensor, knobs: Columns, tail: Tail) -> Tensor:
    """Stages from top-k on. Returns the rows that are known to have lost their whole tail."""
    settled = None
    if knobs.use("top_k"):
        filters.top_k(logits, knobs)
    if knobs.use("typical_p"):
        settled, tail = filters.typical(logits, knobs, tail), Tail()
    if knobs.use("top_p"):
        filters.top_p(logits, knobs, tail)
    if knobs.use("min_p"):
        filters.min_p(logits, knobs)
    if settled is None:  # A cut in rank order that takes the last ranked token takes all the rest.
        settled = logits[:, -1] == REMOVED
    if knobs.use("xtc_threshold"):
        filters.xtc(logits, knobs)
    filters.temperature(logits, knobs)
    return settled


def _run_mirostat(logits: Tensor, knobs: Columns, version: int, vocab_size: int) -> Tensor:
    filters.temperature(logits, knobs)
    if version == 1:
        mirostat.cut_1(logits, knobs, vocab_size)
    else:
        mirostat.cut_2(logits, knobs)
    return logits[:, -1] == REMOVED


def _cut_at_sigma(logits: Tensor, by_row: dict[int, Knobs]) -> None:
    if by_row:
        members = _index(list(by_row), len(logits))
        filters.top_n_sigma(chosen := logits[members], Columns(list(by_row.values()), logits.device))
        logits[members] = chosen


def _index(members: list[int], rows: int) -> slice | list[int]:
    """A slice gives a view, where a list would copy."""
    return slice(None) if len(members) == rows else members


def _draw(candidates: Candidates) -> Tensor:
    """[rows, 2]: the token, which float32 holds exactly, and its probability."""
    logits = candidates.logits
    weights = (logits - logits.amax(dim=1, keepdim=True)).exp_()
    mass = weights.cumsum(dim=1)
    total = mass[:, -1:]
    places = torch.searchsorted(mass, candidates.knobs["draw"] * total, right=True).clamp_(max=logits.shape[1] - 1)
    token_ids = places if candidates.token_ids is None else candidates.token_ids.gather(1, places)
    return torch.cat([token_ids.where(total.isfinite(), NO_TOKEN), weights.gather(1, places) / total], dim=1)
