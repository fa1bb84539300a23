"""The arithmetic of a step. `Kernels` is both the interface and the plain torch version of it."""

import torch

from genq_engine.kernels.reference import Kernels

__all__ = ["Kernels", "choose_kernels"]


def choose_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    if device.type == "cpu" and dtype in (torch.float32, torch.bfloat16):
        from genq_engine.kernels.cpu import CpuKernels  # numba is slow to import, and only CPUs need it.

        return CpuKernels(dtype)
    return Kernels(device, dtype)
