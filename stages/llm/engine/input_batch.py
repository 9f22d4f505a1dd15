"""What the host says of a step, as one int32 array: one copy takes it to the device, and one message to the ranks.

A decode is only a slot's number there, so a run of steps over the same decodes needs no copy at all.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from omnistage.stages.kernels.attention import MAX_SPLITS, TILE, AttentionMetadata
from omnistage.stages.kernels.cached_prefix import slabs_of
from omnistage.stages.kernels.logits_processing import NO_BITMASK, SampleRows
from omnistage.stages.kernels.recurrent import RecurrentMetadata
from omnistage.stages.kernels.slots import ModelInputs, ScheduledTokens, aligned
from omnistage.stages.llm.engine.scheduler import SchedulerOutput
from omnistage.stages.llm.layers.forward_context import TokenMetadata

_PROGRAMS_TO_FILL_A_GPU = 512
# The rows of the array's part for tokens. Those from `_MEDIA` on are there only if the decoder `needs_metadata`.
_SLOTS = 0
_INDEXES = 1
_TOKEN_IDS = 2
_EMBED_ROWS = 3
_POSITIONS = slice(4, 7)
_MEDIA = slice(7, 10)  # a sequence's own metadata
_LONG = 10
_ADAPTERS = 11
_RECURRENT = slice(12, 16)


class GraphShape(NamedTuple):
    """A CUDA graph's fixed shape. Tokens that are in no tile and past the decodes come out as garbage."""

    num_tokens: int
    num_decodes: int  # with no tiles, the decode kernel serves a short prefill's tokens too
    num_tiles: int = 0


