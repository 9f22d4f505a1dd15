"""Runs a model's steps: it owns the KV cache, the slots and the CUDA graphs. Other ranks mirror rank 0's calls."""

from collections.abc import Callable
from collections.abc import Sequence as Items
from dataclasses import replace
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from omnistage.stages.errors import BrokenRunnerError
from omnistage.stages.host.runner import StageContext
from omnistage.stages.kernels.attention import BLOCK_SIZE
from omnistage.stages.kernels.language import blocks
from omnistage.stages.kernels.logits_processing import SampleRows, bitmask_bytes
from omnistage.stages.kernels.slots import ModelInputs, ScheduledTokens
from omnistage.stages.llm.cache.block_pool import BlockPool
from omnistage.stages.llm.cache.sizing import spare_bytes
from omnistage.stages.llm.engine.input_batch import GraphShape, InputBatch
from omnistage.stages.llm.engine.scheduler import Prefill, Scheduler, SchedulerOutput
from omnistage.stages.llm.engine.sequence import Sequence
from omnistage.stages.llm.engine.slot_table import SlotTable, SlotWrites
from omnistage.stages.llm.engine.state_scheduler import StateScheduler
from omnistage.stages.llm.engine.step_graphs import MAX_GRAPH_TOKENS, SamplerOutput, StepGraphs
from omnistage.stages.llm.engine.window_scheduler import SlidingWindowScheduler
from omnistage.stages.llm.model import Model
from omnistage.stages.llm.sampling.bitmask import Constraint, fill_bitmask
from omnistage.stages.llm.speculation.config import MAX_PREDICTION_DRAFTS
from omnistage.stages.llm.speculation.proposer import DraftProposer
from omnistage.stages.llm.speculation.state_rollback import StateRollback
from omnistage.stages.llm.transfers import upload
from omnistage.stages.weights.peft import Adapter, LoraPair

_LONG_PREFIX = 4096
_SCORED_ROWS = 256  # the default max_logits_len
_NEXT_TOKENS = 1 + MAX_PREDICTION_DRAFTS  # of a text's slot


class StepBuffers:
    """What a runner holds beside the weights and the KV cache. Most of it grows with the batch and the vocabulary."""

    def __init__(self, model: Model, context: StageContext, num_next_tokens: int = _NEXT_TOKENS) -> None:
        vocab_size = model.config.vocab_size
        longest = model.settings.max_model_len or context.max_seq or model.config.max_positions
        max_blocks = 1 + blocks(max(min(longest, model.config.max_positions), model.max_step_tokens), BLOCK_SIZE)
        num_next_tokens = max(num_next_tokens, 1 + model.max_drafts)
        has_window = model.decoder.sliding_window is not None
        self.slots = SlotTable(context.max_batch, vocab_size, max_blocks, num_next_tokens, model.device, has_window)
        self.logits = torch.empty(model.max_samples, vocab_size, dtype=model.dtype, device=model.device)
        self.bitmask = self.logits.new_empty(model.max_samples, bitmask_bytes(vocab_size), dtype=torch.uint8)
        self.nbytes = self.slots.nbytes + self.logits.nbytes + self.bitmask.nbytes


