"""Makes transformers' modules batch-invariant on a CPU: a token gets the same bits in any batch, on any threads."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from genq_engine.kernels import Kernels
from genq_engine.kernels.cpu import CpuKernels
from genq_engine.kernels.cpu.invariant import stand_in_for
from genq_engine.models.experts import use_kernel_experts


def make_batch_invariant(model: nn.Module, kernels: Kernels, run_model: Callable[[], object]) -> None:
    """The model's linear layers must be the kernels' already. `run_model` runs it on a few tokens."""
    if not isinstance(kernels, CpuKernels):
        return
    use_kernel_experts(model, kernels)
    # Intercepting a call costs about as much as a small operation, so only the modules that need it pay for it.
    for module in _modules_that_need_stand_ins(model, run_model):
        module.forward = partial(_forward_with_stand_ins, module.forward)


class _StandIns(TorchFunctionMode):
    """While it is entered, torch's functions are replaced by their stand-ins. It calls `on_use` for each use of one."""

    def __init__(self, on_use: Callable[[], object] = lambda: None) -> None:
        self._on_use = on_use

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if stand_in := stand_in_for(function, args):
            self._on_use()
        return (stand_in or function)(*args, **kwargs or {})


def _forward_with_stand_ins(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _StandIns():
        return forward(*args, **kwargs)


@torch.inference_mode()
def _modules_that_need_stand_ins(model: nn.Module, run_model: Callable[[], object]) -> set[nn.Module]:
    """Those whose own code calls a function that has a stand-in. This run also compiles the stand-ins' kernels."""
    running: list[nn.Module] = []  # The innermost module is last.
    found: set[nn.Module] = set()

    def leave(*_: Any) -> None:
        running.pop()

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda entered, _: running.append(entered)))
            hooks.enter_context(module.register_forward_hook(leave))
        with _StandIns(on_use=lambda: found.add(running[-1])):
            run_model()
    return found
