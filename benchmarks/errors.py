"""The one error that the command reports without a traceback."""


class BenchmarkError(Exception):
    """A target failed, or did other work than it was asked to, so its time means nothing."""
