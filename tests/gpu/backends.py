"""Ways to run the GPU kernels: on a card, in Triton's interpreter, or only as far as compiling them."""

from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from genq_engine.kernels import choose_kernels
from tests.support.engines import load


class RealCard:
    device = torch.device("cuda")
    dtypes = (torch.float32, torch.float16, torch.bfloat16)

    @classmethod
    @contextmanager
    def open(cls):
        yield cls()

    def kernels(self, dtype):
        return choose_kernels(self.device, dtype)

    def load(self, model, **settings):
        return load(model, device="cuda", **{"max_jobs": 8} | settings)


class Interpreter:
    """Its bfloat16 products are wrong, so float16 stands for both half types."""

    device = torch.device("cpu")
    dtypes = (torch.float32, torch.float16)

    @classmethod
    @contextmanager
    def open(cls):
        """TRITON_INTERPRET would have to be set before Triton is imported, and then nothing could be compiled."""
        import triton.language as tl
        from triton.runtime import interpreter
        from triton.runtime.jit import JITFunction

        interpreted = cache(lambda function: interpreter.InterpretedFunction(function).rewrite())

        def launch(self, *args, grid, warmup, **options):
            interpreter.GridExecutor(interpreted(self.fn), self.arg_names, grid)(*args, **options)

        with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
            language = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
            tl.tensor.__index__ = lambda self: self.handle.data.item()  # Triton 3.6's fails with numpy 2.4.
            patch.setattr(interpreter, "_patch_lang", lambda _: interpreter._LangPatchScope())
            patch.setattr(JITFunction, "run", launch)
            patch.setattr(JITFunction, "__call__", lambda self, *args, **names: interpreted(self.fn)(*args, **names))
            patch.setattr("genq_engine.kernels.cuda.Recorder", Rerunner)
            patch.setattr("genq_engine.assembly.choose_kernels", lambda _, dtype: cls().kernels(dtype))
            try:
                yield cls()
            finally:
                language.restore()

    def kernels(self, dtype):
        from genq_engine.kernels.cuda import CudaKernels
        from genq_engine.kernels.cuda.card import Card

        return CudaKernels(self.device, dtype, Card(multiprocessors=2, shared_memory=232448))

    def load(self, model, checked=False, **settings):
        """The start-up check takes seconds here."""
        with pytest.MonkeyPatch.context() as patch:
            if not checked:
                patch.setattr("genq_engine.kernels.cuda.check_kernels", lambda *_: None)
            patch.setattr("genq_engine.executor.model_executor.ModelExecutor.warm_up", lambda _: None)
            return load(model, **{"max_jobs": 8, "overlap": True} | settings)


class Rerunner:
    """Stands in for `Recorder`: to replay is to run again, over the same buffers."""

    def __init__(self, device):
        pass

    def waits_for_card(self, run):
        with ReadBacks() as seen:
            run()
        return bool(seen.operators)

    def record(self, run):
        return run


class ReadBacks(TorchDispatchMode):
    """Notes the operators that a card's host would wait for."""

    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket.__name__ in ("item", "is_nonzero", "_local_scalar_dense", "nonzero", "lift_fresh"):
            self.operators.append(operator)
        return operator(*args, **kwargs or {})


@contextmanager
def compiling_for(capability):
    """Launches compile and do not run. Yields the distinct binaries that they needed."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver
    from triton.runtime.jit import JITFunction

    compiled, run = [], JITFunction.run

    def launch(self, *args, grid, warmup, **options):
        assert grid[0] < 2**31 and all(size < 2**16 for size in grid[1:])
        if (kernel := run(self, *args, grid=grid, warmup=True, **options)) not in compiled:
            compiled.append(kernel)

    card = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "_active", card)
        patch.setattr(JITFunction, "run", launch)
        yield compiled
