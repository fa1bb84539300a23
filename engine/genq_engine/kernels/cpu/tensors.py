"""How tensors reach the kernels: as addresses, since wrapping one in an array costs more than a small kernel."""

from collections.abc import Sequence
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
