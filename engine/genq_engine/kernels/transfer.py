"""Copies between the host and the device that leave the host free. On a CPU they copy nothing.

Any ordinary copy waits for everything that the card has been given, and indexing a tensor with a list makes one.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def upload(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """torch keeps a pinned buffer from being used again until the copy out of it has run."""
    tensor = torch.as_tensor(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def upload_indices(indices: Sequence[Any], device: torch.device) -> Tensor:
    return upload(np.asarray(indices, dtype=np.int64), device)


def upload_together(arrays: list[np.ndarray], device: torch.device) -> list[Tensor]:
    """Arrays of one dtype, in one copy."""
    if device.type == "cpu":
        return [torch.from_numpy(array) for array in arrays]
    joined = upload(np.concatenate([array.ravel() for array in arrays]), device)
    parts = joined.split([array.size for array in arrays])
    return [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]


class Download:
    """Float32 tensors on their way to the host, in one copy."""

    def __init__(self, tensors: list[Tensor], pinned: Tensor) -> None:
        """`pinned` must outlive it: once a card has failed, freeing such memory aborts the process."""
        self._tensors = tensors
        self._arrived: torch.cuda.Event | None = None
        if tensors and tensors[0].device.type == "cuda":
            joined = torch.cat([tensor.flatten() for tensor in tensors])
            host = pinned[: len(joined)].copy_(joined, non_blocking=True)
            parts = host.split([tensor.numel() for tensor in tensors])
            self._tensors = [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
            self._arrived = torch.cuda.Event()
            self._arrived.record(torch.cuda.current_stream(joined.device))

    def wait(self) -> list[list[list[float]]]:
        """Waits for this copy alone, and not for what the card has been given since."""
        if self._arrived is not None:
            self._arrived.synchronize()
        return [tensor.tolist() for tensor in self._tensors]
