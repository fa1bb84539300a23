"""Gives the memory of dropped weights back to the operating system.

Loading replaces each weight with a copy in the kernels' layout. glibc's malloc keeps the memory that the original
leaves, in case it is needed again, and so the process would stay as large as both.
"""

import ctypes
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

_LEAST_BYTES = 2**16  # A smaller weight is not worth a search of the heap.
# Only glibc has this function.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def return_freed_memory() -> None:
    if _malloc_trim:
        _malloc_trim(ctypes.c_size_t(0))


@contextmanager
def returning_memory_with_weights() -> Iterator[None]:
    """Return freed memory whenever a module is given a weight in this block, and again when that weight is dropped.

    The first covers the parts that transformers merges into one weight, as it does for experts. A weight's own memory
    is freed just after its finalizer has run, so each finalizer returns the memory of the weights before it.
    """

    def on_new_weight(_module: nn.Module, _name: str, weight: nn.Parameter) -> None:
        if weight.is_cpu and weight.nbytes >= _LEAST_BYTES:
            return_freed_memory()
            weakref.finalize(weight, return_freed_memory).atexit = False

    with register_module_parameter_registration_hook(on_new_weight):
        yield
