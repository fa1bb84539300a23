"""Records work on a card as CUDA graphs."""

import gc
import warnings
from collections.abc import Callable

import torch

Run = Callable[[], object]


class Recorder:
    """A recorder's graphs share one memory pool. They must run one at a time, and copy their results out of it."""

    def __init__(self, device: torch.device) -> None:
        gc.collect()  # An old graph must not be freed while a new one is being recorded.
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)  # torch's default capture stream is on the first GPU that was used.

    def waits_for_card(self, run: Run) -> bool:
        """Whether `run` makes the host wait for the GPU. Trying to record such work would break torch's allocator."""
        run()  # Compiling and loading kernels may wait too, but only once.
        mode = torch.cuda.get_sync_debug_mode()
        try:
            with warnings.catch_warnings(action="ignore"):  # torch warns that this mode is a prototype.
                torch.cuda.set_sync_debug_mode("error")
            run()
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            return True
        finally:
            torch.cuda.set_sync_debug_mode(mode)
        return False

    def record(self, run: Run) -> Run:
        torch.cuda.synchronize(self._device)
        with torch.cuda.stream(self._stream):
            run()  # Kernels load and cuBLAS takes its workspace now, since neither may happen while recording.
        torch.cuda.synchronize(self._device)
        graph = torch.cuda.CUDAGraph()
        # "thread_local" lets other threads, such as those of a second engine, keep using the GPU meanwhile.
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
            run()
        return graph.replay
