"""From a batch of logits to a token for each row, with each row's own settings."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from genq_engine.kernels import Kernels
from genq_engine.kernels.batch import Summary
from genq_engine.kernels.transfer import upload, upload_indices
from genq_engine.sampling import filters, mirostat
from genq_engine.sampling.chain import Row
from genq_engine.sampling.edits import LARGEST, apply_edits
from genq_engine.sampling.filters import REMOVED
from genq_engine.sampling.row_settings import Columns, RowSettings, within_float32

NO_TOKEN = -1  # The row held a NaN, or had no finite best logit.

_SHORTLIST = 128
_WIDENING = 8


class Drawn(NamedTuple):
    token_id: int
    probability: float  # Among the tokens that the chain left.

    @classmethod
    def read(cls, row: list[float]) -> "Drawn":
        """From a row of `Sampler.draw`."""
        return cls(NO_TOKEN if math.isnan(row[1]) else int(row[0]), row[1])


class Candidates(NamedTuple):
    """What the chain leaves of some rows."""

    rows: list[int]
    knobs: Columns
    logits: Tensor
    token_ids: Tensor | None  # None if each column is its own id.


class _Route(NamedTuple):
    """Rows are filtered together only if they need the same work, so a costly one slows no other."""

    ranked: int  # How many of the best tokens to rank. With 0, the filters run over the vocabulary as it lies.
    has_top_k: bool  # If not, more tokens are ranked whenever these prove too few.
    mirostat: int = 0
    costly_stages: tuple[bool, ...] = ()

    @classmethod
    def of(cls, row: RowSettings, finds_nucleus_unranked: bool) -> "_Route":
        if 0 < row.top_k <= _SHORTLIST:
            return cls(_SHORTLIST, True)
        ranks_nucleus = row.top_p < 1 and (row.min_keep > 1 or not finds_nucleus_unranked)
        needs_order = row.typical_p < 1 or ranks_nucleus or (row.min_p and row.min_keep > 1) or row.mirostat == 1
        ranked = 1 << (row.top_k - 1).bit_length() if row.top_k else _SHORTLIST if needs_order else 0
        stages = row.typical_p < 1, row.min_p > 0, row.xtc_threshold <= 1, row.dynatemp_range > 0, row.temperature != 1
        return cls(ranked, row.top_k > 0, row.mirostat, (*stages, row.min_keep > 1))


def guide(logits: Tensor, negative: Tensor, scales: list[float]) -> Tensor:
    """Overwrites `logits`."""
    scale = upload(np.array([within_float32(scale) for scale in scales], dtype=np.float32), logits.device)[:, None]
    return logits.sub_(negative).mul_(scale).add_(negative).nan_to_num_(REMOVED, LARGEST, REMOVED)


class Sampler:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def sample(self, logits: Tensor, rows: list[Row]) -> list[Drawn]:
        """`logits` may be overwritten."""
        return [Drawn.read(row) for row in self.draw(logits, rows).tolist()]

    def draw(self, logits: Tensor, rows: list[Row]) -> Tensor:
        """`sample`, left on the device as [rows, 2]. Even a row with a NaN gets an id within the vocabulary."""
        drawn = torch.empty(len(rows), 2, device=logits.device)  # Float32 holds any token's id exactly.
        for left in self.run_chain(logits, rows):
            places, probabilities = self._kernels.draw(left.logits, left.knobs["draw"])
            token_ids = places if left.token_ids is None else left.token_ids.gather(1, places)
            drawn[self._index(left.rows)] = torch.cat([token_ids, probabilities], dim=1)
        return drawn

    def run_chain(self, logits: Tensor, rows: list[Row]) -> Iterator[Candidates]:
        """Every stage before the draw. A row that is yielded twice is right the second time."""
        if any(row.allowed is not None or any(row.edits) or row.knobs.top_n_sigma for row in rows):
            logits = logits.float()
            self._restrict(logits, {index: row.allowed for index, row in enumerate(rows) if row.allowed is not None})
            for stage in zip(*(row.edits for row in rows), strict=True):
                apply_edits(logits, {index: edit for index, edit in enumerate(stage) if edit})
            self._cut_at_sigma(logits, rows)
        routes: dict[_Route, list[int]] = defaultdict(list)
        for index, row in enumerate(rows):
            routes[_Route.of(row.knobs, self._kernels.finds_nucleus_unranked)].append(index)
        for route, members in routes.items():
            if route == _Route(_SHORTLIST, True) and 2 * len(members) > len(rows):
                yield self._filter_most_rows(logits, rows, members)
            else:
                yield from self._filter_until_settled(logits, rows, members, route)

    def _restrict(self, logits: Tensor, allowed: dict[int, np.ndarray]) -> None:
        if allowed:
            bits = upload(np.stack(list(allowed.values())), logits.device)
            self._kernels.remove_disallowed(logits, upload_indices(list(allowed), logits.device), bits)

    def _cut_at_sigma(self, logits: Tensor, rows: list[Row]) -> None:
        for members, knobs in self._slabs(logits, rows, [n for n, row in enumerate(rows) if row.knobs.top_n_sigma]):
            chosen = logits[index := self._index(members)]
            filters.top_n_sigma(chosen, knobs, self._kernels.summarise(chosen))
            logits[index] = chosen

    def _filter_most_rows(self, logits: Tensor, rows: list[Row], members: list[int]) -> Candidates:
        """The usual case. Ranking a few tokens of every row is quicker than copying out the rows that are wanted."""
        knobs = Columns([rows[index].knobs for index in members], logits.device)
        kept, token_ids = self._kernels.top_k(logits, max(row.top_k for row in knobs.rows))
        index = self._index(members)
        kept, token_ids = kept[index], token_ids[index]
        self._run_filters(kept, knobs, None)
        return Candidates(members, knobs, kept, token_ids)

    def _filter_until_settled(
        self, logits: Tensor, rows: list[Row], members: list[int], route: _Route
    ) -> Iterator[Candidates]:
        vocab_size = logits.shape[1]
        width = max(rows[index].knobs.top_k for index in members) or route.ranked
        while members:
            unsettled: list[int] = []
            may_widen = 0 < width < vocab_size and not route.has_top_k
            for slab, knobs in self._slabs(logits, rows, members):
                own = logits[self._index(slab)]
                kept, token_ids = self._kernels.top_k(own, min(width, vocab_size)) if width else (own.float(), None)
                if route.mirostat:
                    settled = self._run_mirostat(kept, knobs, route.mirostat, vocab_size)
                else:
                    whole = self._kernels.summarise(own) if may_widen else None
                    settled = self._run_filters(kept, knobs, whole, is_ranked=width > 0)
                yield Candidates(slab, knobs, kept, token_ids)
                if may_widen:
                    unsettled += (row for row, is_settled in zip(slab, settled.tolist(), strict=True) if not is_settled)
            members, width = unsettled, width * _WIDENING

    def _run_filters(self, logits: Tensor, knobs: Columns, whole: Summary | None, is_ranked: bool = True) -> Tensor:
        """The stages from top-k on. Returns the rows that are known to have lost every unranked token."""
        settled = None
        if any(0 < row.top_k < logits.shape[1] for row in knobs.rows):
            filters.top_k(logits, knobs)
        if knobs.use("typical_p"):
            settled, whole = filters.typical(logits, knobs, whole, self._kernels), None
        if knobs.use("top_p"):
            if is_ranked:
                filters.top_p(logits, knobs, whole)
            else:
                self._kernels.keep_nucleus(logits, knobs["top_p"])
        if knobs.use("min_p"):
            filters.min_p(logits, knobs)
        if settled is None:  # A cut in rank order that takes the last ranked token takes all the rest.
            settled = logits[:, -1] == REMOVED
        if knobs.use("xtc_threshold"):
            filters.xtc(logits, knobs)
        filters.temperature(logits, knobs, self._kernels)
        if knobs.use("epsilon_cutoff"):
            filters.epsilon_cutoff(logits, knobs)
        if knobs.use("eta_cutoff"):
            filters.eta_cutoff(logits, knobs, self._kernels.summarise(logits))
        return settled

    def _run_mirostat(self, logits: Tensor, knobs: Columns, version: int, vocab_size: int) -> Tensor:
        filters.temperature(logits, knobs, self._kernels)
        if version == 1:
            mirostat.cut_1(logits, knobs, vocab_size)
        else:
            mirostat.cut_2(logits, knobs, self._kernels.summarise(logits))
        return logits[:, -1] == REMOVED

    def _slabs(self, logits: Tensor, rows: list[Row], members: list[int]) -> Iterator[tuple[list[int], Columns]]:
        at_once = max(1, self._kernels.logits_at_once // logits.shape[1])
        for first in range(0, len(members), at_once):
            slab = members[first : first + at_once]
            yield slab, Columns([rows[index].knobs for index in slab], logits.device)

    def _index(self, rising: list[int]) -> slice | Tensor:
        """A slice gives a view, where indices would copy."""
        if rising[-1] - rising[0] + 1 == len(rising):
            return slice(rising[0], rising[-1] + 1)
        return upload_indices(rising, self._kernels.device)
