"""Runs many generation jobs at once on one model. It knows nothing of Redis and is usable alone."""

from genq_engine.core.capacity import Size, TooLong
from genq_engine.core.job import Job, Progress, Update
from genq_engine.core.scheduler import Room
from genq_engine.engine import Engine
from genq_engine.executor.hardware import is_device_error
from genq_engine.settings import EngineSettings

__all__ = ["Engine", "EngineSettings", "Job", "Progress", "Room", "Size", "TooLong", "Update", "is_device_error"]
