"""The best few logits of each row, with one pass over the vocabulary and no sort of it.

The best k lie within the k groups whose own best are highest, so only those groups are looked at again.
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
        leaders, keys = keys.topk(k, dim=1, sorted=False).indices.contiguous(), keys.new_empty(rows, k * GROUP)
        _keys_of_groups[(rows, triton.cdiv(k, _GROUPS_AT_ONCE))](keys, leaders, k, logits, *shape)
        keys = keys.topk(k, dim=1).values
    ids = ~keys & _LAST_ID.value
    return logits.gather(1, ids).float(), ids


@triton.jit
def ordered(logits: tl.tensor) -> tl.tensor:
    """int32 in the order of the float32, with NaN highest and one value for 0 and -0."""
    bits = logits.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    return tl.where(magnitude > 0x7F800000, 0x7FFFFFFF, tl.where(bits < 0, -magnitude, magnitude))


@triton.jit
def _rank_keys(row: tl.tensor, ids: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Distinct int64 that fall in rank order, from whose low bits the id can be read."""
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
    out: tl.tensor, leaders: tl.tensor, k: tl.tensor, logits: tl.tensor, stride: tl.tensor, size: tl.tensor,
    GROUP: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    row, members = tl.program_id(0).to(tl.int64), tl.arange(0, GROUP)[None, :]
    places = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    keys = _rank_keys(logits + row * stride, tl.load(leaders + row * k + places, places < k, 0) * GROUP + members, size)
    tl.store(out + (row * k + places) * GROUP + members, keys, places < k)
