"""Memory for the kernels. They take addresses, because wrapping a tensor in an array costs more than a small kernel."""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from contextvars import ContextVar
from math import prod

import numpy as np
import torch
from torch import Tensor

# A kernel is compiled once for each element type. An argument named `like` is a dummy value that selects the type.
# numba has no 16-bit floats, so uint16 stands for bfloat16 and int16 for float16.
Like = np.float32 | np.uint16 | np.int16
FLOAT32, INT32, INT64 = np.float32(0), np.int32(0), np.int64(0)
LIKE: dict[torch.dtype, Like] = {torch.float32: FLOAT32, torch.bfloat16: np.uint16(0), torch.float16: np.int16(0)}

ROW_GRAIN = 8  # With fewer rows of light work than this, waking other threads costs more than it saves.
_CACHE_LINE = 64


def large_empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Allocate with numpy, which unlike torch asks Linux for huge pages. They cause far fewer TLB misses."""
    size = prod(shape) * dtype.itemsize
    memory = np.empty(size + _CACHE_LINE, dtype=np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return torch.from_numpy(memory[start : start + size]).view(dtype).view(shape)


class Workspace:
    """Memory that never moves, so recorded commands can keep its addresses. A piece is reused when its tensor dies."""

    def __init__(self) -> None:
        self._unused: defaultdict[int, list[np.ndarray]] = defaultdict(list)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = prod(shape) * dtype.itemsize
        capacity = 1 << (size - 1).bit_length()  # The next power of two.
        unused = self._unused[capacity]
        piece = unused.pop() if unused else large_empty([capacity], torch.uint8).numpy()
        in_use = piece[:size]
        weakref.finalize(in_use, unused.append, piece)
        return torch.from_numpy(in_use).view(dtype).view(shape)


workspace: ContextVar[Workspace | None] = ContextVar("workspace", default=None)


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Allocate a kernel's output. While a step is being recorded, the memory comes from the workspace."""
    current = workspace.get()
    return current.empty(shape, dtype) if current else torch.empty(shape, dtype=dtype)
