"""Drafts over a recurrent state, which cannot take a token back.

The step that checks a draft leaves the state as it was. Then the recurrences run again, over the tokens that stand.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from omnistage.stages.kernels.runs import Runs
from omnistage.stages.llm.graphs import Graphs
from omnistage.stages.llm.speculation import MOST_DRAFTING

Scan = Callable[..., Tensor]  # from a layer's store, the runs and its inputs


class Rewind:
    def __init__(self, longest_draft: int, device: torch.device) -> None:
        self._rows = MOST_DRAFTING * (1 + longest_draft)  # decodes come first in a step
        self._layers: dict[int, tuple[Scan, tuple[Tensor, ...], list[Tensor]]] = {}
        self._runs = torch.zeros(len(Runs._fields), MOST_DRAFTING, dtype=torch.int32, device=device)
        self._graphs: Graphs[None] | None = None

    def keep(self, layer: int, scan: Scan, store: tuple[Tensor, ...], inputs: tuple[Tensor, ...]) -> None:
        """A layer's first step makes its buffers, so it must be eager."""
        if layer not in self._layers:
            self._layers[layer] = scan, store, [own.new_zeros(self._rows, own.shape[1]) for own in inputs]
        for kept, own in zip(self._layers[layer][2], inputs):
            kept[: len(own)] = own[: self._rows]

    def capture(self) -> None:
        self._graphs = Graphs(lambda _: self._scan(), [MOST_DRAFTING], lambda _: self._runs.zero_())

    def settle(self, runs: Tensor) -> None:
        """`runs` holds the fields of `Runs`, for the last step's tokens that stand."""
        self._runs.zero_()[:, : runs.shape[1]] = runs
        if self._graphs:
            self._graphs.replay(MOST_DRAFTING)
        else:
            self._scan()

    def _scan(self) -> None:
        for scan, store, inputs in self._layers.values():
            scan(store, Runs(*self._runs), *inputs)
