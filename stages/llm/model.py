"""One rank's weights: a decoder with its embedding, its LM head and perhaps a draft head."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from omnistage.stages.errors import ConfigError
from omnistage.stages.host.runner import StageContext
from omnistage.stages.kernels import DEFINITIONS, TRITON, Kernels, kernels_for
from omnistage.stages.kernels.attention import AttentionMetadata
from omnistage.stages.kernels.few_rows import linear_for_drafts
from omnistage.stages.kernels.slots import ModelInputs
from omnistage.stages.llm.cache.sizing import CacheSize, EngineSettings, size_cache
from omnistage.stages.llm.config import ModelConfig
from omnistage.stages.llm.layers.decoder import Decoder
from omnistage.stages.llm.layers.forward_context import Deepstack, KvCache, TokenMetadata
from omnistage.stages.llm.layers.lora import AdapterPool
from omnistage.stages.llm.layers.shard import Embedding, Shard
from omnistage.stages.llm.speculation.config import MAX_DRAFTING_REQUESTS, Speculation
from omnistage.stages.llm.speculation.draft_head import DraftHeadFactory, TargetModel
from omnistage.stages.llm.speculation.eagle import load_eagle_head
from omnistage.stages.llm.tensor_parallel import TensorParallelGroup
from omnistage.stages.weights.matrix import Matrix, MatrixSlice, PlainMatrix
from omnistage.stages.weights.quantised import QuantisedWeights, online_quantisation, read_matrix
from omnistage.stages.weights.reader import Weights

_BUSY_STEP_TOKENS = 768  # not for MoE or dequantising kernels, whose fixed cost needs longer steps
_BUSY_FP8_STEP_TOKENS = 512  # the library's FP8 tiles then fill a GPU in one wave


def _only_keep(*held: Any) -> Any:
    """Stands in for a linear layer on the meta device, where matrices are only measured."""
    return lambda x: held


_OUTLINE_KERNELS = replace(DEFINITIONS, pack=TRITON.pack, linear=_only_keep)


@dataclass(frozen=True)
class Layout:
    """A decoder, and where a checkpoint keeps its tensors."""

    config: ModelConfig
    body: Weights
    lm_head: tuple[Weights, str] | None  # None ties it to the embedding
    embedding: str = "embed_tokens.weight"
    embedding_width: int | None = None
    talker_layer: int | None = None  # a talker reads this layer's input; the layer count means the final norm's output
    talker_frame_s: float = 0  # the audio that a talker makes for each token
    deepstack_layers: int = 0  # that an image brings; a step with more replays no CUDA graph
    decoder: Callable[[ModelConfig, Shard], Decoder] = Decoder
    mtp: DraftHeadFactory | None = None  # the draft layer that the family's checkpoints may carry


class Model:
    def __init__(
        self,
        layout: Layout,
        context: StageContext,
        kernels: Kernels | None = None,
        speculation: Speculation | None = None,
    ) -> None:
        self.config = layout.config
        self.device = layout.body.device
        self.dtype = layout.body.dtype
        self.deepstack_layers = layout.deepstack_layers
        self.talker_layer = layout.talker_layer if "accept_hidden" in context.ports else None
        self.talker_frame_s = layout.talker_frame_s
        self.settings = EngineSettings.model_validate(context.config)
        self.tp_group = TensorParallelGroup(context.rank, context.ranks, context.rendezvous, context.device)
        self.kernels = kernels or (_OUTLINE_KERNELS if self.device.type == "meta" else kernels_for(self.device))
        self.takes_triton = self.kernels is TRITON
        if speculation and self.takes_triton:
            self.kernels = replace(TRITON, linear=linear_for_drafts)

        quantisation = online_quantisation(layout.body, self.settings.quantization)
        shard = Shard(layout.body, self.kernels, self.tp_group, cache_type=self.settings.cache_type(self.device))
        lora = context.lora
        adapters = AdapterPool([lora.max_rank] * lora.max_loras, self.device, self.dtype) if lora else None
        self.decoder = layout.decoder(self.config, replace(shard, quantisation=quantisation, adapters=adapters))
        width = layout.embedding_width or self.config.hidden_size
        self.embed = Embedding(layout.body, layout.embedding, width, self.config, self.tp_group)
        self._lm_head = self._read_lm_head(layout).product(self.kernels)
        if speculation and speculation.method != "ngram":
            self._add_draft_head(speculation, layout, shard)

        self.max_drafts = speculation.num_speculative_tokens if speculation else 0
        self.max_samples = context.max_batch + MAX_DRAFTING_REQUESTS * self.max_drafts  # rows of logits in a step
        # Speech needs a token and a frame every 80 ms, so prefills must not make a step long.
        speaks = self.talker_layer is not None or "codes" in context.ports
        gpu_step_tokens = 2048 if speaks else 4096
        self.max_step_tokens = self.settings.max_step_tokens or (256 if self.device.type == "cpu" else gpu_step_tokens)
        dequantises = self.kernels.pack and (quantisation == "int4" or isinstance(layout.body, QuantisedWeights))
        busy = _BUSY_FP8_STEP_TOKENS if quantisation == "fp8" else _BUSY_STEP_TOKENS
        self.busy_step_tokens = None if self.settings.max_step_tokens or self.config.is_moe or dequantises else busy

    def forward(
        self,
        x: Tensor,  # [tokens, hidden]
        inputs: ModelInputs,
        attention: AttentionMetadata,
        cache: KvCache,
        deepstack: Deepstack | None,
        metadata: TokenMetadata | None,
        output_rows: Tensor | None = None,
    ) -> Tensor:
        """The hidden states before the final norm, which runs only on those that are wanted.

        `output_rows` are the only ones that the caller will read, so the last MLP can skip the rest of a prefill.
        """
        draft_head = self.decoder.draft_head
        if draft_head or metadata or self.talker_layer == self.config.num_layers:  # these go by each token's row
            output_rows = None
        cos_sin = self.decoder.cos_sin(inputs.positions, metadata)
        aux_hidden_states = dict.fromkeys(draft_head.aux_layers if draft_head else (), x)
        hidden_states = self.decoder.forward(
            x, cos_sin, attention, cache, deepstack, metadata, aux_hidden_states, output_rows
        )
        if draft_head:
            read = [aux_hidden_states[layer] for layer in draft_head.aux_layers]
            draft_head.observe(x, inputs.token_ids, read, inputs.positions, attention, cache)
        return hidden_states

    def size_cache(self, context: StageContext, spare: int, min_over_ranks: Callable[[int], int] = int) -> CacheSize:
        return size_cache(
            self.decoder, context, self.settings, self.talker_layer, self.max_step_tokens, spare, min_over_ranks
        )

    def compute_logits(self, normed: Tensor) -> Tensor:
        """[rows, vocabulary], on every rank."""
        logits = self.tp_group.all_gather(self._lm_head(normed), self.config.vocab_size)
        cap = self.config.logit_softcap
        return (logits / cap).tanh_().mul_(cap) if cap else logits

    def _read_lm_head(self, layout: Layout) -> Matrix:
        if not layout.lm_head:
            return PlainMatrix(self.embed.table)
        weights, name = layout.lm_head
        shape = (self.config.vocab_size, self.config.hidden_size)
        return read_matrix(weights, MatrixSlice(name, shape, self.tp_group.partition(self.config.vocab_size)))

    def _add_draft_head(self, speculation: Speculation, layout: Layout, shard: Shard) -> None:
        lm_head = self._lm_head
        tp_group = self.tp_group
        config = self.config
        norm = self.decoder.final_norm
        target = TargetModel(
            config,
            shard,
            self.embed,
            norm,
            lambda hidden_states: tp_group.all_gather(lm_head(hidden_states), config.vocab_size),
        )
        if speculation.model:
            self.decoder.draft_head = load_eagle_head(speculation.model, target)
        elif layout.mtp:
            self.decoder.draft_head = layout.mtp(target)
        else:
            raise ConfigError("the method mtp needs a draft layer, as Qwen3.5 and GLM-OCR have: use ngram or eagle3")
