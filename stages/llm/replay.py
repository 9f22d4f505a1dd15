"""A model's steps as CUDA graphs. A step is padded to the nearest frame that was captured."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from omnistage.stages.kernels.attention import TILE
from omnistage.stages.llm.batch import Frame, PackedStep
from omnistage.stages.llm.graphs import Graphs, graph_sizes
from omnistage.stages.llm.scheduler import Span
from omnistage.stages.llm.step import Deepstack

MOST_ROWS = 2048  # past this a step's kernels outlast their launches
_SHORT_ROWS = 256
# In a short frame each prompt token reads its keys alone. Past this many reads the tiled kernel wins.
_SHORT_PROMPT_KEYS = 100_000
_SPARE_TILES = 32  # each prompt's last tile may be almost empty
Run = Callable[[PackedStep, Tensor, Tensor, Deepstack | None], Tensor]  # from the layout, its data and the inputs


class StepGraphs:
    """Short frames serve every token singly. Tiled ones serve a batch of decodes singly, and prompts in tiles."""

    def __init__(
        self,
        run: Run,
        like: Tensor,
        max_batch: int,
        max_step_tokens: int,
        blocks: int,
        marked: bool,
    ) -> None:
        """`like` is a medium's row, [1 + deepstack layers, hidden]. `blocks` is the longest sequence's."""
        self._max_batch, self._marked = max_batch, marked
        short, tiled = max(max_batch, _SHORT_ROWS), min(max_step_tokens, MOST_ROWS)
        longest = PackedStep.longest(self._tiled_frame(max(short, tiled)), max_batch * blocks)
        self._data = like.new_zeros(longest, dtype=torch.int32)
        self._inputs = like.new_zeros(max(short, tiled), like.shape[1])
        self._deep, self._deep_at = like.new_zeros(tiled, *like[1:].shape), torch.arange(tiled, device=like.device)
        self._deep_written = False
        tiled_sizes = [size for size in (*range(64, 1280, 64), *range(1280, MOST_ROWS, 128)) if size < tiled]
        self._tiled = self._capture(run, self._tiled_frame, [*tiled_sizes, tiled])
        self._short = self._capture(run, lambda rows: Frame(rows, rows), graph_sizes(short))

    def pack(self, spans: Sequence[Span[Any]], rows: int, deepstack: Deepstack | None) -> PackedStep | None:
        """None if no frame holds the step."""
        prompts = ((start, stop) for own, start, stop in spans if start + 1 < stop <= own.length)  # and no drafts
        prompt_keys = sum((stop - start) * stop for start, stop in prompts)
        if not deepstack and prompt_keys <= _SHORT_PROMPT_KEYS and (size := self._short.size_for(rows)):
            return PackedStep.pack(spans, Frame(size, size), self._marked)
        if (deepstack and deepstack[1].shape[1] != self._deep.shape[1]) or not (size := self._tiled.size_for(rows)):
            return None
        batch = PackedStep.pack(spans, frame := self._tiled_frame(size), self._marked)
        return batch if batch.tiles == frame.tiles else None

    def load(self, batch: PackedStep) -> Tensor:
        host = batch.on_host(self._data.device)
        return self._data[: len(host)].copy_(host, non_blocking=True)

    def replay(self, batch: PackedStep, x: Tensor, deepstack: Deepstack | None) -> Tensor:
        """Of the batch that was loaded."""
        self._inputs[: len(x)] = x
        if not batch.tiles:
            return self._short.replay(batch.rows)
        if self._deep_written:
            self._deep.zero_()
        self._deep_written = bool(deepstack)
        if deepstack:
            self._deep[deepstack[0]] = deepstack[1]
        return self._tiled.replay(batch.rows)

    def _tiled_frame(self, rows: int) -> Frame:
        return Frame(rows, min(self._max_batch, rows), rows // TILE + _SPARE_TILES)

    def _capture(self, run: Run, frame_of: Callable[[int], Frame], sizes: list[int]) -> Graphs[Tensor]:
        paddings = {rows: PackedStep.pack([], frame_of(rows), self._marked) for rows in sizes}

        def run_padded(rows: int) -> Tensor:
            deepstack = (self._deep_at[:rows], self._deep[:rows]) if paddings[rows].tiles else None
            return run(paddings[rows], self._data, self._inputs[:rows], deepstack)

        return Graphs(run_padded, sizes, lambda rows: self.load(paddings[rows]))
