"""One rank's slices of a checkpoint's matrices."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from omnistage.stages.checkpoint import Weights
from omnistage.stages.kernels import Kernels
from omnistage.stages.llm.adapters import Adapters
from omnistage.stages.llm.ranks import Ranks
from omnistage.stages.llm.spec import DecoderSpec
from omnistage.stages.llm.step import Projection

ALL = slice(None)


class Rows(NamedTuple):
    """Some of a stored projection's outputs."""

    name: str
    total: int
    own: slice = ALL


def fused_rows(name: str, parts: Sequence[Rows]) -> list[Rows]:
    """The same rows, where the parts are stored end to end under one name."""
    total, offset, rows = sum(part.total for part in parts), 0, []
    for part in parts:
        own = range(offset, offset := offset + part.total)[part.own]
        rows.append(Rows(name, total, slice(own.start, own.stop)))
    return rows


@dataclass(frozen=True)
class Shard:
    """What a layer is built from."""

    weights: Weights
    kernels: Kernels
    ranks: Ranks
    adapters: Adapters | None = None
    path: str = ""  # from the decoder's root, where the adapters' names begin too

    def under(self, prefix: str) -> "Shard":
        return replace(self, weights=self.weights.under(prefix), path=self.path + prefix)

    def gain(self, name: str, width: int) -> Tensor:
        return self.weights.read(f"{name}.weight", (width,))

    def or_fused(self, name: str, parts: Sequence[Rows]) -> Sequence[Rows]:
        """Adapters are for fused projections. Random weights have no names to go by."""
        return fused_rows(name, parts) if self.adapters or self.weights.shape(f"{name}.weight") else parts

    def matrix(self, parts: Sequence[Rows], inputs: int, columns: slice = ALL) -> Tensor:
        return torch.cat([self.weights.read(f"{p.name}.weight", (p.total, inputs), p.own, columns) for p in parts])

    def project(
        self, parts: Sequence[Rows], inputs: int, columns: slice = ALL, bias: bool = False, order: Tensor | slice = ALL
    ) -> Projection:
        """One product for all the parts, with its outputs in `order`."""
        linear = self.kernels.linear
        biases = [self.weights.read(f"{p.name}.bias", (p.total,), p.own) for p in parts if bias]
        base = linear(self.matrix(parts, inputs, columns)[order], torch.cat(biases)[order] if bias else None)
        if not self.adapters:
            return base
        [name], downs, ups = {self.path + part.name for part in parts}, [], []
        for weights, rank, _ in self.adapters.each:
            downs.append(weights.read(f"{name}.lora_A.weight", (rank, inputs), ALL, columns))
            ups.append(torch.cat([weights.read(f"{name}.lora_B.weight", (p.total, rank), p.own) for p in parts]))
        return self.adapters.around(base, linear(torch.cat(downs)), linear(torch.cat(ups, 1)[order]))


class Embedding:
    """A table of which each rank holds some tokens' rows."""

    def __init__(self, weights: Weights, name: str, width: int, spec: DecoderSpec, ranks: Ranks) -> None:
        self._ranks, self._own = ranks, ranks.share(spec.vocabulary)
        self.table = weights.read(name, (spec.vocabulary, width), self._own)
        self._scale = spec.embedding_scale and float(torch.tensor(spec.embedding_scale, dtype=weights.dtype))
        self._stand_ins = None
        if spec.stand_ins:
            tokens = [spec.stand_ins.get(token, token) for token in range(spec.vocabulary)]
            self._stand_ins = torch.tensor(tokens, device=weights.device)

    def __call__(self, ids: Tensor) -> Tensor:
        """Every rank must give the same ids."""
        if self._stand_ins is not None:
            ids = self._stand_ins[ids]
        if self._ranks.size == 1:
            rows = F.embedding(ids, self.table)
        else:
            local = ids - self._own.start
            inside = local.clamp(0, len(self.table) - 1)
            rows = self._ranks.sum(F.embedding(inside, self.table) * (local == inside)[:, None])
        return rows * self._scale if self._scale else rows