class InputBatch(NamedTuple):
    data: bytes  # the sample rows, the tokens, and the tiles
    query_lens: list[int]
    prefill_starts: list[int]  # the tokens that each prefill's sequence has in the KV cache already
    max_samples: int  # the width of the first part
    num_samples: int
    num_tokens: int  # with a CUDA graph's padding
    num_decodes: int
    num_tiles: int
    graphed: bool
    has_metadata: bool
    has_variants: bool  # see `TokenMetadata`
    reads_all_rows: bool  # of the last layer's output, and not only the sample rows

    @classmethod
    def pack(
        cls,
        step: SchedulerOutput[Any],
        max_samples: int,
        shape: GraphShape | None = None,
        has_metadata: bool = False,
        embed_indexes: Sequence[np.ndarray] = (),
    ) -> "InputBatch":
        """`embed_indexes` are the tokens whose embeddings are given. Tiles that the shape has no room for are kept."""
        if step.num_drafts:
            query_lens = [1 + step.num_drafts.get(sequence, 0) for sequence in step.decodes]
        else:
            query_lens = [1] * len(step.decodes)
        query_lens += [stop - start for _, start, stop in step.prefills]
        num_tokens = shape.num_tokens if shape else step.num_tokens
        samples = _sample_rows(step, aligned(max_samples))
        tokens = np.zeros((_RECURRENT.stop if has_metadata else _POSITIONS.stop, aligned(num_tokens)), np.int32)
        _describe_tokens(tokens, step, samples[0])
        if embed_indexes:
            given = np.concatenate(embed_indexes)
            tokens[_EMBED_ROWS, given] = np.arange(1, 1 + len(given))
        has_variants = False
        if has_metadata:
            _describe_sequences(tokens, step, query_lens)
            has_variants = bool(shape or tokens[_MEDIA.start].any() or tokens[_ADAPTERS].any())
        num_decodes, tiles = _tiles(step, query_lens, shape)
        return cls(
            data=samples.tobytes() + tokens.tobytes() + np.array(tiles, np.int32).tobytes(),
            query_lens=query_lens,
            prefill_starts=[prefill.start for prefill in step.prefills],
            max_samples=aligned(max_samples),
            num_samples=len(step.sample_rows),
            num_tokens=num_tokens,
            num_decodes=num_decodes,
            num_tiles=len(tiles),
            graphed=shape is not None,
            has_metadata=has_metadata,
            has_variants=has_variants,
            reads_all_rows=not step.prefills or any(own.reads_hidden_states(stop) for own, _, stop in step.prefills),
        )

    def on_host(self, device: torch.device) -> Tensor:
        data = torch.frombuffer(bytearray(self.data), dtype=torch.int32)
        return data.pin_memory() if device.type == "cuda" else data

    def upload(self, device: torch.device) -> Tensor:
        return self.on_host(device).to(device, non_blocking=True)

    # The rest give views of `data`, which is the array on the device.

    def sample_rows(self, data: Tensor, count: int) -> SampleRows:
        return SampleRows(*data[: self._tokens_start].view(-1, self.max_samples)[:, :count])

    def tokens(self, data: Tensor) -> ScheduledTokens:
        table = self._token_table(data)
        return ScheduledTokens(table[_SLOTS], table[_INDEXES], table[_TOKEN_IDS], table[_POSITIONS].view(torch.float32))

    def output_rows(self, data: Tensor) -> Tensor | None:
        """None stands for all, which a CUDA graph always gives, since it serves every request."""
        if self.reads_all_rows or self.graphed:
            return None
        return self.sample_rows(data, max(1, self.num_samples)).logits_indices

    def embed_rows(self, data: Tensor) -> Tensor:
        """[tokens]: 0, or which of the given embeddings it takes, counted from 1."""
        return self._token_table(data)[_EMBED_ROWS]

    def attention(
        self, data: Tensor, inputs: ModelInputs, block_tables: Tensor, num_kv_heads: int
    ) -> AttentionMetadata:
        tiles = data[self._tiles_start : self._tiles_start + 2 * self.num_tiles]
        attention = attention_metadata(inputs, block_tables, self.query_lens, self.num_decodes, tiles, num_kv_heads)
        if not self.graphed:
            first = self.num_tokens
            for count, start in zip(reversed(self.query_lens), reversed(self.prefill_starts)):
                first -= count
                attention.slabs = [*attention.slabs, *slabs_of(first, count, start)]
        return attention

    def metadata(self, data: Tensor, inputs: ModelInputs) -> TokenMetadata | None:
        if not self.has_metadata:
            return None
        table = self._token_table(data)
        variants, behind, ahead = table[_MEDIA]
        num_sequences = self.num_decodes + self.num_tiles if self.graphed else len(self.query_lens)
        recurrent = RecurrentMetadata(*table[_RECURRENT, :num_sequences])
        return TokenMetadata(
            variants, behind, ahead, table[_LONG], inputs.token_ids, table[_ADAPTERS], recurrent, self.has_variants
        )

    @property
    def _tokens_start(self) -> int:
        return len(SampleRows._fields) * self.max_samples

    @property
    def _tiles_start(self) -> int:
        return self._tokens_start + (_RECURRENT.stop if self.has_metadata else _POSITIONS.stop) * aligned(
            self.num_tokens
        )

    def _token_table(self, data: Tensor) -> Tensor:
        return data[self._tokens_start : self._tiles_start].view(-1, aligned(self.num_tokens))[:, : self.num_tokens]


