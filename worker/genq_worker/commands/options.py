"""Options of every command that loads a model."""

from typing import Annotated

from genq.cli.options import setting, switch

Model = Annotated[str, setting("model", "A name on the Hugging Face hub, or a folder.")]
Revision = Annotated[str | None, setting("revision", "A branch, tag or commit on the hub.")]
Device = Annotated[str | None, setting("device", "cpu, cuda or cuda:N. Default: a GPU if there is one.")]
Dtype = Annotated[str | None, setting("dtype", "float32, bfloat16 or float16. Default: to suit the device.")]
Threads = Annotated[int | None, setting("threads", "CPU threads. Default: one for each core.", min=1)]
Speculation = Annotated[bool, switch("speculation", "Guess ahead where a job repeats its text.")]
