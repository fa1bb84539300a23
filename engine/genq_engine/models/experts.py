"""Runs a mixture of experts on the kernels' linear layers."""

from typing import Any

import torch
from torch import Tensor, nn

from genq_engine.kernels import Kernels
from genq_engine.kernels.reference import Linear


def use_kernel_experts(model: nn.Module, kernels: Kernels) -> None:
    for module in model.modules():
        if hasattr(module, "has_gate") and hasattr(module, "is_transposed"):  # transformers marks its experts so.
            module.forward = _Experts(module, kernels)


class _Experts:
    """Takes the weights out of a transformers module, which keeps only its activation and its norm."""

    def __init__(self, source: Any, kernels: Kernels) -> None:
        self._up = _take_linears(source, "gate_up_proj" if source.has_gate else "up_proj", kernels)
        self._down = _take_linears(source, "down_proj", kernels)
        self._activation = source._apply_gate if source.has_gate else source.act_fn
        self._norm = source._apply_post_expert_norm if getattr(source, "has_post_expert_norm", False) else None

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """`hidden_states` is [tokens, hidden]. The others are [tokens, k]: the chosen experts, and their weights."""
        tokens, k = top_k_index.shape
        expert_ids, order = top_k_index.flatten().sort()
        experts, counts = (part.tolist() for part in expert_ids.unique_consecutive(return_counts=True))

        def project(linears: list[Linear], rows: Tensor) -> Tensor:
            return torch.cat([linears[expert](part) for expert, part in zip(experts, rows.split(counts), strict=True)])

        x = project(self._up, hidden_states[order // k])  # [tokens * k, width], sorted by expert.
        x = project(self._down, self._activation(x))
        if self._norm:
            x = self._norm(x, expert_ids)
        by_token: Tensor = x[order.argsort()].unflatten(0, (tokens, k))
        return (by_token * top_k_weights[:, :, None]).sum(dim=1).to(hidden_states.dtype)


def _take_linears(source: Any, name: str, kernels: Kernels) -> list[Linear]:
    """One linear layer for each expert. The module's own copy of the weights is freed."""
    weights = getattr(source, name)  # [experts, outputs, inputs], unless it is transposed.
    setattr(source, name, nn.Parameter(weights.new_empty(0), requires_grad=False))
    if source.is_transposed:
        weights = weights.mT
    biases = getattr(source, f"{name}_bias") if source.has_bias else [None] * len(weights)
    return [kernels.linear(weight, bias) for weight, bias in zip(weights, biases, strict=True)]
