"""Runs the filters on a batch of logits, with each row's own settings.

Sorting a whole vocabulary is slow, so the filters that need rank order get only a shortlist of the best tokens. A row
is settled once it is certain that every token outside its shortlist would be removed. A row that is not settled is
filtered again with a longer shortlist.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from genq_engine.kernels.batch import Summary
from genq_engine.kernels.chain import filters, mirostat
from genq_engine.kernels.chain.saturation import REMOVED
from genq_engine.kernels.chain.settings import BatchSettings, FilterSettings
from genq_engine.kernels.transfer import upload_indices

if TYPE_CHECKING:
    from genq_engine.kernels.reference import Kernels

_SHORTLIST = 128  # The length of the first shortlist.
_WIDENING = 8  # Each further shortlist is this many times longer.


class Candidates(NamedTuple):
    """The logits of some rows after every filter, ready for the draw."""

    rows: list[int]
    settings: BatchSettings
    logits: Tensor
    token_ids: Tensor | None  # Each column's token id. None if the columns are the whole vocabulary, in order.


class _Route(NamedTuple):
    """The work that a row needs. Each route's rows are filtered separately, so a costly row slows no other."""

    shortlist: int  # How many of the best tokens to rank. With 0, the filters run on the whole unranked vocabulary.
    has_top_k: bool  # Without top-k, the shortlist may prove too short.
    mirostat: int = 0
    costly_stages: tuple[bool, ...] = ()

    @classmethod
    def of(cls, row: FilterSettings, finds_nucleus_unranked: bool) -> "_Route":
        if 0 < row.top_k <= _SHORTLIST:
            return cls(_SHORTLIST, has_top_k=True)
        if row.top_k:
            shortlist = 1 << (row.top_k - 1).bit_length()  # A power of two, so that similar rows share a route.
        else:
            shortlist = _SHORTLIST if _needs_rank_order(row, finds_nucleus_unranked) else 0
        costly_stages = (
            row.typical_p < 1,
            row.min_p > 0,
            row.xtc_threshold <= 1,
            row.dynatemp_range > 0,
            row.temperature != 1,
            row.min_keep > 1,
        )
        return cls(shortlist, row.top_k > 0, row.mirostat, costly_stages)


def _needs_rank_order(row: FilterSettings, finds_nucleus_unranked: bool) -> bool:
    for_top_p = row.top_p < 1 and (row.min_keep > 1 or not finds_nucleus_unranked)
    for_min_p = row.min_p > 0 and row.min_keep > 1
    return for_top_p or for_min_p or row.typical_p < 1 or row.mirostat == 1


