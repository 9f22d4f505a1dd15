"""The decoder that serves every family. One that is not built like Llama overrides its hooks."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import repeat
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from omnistage.stages.kernels.attention import AttentionMetadata
from omnistage.stages.llm.config import ModelConfig
from omnistage.stages.llm.engine.request import Request
from omnistage.stages.llm.layers.attention import Attention, RotaryEmbedding
from omnistage.stages.llm.layers.forward_context import Deepstack, ForwardContext, KvCache, LayerCache, TokenMetadata
from omnistage.stages.llm.layers.mlp import Mlp, SparseMlp
from omnistage.stages.llm.layers.shard import Shard
from omnistage.stages.llm.speculation.draft_head import DraftHead
from omnistage.stages.llm.tensor_parallel import head_partitions

Mixer = Callable[[Tensor, ForwardContext], Tensor]  # [tokens, hidden] to this rank's partial sum


class TokenMixer(Protocol):
    """A mixer with a cache: attention, Mamba or DeltaNet."""

    def new_layer_cache(self, num_slots: int, num_state_slots: int) -> LayerCache: ...

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor: ...


class Layer(Protocol):
    norm: Tensor  # the weight of its input norm, which the decoder applies

    def new_layer_cache(self, num_slots: int, num_state_slots: int) -> LayerCache: ...

    def __call__(self, x: Tensor, residual: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor | None]:
        """Returns its output and the residual, each [tokens, hidden]. The next norm adds them."""


class SlidingWindow(NamedTuple):
    """Layers that attend only to the last tokens, and so keep their keys and values in a pool of their own."""

    size: int
    layers: frozenset[int]
    largest_image: int  # in tokens, if images attend both ways, and otherwise 0


class LlamaLayer:
    def __init__(self, shard: Shard, config: ModelConfig, index: int, attention: TokenMixer, mlp: Mixer) -> None:
        self._add_rms_norm = shard.kernels.add_rms_norm
        self._all_reduce = shard.tp_group.all_reduce
        self._eps = config.eps
        self._index = index
        self._attention = attention
        self._mlp = mlp
        self.norm = shard.norm_weight("input_layernorm", config.hidden_size)
        self._mlp_norm = shard.norm_weight("post_attention_layernorm", config.hidden_size)
        self._has_output_norms = config.output_norms
        if config.output_norms:
            self._attention_output_norm = shard.norm_weight("post_self_attn_layernorm", config.hidden_size)
            self._mlp_output_norm = shard.norm_weight("post_mlp_layernorm", config.hidden_size)

    def new_layer_cache(self, num_slots: int, num_state_slots: int) -> LayerCache:
        return self._attention.new_layer_cache(num_slots, num_state_slots)

    def __call__(self, x: Tensor, residual: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        x = self._all_reduce(self._attention(x, context))
        if self._has_output_norms:
            x, _ = self._add_rms_norm(x, None, self._attention_output_norm, self._eps)
        x, residual = self._add_rms_norm(x, residual, self._mlp_norm, self._eps)
        rows = context.output_rows
        if rows is None:
            x = self._mlp(x, context)
        else:
            x = torch.zeros_like(x).index_put_((rows,), self._mlp(x[rows], context))
        if context.deepstack is not None and self._index < context.deepstack.shape[1]:
            x += context.deepstack[:, self._index]  # only on rank 0; the all-reduce gives it to the others
        x = self._all_reduce(x)
        if self._has_output_norms:
            x, _ = self._add_rms_norm(x, None, self._mlp_output_norm, self._eps)
        return x, residual


class Decoder:
    """From input embeddings to the residual stream."""

    needs_metadata = False  # its steps carry `TokenMetadata`
    draft_head: DraftHead | None = None  # for speculative decoding
    sliding_window: SlidingWindow | None = None
    final_norm_name: ClassVar[str] = "norm"

    def __init__(self, config: ModelConfig, shard: Shard) -> None:
        self.config = config
        self.kernels = shard.kernels
        self.adapters = shard.adapters
        self.needs_metadata = self.needs_metadata or shard.adapters is not None
        shard = replace(shard, zero_centered_norm=config.zero_centered_norm)
        self.layers = [self.new_layer(shard.under(f"layers.{index}."), index) for index in range(config.num_layers)]
        _, kv_heads = head_partitions(config, shard.tp_group.rank, shard.tp_group.world_size)
        self.num_kv_heads = kv_heads.stop - kv_heads.start
        self._final_norm = shard.norm_weight(self.final_norm_name, config.hidden_size)
        self._rotary = RotaryEmbedding(config, shard.weights.device)

    def new_layer(self, shard: Shard, index: int) -> Layer:
        mlp = self.new_mlp(shard.under("mlp."), index)
        return LlamaLayer(shard, self.config, index, self.new_attention(shard, index), mlp)

    def new_attention(self, layer: Shard, index: int) -> TokenMixer:
        return Attention(layer.under("self_attn."), self.config, index)

    def new_mlp(self, shard: Shard, index: int) -> Mixer:
        if self.config.moe and index in self.config.moe.layers:
            return SparseMlp(shard, self.config, self.config.moe)
        return Mlp(shard, self.config, self.config.intermediate_size)

    def fill_metadata(self, request: Request, metadata: np.ndarray) -> None:
        """Fills in a new request's metadata, which begin as zeros, if this decoder `needs_metadata`."""

    def cos_sin(self, positions: Tensor, metadata: TokenMetadata | None = None) -> tuple[Tensor, ...]:
        return self._rotary(positions, metadata.long if metadata else None)

    def layer_contexts(self, x: Tensor, context: ForwardContext) -> Iterable[ForwardContext]:
        """One context for each layer. A family overrides it where layers differ in RoPE or in their window."""
        return repeat(context)

    def new_cache(
        self,
        num_slots: int,
        talker_layer: int | None = None,
        num_state_slots: int = 0,
        num_window_slots: int | None = None,  # for sliding-window layers; by default `num_slots`
    ) -> KvCache:
        talker_hidden = None if talker_layer is None else self._final_norm.new_empty(num_slots, self.config.hidden_size)
        sizes = [num_slots] * len(self.layers)
        if self.sliding_window and num_window_slots is not None:
            for index in self.sliding_window.layers:
                sizes[index] = num_window_slots
        layers = [layer.new_layer_cache(size, num_state_slots) for layer, size in zip(self.layers, sizes)]
        if self.draft_head:
            layers += self.draft_head.new_layer_caches(num_slots)
        return KvCache(layers, talker_layer, talker_hidden)

    def forward(
        self,
        x: Tensor,  # [tokens, hidden]
        cos_sin: tuple[Tensor, ...],
        attention: AttentionMetadata,
        cache: KvCache,
        deepstack: Deepstack | None = None,
        metadata: TokenMetadata | None = None,
        aux_hidden_states: dict[int, Tensor] | None = None,
        output_rows: Tensor | None = None,
    ) -> Tensor:
        """Returns the hidden states before the final norm, [tokens, hidden].

        The keys of `aux_hidden_states` name layers. Each is set to the hidden states that enter that layer.
        With `output_rows`, the other rows of the result may be left unfinished.
        """
        if self.adapters and metadata:
            self.adapters.set_step(metadata)
        contexts = self.layer_contexts(x, ForwardContext(cos_sin, attention, cache, deepstack, metadata))
        residual = None
        for index, (layer, context) in enumerate(zip(self.layers, contexts)):
            x, hidden_states = self.kernels.add_rms_norm(x, residual, layer.norm, self.config.eps)
            self._save_hidden_states(index, hidden_states, attention, cache, aux_hidden_states)
            if output_rows is not None and layer is self.layers[-1]:
                context = replace(context, output_rows=output_rows)
            x, residual = layer(x, hidden_states, context)
        if residual is not None:
            x = x + residual
        self._save_hidden_states(len(self.layers), x, attention, cache, aux_hidden_states)
        return x

    def final_norm(self, hidden_states: Tensor) -> Tensor:
        return self.kernels.add_rms_norm(hidden_states, None, self._final_norm, self.config.eps)[0]

    @staticmethod
    def _save_hidden_states(
        layer: int,
        residual: Tensor,
        attention: AttentionMetadata,
        cache: KvCache,
        aux_hidden_states: dict[int, Tensor] | None,
    ) -> None:
        if aux_hidden_states and layer in aux_hidden_states:
            aux_hidden_states[layer] = residual
        if cache.talker_hidden is not None and layer == cache.talker_layer:
            cache.talker_hidden[attention.slot_mapping] = residual
