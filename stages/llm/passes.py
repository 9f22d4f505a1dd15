"""A head's passes over a few requests. Each pass takes the last one's guesses on the device."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from omnistage.stages.llm.batch import Frame, PackedStep
from omnistage.stages.llm.graphs import Graphs, graph_sizes
from omnistage.stages.llm.head import Head
from omnistage.stages.llm.scheduler import Span
from omnistage.stages.llm.speculation import MOST_DRAFTING
from omnistage.stages.llm.step import Cache
from omnistage.stages.llm.transfers import upload


class Passes:
    def __init__(self, head: Head, cache: Cache, device: torch.device) -> None:
        self._head, self._cache = head, cache
        self._graphs: Graphs[Tensor] | None = None
        self._tokens = torch.zeros(MOST_DRAFTING, dtype=torch.int64, device=device)
        self._moves = torch.zeros_like(self._tokens, dtype=torch.int32)  # of each row's place, before a pass
        self._data = self._moves[:0]

    def capture(self, blocks: int) -> None:
        """`blocks` is the longest sequence's."""
        paddings = {rows: PackedStep.pack([], Frame(rows, rows)) for rows in graph_sizes(MOST_DRAFTING)}
        self._data = self._moves.new_zeros(
            PackedStep.longest(Frame(MOST_DRAFTING, MOST_DRAFTING), MOST_DRAFTING * blocks)
        )
        self._graphs = Graphs(
            lambda rows: self._pass(paddings[rows]), [*paddings], lambda rows: self._load(paddings[rows])
        )

    def pack(self, spans: Sequence[Span[Any]]) -> PackedStep:
        """Of each span's first token."""
        size = self._graphs and self._graphs.size_for(len(spans))
        return PackedStep.pack(
            [Span(own, start, start + 1) for own, start, _ in spans], Frame(size, size) if size else None
        )

    def run(self, batch: PackedStep, counts: list[int], tokens: Tensor, behind: Tensor) -> Tensor:
        """The guesses, as [passes, requests]. A request stays in its place once it has its count, and gets garbage."""
        self._load(batch)
        self._tokens[: len(counts)] = tokens
        later = [[int(at < count) for count in counts] for at in range(max(counts))]
        moves = F.pad(upload(later, tokens.device, torch.int32), (0, MOST_DRAFTING - len(counts)))
        moves[0, : len(counts)] = behind
        guesses = tokens.new_empty(len(later), len(counts))
        for own_moves, own_guesses in zip(moves, guesses):
            self._moves.copy_(own_moves)
            own_guesses.copy_((self._graphs.replay(batch.rows) if self._graphs else self._pass(batch))[: len(counts)])
        return guesses

    def _load(self, batch: PackedStep) -> None:
        host = batch.on_host(self._tokens.device)
        if not batch.graphed:
            self._data = self._moves.new_empty(len(host))
        self._data[: len(host)].copy_(host, non_blocking=True)

    def _pass(self, batch: PackedStep) -> Tensor:
        batch.move(self._data, self._moves[: batch.rows])
        tokens, layout = self._tokens[: batch.rows], batch.unpack(self._data, self._head.kv_heads)
        return tokens.copy_(self._head.guess(tokens, *layout, self._cache))
