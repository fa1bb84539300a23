"""Copies between the host and the device that do not block the host. On a CPU, nothing is copied.

An ordinary copy waits for all the work that is queued on the GPU. Indexing a GPU tensor with a list makes such a copy.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def upload(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    tensor = torch.as_tensor(array)
    if device.type != "cuda":
        return tensor.to(device)
    # The pinned buffer may be dropped at once, because torch does not reuse it until the copy has run.
    return tensor.pin_memory().to(device, non_blocking=True)


def upload_indices(indices: Sequence[Any], device: torch.device) -> Tensor:
    return upload(np.asarray(indices, dtype=np.int64), device)


def upload_together(arrays: dict[str, np.ndarray], device: torch.device) -> dict[str, Tensor]:
    """Upload named arrays with one copy for each dtype."""
    if device.type == "cpu":
        return {name: torch.from_numpy(array) for name, array in arrays.items()}
    tensors = {}
    for dtype in {array.dtype for array in arrays.values()}:
        group = {name: array for name, array in arrays.items() if array.dtype == dtype}
        joined = upload(np.concatenate([array.ravel() for array in group.values()]), device)
        parts = joined.split([array.size for array in group.values()])
        for (name, array), part in zip(group.items(), parts, strict=True):
            tensors[name] = part.view(array.shape)
    return tensors


class Download:
    """Float32 tensors on their way to the host, in one copy."""

    def __init__(self, tensors: list[Tensor], pinned: Tensor) -> None:
        """The caller owns the `pinned` buffer, because freeing pinned memory after a GPU failure aborts the process."""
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
        """Wait for this copy only, and not for the work that was queued on the GPU after it."""
        if self._arrived is not None:
            self._arrived.synchronize()
        return [tensor.tolist() for tensor in self._tensors]
