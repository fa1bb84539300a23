"""What the engine needs of a family of vision models.

To add one, implement `Tower` and list it in `families.py`, and add its model type to `frontend/loading/config.py`.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from PIL.Image import Image
from torch import Tensor

from genq_engine.kernels import Kernels


class Layout(NamedTuple):
    token_ids: list[int]  # What the image's placeholder in the prompt becomes.
    pixels: Any  # What `encode` needs.


class Tower(Protocol):
    placeholder_id: int  # The template writes one for each image. In a layout, each takes a row of embeddings.

    def use_kernels(self, kernels: Kernels) -> None:
        """Move the weights to the kernels' device and layout. Called once, before `encode`."""

    def lay_out(self, image: Image) -> Layout: ...

    def encode(self, layout: Layout) -> Iterator[Tensor]:
        """The embeddings in order, a few rows at a time, so that a cancelled job can stop between them."""