class Shortlists:
    def __init__(self, kernels: "Kernels") -> None:
        self._kernels = kernels

    def sample(self, logits: Tensor, rows: Sequence[FilterSettings]) -> Tensor:
        drawn = torch.empty(len(rows), 2, device=logits.device)  # Float32 holds any token's id exactly.
        for candidates in self.run_filters(logits, rows):
            columns, probabilities = self._kernels.draw(candidates.logits, candidates.settings["draw"])
            token_ids = columns if candidates.token_ids is None else candidates.token_ids.gather(1, columns)
            drawn[self._index(candidates.rows)] = torch.cat([token_ids, probabilities], dim=1)
        return drawn

    def run_filters(self, logits: Tensor, rows: Sequence[FilterSettings]) -> Iterator[Candidates]:
        if any(row.top_n_sigma for row in rows):
            logits = logits.float()
            self._cut_at_sigma(logits, rows)
        routes: dict[_Route, list[int]] = defaultdict(list)
        for index, row in enumerate(rows):
            routes[_Route.of(row, self._kernels.finds_nucleus_unranked)].append(index)
        for route, members in routes.items():
            if route == _Route(_SHORTLIST, has_top_k=True) and 2 * len(members) > len(rows):
                yield self._filter_most_rows(logits, rows, members)
            else:
                yield from self._filter_until_settled(logits, rows, members, route)

    def _cut_at_sigma(self, logits: Tensor, rows: Sequence[FilterSettings]) -> None:
        members = [index for index, row in enumerate(rows) if row.top_n_sigma]
        for group, settings in self._in_groups(logits, rows, members):
            index = self._index(group)
            chosen = logits[index]
            filters.top_n_sigma(chosen, settings, self._kernels.summarise(chosen))
            logits[index] = chosen

    def _filter_most_rows(self, logits: Tensor, rows: Sequence[FilterSettings], members: list[int]) -> Candidates:
        """The usual case: most rows have a small top-k. Ranking all rows is then faster than copying those out."""
        settings = BatchSettings([rows[index] for index in members], logits.device)
        kept, token_ids = self._kernels.top_k(logits, max(row.top_k for row in settings.rows))
        index = self._index(members)
        kept, token_ids = kept[index], token_ids[index]
        self._run_stages(kept, settings, None)
        return Candidates(members, settings, kept, token_ids)

    def _filter_until_settled(
        self, logits: Tensor, rows: Sequence[FilterSettings], members: list[int], route: _Route
    ) -> Iterator[Candidates]:
        vocab_size = logits.shape[1]
        width = max(rows[index].top_k for index in members) or route.shortlist
        while members:
            unsettled: list[int] = []
            may_widen = 0 < width < vocab_size and not route.has_top_k
            for group, settings in self._in_groups(logits, rows, members):
                group_logits = logits[self._index(group)]
                if width:
                    kept, token_ids = self._kernels.top_k(group_logits, min(width, vocab_size))
                else:
                    kept, token_ids = group_logits.float(), None
                if route.mirostat:
                    settled = self._run_mirostat(kept, settings, route.mirostat, vocab_size)
                else:
                    whole = self._kernels.summarise(group_logits) if may_widen else None
                    settled = self._run_stages(kept, settings, whole, is_ranked=width > 0)
                yield Candidates(group, settings, kept, token_ids)
                if may_widen:
                    unsettled += compress(group, (~settled).tolist())
            members = unsettled
            width *= _WIDENING

    def _run_stages(
        self, logits: Tensor, settings: BatchSettings, whole: Summary | None, is_ranked: bool = True
    ) -> Tensor:
        """Run the stages from top-k on, in place. Returns a flag for each row that says whether it is settled."""
        settled = None
        if any(0 < row.top_k < logits.shape[1] for row in settings.rows):
            filters.top_k(logits, settings)
        if settings.uses("typical_p"):
            settled = filters.typical(logits, settings, whole, self._kernels)
            whole = None  # In a settled row, only tokens of the shortlist are left.
        if settings.uses("top_p"):
            if is_ranked:
                filters.top_p(logits, settings, whole)
            else:
                self._kernels.keep_nucleus(logits, settings["top_p"])
        if settings.uses("min_p"):
            filters.min_p(logits, settings)
        if settled is None:
            # These filters cut in rank order, so if they removed the last ranked token, they remove all worse ones.
            settled = logits[:, -1] == REMOVED
        if settings.uses("xtc_threshold"):
            filters.xtc(logits, settings)
        filters.temperature(logits, settings, self._kernels)
        if settings.uses("epsilon_cutoff"):
            filters.epsilon_cutoff(logits, settings)
        if settings.uses("eta_cutoff"):
            filters.eta_cutoff(logits, settings, self._kernels.summarise(logits))
        return settled

    def _run_mirostat(self, logits: Tensor, settings: BatchSettings, version: int, vocab_size: int) -> Tensor:
        filters.temperature(logits, settings, self._kernels)
        if version == 1:
            mirostat.cut_v1(logits, settings, vocab_size)
        else:
            mirostat.cut_v2(logits, settings, self._kernels.summarise(logits))
        return logits[:, -1] == REMOVED

    def _in_groups(
        self, logits: Tensor, rows: Sequence[FilterSettings], members: list[int]
    ) -> Iterator[tuple[list[int], BatchSettings]]:
        """Split `members` into groups that are small enough for their whole rows to be copied."""
        at_once = max(1, self._kernels.logits_at_once // logits.shape[1])
        for first in range(0, len(members), at_once):
            group = members[first : first + at_once]
            yield group, BatchSettings([rows[index] for index in group], logits.device)

    def _index(self, rows: list[int]) -> slice | Tensor:
        """An index for `rows`, which must be in rising order. Consecutive rows get a slice, which avoids a copy."""
        if rows[-1] - rows[0] + 1 == len(rows):
            return slice(rows[0], rows[-1] + 1)
        return upload_indices(rows, self._kernels.device)
