"""Imports and loads the engine, which takes seconds and needs the `worker` extra."""

import os
import sys
from typing import TYPE_CHECKING, Any

from genq_protocol import GenqError
from genq_worker.runtime.threads import on_temporary_thread

if TYPE_CHECKING:
    from genq_engine import Engine

# How long an idle OpenMP thread spins before it sleeps: enough to bridge the gap between two kernels. The
# default is thirty times that, which starves the other thread whenever another process wants a core.
_SPIN_COUNT = "10000"


def prepare_openmp() -> None:
    """Has an effect only before torch is first imported."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", _SPIN_COUNT)


def load_engine(model: str, *, quiet: bool = False, **settings: Any) -> "Engine":
    """`quiet` silences the model libraries' notices, and their progress bars off a terminal."""
    prepare_openmp()
    try:
        from transformers.utils import logging as transformers_logging

        from genq_engine import Engine, EngineSettings
    except ModuleNotFoundError as error:
        raise GenqError(
            f"Running a model needs genq's worker extra, and {error.name} is not installed. "
            "Install genq again with it: in a checkout, pip install '.[worker]'"
        ) from error
    if quiet:
        transformers_logging.set_verbosity_error()
        if not sys.stderr.isatty():
            transformers_logging.disable_progress_bar()
    return on_temporary_thread(lambda: Engine.load(EngineSettings(model=model, **settings))).result()
