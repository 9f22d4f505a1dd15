"""A step's layout as one int32 array: one copy takes it to the device, one message to the ranks."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from omnistage.stages.kernels.attention import MAX_SPLITS, PAGE, TILE, Pages
from omnistage.stages.kernels.runs import Runs
from omnistage.stages.llm.blocks import SCRATCH_BLOCK
from omnistage.stages.llm.scheduler import VARIANT, Span
from omnistage.stages.llm.step import Marks

_PER_TOKEN = 6  # slot, length, table start and three positions
_MARKS = 10  # the tensors of `Marks` follow, for a decoder that takes them
_ADAPTER = 5  # its row among them
_PROGRAMS_TO_FILL_A_GPU = 512


def _aligned(count: int) -> int:
    """Triton compiles a kernel again for a pointer that is not 16-byte aligned."""
    return -(-count // 4) * 4


def _marks(spans: Sequence[Span[Any]], width: int) -> np.ndarray:
    """The ids are left for the device to fill in: a token may not have reached the host yet."""
    marks, at, runs = np.zeros((_MARKS, width), np.int32), 0, []
    for sequence, start, stop in spans:
        source, target = (sequence.state_slots[0], sequence.state_slots[-1]) if sequence.state_slots else (0, 0)
        if sequence.marks is not None and start < sequence.prompt_length:
            marks[:3, at : at + stop - start] = sequence.marks_in(start, stop)
        elif sequence.marks is not None and any(later := sequence.marks[:, -1].tolist()):
            marks[:3, at : at + stop - start] = np.array(later)[:, None]
        target *= stop <= sequence.length  # a draft's state goes to the scratch slot
        runs.append((sequence.long, sequence.adapter_slot, at, stop - start, source if start else 0, target))
        at += stop - start
    if runs:  # assigned together, since each numpy call costs as much as many tokens
        table = np.array(runs, np.int32).T
        marks[[3, _ADAPTER], :at], marks[6:, : len(runs)] = table[:2].repeat(table[3], 1), table[2:]
    return marks


def slots_at(pages: Pages, places: Tensor) -> Tensor:
    """Where each token's sequence keeps that place."""
    return pages.tables[pages.table_starts + places // PAGE] * PAGE + places % PAGE


class Frame(NamedTuple):
    """A CUDA graph's fixed shape. Rows that are in no tile and past the singles come out as garbage."""

    rows: int
    singles: int
    tiles: int = 0


class PackedStep(NamedTuple):
    data: bytes
    runs: list[int]
    rows: int  # tokens, with a CUDA graph's padding
    singles: int
    tiles: int
    graphed: bool
    marked: bool  # the data holds `Marks`
    varied: bool

    @staticmethod
    def longest(frame: Frame, blocks: int) -> int:
        return (_PER_TOKEN + _MARKS) * _aligned(frame.rows) + _aligned(2 * frame.tiles) + 1 + blocks

    @classmethod
    def pack(cls, spans: Sequence[Span[Any]], frame: Frame | None = None, marked: bool = False) -> "PackedStep":
        """The batch has more tiles than its frame, if they do not fit."""
        runs = [stop - start for _, start, stop in spans]
        rows, most_singles, least_tiles = frame or (sum(runs), len(runs), 0)
        all_singly = frame is not None and not frame.tiles
        fields = np.zeros((_PER_TOKEN, _aligned(rows)), np.int32)
        fields[1] = 1  # padding sees only the scratch block's first slot
        positions = fields[3:].view(np.float32)
        tables, tiles, singles, at = [SCRATCH_BLOCK], list[int](), 0, 0
        decodes = []  # assigned together, since each numpy call costs as much as many tokens
        for (sequence, start, stop), count in zip(spans, runs):
            if count == 1 and start >= sequence.prompt_length:
                slot = sequence.blocks[start // PAGE] * PAGE + start % PAGE
                decodes.append((at, slot, stop, len(tables), start + sequence.position_shift))
            else:
                own, prompt = slice(at, at + count), sequence.prompt_positions[:, start:stop]
                fields[0, own], fields[1, own] = sequence.slots(start, stop), np.arange(start, stop) + 1
                fields[2, own], positions[:, own] = len(tables), np.arange(start, stop) + sequence.position_shift
                positions[:, at : at + prompt.shape[1]] = prompt
            if singles == at < most_singles and (count == 1 or all_singly):
                singles += count
            else:  # the tiles run last, so they may overwrite singles
                for first in reversed(range(0, count, TILE)):  # the longest first
                    tiles += at + first, min(TILE, count - first)
            tables += sequence.blocks
            at += count
        if decodes:
            places, *layouts, turns = zip(*decodes)
            fields[:3, places], positions[:, places] = layouts, turns
        tiles += [0] * (2 * least_tiles - len(tiles))  # a tile of no tokens exits at once
        tail = tiles + [0] * (_aligned(len(tiles)) - len(tiles)) + tables
        graphed, varied = bool(frame), False
        if marked:
            marks = _marks(spans, _aligned(rows))
            fields, varied = np.concatenate([fields, marks]), graphed or bool(marks[[VARIANT, _ADAPTER]].any())
        data = fields.tobytes() + struct.pack(f"{len(tail)}i", *tail)
        return cls(data, runs, rows, most_singles if frame else singles, len(tiles) // 2, graphed, marked, varied)

    def on_host(self, device: torch.device) -> Tensor:
        data = torch.frombuffer(bytearray(self.data), dtype=torch.int32)
        return data.pin_memory() if device.type == "cuda" else data

    def upload(self, device: torch.device) -> Tensor:
        return self.on_host(device).to(device, non_blocking=True)

    def unpack(self, data: Tensor, kv_heads: int) -> tuple[Tensor, Pages]:
        """The positions and the pages, as views of `data`."""
        fields = self._table(data)
        tail = len(fields) * _aligned(self.rows)
        pages = Pages(
            slots=fields[0],
            lengths=fields[1],
            table_starts=fields[2],
            tables=data[tail + _aligned(2 * self.tiles) :],
            runs=self.runs,
            singles=self.singles,
            tiles=data[tail : tail + 2 * self.tiles],
            splits=min(MAX_SPLITS, max(1, _PROGRAMS_TO_FILL_A_GPU // max(1, self.singles * kv_heads))),
        )
        return fields[3:_PER_TOKEN].view(torch.float32), pages

    def move(self, data: Tensor, by: Tensor) -> None:
        """Moves each row's token along its reply, in place. `by` is int32."""
        positions, pages = self.unpack(data, 1)
        positions += by
        pages.lengths += by
        pages.slots.copy_(slots_at(pages, pages.lengths - 1))

    def marks(self, data: Tensor) -> Marks | None:
        if not self.marked:
            return None
        fields = self._table(data)[_PER_TOKEN:].unbind()
        sequences = self.singles + self.tiles if self.graphed else len(self.runs)
        variants, behind, ahead, long, ids, adapters = fields[:6]
        runs = Runs(*(field[:sequences] for field in fields[6:]))
        return Marks(variants, behind, ahead, long, ids, adapters, runs, self.varied)

    def _table(self, data: Tensor) -> Tensor:
        count = _PER_TOKEN + self.marked * _MARKS
        return data[: count * _aligned(self.rows)].view(count, -1)[:, : self.rows]
