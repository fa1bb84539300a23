"""Top-k, top-p, min-p, temperature, then the draw: llama.cpp's order, batched, with each row's settings."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from genq_engine.sampling.draws import uniform
from genq_protocol import Sampling

NO_TOKEN = -1  # The row held a NaN, or had no finite best logit.

# Outside this range float32 would divide by zero or by infinity. Below it the draw is greedy in any case.
_COLDEST, _HOTTEST = 1e-30, 1e30
_SHORTLIST = 128
_WIDENING = 16

TopK = Callable[[Tensor, int], tuple[Tensor, Tensor]]


class SamplerSettings(NamedTuple):
    temperature: float
    top_k: int  # 0 keeps every token.
    top_p: float
    min_p: float
    seed: int

    @classmethod
    def of(cls, sampling: Sampling) -> Self:
        temperature = sampling.temperature or 0.0
        return cls(
            temperature=min(max(temperature, _COLDEST), _HOTTEST),
            top_k=1 if temperature < _COLDEST else max(sampling.top_k or 0, 0),
            top_p=1.0 if sampling.top_p is None else sampling.top_p,
            min_p=sampling.min_p or 0.0,
            seed=sampling.seed or 0,
        )


class _Row(NamedTuple):
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    draw: float


class Sampler:
    """Rows are grouped by how many of their best tokens must be ranked, so a costly one slows no other."""

    def __init__(self, top_k: TopK) -> None:
        self._top_k = top_k

    def sample(self, logits: Tensor, settings: list[SamplerSettings], positions: list[int]) -> list[int]:
        vocab_size = logits.shape[1]
        rows = [
            _Row(s.temperature, min(s.top_k or vocab_size, vocab_size), s.top_p, s.min_p, uniform(s.seed, at))
            for s, at in zip(settings, positions, strict=True)
        ]
        groups: dict[tuple[Callable[[Tensor, list[_Row]], Tensor], bool], list[int]] = defaultdict(list)
        for index, row in enumerate(rows):
            uncut = self._from_nucleus if row.top_p < 1 else self._from_all
            groups[self._from_top_k if row.top_k < vocab_size else uncut, row.top_k > _SHORTLIST].append(index)
        tokens = torch.empty(len(rows), dtype=torch.int64, device=logits.device)
        for (choose, _), members in groups.items():
            if len(members) == len(rows):
                return choose(logits, rows).tolist()
            tokens[members] = choose(logits[members], [rows[index] for index in members])
        return tokens.tolist()

    def _from_all(self, logits: Tensor, rows: list[_Row]) -> Tensor:
        temperature, _, _, min_p, draw = _columns(rows, logits)
        gaps = logits.float() - logits.amax(dim=1, keepdim=True)
        if any(row.min_p for row in rows):
            gaps.masked_fill_(gaps < min_p.log(), -torch.inf)
        return _draw(gaps, temperature, draw).squeeze(1)

    def _from_top_k(self, logits: Tensor, rows: list[_Row]) -> Tensor:
        best, ids = self._top_k(logits, max(row.top_k for row in rows))
        if ids.shape[1] == 1:
            return ids.where(best.isfinite(), NO_TOKEN).squeeze(1)
        return _draw_ranked(best, ids, rows)

    def _from_nucleus(self, logits: Tensor, rows: list[_Row], width: int = _SHORTLIST) -> Tensor:
        """Top-p with no top-k: rank a short list, and a longer one only for rows that it does not cover."""
        best, ids = self._top_k(logits, min(width, logits.shape[1]))
        total = (logits.float() - best[:, :1]).exp_().sum(dim=1, keepdim=True)
        tokens = _draw_ranked(best, ids, rows, total)
        if width < logits.shape[1]:
            covered = ((best - best[:, :1]).exp().sum(dim=1, keepdim=True) / total).squeeze(1).tolist()
            if short := [index for index, row in enumerate(rows) if covered[index] < row.top_p]:
                tokens[short] = self._from_nucleus(logits[short], [rows[i] for i in short], width * _WIDENING)
        return tokens


def _columns(rows: list[_Row], like: Tensor) -> tuple[Tensor, ...]:
    return torch.tensor(rows, dtype=torch.float32, device=like.device)[:, :, None].unbind(1)


def _draw_ranked(best: Tensor, ids: Tensor, rows: list[_Row], total: Tensor | None = None) -> Tensor:
    """Filter and draw among candidates in rank order. `total` is the mass that top-p is a share of."""
    temperature, top_k, top_p, min_p, draw = _columns(rows, best)
    gaps = best - best[:, :1]
    gaps.masked_fill_(torch.arange(gaps.shape[1], device=gaps.device) >= top_k, -torch.inf)
    mass = gaps.exp().cumsum(dim=1)
    enough = mass >= top_p * (mass[:, -1:] if total is None else total)
    removed = gaps < min_p.log()
    removed[:, 1:] |= enough[:, :-1] & (top_p < 1)
    places = _draw(gaps.masked_fill_(removed, -torch.inf), temperature, draw)
    return ids.gather(1, places.clamp(min=0)).where(places >= 0, NO_TOKEN).squeeze(1)


def _draw(gaps: Tensor, temperature: Tensor, draw: Tensor) -> Tensor:
    """Pick a column of each row. `gaps` is each logit less the row's best, and is overwritten."""
    mass = gaps.div_(temperature).exp_().cumsum_(dim=1)
    total = mass[:, -1:]
    return torch.searchsorted(mass, draw * total, right=True).where(total.isfinite(), NO_TOKEN)