def attention_metadata(
    inputs: ModelInputs, block_tables: Tensor, query_lens: list[int], num_decodes: int, tiles: Tensor, num_kv_heads: int
) -> AttentionMetadata:
    return AttentionMetadata(
        slot_mapping=inputs.slot_mapping,
        seq_lens=inputs.seq_lens,
        table_starts=inputs.table_starts,
        block_tables=block_tables,
        query_lens=query_lens,
        num_decodes=num_decodes,
        tiles=tiles,
        splits=min(MAX_SPLITS, max(1, _PROGRAMS_TO_FILL_A_GPU // max(1, num_decodes * num_kv_heads))),
    )


def _sample_rows(step: SchedulerOutput[Any], width: int) -> np.ndarray:
    table = np.zeros((len(SampleRows._fields), width), np.int32)
    slots, offsets, bitmask_rows, logits_indices = table
    slots[: len(step.sample_rows)] = [sequence.slot for sequence in step.sample_rows]
    row = len(step.decode_rows)
    if step.num_drafts:
        offsets[:row] = step.decode_offsets
    bitmask_rows[:] = NO_BITMASK
    if step.constrained_rows:
        bitmask_rows[step.constrained_rows] = np.arange(len(step.constrained_rows))
    logits_indices[:row] = np.arange(row)
    num_tokens = row
    for prefill in step.prefills:
        num_tokens += prefill.stop - prefill.start
        if prefill.samples:
            logits_indices[row] = num_tokens - 1
            row += 1
    return table


def _describe_tokens(table: np.ndarray, step: SchedulerOutput[Any], sample_slots: np.ndarray) -> None:
    """Padding stays 0: the first token of slot 0, which attends to one place in the scratch block."""
    first = len(step.decode_rows)
    table[_SLOTS, :first] = sample_slots[:first]
    table[_INDEXES, :first] = np.invert(step.decode_offsets) if step.num_drafts else ~0
    positions = table[_POSITIONS].view(np.float32)
    for sequence, start, stop in step.prefills:
        own = slice(first, first + stop - start)
        indexes = np.arange(start, stop)
        table[_SLOTS, own] = sequence.slot
        table[_INDEXES, own] = indexes
        table[_TOKEN_IDS, own] = sequence.prefill_ids(start, stop)
        in_prompt = sequence.prompt_positions[:, start:stop]
        positions[:, own] = indexes + sequence.position_shift
        positions[:, first : first + in_prompt.shape[1]] = in_prompt
        first = own.stop


def _describe_sequences(table: np.ndarray, step: SchedulerOutput[Any], query_lens: list[int]) -> None:
    """Columns are assigned whole, since each numpy call costs as much as many tokens."""
    sequences = step.sequences
    if not sequences:
        return
    num_tokens = step.num_tokens
    table[_LONG, :num_tokens] = np.repeat([sequence.long for sequence in sequences], query_lens)
    table[_ADAPTERS, :num_tokens] = np.repeat([sequence.adapter_slot for sequence in sequences], query_lens)
    query_starts, counts, read_slots, write_slots = table[_RECURRENT, : len(sequences)]
    counts[:] = query_lens
    query_starts[:] = counts.cumsum() - counts
    if sequences[0].state_slots:
        read_slots[:] = [sequence.state_slots[0] for sequence in sequences]
        # The state after draft tokens goes to the scratch slot, since some may be rejected.
        write_slots[:] = [0 if sequence in step.num_drafts else sequence.state_slots[-1] for sequence in sequences]
    for index, (sequence, start, stop) in enumerate(step.prefills, len(step.decodes)):
        if not start:
            read_slots[index] = 0
        if sequence.metadata is not None:
            table[_MEDIA, query_starts[index] : query_starts[index] + stop - start] = sequence.metadata_in(start, stop)


def _tiles(
    step: SchedulerOutput[Any], query_lens: list[int], shape: GraphShape | None
) -> tuple[int, list[tuple[int, int]]]:
    """How many leading tokens the decode kernel serves, and the first token and the count of each tile of the rest."""
    if shape and not shape.num_tiles:
        return shape.num_decodes, []
    num_decodes = 0 if step.num_drafts else len(step.decodes)
    most_decodes = shape.num_decodes if shape else len(query_lens)
    first = num_decodes
    tiles = []
    for count in query_lens[first:]:
        if count == 1 and first == num_decodes < most_decodes:
            num_decodes += 1
        else:  # the tiles run last, so they may overwrite the decode kernel's rows
            tiles += [(first + at, min(TILE, count - at)) for at in reversed(range(0, count, TILE))]  # longest first
        first += count
    if not shape:
        return num_decodes, tiles
    return shape.num_decodes, tiles + [(0, 0)] * (shape.num_tiles - len(tiles))  # a tile of no tokens exits at once
