"""What an operator can choose about an engine.

Each field is also a flag and a GENQ_* variable of the commands that load a model, and a keyword of `embedded()`. They
are declared in this package so that the command line can list them without importing the engine.
"""

from typing import Literal, Self

from pydantic import Field, model_validator

from genq_protocol.schema import Input


class EngineSettings(Input):
    """A value left as None is chosen to suit the model and the machine."""

    model: str = Field(min_length=1, description="A name on the Hugging Face hub, or a folder.")
    revision: str | None = Field(default=None, description="A branch, tag or commit on the hub.")
    device: str | None = Field(default=None, description="cpu, cuda or cuda:N. Default: a GPU if there is one.")
    dtype: Literal["float32", "bfloat16", "float16"] | None = Field(
        default=None, description="float32, bfloat16 or float16. Default: to suit the device."
    )
    threads: int | None = Field(default=None, gt=0, description="CPU threads. Default: one for each core.")
    max_jobs: int | None = Field(default=None, gt=0, description="Jobs at once. Default: 64 on a CPU, 256 on a GPU.")
    max_context: int | None = Field(
        default=None, ge=2, description="Tokens in a prompt and its answer. Default: the model's."
    )
    chunk_size: int | None = Field(
        default=None, gt=0, description="Prompt tokens a step. Default: 256 on a CPU, 2048 on a GPU."
    )
    kv_cache_tokens: int | None = Field(
        default=None, gt=0, description="The KV cache's size. Default: from free memory."
    )
    speculation: bool = Field(default=True, description="Guess ahead, from a job's own text or with a draft model.")
    draft_model: str | None = Field(
        default=None, min_length=1, description="A small model with the same tokenizer, to guess ahead for this one."
    )
    cuda_graphs: bool = Field(default=True, description="On a GPU, replay small steps from graphs.")
    overlap: bool | None = Field(
        default=None, description="Launch a step before the last is recorded. Default: on a GPU."
    )

    @model_validator(mode="after")
    def _check_draft_model_can_be_used(self) -> Self:
        if self.draft_model and not self.speculation:
            raise ValueError("a draft model needs speculation, so leave out --draft-model or --no-speculation")
        return self
