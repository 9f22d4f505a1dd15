"""MLPs, dense and sparse. Each gives its rank's part of the sum."""

import torch
from torch import Tensor

from omnistage.stages.kernels.activation import is_gated
from omnistage.stages.kernels.experts import Routing
from omnistage.stages.llm.shard import ALL, Rows, Shard, fused_rows
from omnistage.stages.llm.spec import DecoderSpec, ExpertSpec
from omnistage.stages.llm.step import Step


def _rising(shard: Shard, spec: DecoderSpec, inner: int) -> list[Rows]:
    names = ("gate_proj", "up_proj") if is_gated(spec.activation) else ("up_proj",)
    return [Rows(name, inner, shard.ranks.share(inner)) for name in names]


class Mlp:
    def __init__(self, shard: Shard, spec: DecoderSpec, inner: int) -> None:
        self._activate, self._activation = shard.kernels.activate, spec.activation
        self._up = shard.project(shard.or_fused("gate_up_proj", _rising(shard, spec, inner)), spec.hidden)
        self._down = shard.project([Rows("down_proj", spec.hidden)], inner, shard.ranks.share(inner))

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return self._down(self._activate(self._up(x), self._activation))


class Experts:
    """A pool of experts, stored stacked or each under its number. The router is the caller's."""

    def __init__(self, shard: Shard, spec: DecoderSpec, numbers: range, inner: int, routing: Routing) -> None:
        self._mix, self._routing, self._activation = shard.kernels.mix_experts, routing, spec.activation
        weights, hidden, own, rising = shard.weights, spec.hidden, shard.ranks.share(inner), _rising(shard, spec, inner)
        if not weights.has("down_proj"):
            each = [shard.under(f"{number}.") for number in numbers]
            self._up = torch.stack([expert.matrix(rising, hidden) for expert in each])
            self._down = torch.stack([expert.matrix([Rows("down_proj", hidden)], inner, own) for expert in each])
            return
        # Qwen3-VL-MoE is published with these tensors transposed.
        transposed = weights.shape("down_proj") not in (None, (len(numbers), hidden, inner))

        def read(rows: Rows, inputs: int, columns: slice = ALL) -> Tensor:
            if not transposed:
                return weights.read(rows.name, (len(numbers), rows.total, inputs), ALL, rows.own, columns)
            return weights.read(rows.name, (len(numbers), inputs, rows.total), ALL, columns, rows.own).mT.contiguous()

        name = "gate_up_proj" if is_gated(spec.activation) else "up_proj"
        self._up = torch.cat([read(rows, hidden) for rows in fused_rows(name, rising)], 1)
        self._down = read(Rows("down_proj", hidden), inner, own)

    def __call__(self, x: Tensor, scores: Tensor, takers: Tensor | None = None) -> Tensor:
        return self._mix(x, scores, self._up, self._down, self._routing, self._activation, takers)


class SparseMlp:
    """Qwen's: a softmax router, and perhaps a shared expert with a gate of its own."""

    def __init__(self, shard: Shard, spec: DecoderSpec, pool: ExpertSpec) -> None:
        self._router = shard.project([Rows("gate", pool.count)], spec.hidden)
        routing = Routing(pool.top_k, pool.renormalise)
        self._experts = Experts(shard.under("experts."), spec, range(pool.count), pool.inner, routing)
        self._shared = None
        if pool.shared_inner:
            self._shared = Mlp(shard.under("shared_expert."), spec, pool.shared_inner)
            self._shared_gate = shard.project([Rows("shared_expert_gate", 1)], spec.hidden)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        out = self._experts(x, self._router(x))
        if self._shared:
            out.addcmul_(self._shared_gate(x).sigmoid_(), self._shared(x, step))
        return out
