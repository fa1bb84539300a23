"""What the kernels need to know about a GPU."""

from typing import NamedTuple, Self

import torch

_RESERVED_SHARED_MEMORY = 1024  # CUDA reserves this many bytes of shared memory for each thread block.


class Card(NamedTuple):
    multiprocessors: int
    shared_memory: int  # The most bytes that one program may use.

    @classmethod
    def of(cls, device: torch.device) -> Self:
        found = torch.cuda.get_device_properties(device)
        return cls(found.multi_processor_count, found.shared_memory_per_multiprocessor - _RESERVED_SHARED_MEMORY)
