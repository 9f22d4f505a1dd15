"""A decoder with its embedding, head, KV cache and CUDA graphs. Other ranks mirror rank 0's calls."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import BaseModel, PositiveFloat, PositiveInt
from torch import Tensor

from omnistage.stages.checkpoint import Weights
from omnistage.stages.errors import BrokenRunnerError, ConfigError
from omnistage.stages.kernels import TRITON, Kernels, kernels_for
from omnistage.stages.kernels.attention import PAGE
from omnistage.stages.kernels.linear import Linear
from omnistage.stages.llm.batch import Batch, upload
from omnistage.stages.llm.blocks import BlockPool
from omnistage.stages.llm.decoder import Decoder
from omnistage.stages.llm.graphs import Graphs, graph_sizes
from omnistage.stages.llm.ranks import Ranks
from omnistage.stages.llm.scheduler import Sequence as KvSequence
from omnistage.stages.llm.scheduler import Span
from omnistage.stages.llm.spec import DecoderSpec
from omnistage.stages.runner import StageContext

_GB = 2**30
_GRAPH_TOKENS = 256
# In a graph each prompt token reads its keys alone. Past this many reads the tiled kernel wins.
_GRAPH_PROMPT_KEYS = 100_000


class EngineSettings(BaseModel):
    kv_cache_gb: PositiveFloat | None = None
    max_model_len: PositiveInt | None = None
    max_step_tokens: PositiveInt | None = None
    cuda_graphs: bool = True


@dataclass(frozen=True)
class Layout:
    """A decoder, and where a checkpoint keeps its tensors."""

    spec: DecoderSpec
    body: Weights
    head: tuple[Weights, str] | None  # None ties it to the embedding
    embedding: str = "embed_tokens.weight"
    embedding_width: int | None = None
    tap_layer: int | None = None  # what a talker reads; the layer count means after the final norm


class Model:
    def __init__(
        self, layout: Layout, context: StageContext, kernels: Kernels | None = None, ranks: Ranks | None = None
    ) -> None:
        self.spec = spec = layout.spec
        self.device, self.dtype = layout.body.device, layout.body.dtype
        self.kernels = kernels or kernels_for(self.device)
        self.ranks = ranks or Ranks(context.rank, context.ranks, context.rendezvous, context.device)
        self.decoder = Decoder(spec, layout.body, self.kernels, self.ranks)
        self._own_tokens = own = self.ranks.share(spec.vocabulary)
        width = layout.embedding_width or spec.hidden
        head = self._embedding = layout.body.read(layout.embedding, (spec.vocabulary, width), own)
        if layout.head:
            head = layout.head[0].read(layout.head[1], (spec.vocabulary, spec.hidden), own)
        self._head = Linear(head)
        del head  # the cache is sized by what is free

        settings = EngineSettings.model_validate(context.config)
        on_gpu = self.device.type == "cuda"
        tap_layer = layout.tap_layer if "accept_hidden" in context.ports else None
        # Speech needs a token and a frame every 80 ms, so prompts must not make a step long.
        speaks = tap_layer is not None or "codes" in context.ports
        self.max_step_tokens = settings.max_step_tokens or ((1024 if speaks else 4096) if on_gpu else 256)
        blocks, self.max_length = self._size_cache(context, settings, tap_layer is not None)
        self.pool = BlockPool(blocks)
        self.cache = self.decoder.new_cache(blocks * PAGE, tap_layer)
        self._stream = torch.empty(0)  # the last step's residual stream
        self.graphs: Graphs[Tensor] | None = None
        if on_gpu and self.kernels is TRITON:
            self._compile_prefill()
            if settings.cuda_graphs and self.ranks.backend != "gloo":  # gloo cannot be captured
                self._capture(context.max_batch)

    def embed(self, ids: Tensor) -> Tensor:
        with self._mirrored("embed", len(ids)):
            return self._embed(ids)

    def forward(self, spans: Sequence[Span[Any]], x: Tensor, deepstack: tuple[Tensor, Tensor] | None = None) -> None:
        """Computes the spans from their input embeddings. `hidden` and `logits` then read the result."""
        prompt_keys = sum((stop - start) * stop for _, start, stop in spans if stop - start > 1)
        graphed = self.graphs and not deepstack and prompt_keys <= _GRAPH_PROMPT_KEYS
        batch = Batch.pack(spans, self.graphs.size_for(len(x)) if self.graphs and graphed else None)
        with self._mirrored("forward", tuple(batch)):
            self._forward(batch, x, deepstack)

    def hidden(self, rows: Sequence[int]) -> Tensor:
        """The final norm runs on the rows that are asked for, and no others."""
        if rows[-1] - rows[0] + 1 == len(rows):
            return self.decoder.final_norm(self._stream[rows[0] : rows[-1] + 1])
        return self.decoder.final_norm(self._stream[upload(rows, self.device)])

    def logits(self, rows: Sequence[int]) -> Tensor:
        with self._mirrored("logits", list(rows)):
            return self._logits(rows)

    def tapped(self, slots: np.ndarray) -> Tensor:
        assert self.cache.taps is not None
        rows = self.cache.taps[upload(slots, self.device)]
        return self.decoder.final_norm(rows) if self.cache.tap_layer == self.spec.layers else rows

    def follow(self) -> None:
        while True:
            match self.ranks.listen():
                case ["embed", count]:
                    self._embed(torch.empty(count, dtype=torch.int64, device=self.device))
                case ["forward", fields]:
                    batch = Batch(*fields)
                    self._forward(batch, self._embedding.new_empty(sum(batch.runs), self.spec.hidden), None)
                case ["logits", rows]:
                    self._logits(rows)

    @contextlib.contextmanager
    def _mirrored(self, *plan: Any) -> Iterator[None]:
        if self.ranks.size == 1:
            yield
            return
        try:
            self.ranks.announce(plan)
            yield
        except Exception as error:
            raise BrokenRunnerError(f"the ranks are out of step: {error}") from error

    def _embed(self, ids: Tensor) -> Tensor:
        if self.ranks.size == 1:
            return F.embedding(ids, self._embedding)
        local = self.ranks.spread(ids.contiguous()) - self._own_tokens.start
        inside = local.clamp(0, len(self._embedding) - 1)
        return self.ranks.sum(F.embedding(inside, self._embedding) * (local == inside)[:, None])

    def _logits(self, rows: Sequence[int]) -> Tensor:
        return self.ranks.join(self._head(self.hidden(rows)), self.spec.vocabulary)

    def _forward(self, batch: Batch, x: Tensor, deepstack: tuple[Tensor, Tensor] | None) -> None:
        x, data = self.ranks.spread(x), batch.upload(self.device)
        if self.graphs and batch.graphed:
            self._graph_data[: len(data)] = data
            self._graph_inputs[: len(x)] = x
            self._stream = self.graphs.replay(batch.rows)
        else:
            self._stream = self._run(batch, data, x, deepstack)

    def _run(self, batch: Batch, data: Tensor, x: Tensor, deepstack: tuple[Tensor, Tensor] | None = None) -> Tensor:
        positions, pages = batch.unpack(data, self.decoder.kv_heads)
        return self.decoder.forward(x, self.decoder.rotation(positions), pages, self.cache, deepstack)

    def _compile_prefill(self) -> None:
        """Runs the tiled kernels once over the scratch block, so that no request waits for one to compile or load."""
        for tokens in (PAGE, *range(_GRAPH_TOKENS, self.max_step_tokens + 1, 128)):
            sequence = KvSequence(np.zeros((3, tokens)))
            sequence.blocks = [0] * -(-tokens // PAGE)
            batch = Batch.pack([Span(sequence, 0, 1), Span(sequence, 0, tokens)])
            self._run(batch, batch.upload(self.device), self._embedding.new_zeros(tokens + 1, self.spec.hidden))

    def _capture(self, max_batch: int) -> None:
        largest = max(max_batch, _GRAPH_TOKENS)
        longest = Batch.longest(largest, max_batch * -(-self.max_length // PAGE))
        self._graph_data = torch.zeros(longest, dtype=torch.int32, device=self.device)
        self._graph_inputs = self._embedding.new_zeros(largest, self.spec.hidden)

        def run(rows: int) -> Tensor:
            padding = Batch.pack([], rows)
            if not torch.cuda.is_current_stream_capturing():
                data = padding.upload(self.device)
                self._graph_data[: len(data)] = data
            return self._run(padding, self._graph_data, self._graph_inputs[:rows])

        self.graphs = Graphs(run, graph_sizes(largest))

    def _size_cache(self, context: StageContext, settings: EngineSettings, tapped: bool) -> tuple[int, int]:
        """The cache's blocks, and the longest sequence."""
        asked = settings.max_model_len or context.max_seq
        if asked > self.spec.max_positions:
            raise ConfigError(f"max_model_len is {asked}, but the model has {self.spec.max_positions} positions")
        length = asked or self.spec.max_positions
        block_bytes = self.decoder.bytes_per_slot(tapped) * PAGE
        if settings.kv_cache_gb:
            blocks = int(settings.kv_cache_gb * _GB) // block_bytes
        else:
            blocks = min(self._spare_bytes(context) // block_bytes, 2 * context.max_batch * -(-length // PAGE) + 1)
        blocks = self.ranks.least(blocks)
        room = max(0, blocks - 1) * PAGE
        if room < (asked or PAGE):
            raise ConfigError(
                f"the KV cache has room for {room} tokens, and needs {asked or PAGE}: "
                "raise the stage's gpu share or kv_cache_gb, or lower max_model_len"
            )
        return blocks, min(length, room)

    def _spare_bytes(self, context: StageContext) -> int:
        if self.device.type == "cpu":
            return _GB
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        unused = min(free, total * context.gpu_share - torch.cuda.memory_reserved())
        return int(unused - max(0.1 * unused, min(3 * _GB, 0.5 * unused)))  # the rest is for activations
