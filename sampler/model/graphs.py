"""CUDA graphs, which launch all the kernels of a decoding step with one call."""

from collections.abc import Callable

import torch

Forward = Callable[[], torch.Tensor]

# Past this, the kernels take so long that launching them one by one costs nothing.
MOST_ROWS = 256
ROWS_APART = 32


def graph_sizes(sequences: int) -> list[int]:
    """A step is padded to the next of these."""
    sizes = [1, 2, 4, 8, 16, *range(ROWS_APART, MOST_ROWS + 1, ROWS_APART)]
    return sorted({min(size, sequences) for size in sizes})


class Recorder:
    """Its graphs share their scratch memory, so record the largest first."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, forward: Forward) -> Forward:
        """A replay reads the same addresses as `forward`, and returns the same tensor each time."""
        # Libraries set themselves up in a first run, which must not be recorded.
        forward()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool):
            logits = forward()

        def replay() -> torch.Tensor:
            graph.replay()
            return logits

        return replay
