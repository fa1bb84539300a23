"""The best few logits of each row, in one pass. A run of logits with no candidate costs one vectorised check."""

import numpy as np
import torch
from torch import Tensor

from genq_engine.kernels.cpu.compiler import inlined
from genq_engine.kernels.cpu.launch import kernel
from genq_engine.kernels.cpu.simd import Pointer, pointer, read
from genq_engine.kernels.cpu.tensors import FLOAT32, INT64, LIKE, Like

_MAX_INSERTION_K = 256  # The cost of insertion grows with the square of k, so a larger k uses a sort.
_RUN = 64


def top_k(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    rows, size = logits.shape
    if k > _MAX_INSERTION_K:
        return _by_sorting(logits, k)
    best, ids = torch.empty(rows, k, dtype=torch.float32), torch.empty(rows, k, dtype=torch.int64)
    _top_k(rows, 1, best.data_ptr(), ids.data_ptr(), k, logits.data_ptr(), size, LIKE[logits.dtype])
    return best, ids


def _by_sorting(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """numpy's partition and sort are vectorised, and many times faster than torch's."""
    rows, size = logits.shape
    keys = np.empty((rows, size), dtype=np.int64)
    _rank_keys(rows, 2, keys.ctypes.data, logits.data_ptr(), size, LIKE[logits.dtype])
    if 2 * k < size:
        keys.partition(k, axis=1)
        keys = keys[:, :k]
    keys.sort(axis=1)
    ids = torch.from_numpy(keys[:, :k] & 0xFFFFFFFF)
    return logits.gather(1, ids).float(), ids


@kernel
def _rank_keys(row: int, out: int, logits: int, size: int, like: Like) -> None:
    """An int64 key for each logit, lowest for the best. Its low 32 bits are the token's id."""
    source, keys = pointer(logits, like) + row * size, pointer(out, INT64) + row * size
    for token in range(size):
        logit = read(source + token)
        magnitude = np.int64(np.float32(abs(logit)).view(np.int32))
        keys[token] = (magnitude if logit < 0 else -magnitude) << 32 | token


@kernel
def _top_k(row: int, best_out: int, ids_out: int, k: int, logits: int, size: int, like: Like) -> None:
    source = pointer(logits, like) + row * size
    best, ids = pointer(best_out, FLOAT32) + row * k, pointer(ids_out, INT64) + row * k
    for token in range(k):
        _insert(best, ids, token, read(source + token), token)
    for first in range(k, size, _RUN):
        run = min(_RUN, size - first)
        worst = best[k - 1]
        has_candidate = False
        for i in range(run):
            has_candidate |= not read(source + (first + i)) <= worst
        if has_candidate:
            for token in range(first, first + run):
                if _outranks(read(source + token), best[k - 1]):
                    _insert(best, ids, k - 1, read(source + token), token)


@inlined
def _outranks(a: np.float32, b: np.float32) -> bool:
    return bool(not a <= b and not np.isnan(b))


@inlined
def _insert(best: Pointer, ids: Pointer, rank: int, logit: np.float32, token: int) -> None:
    while rank and _outranks(logit, best[rank - 1]):
        best[rank], ids[rank] = best[rank - 1], ids[rank - 1]
        rank -= 1
    best[rank], ids[rank] = logit, token
