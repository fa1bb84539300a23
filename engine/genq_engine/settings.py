"""An engine's settings. They are declared in the protocol package, where the command line can read them too."""

from genq_protocol.engine_settings import EngineSettings

__all__ = ["EngineSettings"]
