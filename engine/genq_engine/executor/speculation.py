"""The former home of `Drafter`."""

from genq_engine.core.prompt_lookup import Drafter

__all__ = ["Drafter"]
