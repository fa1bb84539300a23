"""A model with its KV cache and a sampler."""

import torch
from torch import Tensor

from genq_engine.kernels import Kernels
from genq_engine.kernels.batch import Batch, Span
from genq_engine.models.decoder import Decoder
from genq_engine.sampling.sampler import Sampler


class ModelRunner:
    def __init__(self, decoder: Decoder, kernels: Kernels, blocks: int, vocab_size: int) -> None:
        self.decoder = decoder
        self.kernels = kernels
        self.caches = [kernels.new_cache(layer, blocks) for layer in decoder.layers]
        self.bound_decoder = kernels.bind(decoder, self.caches)  # It replays recorded steps where it can.
        self.vocab_size = vocab_size
        self.sampler = Sampler(kernels)
        self._threads = torch.get_num_threads()

    def batch_of(self, spans: list[Span]) -> Batch:
        return Batch.pack(spans, self.kernels.block_size, self.kernels.device)

    @torch.inference_mode()
    def run(self, batch: Batch) -> Tensor:
        self.kernels.use_threads(self._threads)
        logits = self.bound_decoder(batch)
        return logits if logits.shape[1] == self.vocab_size else logits[:, : self.vocab_size]
