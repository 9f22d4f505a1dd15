"""A step's layout as one int32 array: one copy takes it to the device, one message to the ranks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from omnistage.stages.kernels.attention import MAX_SPLITS, PAGE, TILE, Pages
from omnistage.stages.llm.blocks import SCRATCH_BLOCK
from omnistage.stages.llm.scheduler import Span

_PER_TOKEN = 6  # slot, length, table start and three positions
_PROGRAMS_TO_FILL_A_GPU = 512


def upload(values: Any, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """A copy from pageable memory would wait for the step that is running."""
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type == "cpu" or tensor.is_cuda:
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)


def _aligned(count: int) -> int:
    """Triton compiles a kernel again for a pointer that is not 16-byte aligned."""
    return -(-count // 4) * 4


class Batch(NamedTuple):
    data: bytes
    runs: list[int]
    rows: int  # tokens, with a CUDA graph's padding
    singles: int
    tiles: int
    graphed: bool

    @staticmethod
    def longest(rows: int, blocks: int) -> int:
        return _PER_TOKEN * _aligned(rows) + 1 + blocks

    @classmethod
    def pack(cls, spans: Sequence[Span[Any]], graph_rows: int | None = None) -> "Batch":
        runs = [stop - start for _, start, stop in spans]
        rows = graph_rows or sum(runs)
        fields = np.zeros((_PER_TOKEN, _aligned(rows)), np.int32)
        fields[1] = 1  # padding sees only the scratch block's first slot
        positions = fields[3:].view(np.float32)
        tables, tiles, singles, at = [SCRATCH_BLOCK], list[int](), 0, 0
        for (sequence, start, stop), count in zip(spans, runs):
            if count == 1 and start >= sequence.prompt_length:
                fields[:3, at] = sequence.blocks[start // PAGE] * PAGE + start % PAGE, stop, len(tables)
                positions[:, at] = start + sequence.position_shift
            else:
                own, prompt = slice(at, at + count), sequence.prompt_positions[:, start:stop]
                fields[0, own], fields[1, own] = sequence.slots(start, stop), np.arange(start, stop) + 1
                fields[2, own], positions[:, own] = len(tables), np.arange(start, stop) + sequence.position_shift
                positions[:, at : at + prompt.shape[1]] = prompt
            if count == 1 and singles == at:
                singles += 1
            elif not graph_rows:
                for first in reversed(range(0, count, TILE)):  # the longest first
                    tiles += at + first, min(TILE, count - first)
            tables += sequence.blocks
            at += count
        tail = np.array(tiles + [0] * (_aligned(len(tiles)) - len(tiles)) + tables, np.int32)
        return cls(fields.tobytes() + tail.tobytes(), runs, rows, graph_rows or singles, len(tiles), bool(graph_rows))

    def upload(self, device: torch.device) -> Tensor:
        return upload(torch.frombuffer(bytearray(self.data), dtype=torch.int32), device, torch.int32)

    def unpack(self, data: Tensor, kv_heads: int) -> tuple[Tensor, Pages]:
        """The positions and the pages, as views of `data`."""
        tail = _PER_TOKEN * _aligned(self.rows)
        fields = data[:tail].view(_PER_TOKEN, -1)[:, : self.rows]
        pages = Pages(
            slots=fields[0],
            lengths=fields[1],
            table_starts=fields[2],
            tables=data[tail + _aligned(self.tiles) :],
            runs=self.runs,
            singles=self.singles,
            tiles=data[tail : tail + self.tiles],
            splits=min(MAX_SPLITS, max(1, _PROGRAMS_TO_FILL_A_GPU // max(1, self.singles * kv_heads))),
        )
        return fields[3:].view(torch.float32), pages
