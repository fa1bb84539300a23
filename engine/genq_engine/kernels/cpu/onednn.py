"""Linear layers on oneDNN, for CPUs that multiply bfloat16 in hardware. They need torch's private operators."""

import torch
from torch import Tensor

_TYPICAL_ROWS = 64


def has_bfloat16_instructions() -> bool:
    # oneDNN also claims bfloat16 on plain AVX-512, where it only emulates it.
    return bool(
        torch.backends.mkldnn.is_available()
        and torch.cpu._is_avx512_bf16_supported()
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


class OneDnnLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)
        self._bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        if not x.numel():
            return x.new_empty(*x.shape[:-1], self._weight.shape[0])
        out: Tensor = torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, "none", [], "")
        return out
