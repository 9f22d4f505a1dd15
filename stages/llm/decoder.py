"""The one decoder that serves every family. Each rank reads only its slice of the weights."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from omnistage.stages.checkpoint import Weights
from omnistage.stages.kernels import Kernels
from omnistage.stages.kernels.attention import Pages
from omnistage.stages.kernels.linear import Linear
from omnistage.stages.llm.ranks import Ranks, head_shares
from omnistage.stages.llm.spec import DecoderSpec, ExpertSpec

_ALL = slice(None)


def _halves(own: slice, inner: int) -> tuple[slice, slice]:
    """A rank's rows of a tensor that holds the gate and then the up projection."""
    return own, slice(inner + own.start, inner + own.stop)


def _pairs_apart(projection: Tensor, dim: int) -> Tensor:
    """Reorders each head so that adjacent pairs turn as halves do. Scores are the same if queries and keys agree."""
    return projection.unflatten(0, (-1, dim // 2, 2)).transpose(1, 2).flatten(0, 2)


def _mlp_weights(weights: Weights, hidden: int, inner: int, ranks: Ranks) -> tuple[Tensor, Tensor]:
    own = ranks.share(inner)
    if weights.shape("gate_up_proj.weight"):
        parts = [weights.read("gate_up_proj.weight", (2 * inner, hidden), half) for half in _halves(own, inner)]
    else:
        parts = [weights.read(f"{part}_proj.weight", (inner, hidden), own) for part in ("gate", "up")]
    return torch.cat(parts), weights.read("down_proj.weight", (hidden, inner), _ALL, own)


class Mlp:
    def __init__(self, weights: Weights, hidden: int, inner: int, ranks: Ranks) -> None:
        self.gate_up, self.down = map(Linear, _mlp_weights(weights, hidden, inner, ranks))

    def __call__(self, x: Tensor, kernels: Kernels) -> Tensor:
        return self.down(kernels.gated_silu(self.gate_up(x)))


class Experts:
    def __init__(self, weights: Weights, hidden: int, spec: ExpertSpec, ranks: Ranks) -> None:
        self.spec = spec
        self.router = weights.read("gate.weight", (spec.count, hidden))
        if weights.has("experts.gate_up_proj"):
            own = ranks.share(spec.inner)
            # Qwen3-VL-MoE is published with these tensors transposed.
            shapes = (spec.count, 2 * spec.inner, hidden), (spec.count, hidden, spec.inner)
            transposed = weights.shape("experts.down_proj") not in (None, shapes[1])

            def read(name: str, shape: tuple[int, int, int], rows: slice, columns: slice) -> Tensor:
                if not transposed:
                    return weights.read(name, shape, _ALL, rows, columns)
                return weights.read(name, (shape[0], shape[2], shape[1]), _ALL, columns, rows).mT.contiguous()

            halves = [read("experts.gate_up_proj", shapes[0], half, _ALL) for half in _halves(own, spec.inner)]
            self.gate_up, self.down = torch.cat(halves, 1), read("experts.down_proj", shapes[1], _ALL, own)
        else:
            each = [_mlp_weights(weights.under(f"experts.{i}."), hidden, spec.inner, ranks) for i in range(spec.count)]
            self.gate_up, self.down = map(torch.stack, zip(*each))
        if spec.shared_inner:
            self.shared = Mlp(weights.under("shared_expert."), hidden, spec.shared_inner, ranks)
            self.shared_gate = weights.read("shared_expert_gate.weight", (1, hidden))

    def __call__(self, x: Tensor, kernels: Kernels) -> Tensor:
        scores = F.linear(x, self.router)
        out = kernels.mix_experts(x, scores, self.gate_up, self.down, self.spec.top_k, self.spec.renormalise)
        if self.spec.shared_inner:
            out.addcmul_(F.linear(x, self.shared_gate).sigmoid_(), self.shared(x, kernels))
        return out


class Layer:
    def __init__(self, weights: Weights, spec: DecoderSpec, index: int, ranks: Ranks) -> None:
        attention, dim, hidden = weights.under("self_attn."), spec.head_dim, spec.hidden
        own, kv = (slice(s.start * dim, s.stop * dim) for s in head_shares(spec, ranks.rank, ranks.size))
        parts = ("q", spec.heads * dim, own), ("k", spec.kv_heads * dim, kv), ("v", spec.kv_heads * dim, kv)

        def fused(kind: str, *columns: int) -> Tensor:
            q, k, v = (attention.read(f"{name}_proj.{kind}", (n, *columns), rows) for name, n, rows in parts)
            return torch.cat([_pairs_apart(q, dim), _pairs_apart(k, dim), v] if spec.adjacent_pairs else [q, k, v])

        self.qkv = Linear(fused("weight", hidden), fused("bias") if spec.qkv_bias else None)
        out_bias = attention.read("o_proj.bias", (hidden,)) if spec.out_bias and ranks.rank == 0 else None
        self.out = Linear(attention.read("o_proj.weight", (hidden, spec.heads * dim), _ALL, own), out_bias)
        self.qk_gains = None
        if spec.qk_norm:
            self.qk_gains = torch.stack([attention.read(f"{name}_norm.weight", (dim,)) for name in "qk"])
        self.attention_norm = weights.read("input_layernorm.weight", (hidden,))
        self.mlp_norm = weights.read("post_attention_layernorm.weight", (hidden,))
        outputs = ("self_attn", "mlp") if spec.output_norms else ()
        self.output_norms = [weights.read(f"post_{part}_layernorm.weight", (hidden,)) for part in outputs]
        self.mlp: Mlp | Experts
        if spec.experts and index in spec.experts.layers:
            self.mlp = Experts(weights.under("mlp."), hidden, spec.experts, ranks)
        else:
            self.mlp = Mlp(weights.under("mlp."), hidden, spec.inner, ranks)


@dataclass(frozen=True)
class Cache:
    kv: Tensor  # [layers, 2, slots, KV heads, dim]
    # The residual stream before `tap_layer` is paged like the KV, so a prefix hit has those rows too.
    tap_layer: int | None = None
    taps: Tensor | None = None  # [slots, hidden]


class Decoder:
    """From input embeddings to the residual stream."""

    def __init__(self, spec: DecoderSpec, weights: Weights, kernels: Kernels, ranks: Ranks) -> None:
        self.spec, self.kernels, self.ranks = spec, kernels, ranks
        self.device, self.dtype = weights.device, weights.dtype
        self.layers = [Layer(weights.under(f"layers.{i}."), spec, i, ranks) for i in range(spec.layers)]
        self.kv_heads = len(range(spec.kv_heads)[head_shares(spec, ranks.rank, ranks.size)[1]])
        self._final_norm = weights.read("norm.weight", (spec.hidden,))
        self._frequencies = torch.tensor(spec.frequencies, device=self.device)
        self._axes = torch.tensor(spec.axes, device=self.device)

    def bytes_per_slot(self, tapped: bool) -> int:
        values = self.spec.layers * 2 * self.kv_heads * self.spec.head_dim + tapped * self.spec.hidden
        return values * self.dtype.itemsize

    def new_cache(self, slots: int, tap_layer: int | None = None) -> Cache:
        kv = self._final_norm.new_empty(self.spec.layers, 2, slots, self.kv_heads, self.spec.head_dim)
        return Cache(kv, tap_layer, None if tap_layer is None else kv.new_empty(slots, self.spec.hidden))

    def rotation(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and sines for positions of shape [3, tokens]."""
        angles = positions.T.index_select(1, self._axes) * self._frequencies
        return angles.cos() * self.spec.rope_gain, angles.sin() * self.spec.rope_gain

    def forward(
        self,
        x: Tensor,
        rotation: tuple[Tensor, Tensor],
        pages: Pages,
        cache: Cache,
        deepstack: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """`deepstack` is token indexes, and the [rows, layers, hidden] added after the first layers."""
        kernels, eps, residual = self.kernels, self.spec.eps, None
        for index, (layer, kv) in enumerate(zip(self.layers, cache.kv)):
            x, residual = kernels.add_norm(x, residual, layer.attention_norm, eps)
            self._tap(index, residual, pages, cache)
            queries = kernels.rotate_and_store(layer.qkv(x), *rotation, layer.qk_gains, eps, kv, pages.slots)
            seen = kernels.attend(queries, kv, pages).flatten(1)
            x = self.ranks.sum(layer.out(seen))
            if layer.output_norms:
                x, _ = kernels.add_norm(x, None, layer.output_norms[0], eps)
            x, residual = kernels.add_norm(x, residual, layer.mlp_norm, eps)
            x = layer.mlp(x, kernels)
            if deepstack and index < deepstack[1].shape[1]:
                x.index_add_(0, deepstack[0], deepstack[1][:, index])  # on rank 0; the sum spreads it
            x = self.ranks.sum(x)
            if layer.output_norms:
                x, _ = kernels.add_norm(x, None, layer.output_norms[1], eps)
        assert residual is not None
        x = x + residual
        self._tap(len(self.layers), x, pages, cache)
        return x

    def final_norm(self, rows: Tensor) -> Tensor:
        return self.kernels.add_norm(rows, None, self._final_norm, self.spec.eps)[0]

    @staticmethod
    def _tap(layer: int, residual: Tensor, pages: Pages, cache: Cache) -> None:
        if cache.taps is not None and layer == cache.tap_layer:
            cache.taps[pages.slots] = residual
