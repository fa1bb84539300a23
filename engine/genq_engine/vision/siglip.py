"""SigLIP's vision transformer on the CPU's kernels. Its result is the same to the bit on any number of threads."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from genq_engine.kernels import Kernels
from genq_engine.kernels.batch import AttentionLayer, Batch, LayerCache, Span
from genq_engine.models.fused import merged_linear
from genq_engine.models.invariance import make_batch_invariant


class SiglipEncoder:
    """Takes the weights out of transformers' model one layer at a time. It encodes only tiles that have no padding."""

    def __init__(self, source: Any, kernels: Kernels) -> None:
        config = source.config
        heads = config.num_attention_heads
        head_dim = config.hidden_size // heads
        self._kernels = kernels
        self._attention = AttentionLayer(heads, heads, head_dim, scale=head_dim**-0.5)
        self._patch_size: int = config.patch_size
        self._embeddings = source.embeddings
        self._embeddings.patch_embedding = _PatchProjection(source.embeddings.patch_embedding, kernels)
        self._layers = [_Layer(source.encoder.layers.pop(0), kernels) for _ in range(config.num_hidden_layers)]
        self._final_norm = source.post_layernorm.float()

    def __call__(self, tile: Tensor) -> Tensor:
        """From [channels, height, width] pixels to [patches, hidden]."""
        rows, columns = (side // self._patch_size for side in tile.shape[1:])
        every_patch = torch.ones(1, rows, columns, dtype=torch.bool)
        x: Tensor = self._embeddings(tile[None], every_patch)[0].contiguous()
        batch = self._bidirectional_batch(len(x))
        # The layers take turns with one cache, because no key is needed after its own layer.
        cache = self._kernels.new_cache(self._attention, batch.block_tables.shape[1])
        attend = partial(self._attend, cache=cache, batch=batch)
        for layer in self._layers:
            x += layer.attention_out(attend(layer.qkv(layer.attention_norm(x))))
            x += layer.down(layer.activation(layer.up(layer.mlp_norm(x))))
        normed: Tensor = self._final_norm(x)
        return normed

    def _bidirectional_batch(self, patches: int) -> Batch:
        """Each patch has a slot of its own but the last position, so causal attention shows it every patch."""
        block_size = self._kernels.block_size
        blocks = list(range(math.ceil(patches / block_size)))
        span = Span([0] * patches, start=0, blocks=blocks, logits=0)
        batch = Batch.pack([span], block_size, self._kernels.device)
        return batch._replace(positions=torch.full_like(batch.positions, patches - 1))

    def _attend(self, qkv: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
        query, key, value = qkv.unflatten(1, (3, self._attention.heads, -1)).unbind(1)
        self._kernels.store(key, value, self._attention, cache, batch)
        return self._kernels.attend(query, self._attention, cache, batch).flatten(1)


class _Layer:
    def __init__(self, source: Any, kernels: Kernels) -> None:
        attention, mlp = source.self_attn, source.mlp
        self.attention_norm = source.layer_norm1.float()
        self.qkv = merged_linear(kernels, attention.q_proj, attention.k_proj, attention.v_proj)
        self.attention_out = merged_linear(kernels, attention.out_proj)
        self.mlp_norm = source.layer_norm2.float()
        self.up = merged_linear(kernels, mlp.fc1)
        self.activation = mlp.activation_fn
        make_batch_invariant(self.activation, kernels, partial(self.activation, torch.zeros(1, 1)))
        self.down = merged_linear(kernels, mlp.fc2)


class _PatchProjection(torch.nn.Module):
    """A convolution whose patches do not overlap is a linear layer over each patch's pixels."""

    def __init__(self, convolution: Any, kernels: Kernels) -> None:
        super().__init__()
        self._patch_size: int = convolution.stride[0]
        self._linear = kernels.linear(convolution.weight.flatten(1), convolution.bias)

    def forward(self, pixels: Tensor) -> Tensor:
        """From [tiles, channels, height, width] to [tiles, hidden, rows, columns]."""
        size = self._patch_size
        patches = pixels.unfold(2, size, size).unfold(3, size, size)  # [tiles, channels, rows, columns, size, size]
        return self._linear(patches.movedim(1, 3).flatten(3)).movedim(3, 1)
