"""Idefics3 and SmolVLM: an image is cut into tiles, and each becomes a fixed number of embeddings."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor
from transformers import AutoModelForCausalLM

from genq_engine.kernels import Kernels
from genq_engine.models.fused import merged_linear
from genq_engine.models.memory import return_freed_memory
from genq_engine.vision.tower import Layout


class Idefics3Tower:
    def __init__(self, model: Any, tokenizer: Any, name: str, source: dict[str, Any]) -> None:
        # Pillow's version, so that no torchvision is needed and every worker sees the same pixels.
        from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
        from transformers.models.idefics3.processing_idefics3 import Idefics3Processor

        self._model = model.model
        self._processor: Any = Idefics3Processor(
            Idefics3ImageProcessorPil.from_pretrained(name, **source),
            copy.deepcopy(tokenizer),  # The processor changes its tokenizer's settings.
            image_seq_len=self._model.image_seq_len,
        )
        self.placeholder_id: int = model.config.image_token_id
        with torch.device("meta"):
            self.language_model = AutoModelForCausalLM.from_config(model.config.text_config)
        self.language_model.model, self.language_model.lm_head = self._model.text_model, model.lm_head
        del self._model.text_model
        self._cpu_tiles: _CpuTileEncoder | None = None

    def use_kernels(self, kernels: Kernels) -> None:
        self._model.requires_grad_(False)
        if kernels.device.type == "cpu" and kernels.activation_dtype == torch.float32:
            self._cpu_tiles = _CpuTileEncoder(self._model, kernels)
        else:
            self._model.to(kernels.device, kernels.activation_dtype)

    def lay_out(self, image: Image) -> Layout:
        text = self._processor.image_token
        # The processor resizes an image to a whole number of tiles, so a lone image needs no padding and no mask.
        inputs = self._processor(images=[image], text=text, add_special_tokens=False, do_pad=False, return_tensors="pt")
        return Layout(inputs["input_ids"][0].tolist(), inputs["pixel_values"][0])

    def encode(self, layout: Layout) -> Iterator[Tensor]:
        tiles = layout.pixels  # [tiles, channels, height, width]
        if self._cpu_tiles:
            yield from map(self._cpu_tiles, tiles)
            return
        device = self._model.device
        at_once = 1 if device.type == "cpu" else len(tiles)
        for some_tiles in tiles.to(device).split(at_once):
            features = self._model.get_image_features(some_tiles[None], return_dict=True).pooler_output
            yield torch.cat(list(features))


class _CpuTileEncoder:
    """The vision model and its connector, on the CPU's kernels."""

    def __init__(self, model: Any, kernels: Kernels) -> None:
        from genq_engine.vision.siglip import SiglipEncoder  # It imports numba, which only CPUs need.

        self._kernels = kernels
        self._threads = torch.get_num_threads()
        self._encoder = SiglipEncoder(model.vision_model, kernels)
        self._connector = model.connector
        projection = model.connector.modality_projection
        projection.forward = merged_linear(kernels, projection.proj)
        del projection.proj
        return_freed_memory()

    def __call__(self, tile: Tensor) -> Tensor:
        self._kernels.use_threads(self._threads)  # Images are encoded on threads of their own.
        embeddings: Tensor = self._connector(self._encoder(tile)[None])
        return embeddings[0]
