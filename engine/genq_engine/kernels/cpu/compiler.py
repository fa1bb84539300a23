"""How the CPU kernels are compiled and cached."""

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"fastmath": {"contract"}, "error_model": "numpy"}
_compile: Any = partial(numba.njit, **_OPTIONS, no_cfunc_wrapper=True, no_cpython_wrapper=True)
_SOURCES = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))


def routine(function: Function) -> Function:
    """Called from compiled code only."""
    return cast(Function, _compile(function))


def inlined(function: Function) -> Function:
    """A routine that is always merged into its caller, so that vectors stay in registers and constants fold."""
    return cast(Function, _compile(function, forceinline=True))


def reduction(function: Function) -> Function:
    """An inlined routine whose sums may be reordered, so that its loop can be vectorised."""
    return cast(Function, _compile(function, forceinline=True, fastmath={"contract", "reassoc"}))


def cached(decorator: Callable[..., Any], function: Callable[..., None], name: str, **names: Any) -> Any:
    """Apply one of numba's decorators to a copy of `function` that also sees `names`, and keep the code on disk."""
    # numba cannot cache a closure over compiled code. Its cache notices edits to one file, so the name covers the rest.
    copy = FunctionType(function.__code__, function.__globals__ | names)
    copy.__name__ = copy.__qualname__ = f"{name}_{_SOURCES.hexdigest()[:12]}"
    try:
        return decorator(**_OPTIONS, cache=True)(copy)
    except RuntimeError:  # With nowhere to write, every start compiles.
        return decorator(**_OPTIONS)(copy)
