"""The best few logits of each row, with one pass over the vocabulary and no sort of it.

The vocabulary is cut into groups. The best k logits lie in the k groups with the highest maxima, so only those
groups are read again.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

GROUP = 64
_GROUPS_AT_ONCE = 32
_LOWEST_KEY = tl.constexpr(-(2**63) + 1)
_LAST_ID = tl.constexpr(2**31 - 1)


def top_k(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """There must be at least k groups."""
    rows, size = logits.shape
    groups = triton.cdiv(size, GROUP)
    keys = logits.new_empty((rows, groups), dtype=torch.int64)
    shape = logits.stride(0), size, GROUP, _GROUPS_AT_ONCE
    _best_of_groups[(rows, triton.cdiv(groups, _GROUPS_AT_ONCE))](keys, logits, *shape)
    if k == 1:
        keys = keys.amax(dim=1, keepdim=True)
    else:
        best_groups = keys.topk(k, dim=1, sorted=False).indices.contiguous()
        keys = keys.new_empty(rows, k * GROUP)
        _keys_of_groups[(rows, triton.cdiv(k, _GROUPS_AT_ONCE))](keys, best_groups, k, logits, *shape)
        keys = keys.topk(k, dim=1).values
    ids = ~keys & _LAST_ID.value
    return logits.gather(1, ids).float(), ids


@triton.jit
def ordered(logits: tl.tensor) -> tl.tensor:
    """Map float32 values to int32 values that sort in the same order. NaN is highest, and -0 equals 0."""
    bits = logits.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    return tl.where(magnitude > 0x7F800000, 0x7FFFFFFF, tl.where(bits < 0, -magnitude, magnitude))


@triton.jit
def _rank_keys(row: tl.tensor, ids: tl.tensor, size: tl.tensor) -> tl.tensor:
    """A distinct int64 key for each logit, higher for a better rank. Its low bits encode the token's id."""
    high = ordered(tl.load(row + ids, ids < size, 0.0).to(tl.float32)).to(tl.int64)
    return tl.where(ids < size, (high << 32) + (_LAST_ID - ids), _LOWEST_KEY)


@triton.jit(do_not_specialize=["stride", "size"], do_not_specialize_on_alignment=["logits"])
def _best_of_groups(
    out: tl.tensor, logits: tl.tensor, stride: tl.tensor, size: tl.tensor, GROUP: tl.constexpr, AT_ONCE: tl.constexpr
) -> None:
    row, groups = tl.program_id(0).to(tl.int64), tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    keys = _rank_keys(logits + row * stride, groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :], size)
    tl.store(out + row * tl.cdiv(size, GROUP) + groups, tl.max(keys, 1), groups * GROUP < size)


@triton.jit(do_not_specialize=["k", "stride", "size"], do_not_specialize_on_alignment=["logits"])
def _keys_of_groups(
    out: tl.tensor, best_groups: tl.tensor, k: tl.tensor, logits: tl.tensor, stride: tl.tensor, size: tl.tensor,
    GROUP: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    row, members = tl.program_id(0).to(tl.int64), tl.arange(0, GROUP)[None, :]
    places = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    groups = tl.load(best_groups + row * k + places, places < k, 0)
    keys = _rank_keys(logits + row * stride, groups * GROUP + members, size)
    tl.store(out + (row * k + places) * GROUP + members, keys, places < k)
