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
    """Compile a function that only other compiled code calls."""
    return cast(Function, _compile(function))


def inlined(function: Function) -> Function:
    """A routine that is always merged into its caller, so that vectors stay in registers and constants fold."""
    return cast(Function, _compile(function, forceinline=True))


def reduction(function: Function) -> Function:
    """An inlined routine whose sums may be reordered, so that its loop can be vectorised."""
    return cast(Function, _compile(function, forceinline=True, fastmath={"contract", "reassoc"}))


def cached(decorator: Callable[..., Any], function: Callable[..., None], name: str, **extra_globals: Any) -> Any:
    """Compile a copy of `function` with one of numba's decorators, and cache the machine code on disk."""
    # numba cannot cache a closure over compiled code, so the copy gets such code as global variables.
    copy = FunctionType(function.__code__, function.__globals__ | extra_globals)
    # numba notices edits only to the function's own file, so the name includes a hash of this whole folder.
    copy.__name__ = copy.__qualname__ = f"{name}_{_SOURCES.hexdigest()[:12]}"
    try:
        return decorator(**_OPTIONS, cache=True)(copy)
    except RuntimeError:  # No cache folder is writable, so the kernels are compiled at every start.
        return decorator(**_OPTIONS)(copy)
