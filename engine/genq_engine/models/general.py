"""The general path: transformers' own model class, with our paged attention in place of its own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from genq_engine.kernels import Kernels
from genq_engine.kernels.batch import AttentionLayer, Batch, LayerCache
from genq_protocol import ModelError

ATTENTION_NAME = "genq"


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """transformers passes the model call's keyword arguments down to this function, so no global holds the batch."""
    attend = options.pop("genq_attend", None)
    if attend is None:
        raise ModelError("its layers do not pass arguments on to the attention function.")
    # [1, heads, tokens, head_dim] -> [tokens, heads, head_dim]
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    return attend(module, query, key, value, options | {"attention_mask": attention_mask})[None], None


AttentionInterface.register(ATTENTION_NAME, attention)


def forward(
    model: Any, tokens: Tensor, positions: Tensor | None, logit_rows: Tensor, attend: Callable[..., Tensor]
) -> Tensor:
    """`tokens` are ids, or their embeddings."""
    input_name = "inputs_embeds" if tokens.is_floating_point() else "input_ids"
    # The whole causal LM is called, because some families rescale the logits after the head.
    output = model(
        **{input_name: tokens[None]},
        position_ids=None if positions is None else positions[None],
        use_cache=False,
        logits_to_keep=logit_rows,
        genq_attend=attend,
    )
    logits: Tensor = output.logits[0]
    return logits


def skip_attention(_module: Any, query: Tensor, *_: Any) -> Tensor:
    """An `attend` for `forward` that needs no cache."""
    return query.contiguous()


class GeneralDecoder:
    def __init__(self, model: Any, layers: list[AttentionLayer], kernels: Kernels) -> None:
        self.layers = layers
        self._model = model
        self._kernels = kernels
        # GPT-2 would search every input for its pad token, and a CUDA graph cannot record that.
        vars(model.config)["pad_token_id"] = None  # Some configs refuse to have None assigned.
        table = model.get_input_embeddings()
        is_tied = table.weight is model.get_output_embeddings().weight
        _use_kernel_linears(model, kernels)
        if kernels.device.type == "cpu":
            from genq_engine.models.invariance import make_batch_invariant  # It imports numba, which is slow.

            if is_tied:
                _look_up_in_head(table, model.get_output_embeddings(), kernels)
            few = torch.arange(8)
            make_batch_invariant(model, kernels, partial(forward, model, few, few, few, skip_attention))

    def __call__(self, batch: Batch, caches: list[LayerCache]) -> Tensor:
        in_call_order = zip(self.layers, caches, strict=True)

        def attend(_module: Any, query: Tensor, key: Tensor, value: Tensor, _options: Any) -> Tensor:
            layer, cache = next(in_call_order)
            self._kernels.store(key, value, layer, cache, batch)
            return self._kernels.attend(query, layer, cache, batch)

        tokens = batch.token_ids
        if batch.embedded:
            tokens = batch.embed(self._model.get_input_embeddings()(tokens))
        return forward(self._model, tokens, batch.rope_positions, batch.logit_rows, attend)


def _use_kernel_linears(model: nn.Module, kernels: Kernels) -> None:
    for module in model.modules():
        if type(module) is NewGELUActivation:  # GPT-2 computes this same function in eight operations.
            module.forward = partial(nn.functional.gelu, approximate="tanh")  # type: ignore[method-assign]
        if type(module) in (nn.Linear, Conv1D):
            linear: Any = module
            weight = linear.weight.T if type(module) is Conv1D else linear.weight
            linear.forward = kernels.linear(weight, linear.bias)
            # An empty weight frees the old copy. Model code can still read its dtype, and any other use fails loudly.
            linear.weight = nn.Parameter(weight.new_empty(0), requires_grad=False)


def _look_up_in_head(table: nn.Module, head: nn.Module, kernels: Kernels) -> None:
    """A CPU packs its own copy of a tied head's weight. Reading embeddings from that copy frees the original."""
    if not isinstance(table, nn.Embedding) or type(head) is not nn.Linear:
        return
    look_up = kernels.embedding(table.weight, tied_head=head.forward)

    class HeadEmbedding(nn.Embedding):
        def forward(self, token_ids: Tensor) -> Tensor:
            rows: Tensor = look_up(token_ids.flatten().contiguous()).unflatten(0, token_ids.shape)
            return rows.to(self.weight.dtype)

    # A subclass, such as Gemma's, scales what `super().forward` returns. So the lookup goes just beneath it.
    own_class = type(table)
    bases = (HeadEmbedding,) if own_class is nn.Embedding else (own_class, HeadEmbedding)
    table.__class__ = type(own_class.__name__, bases, {})
    table.weight = nn.Parameter(table.weight.new_empty(0), requires_grad=False)
