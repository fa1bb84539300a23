"""Options of every command that can load a model."""

from functools import partial
from typing import Annotated

from genq.cli.options import setting, switch

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_PANEL = "Running the model"
_setting = partial(setting, rich_help_panel=_PANEL)

Model = Annotated[str, setting("model", "A name on the Hugging Face hub, or a folder.")]
Revision = Annotated[str | None, _setting("revision", "A branch, tag or commit on the hub.")]
Device = Annotated[str | None, _setting("device", "cpu, cuda or cuda:N. Default: a GPU if there is one.")]
Dtype = Annotated[str | None, _setting("dtype", "float32, bfloat16 or float16. Default: to suit the device.")]
Threads = Annotated[int | None, _setting("threads", "CPU threads. Default: one for each core.", min=1)]
MaxJobs = Annotated[int | None, _setting("max_jobs", "Jobs at once. Default: 64 on a CPU, 256 on a GPU.", min=1)]
MaxContext = Annotated[
    int | None, _setting("max_context", "Tokens in a prompt and its answer. Default: the model's.", min=2)
]
ChunkSize = Annotated[
    int | None, _setting("chunk_size", "Prompt tokens a step. Default: 256 on a CPU, 2048 on a GPU.", min=1)
]
KvCacheTokens = Annotated[
    int | None, _setting("kv_cache_tokens", "The KV cache's size. Default: from free memory.", min=1)
]
Speculation = Annotated[
    bool, switch("speculation", "Guess ahead where a job repeats its text.", rich_help_panel=_PANEL)
]
