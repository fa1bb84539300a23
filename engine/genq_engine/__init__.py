"""Runs many generation jobs at once on one model. It knows nothing of Redis and is usable alone."""

from typing import TYPE_CHECKING, Any

from genq_engine.interface import Backend, Prepared, Progress, Update
from genq_engine.settings import EngineSettings

if TYPE_CHECKING:
    from genq_engine.engine import Engine

__all__ = ["Backend", "Engine", "EngineSettings", "Prepared", "Progress", "Update"]


def __getattr__(name: str) -> Any:
    """`Engine` is imported on first use, so that the interface, the settings and the front end need no torch."""
    if name != "Engine":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from genq_engine.engine import Engine

    return Engine
