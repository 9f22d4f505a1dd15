"""CUDA graphs of one function, one for each of a few batch sizes."""

import bisect
import gc
from collections.abc import Callable
from typing import Any

import torch


def graph_sizes(largest: int) -> list[int]:
    """Close enough together that padding costs little."""
    sizes = [1, 2, 4, 8, *range(16, 64, 8), *range(64, 256, 16), *range(256, largest, 64)]
    return [size for size in sizes if size < largest] + [largest]


class Graphs[Result]:
    """`run(size)` must read only buffers that outlive it. A result holds until the next replay of any size."""

    def __init__(
        self,
        run: Callable[[int], Result],
        sizes: list[int],
        prepare: Callable[[int], object] | None = None,
        after: "Graphs[Any] | None" = None,
    ) -> None:
        """`prepare(size)` fills those buffers for the warm-up.

        These graphs share the memory pool of `after`, and do not overwrite its results.
        """
        self.sizes = sizes
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Result]] = {}
        gc.collect()  # freeing an earlier graph in the middle of a capture would spoil it
        self._pool: Any = after._pool if after else torch.cuda.graph_pool_handle()
        stream = torch.cuda.current_stream()
        # Graphs that were captured on one stream share cuBLAS's workspace, so they must never run at once.
        own = None if stream == torch.cuda.default_stream() else stream
        for size in reversed(sizes):  # the largest first, so that the others fit in its memory
            if prepare:
                prepare(size)
            run(size)  # compiles the kernels, which capture cannot
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, self._pool, own, capture_error_mode="thread_local"):
                self._graphs[size] = graph, run(size)

    def size_for(self, rows: int) -> int | None:
        return self.sizes[bisect.bisect_left(self.sizes, rows)] if rows <= self.sizes[-1] else None

    def replay(self, size: int) -> Result:
        graph, result = self._graphs[size]
        graph.replay()
        return result
