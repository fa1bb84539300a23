"""How tensors reach the kernels: as addresses, since wrapping one in an array costs more than a small kernel."""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from contextvars import ContextVar
from math import prod

import numpy as np
import torch
from torch import Tensor

# A kernel is compiled once for each element type, and is told the type by a value of it.
Like = np.float32 | np.uint16
FLOAT32, INT32, INT64 = np.float32(0), np.int32(0), np.int64(0)
LIKE: dict[torch.dtype, Like] = {torch.float32: FLOAT32, torch.bfloat16: np.uint16(0)}

ROW_GRAIN = 8  # For fewer rows of light work, waking the other threads costs more than they save.
_CACHE_LINE = 64


def large_empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """numpy asks Linux for huge pages and torch does not. Streaming through them misses the TLB far less."""
    size = prod(shape) * dtype.itemsize
    memory = np.empty(size + _CACHE_LINE, dtype=np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return torch.from_numpy(memory[start : start + size]).view(dtype).view(shape)


class Workspace:
    """Memory that stays put, so that recorded commands can name it. A piece is lent again once its tensor is gone."""

    def __init__(self) -> None:
        self._unused: defaultdict[int, list[np.ndarray]] = defaultdict(list)
        self._by_address: dict[int, np.ndarray] = {}

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = prod(shape) * dtype.itemsize
        unused = self._unused[capacity := 1 << (size - 1).bit_length()]
        piece = unused.pop() if unused else large_empty([capacity], torch.uint8).numpy()
        self._by_address[piece.ctypes.data] = piece
        weakref.finalize(lent := piece[:size], unused.append, piece)
        return torch.from_numpy(lent).view(dtype).view(shape)

    def unheld(self, tensor: Tensor) -> Tensor:
        """A view of a lent tensor's memory that does not keep it from being lent again."""
        piece = self._by_address[tensor.data_ptr()]
        return torch.from_numpy(piece[: tensor.nbytes]).view(tensor.dtype).view(tensor.shape)


workspace: ContextVar[Workspace | None] = ContextVar("workspace", default=None)


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """For the output of a kernel that may be recorded."""
    current = workspace.get()
    return current.empty(shape, dtype) if current else torch.empty(shape, dtype=dtype)
