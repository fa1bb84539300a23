"""Records work on a card as CUDA graphs."""

import gc
import warnings
from collections.abc import Callable

import torch

Run = Callable[[], object]


class Recorder:
    """Its graphs share their working memory, so they must run one at a time and leave their results elsewhere."""

    def __init__(self, device: torch.device) -> None:
        gc.collect()  # An old graph must not be freed while a new one is being recorded.
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)  # torch's default one belongs to the first card that was used.

    def waits_for_card(self, run: Run) -> bool:
        """Such work cannot be recorded, and an attempt to would leave torch's allocator unusable."""
        run()  # Compiling and loading kernels may wait too, but only once.
        mode = torch.cuda.get_sync_debug_mode()
        try:
            with warnings.catch_warnings(action="ignore"):  # That the mode is a prototype.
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
        # Other threads may go on using the card, as those of another engine in this process would.
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
            run()
        return graph.replay
