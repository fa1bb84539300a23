"""The arithmetic of a step. `Kernels` defines the interface, and implements it in plain torch."""

import warnings

import torch

from genq_engine.kernels.reference import Kernels

__all__ = ["Kernels", "choose_kernels"]


def choose_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    if device.type == "cpu":
        # numba is slow to import, and only CPUs need it.
        from genq_engine.kernels.cpu import CpuKernels
        from genq_engine.kernels.cpu.targets import HOST

        if dtype != torch.float16 or HOST.converts_float16:
            return CpuKernels(dtype)
    if device.type == "cuda":
        if torch.version.cuda and torch.cuda.get_device_capability(device) >= (8, 0):
            from genq_engine.kernels.cuda import CudaKernels
            from genq_engine.kernels.cuda.card import Card

            return CudaKernels(device, dtype, Card.of(device))
        warnings.warn("This GPU runs slow kernels. The fast kernels need an NVIDIA card from Ampere on.", stacklevel=1)
    return Kernels(device, dtype)
