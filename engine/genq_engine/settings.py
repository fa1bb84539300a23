"""What an operator can choose about an engine."""

from typing import Literal

from pydantic import Field, PositiveInt

from genq_protocol.schema import Input


class EngineSettings(Input):
    """A value left as None is chosen to suit the model and the machine."""

    model: str = Field(min_length=1)
    revision: str | None = None
    device: str | None = None
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    threads: PositiveInt | None = None
    max_jobs: PositiveInt | None = None
    max_context: int | None = Field(default=None, ge=2)
    chunk_size: PositiveInt | None = None
    kv_cache_tokens: PositiveInt | None = None
    speculation: bool = True
    cuda_graphs: bool = True
    overlap: bool | None = None
