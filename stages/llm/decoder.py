"""The decoder that serves every family. One that is not built like Llama overrides its hooks."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import repeat
from typing import ClassVar, Protocol

import numpy as np
from torch import Tensor

from omnistage.stages.kernels.attention import Pages
from omnistage.stages.llm.attention import Attention, Rotary
from omnistage.stages.llm.head import Head
from omnistage.stages.llm.mlp import Mlp, SparseMlp
from omnistage.stages.llm.ranks import head_shares
from omnistage.stages.llm.request import Request
from omnistage.stages.llm.shard import Shard
from omnistage.stages.llm.spec import DecoderSpec
from omnistage.stages.llm.step import Cache, Deepstack, Marks, Step, Store

Mixer = Callable[[Tensor, Step], Tensor]  # gives its rank's part of a sum


class TokenMixer(Protocol):
    """A mixer that keeps something of earlier tokens."""

    def new_store(self, slots: int, state_slots: int) -> Store: ...

    def __call__(self, x: Tensor, step: Step) -> Tensor: ...


class Layer(Protocol):
    norm: Tensor  # the gain of the norm that it begins with, which the decoder applies

    def new_store(self, slots: int, state_slots: int) -> Store: ...

    def __call__(self, x: Tensor, residual: Tensor, step: Step) -> tuple[Tensor, Tensor | None]:
        """Two terms of the residual stream, which the next norm adds."""


class LlamaLayer:
    def __init__(self, shard: Shard, spec: DecoderSpec, index: int, attention: TokenMixer, mlp: Mixer) -> None:
        self._add_norm, self._sum, self._eps, self._index = shard.kernels.add_norm, shard.ranks.sum, spec.eps, index
        self._attention, self._mlp = attention, mlp
        self.norm = shard.gain("input_layernorm", spec.hidden)
        self._mlp_norm = shard.gain("post_attention_layernorm", spec.hidden)
        outputs = ("self_attn", "mlp") if spec.output_norms else ()
        self._output_norms = [shard.gain(f"post_{part}_layernorm", spec.hidden) for part in outputs]

    def new_store(self, slots: int, state_slots: int) -> Store:
        return self._attention.new_store(slots, state_slots)

    def __call__(self, x: Tensor, residual: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        x = self._sum(self._attention(x, step))
        if self._output_norms:
            x, _ = self._add_norm(x, None, self._output_norms[0], self._eps)
        x, residual = self._add_norm(x, residual, self._mlp_norm, self._eps)
        x = self._mlp(x, step)
        if step.deepstack and self._index < step.deepstack[1].shape[1]:
            x.index_add_(0, step.deepstack[0], step.deepstack[1][:, self._index])  # on rank 0; the sum spreads it
        x = self._sum(x)
        if self._output_norms:
            x, _ = self._add_norm(x, None, self._output_norms[1], self._eps)
        return x, residual


class Decoder:
    """From input embeddings to the residual stream."""

    marked = False  # its steps carry `Marks`
    head: Head | None = None  # that drafts for it
    final_norm_name: ClassVar[str] = "norm"

    def __init__(self, spec: DecoderSpec, shard: Shard) -> None:
        self.spec, self.kernels = spec, shard.kernels
        self.adapters, self.marked = shard.adapters, self.marked or shard.adapters is not None
        shard, ranks = replace(shard, gains_from_one=spec.gains_from_one), shard.ranks
        self.layers = [self.new_layer(shard.under(f"layers.{index}."), index) for index in range(spec.layers)]
        self.kv_heads = len(range(spec.kv_heads)[head_shares(spec, ranks.rank, ranks.size)[1]])
        self._final_norm = shard.gain(self.final_norm_name, spec.hidden)
        self._rotary = Rotary(spec, shard.weights.device)

    def new_layer(self, shard: Shard, index: int) -> Layer:
        mlp = self.new_mlp(shard.under("mlp."), index)
        return LlamaLayer(shard, self.spec, index, self.new_attention(shard, index), mlp)

    def new_attention(self, layer: Shard, index: int) -> TokenMixer:
        return Attention(layer.under("self_attn."), self.spec, index)

    def new_mlp(self, shard: Shard, index: int) -> Mixer:
        if self.spec.experts and index in self.spec.experts.layers:
            return SparseMlp(shard, self.spec, self.spec.experts)
        return Mlp(shard, self.spec, self.spec.inner)

    def mark(self, request: Request, marks: np.ndarray) -> None:
        """Fills in a new request's marks, which begin as zeros, if this decoder is `marked`."""

    def rotation(self, positions: Tensor, marks: Marks | None = None) -> tuple[Tensor, ...]:
        return self._rotary(positions, marks.long if marks else None)

    def steps(self, x: Tensor, step: Step) -> Iterable[Step]:
        """The step as each layer sees it."""
        return repeat(step)

    def new_cache(self, slots: int, tap_layer: int | None = None, state_slots: int = 0) -> Cache:
        taps = None if tap_layer is None else self._final_norm.new_empty(slots, self.spec.hidden)
        stores = [layer.new_store(slots, state_slots) for layer in self.layers]
        return Cache(stores + (self.head.new_stores(slots) if self.head else []), tap_layer, taps)

    def forward(
        self,
        x: Tensor,
        rotation: tuple[Tensor, ...],
        pages: Pages,
        cache: Cache,
        deepstack: Deepstack | None = None,
        marks: Marks | None = None,
        streams: dict[int, Tensor] | None = None,
    ) -> Tensor:
        """It puts the residual stream before each layer that `streams` names in that layer's place."""
        if self.adapters and marks:
            self.adapters.choose(marks)
        steps, residual = self.steps(x, Step(rotation, pages, cache, deepstack, marks)), None
        for index, (layer, step) in enumerate(zip(self.layers, steps)):
            x, stream = self.kernels.add_norm(x, residual, layer.norm, self.spec.eps)
            self._tap(index, stream, pages, cache, streams)
            x, residual = layer(x, stream, step)
        if residual is not None:
            x = x + residual
        self._tap(len(self.layers), x, pages, cache, streams)
        return x

    def final_norm(self, rows: Tensor) -> Tensor:
        return self.kernels.add_norm(rows, None, self._final_norm, self.spec.eps)[0]

    @staticmethod
    def _tap(layer: int, residual: Tensor, pages: Pages, cache: Cache, streams: dict[int, Tensor] | None) -> None:
        if streams and layer in streams:
            streams[layer] = residual
        if cache.taps is not None and layer == cache.tap_layer:
            cache.taps[pages.slots] = residual
