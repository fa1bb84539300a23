"""The general path: transformers' own model class, with our paged attention in place of its own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.pytorch_utils import Conv1D

from genq_engine.kernels import Kernels
from genq_engine.kernels.batch import AttentionLayer, Batch, LayerCache
from genq_protocol import ModelError

ATTENTION_NAME = "genq"

# Arguments that reach an attention function and either are honoured or cannot change its result.
_KNOWN_OPTIONS = {"scaling", "sliding_window", "softcap", "s_aux", "position_ids", "cache_position"}


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """transformers passes the keywords of the model call down to here, so no global holds the batch."""
    attend = options.pop("genq_attend", None)
    if attend is None:
        raise ModelError("its layers do not pass arguments on to the attention function.")
    # [1, heads, tokens, head_dim] -> [tokens, heads, head_dim]
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    return attend(module, query, key, value, options | {"attention_mask": attention_mask})[None], None


AttentionInterface.register(ATTENTION_NAME, _attention)


def _forward(model: Any, batch: Batch, attend: Callable[..., Tensor]) -> Tensor:
    # The whole causal LM is called, because some families rescale the logits after the head.
    output = model(
        input_ids=batch.token_ids[None],
        position_ids=batch.positions[None],
        use_cache=False,
        logits_to_keep=batch.logit_rows,
        genq_attend=attend,
    )
    logits: Tensor = output.logits[0]
    return logits


@torch.inference_mode()
def probe_layers(model: Any, batch: Batch) -> list[AttentionLayer]:
    """Run the model once to see what each layer asks of attention, and refuse what we cannot give."""
    config = model.config.get_text_config()
    layers: list[AttentionLayer] = []

    def observe(module: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        extras = [name for name, given in options.items() if torch.is_tensor(given)]
        if unknown := sorted(set(extras) - _KNOWN_OPTIONS):
            raise ModelError(f"its attention needs {', '.join(unknown)}.")
        if not options.get("is_causal", True) or not getattr(module, "is_causal", True):
            raise ModelError("its attention is not causal.")
        if key.shape != value.shape or len(key) != len(query):
            raise ModelError("its queries, keys and values differ in shape.")
        layers.append(
            AttentionLayer(
                heads=query.shape[1],
                kv_heads=key.shape[1],
                head_dim=key.shape[2],
                scale=options.get("scaling") or key.shape[2] ** -0.5,
                window=options.get("sliding_window", _configured_window(config, len(layers))) or 0,
                softcap=options.get("softcap") or 0.0,
                sinks=None if options.get("s_aux") is None else options["s_aux"].float(),
            )
        )
        return torch.zeros_like(query).contiguous()

    logits = _forward(model, batch, observe)
    if len(layers) != config.num_hidden_layers:
        raise ModelError(f"its {config.num_hidden_layers} layers call attention {len(layers)} times.")
    if len(logits) != len(batch.logit_rows):
        raise ModelError("its class cannot compute logits for chosen tokens only.")
    return layers


def _configured_window(config: Any, layer: int) -> int | None:
    """Some families put the window only in the mask, which we never build."""
    if not hasattr(type(config), "sliding_window"):
        return None
    layer_types = getattr(config, "layer_types", None)
    sliding = not layer_types or layer_types[layer % len(layer_types)] == "sliding_attention"
    return config.sliding_window if sliding else None


class GeneralDecoder:
    def __init__(self, model: Any, layers: list[AttentionLayer], kernels: Kernels) -> None:
        self.layers = layers
        self._model = model
        self._kernels = kernels
        _use_kernel_linears(model, kernels)

    def __call__(self, batch: Batch, caches: list[LayerCache]) -> Tensor:
        in_call_order = zip(self.layers, caches, strict=True)

        def attend(_module: Any, query: Tensor, key: Tensor, value: Tensor, _options: Any) -> Tensor:
            layer, cache = next(in_call_order)
            self._kernels.store(key, value, layer, cache, batch)
            return self._kernels.attend(query, layer, cache, batch)

        return _forward(self._model, batch, attend)


def _use_kernel_linears(model: nn.Module, kernels: Kernels) -> None:
    for module in model.modules():
        if type(module) in (nn.Linear, Conv1D):
            linear: Any = module
            weight = linear.weight.T if type(module) is Conv1D else linear.weight
            linear.forward = kernels.linear(weight, linear.bias)
            # Frees the old copy. Model code may still ask for its dtype, and fails loudly if it wants more.
            linear.weight = nn.Parameter(weight.new_empty(0), requires_grad=False)