class ModelRunner:
    """After a step, `hidden`, `logits` and `sample_logits` read its results, until the next."""

    def __init__(self, model: Model, context: StageContext, num_next_tokens: int = _NEXT_TOKENS) -> None:
        """A decode reads `num_next_tokens` from its slot. There is always room for the model's own draft tokens."""
        self.model = model
        self.device = model.device
        self._max_batch = context.max_batch
        self._buffers = StepBuffers(model, context, num_next_tokens)
        self.slots = self._buffers.slots
        self.graphs: StepGraphs | None = None
        self.sample_logits = torch.empty(0)  # [sample rows, vocabulary]
        self._hidden_states = torch.empty(0)  # [tokens, hidden], before the final norm
        self._forwarded: tuple[InputBatch, Tensor | None] | None = None  # with its data, if it ran eagerly

        self.cache = model.decoder.new_cache(BLOCK_SIZE, num_state_slots=1)  # for the profiling run
        spare = spare_bytes(context, model.settings.gpu_memory_utilization, self.rehearse)
        size = model.size_cache(context, spare, model.tp_group.all_reduce_min)
        self.max_length = size.max_length
        self.pool = BlockPool(size.blocks)
        self._state_pool = BlockPool(size.state_slots) if size.state_slots else None
        self._window_pool = BlockPool(size.window_blocks) if size.window_blocks else None
        self.cache = size.allocate(model.decoder, model.talker_layer)
        if model.max_drafts and size.state_slots:
            self.cache = replace(self.cache, state_rollback=StateRollback(model.max_drafts, self.device))
        # A recurrent state can take back only as many draft tokens as its rollback was built for.
        self.max_drafts = model.max_drafts if size.state_slots else max(model.max_drafts, num_next_tokens - 1)
        draft_head = model.decoder.draft_head
        self._proposer = DraftProposer(draft_head, model.kernels, self.slots, self.cache) if draft_head else None

        if self.device.type == "cuda" and model.takes_triton:
            graphed = model.settings.cuda_graphs and model.tp_group.backend != "gloo"  # gloo cannot be captured
            self._warm_up(MAX_GRAPH_TOKENS if graphed else 256)
            if graphed:
                self.capture()

    def new_scheduler(self) -> Scheduler[Any]:
        model = self.model
        limits = (self._max_batch, model.max_step_tokens, model.config.rope.long_after, model.busy_step_tokens)
        if self._state_pool:
            return StateScheduler(self._state_pool, self.pool, *limits)
        if self._window_pool and model.decoder.sliding_window:
            return SlidingWindowScheduler(model.decoder.sliding_window.size, self._window_pool, self.pool, *limits)
        return Scheduler(self.pool, *limits)

    def capture(self) -> None:
        model = self.model
        self.graphs = StepGraphs(
            self._run_forward,
            self._run_sampler,
            self._buffers.logits.new_empty(1 + model.deepstack_layers, model.config.hidden_size),
            self._buffers.logits,
            model.max_step_tokens,
            model.decoder.needs_metadata,
        )
        if self._proposer:
            self._proposer.capture()
        if self.cache.state_rollback:
            self.cache.state_rollback.capture()

    def rehearse(self) -> None:
        """A full step over the scratch block, and a full batch's sampling. Every rank must call it."""
        self._scratch_step(self.model.max_step_tokens, self.model.max_samples)
        self._logits([0] * _SCORED_ROWS)

    def write_slots(self, writes: SlotWrites) -> None:
        if writes.indexes:
            self._on_all_ranks(self._write_slots, writes.packed())

    def decode(self, step: SchedulerOutput[Any]) -> Tensor:
        """A whole step of decodes with no grammar. Returns the sampled tokens, [sample rows, codes]."""
        shape = self.graphs.decode_shape(step) if self.graphs else None
        return self._on_all_ranks(self._decode, self._pack(step, shape))

    def forward(self, step: SchedulerOutput[Any]) -> None:
        """Any other step's forward pass. `sample` must follow."""
        indexes = list[np.ndarray]()
        embeds = list[Tensor]()
        first = len(step.decode_rows)
        for sequence, start, stop in step.prefills:
            for own_indexes, own_embeds in sequence.embeds_in(start, stop):
                indexes.append(first + own_indexes)
                embeds.append(upload(own_embeds, self.device, self.model.dtype))
            first += stop - start
        depth = max((each.shape[1] for each in embeds), default=0)
        shape = self.graphs.forward_shape(step, depth) if self.graphs else None
        batch = self._pack(step, shape, indexes)
        if shape and batch.num_tiles > shape.num_tiles:
            batch = self._pack(step, None, indexes)
        self._on_all_ranks(self._forward, batch, sum(map(len, indexes)), embeds=embeds)

    def sample(self, constraints: Items[Constraint | None]) -> Tensor:
        """`constraints` are those of the step's `constrained_rows`."""
        if constraints:
            width = self._buffers.bitmask.shape[1]
            bitmask = upload(fill_bitmask(constraints, width, self.device.type == "cuda"), self.device, torch.uint8)
            self._buffers.bitmask[: len(constraints)] = bitmask[:, :width]
        return self._on_all_ranks(self._sample)

    def propose(self, slots: list[int], num_drafts: list[int]) -> None:
        """Has the draft head write that many draft tokens into each of these slots."""
        self._on_all_ranks(self._propose, slots, num_drafts)

    def advance_states(self, spans: list[list[int]], token_ids: Tensor) -> None:
        """Takes recurrent states past the accepted draft tokens. A span is a first row, a count and a state slot."""
        if self.cache.state_rollback:
            self._on_all_ranks(self._advance_states, spans, len(token_ids), token_ids=token_ids)

    def hidden(self, rows: Items[int]) -> Tensor:
        """The final norm runs on the rows that are asked for, and no others."""
        if rows[-1] - rows[0] + 1 == len(rows) and list(rows) == sorted(rows):
            return self.model.decoder.final_norm(self._hidden_states[rows[0] : rows[-1] + 1])
        return self.model.decoder.final_norm(self._hidden_states[upload(rows, self.device)])

    def logits(self, rows: Items[int]) -> Tensor:
        return self._on_all_ranks(self._logits, list(rows))

    def talker_hidden(self, slot_mapping: np.ndarray) -> Tensor:
        assert self.cache.talker_hidden is not None
        rows = self.cache.talker_hidden[upload(slot_mapping, self.device)]
        return self.model.decoder.final_norm(rows) if self.cache.talker_layer == self.model.config.num_layers else rows

    def load_adapter(self, lora_slot: int, adapter: Adapter) -> None:
        """The other ranks are sent the adapter, since its files may have changed by now."""
        halves = {f"{name}/{index}": half for name, pair in adapter.items() for index, half in enumerate(pair)}
        saved = safetensors.torch.save(halves) if self.model.tp_group.world_size > 1 else b""
        self._on_all_ranks(self._load_adapter, lora_slot, list(adapter), saved, adapter=adapter)

    @torch.inference_mode()
    def follow(self) -> None:
        while True:
            name, arguments = self.model.tp_group.receive_object()
            getattr(self, name)(*arguments)

    def _on_all_ranks[T](self, method: Callable[..., T], *arguments: Any, **only_here: Any) -> T:
        """The arguments travel as msgpack, in which a tuple becomes a list."""
        if self.model.tp_group.world_size == 1:
            return method(*arguments, **only_here)
        try:
            self.model.tp_group.broadcast_object([method.__name__, arguments])
            return method(*arguments, **only_here)
        except Exception as error:
            raise BrokenRunnerError(f"the ranks are out of step: {error}") from error

    def _pack(self, step: SchedulerOutput[Any], shape: GraphShape | None, given: Items[np.ndarray] = ()) -> InputBatch:
        return InputBatch.pack(step, self.model.max_samples, shape, self.model.decoder.needs_metadata, given)

    # Every rank runs the rest.

    def _write_slots(self, packed: bytes) -> None:
        self.slots.apply(packed)

    def _decode(self, fields: Items[Any]) -> Tensor:
        batch = InputBatch._make(fields)
        if not (self.graphs and batch.graphed):
            self._forward(batch, 0)
            return self._sample()
        self._hidden_states, output = self.graphs.decode(batch)
        self.sample_logits = output.logits
        return output.token_ids[: batch.num_samples]

    def _forward(self, fields: Items[Any], num_embeds: int, embeds: Items[Tensor] = ()) -> None:
        batch = InputBatch._make(fields)
        graphs = self.graphs if batch.graphed else None
        table = self._embed_table(num_embeds, embeds, graphs.embeds if graphs else None) if num_embeds else None
        if graphs:
            self._forwarded = (batch, None)
            self._hidden_states = graphs.forward(batch)
        else:
            data = batch.upload(self.device)
            self._forwarded = (batch, data)
            self._hidden_states = self._run_forward(batch, data, table)

    def _sample(self) -> Tensor:
        assert self._forwarded is not None
        batch, data = self._forwarded
        if not batch.num_samples:
            return torch.empty(0, 1, dtype=torch.int32)
        if data is None:
            assert self.graphs is not None
            output = self.graphs.sample(batch)
        else:
            rows = batch.sample_rows(data, batch.num_samples)
            output = self._run_sampler(rows, self._hidden_states.index_select(0, rows.logits_indices))
        self.sample_logits = output.logits
        return output.token_ids[: batch.num_samples]

    def _logits(self, rows: Items[int]) -> Tensor:
        return self.model.compute_logits(self.hidden(rows))

    def _propose(self, slots: list[int], num_drafts: list[int]) -> None:
        assert self._proposer is not None
        self._proposer.propose(slots, num_drafts)

    def _advance_states(self, spans: list[list[int]], num_rows: int, token_ids: Tensor | None = None) -> None:
        assert self.cache.state_rollback is not None
        if token_ids is None:
            token_ids = torch.empty(num_rows, 1, dtype=torch.int32, device=self.device)
        self.cache.state_rollback.advance(spans, self.model.tp_group.broadcast(token_ids)[:, 0])

    def _load_adapter(self, lora_slot: int, names: list[str], saved: bytes, adapter: Adapter | None = None) -> None:
        assert self.model.decoder.adapters is not None
        if adapter is None:
            halves = safetensors.torch.load(saved)
            adapter = {name: LoraPair(halves[f"{name}/0"], halves[f"{name}/1"]) for name in names}
        self.model.decoder.adapters.fill(lora_slot, adapter)

    def _embed_table(self, count: int, embeds: Items[Tensor], table: Tensor | None) -> Tensor:
        """[1 + count, 1 + deepstack layers, hidden]. Only rank 0 adds the deepstack, which the ranks' sum spreads."""
        if table is None:
            depth = max((each.shape[1] for each in embeds), default=1)
            table = self._buffers.logits.new_zeros(1 + count, depth, self.model.config.hidden_size)
        given = table[1 : 1 + count]
        for own, place in zip(embeds, given.split([len(each) for each in embeds] or count)):
            place[:, : own.shape[1]] = own
            if own.shape[1] < place.shape[1]:
                place[:, own.shape[1] :] = 0
        if self.model.tp_group.world_size > 1:
            given[:, 0] = self.model.tp_group.broadcast(given[:, 0].clone(memory_format=torch.contiguous_format))
        return table

    def _run_forward(self, batch: InputBatch, data: Tensor, embed_table: Tensor | None) -> Tensor:
        model = self.model
        tokens = batch.tokens(data)
        inputs = model.kernels.prepare_inputs(self.slots.tensors, tokens)
        x = self._embed_inputs(tokens, inputs)
        deepstack = None
        if embed_table is not None:
            embed_rows = batch.embed_rows(data)
            given = embed_table[embed_rows]
            x = torch.where(embed_rows[:, None] > 0, given[:, 0], x)
            deepstack = given[:, 1:] if given.shape[1] > 1 else None
        attention = batch.attention(data, inputs, self.slots.flat_block_table, model.decoder.num_kv_heads)
        attention.window_tables = self.slots.flat_window_table
        metadata = batch.metadata(data, inputs)
        return model.forward(x, inputs, attention, self.cache, deepstack, metadata, batch.output_rows(data))

    def _run_sampler(self, rows: SampleRows, hidden_states: Tensor) -> SamplerOutput:
        """Rank 0 samples, since it alone has the grammars and the counts. All ranks then advance their slots."""
        model = self.model
        normed = model.decoder.final_norm(hidden_states)
        logits = model.compute_logits(normed)
        if model.tp_group.rank == 0:
            counters = self.slots.tensors.num_computed.index_select(0, rows.slots) + rows.offsets
            sampled = self._sample_tokens(rows, counters, logits, normed)
        else:
            sampled = rows.slots.new_empty(len(logits), 1)
        sampled = model.tp_group.broadcast(sampled)
        return SamplerOutput(model.kernels.advance_slots(self.slots.tensors, rows.slots, rows.offsets, sampled), logits)

    def _embed_inputs(self, tokens: ScheduledTokens, inputs: ModelInputs) -> Tensor:
        return self.model.embed(inputs.token_ids)

    def _sample_tokens(self, rows: SampleRows, counters: Tensor, logits: Tensor, normed: Tensor) -> Tensor:
        """[rows, codes]."""
        kernels = self.model.kernels
        processed = kernels.process_logits(logits, self.slots.tensors, rows, self._buffers.bitmask)
        return kernels.sample(processed, self.slots.tensors.params, rows.slots, counters)[:, None]

    def _warm_up(self, least_tokens: int) -> None:
        """Runs eager steps over the scratch block, so that no request waits for a kernel to compile or load."""
        # Largest first: in rising order each would take new blocks, and pass the stage's share by gigabytes.
        for num_tokens in (*reversed(range(least_tokens, self.model.max_step_tokens + 1, 128)), BLOCK_SIZE):
            self._scratch_step(num_tokens, 1)
        if self.max_length >= _LONG_PREFIX + self.model.max_step_tokens:  # its attention has kernels of its own
            self._scratch_step(self.model.max_step_tokens, 1, _LONG_PREFIX)

    def _scratch_step(self, num_tokens: int, num_samples: int, start: int = 0) -> None:
        padding = Sequence(np.zeros((3, num_tokens)))
        prefills = [Prefill(padding, 0, 1), Prefill(padding, start, start + num_tokens)]
        batch = self._pack(SchedulerOutput([], prefills), None)
        self._forward(batch._replace(has_variants=batch.has_metadata, num_samples=num_samples), 0)
        self._sample()
