"""What the engine needs from a model, and the choice between the fused decoder and the general one."""

from typing import Any, Protocol

from torch import Tensor

from genq_engine.kernels import Kernels
from genq_engine.kernels.batch import AttentionLayer, Batch, LayerCache
from genq_engine.models.fused import FusedDecoder, can_fuse
from genq_engine.models.general import GeneralDecoder
from genq_engine.models.memory import return_freed_memory
from genq_engine.models.probe import check_tokens_are_independent, probe_layers


class Decoder(Protocol):
    layers: list[AttentionLayer]

    def __call__(self, batch: Batch, caches: list[LayerCache]) -> Tensor:
        """Write the batch's keys and values, and return the logits of its `logit_rows`."""


def build_decoder(model: Any, kernels: Kernels, max_context: int) -> Decoder:
    """Consumes `model`: its weights move into the kernels' own layout."""
    layers = probe_layers(model)
    decoder: Decoder
    if can_fuse(model.config):
        decoder = FusedDecoder(model, layers, kernels, max_context)
    else:
        check_tokens_are_independent(model)
        decoder = GeneralDecoder(model, layers, kernels)
    return_freed_memory()
    return decoder
