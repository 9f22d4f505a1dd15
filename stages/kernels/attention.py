"""Attention over a paged KV cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from omnistage.stages.kernels.cached_prefix import Slab, add_slab, takes_cudnn
from omnistage.stages.kernels.language import LOG2_E, await_inputs, blocks, early_start, jit, power_of_two, tl

BLOCK_SIZE = 16  # tokens in a KV block
TILE = 64  # tokens of a prompt that the prefill kernel takes together
MAX_SPLITS = 32
_MOST_PADDED_KEYS = 512  # past this, padding the other sequences costs more than a call of its own


class SequenceView(NamedTuple):
    """One sequence's part of a step, as the PyTorch definition reads it."""

    tokens: slice
    slots: Tensor  # [keys]: where the cache holds them
    mask: Tensor | None  # [tokens, keys]; None for a decode


class PaddedDecodes(NamedTuple):
    """The decodes with few keys as one padded batch, and the step's other sequences."""

    tokens: Tensor  # [decodes]
    slots: Tensor  # [decodes, keys]
    mask: Tensor  # [decodes, 1, 1, keys]
    others: list[SequenceView]


@dataclass
class AttentionMetadata:
    """Where each token of a step lives in the cache, and what it may see. Tensors are int32."""

    slot_mapping: Tensor  # [tokens]
    seq_lens: Tensor  # [tokens]: where the keys that it sees end
    table_starts: Tensor  # [tokens]: where its sequence's blocks begin in `block_tables`
    block_tables: Tensor  # flat
    query_lens: Sequence[int]  # the tokens of each sequence, in order
    num_decodes: int  # the leading tokens, which the decode kernel serves
    tiles: Tensor  # [2 * tiles]: the first token and the count of each tile that the prefill kernel serves
    splits: int = 1  # programs that share a decode's keys
    key_starts: Tensor | None = None  # [tokens]: where its keys begin. None means causal, from the first.
    window_tables: Tensor | None = None  # like `block_tables`, where sliding-window layers have their own blocks
    slabs: Sequence[Slab] = ()  # of long prefills, outside a CUDA graph

    def slot_at(self, indexes: Tensor) -> Tensor:
        """Where each token's sequence keeps the token of that index."""
        return self.block_tables[self.table_starts + indexes // BLOCK_SIZE] * BLOCK_SIZE + indexes % BLOCK_SIZE

    def in_window_pool(self) -> AttentionMetadata:
        """From causal attention: the same tokens, where the sliding-window layers keep them."""
        assert self.window_tables is not None
        moved = replace(self, block_tables=self.window_tables)
        return replace(moved, slot_mapping=moved.slot_at(self.seq_lens - 1))

    def ranged(self, window: Tensor | int, ahead: Tensor | int = 0) -> AttentionMetadata:
        """From causal attention: each token sees `window` keys that end with its own, and `ahead` more."""
        return replace(self, key_starts=(self.seq_lens - window).clamp_min(0), seq_lens=self.seq_lens + ahead)

    @cached_property
    def decode_seq_lens(self) -> Tensor:
        """In a CUDA graph the decode kernel's tokens overlap the prefill tiles.

        Those tokens get no keys, since the tiles overwrite their output.
        """
        if not len(self.tiles):
            return self.seq_lens
        tiled_from = self.tiles[::2].where(self.tiles[1::2] > 0, len(self.seq_lens)).min()
        is_decode = torch.arange(len(self.seq_lens), device=self.seq_lens.device) < tiled_from
        return self.seq_lens.where(is_decode, 0 if self.key_starts is None else self.key_starts)

    @cached_property
    def keys_in_slabs(self) -> Tensor:
        """[tokens]: how many of its sequence's first keys the slabs cover."""
        counts = torch.zeros_like(self.seq_lens)
        for tokens, keys in self.slabs:
            counts[tokens] = keys.stop
        return counts

    @cached_property
    def slab_blocks(self) -> list[Tensor]:
        found = []
        for tokens, keys in self.slabs:
            indexes = torch.arange(keys.start // BLOCK_SIZE, keys.stop // BLOCK_SIZE, device=self.block_tables.device)
            found.append(self.block_tables[self.table_starts[tokens.start] + indexes])
        return found

    @cached_property
    def views(self) -> list[SequenceView]:
        views: list[SequenceView] = []
        first = 0
        for count in self.query_lens:
            tokens = slice(first, first + count)
            start = 0 if self.key_starts is None else int(self.key_starts[first])
            key = torch.arange(start, int(self.seq_lens[tokens.stop - 1]), device=self.slot_mapping.device)
            slots = (
                self.block_tables[self.table_starts[first] + key // BLOCK_SIZE].long() * BLOCK_SIZE + key % BLOCK_SIZE
            )
            mask = key < self.seq_lens[tokens, None] if count > 1 else None
            if mask is not None and self.key_starts is not None:
                mask &= key >= self.key_starts[tokens, None]
            views.append(SequenceView(tokens, slots, mask))
            first += count
        return views

    @cached_property
    def padded(self) -> PaddedDecodes | None:
        """None unless several decodes have few keys."""
        short: list[SequenceView] = []
        others: list[SequenceView] = []
        for view in self.views:
            is_short = view.mask is None and len(view.slots) <= _MOST_PADDED_KEYS
            (short if is_short else others).append(view)
        if len(short) < 2:
            return None
        slots = pad_sequence([view.slots for view in short], batch_first=True, padding_value=-1)
        tokens = torch.tensor([view.tokens.start for view in short])
        is_key = slots >= 0
        # Padding reads a real key: an unwritten slot may hold NaN, which no mask hides.
        return PaddedDecodes(tokens, slots.where(is_key, slots[:, :1]), is_key[:, None, None], others)


def paged_attention(queries: Tensor, cache: Tensor, attention: AttentionMetadata, scale: float | None = None) -> Tensor:
    """Queries are [tokens, heads, dim], and the cache is [2, slots, KV heads, dim]."""
    return _attend_each(queries, cache, attention.views, scale)


def paged_attention_padded(
    queries: Tensor, cache: Tensor, attention: AttentionMetadata, scale: float | None = None
) -> Tensor:
    """For a CPU, where a call for each short decode would take as long as the step's matrix products."""
    if attention.padded is None:
        return paged_attention(queries, cache, attention, scale)
    tokens, slots, mask, others = attention.padded
    keys, values = cache.index_select(1, slots.flatten()).to(queries.dtype).unflatten(1, slots.shape).transpose(2, 3)
    by_kv_head = queries[tokens].unflatten(1, (cache.shape[2], -1))
    output = F.scaled_dot_product_attention(by_kv_head, keys, values, mask, scale=scale)
    return _attend_each(queries, cache, others, scale).index_copy_(0, tokens, output.flatten(1, 2))


def _attend_each(queries: Tensor, cache: Tensor, views: list[SequenceView], scale: float | None) -> Tensor:
    out = torch.empty_like(queries, memory_format=torch.contiguous_format)
    for tokens, slots, mask in views:
        keys, values = cache.index_select(1, slots).to(queries.dtype).transpose(1, 2).chunk(2)
        output = F.scaled_dot_product_attention(
            queries[tokens].transpose(0, 1)[None], keys, values, mask, scale=scale, enable_gqa=True
        )
        out[tokens] = output[0].transpose(0, 1)
    return out


@jit
def _cached(at: tl.tensor, inside: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    tile = tl.load(at, inside, 0.0)
    if tile.dtype != TYPE:
        tile = tile.to(tl.float32).to(TYPE)  # from FP8, this way takes quicker instructions than the direct one
    return tile


@jit
def _add_keys(
    row_max: tl.tensor, exp_sum: tl.tensor, acc: tl.tensor, query: tl.tensor,
    key_starts: tl.tensor, seq_lens: tl.tensor,
    start: tl.tensor, stop: tl.tensor, table: tl.tensor, keys: tl.tensor, values: tl.tensor, scale: tl.tensor,
    STRIDE: tl.constexpr, DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr, BLOCK_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Online softmax over keys [start, stop). With no `seq_lens` they are whole blocks, which every row sees."""
    column = tl.arange(0, query.shape[1])[None, :]
    for first in range(start, stop, BLOCK_KEYS):
        key = first + tl.arange(0, BLOCK_KEYS)
        if seq_lens is None:
            block = tl.load(table + key // BLOCK_SIZE)
            inside = column < DIM
        else:
            block = tl.load(table + key // BLOCK_SIZE, key < stop, 0)
            inside = (key < stop)[:, None] & (column < DIM)
        at = (block.to(tl.int64) * BLOCK_SIZE + key % BLOCK_SIZE)[:, None] * STRIDE + column
        scores = tl.dot(query, tl.trans(_cached(keys + at, inside, query.dtype)), input_precision="ieee")
        if seq_lens is not None:
            scores = tl.where(key[None, :] < seq_lens, scores, float("-inf"))
        if key_starts is not None:
            scores = tl.where(key[None, :] >= key_starts, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        exp_sum = exp_sum * rescale + tl.sum(weights, 1)
        value = _cached(values + at, inside, query.dtype)
        acc = tl.dot(weights.to(value.dtype), value, acc * rescale[:, None], input_precision="ieee")
        row_max = new_max
    return row_max, exp_sum, acc


@jit
def _scan_keys(
    query: tl.tensor, key_starts: tl.tensor, seq_lens: tl.tensor, start: tl.tensor, shared: tl.tensor, stop: tl.tensor,
    table: tl.tensor, keys: tl.tensor, values: tl.tensor, scale: tl.tensor,
    STRIDE: tl.constexpr, DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr, ROWS: tl.constexpr, BLOCK_DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The attention output, and its log-sum-exp in base 2. The keys before `shared` need no mask."""
    row_max = tl.full([ROWS], -1e30, tl.float32)
    exp_sum = tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([ROWS, BLOCK_DIM], tl.float32)
    if shared is not None:
        row_max, exp_sum, acc = _add_keys(
            row_max, exp_sum, acc, query, None, None, start, shared, table, keys, values, scale,
            STRIDE, DIM, BLOCK_SIZE, BLOCK_KEYS,
        )  # fmt: skip
    row_max, exp_sum, acc = _add_keys(
        row_max, exp_sum, acc, query, key_starts, seq_lens, start if shared is None else shared, stop, table,
        keys, values, scale, STRIDE, DIM, BLOCK_SIZE, BLOCK_KEYS,
    )  # fmt: skip
    exp_sum = tl.maximum(exp_sum, 1e-30)
    return acc / exp_sum[:, None], row_max + tl.log2(exp_sum)


@jit(do_not_specialize=["splits"])
def _decode_attention(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, key_starts: tl.tensor, seq_lens: tl.tensor,
    table_starts: tl.tensor, tables: tl.tensor, out: tl.tensor, lses: tl.tensor, scale: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr, ROWS: tl.constexpr,
    BLOCK_DIM: tl.constexpr, BLOCK_KEYS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """One token's query heads that share a KV head, over one split of its keys."""
    token = tl.program_id(0)
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    member = tl.arange(0, ROWS)
    column = tl.arange(0, BLOCK_DIM)[None, :]
    head = token * HEADS + kv_head * (HEADS // KV_HEADS) + member
    inside = (member < HEADS // KV_HEADS)[:, None] & (column < DIM)
    table = tables + tl.load(table_starts + token)  # written before any kernel that starts early
    await_inputs(EARLY, AT_ONCE=True)
    length = tl.load(seq_lens + token)
    first = 0 if key_starts is None else tl.load(key_starts + token)
    query = tl.load(queries + head[:, None] * DIM + column, inside, 0.0)
    share = tl.cdiv(tl.cdiv(length - first, splits), BLOCK_KEYS) * BLOCK_KEYS
    stop = tl.minimum(length, first + (split + 1) * share)
    output, lse = _scan_keys(
        query, None, stop, first + split * share, None, stop, table,
        keys + kv_head * DIM, values + kv_head * DIM, scale,
        KV_HEADS * DIM, DIM, BLOCK_SIZE, ROWS, BLOCK_DIM, BLOCK_KEYS,
    )  # fmt: skip
    tl.store(out + (head * splits + split)[:, None] * DIM + column, output, inside)
    tl.store(lses + head * splits + split, lse, member < HEADS // KV_HEADS)


@jit(do_not_specialize=["splits"])
def _join_splits(
    parts: tl.tensor, lses: tl.tensor, out: tl.tensor, splits: tl.tensor,
    DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, MAX_SPLITS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(EARLY, AT_ONCE=True)
    head = tl.program_id(0)
    split = tl.arange(0, MAX_SPLITS)
    column = tl.arange(0, BLOCK_DIM)
    lse = tl.load(lses + head * splits + split, split < splits, float("-inf"))
    weight = tl.exp2(lse - tl.max(lse))
    inside = (split < splits)[:, None] & (column < DIM)[None, :]
    part = tl.load(parts + (head * splits + split)[:, None] * DIM + column[None, :], inside, 0.0)
    tl.store(out + head * DIM + column, tl.sum(part * weight[:, None], 0) / tl.sum(weight), column < DIM)


@jit
def _prefill_attention(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, key_starts: tl.tensor, seq_lens: tl.tensor,
    table_starts: tl.tensor, tables: tl.tensor, out: tl.tensor, tiles: tl.tensor, scale: tl.tensor,
    keys_in_slabs: tl.tensor, lses: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr, ROWS: tl.constexpr,
    BLOCK_DIM: tl.constexpr, BLOCK_KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """ROWS of a tile's queries that share a KV head, token by token, so that one read of a key serves them all."""
    kv_head = tl.program_id(0)
    part = tl.program_id(1)
    tile = tl.program_id(2)
    first = tl.load(tiles + 2 * tile)
    count = tl.load(tiles + 2 * tile + 1)
    group = HEADS // KV_HEADS
    if part * ROWS < count * group:
        row = part * ROWS + tl.arange(0, ROWS)[:, None]
        column = tl.arange(0, BLOCK_DIM)[None, :]
        token = first + row // group
        live = row < count * group
        first_token = first + part * ROWS // group
        last_token = first + tl.minimum((part * ROWS + ROWS - 1) // group, count - 1)
        head = token.to(tl.int64) * HEADS + kv_head * group + row % group
        at = head * DIM + column
        if key_starts is None:
            start = 0 if keys_in_slabs is None else tl.load(keys_in_slabs + first)
            shared = tl.load(seq_lens + first_token) // BLOCK_KEYS * BLOCK_KEYS
            row_key_starts = None
        else:
            start = tl.load(key_starts + first_token)
            shared = None
            row_key_starts = tl.load(key_starts + token, live, 0)
        output, lse = _scan_keys(
            tl.load(queries + at, live & (column < DIM), 0.0), row_key_starts, tl.load(seq_lens + token, live, 0),
            start, shared, tl.load(seq_lens + last_token), tables + tl.load(table_starts + first),
            keys + kv_head * DIM, values + kv_head * DIM, scale,
            KV_HEADS * DIM, DIM, BLOCK_SIZE, ROWS, BLOCK_DIM, BLOCK_KEYS,
        )  # fmt: skip
        tl.store(out + at, output, live & (column < DIM))
        if lses is not None:
            tl.store(lses + head, lse[:, None], live)


def _tiling(block_dim: int, element_size: int) -> tuple[int, int, int, int]:
    """The rows and keys of a prefill program, its warps and its stages."""
    if element_size == 2 and block_dim <= 128:
        return 64, 64, 4, 2
    return max(16, min(TILE, TILE * 128 // block_dim)), 32, 4, 1  # wider heads' sums would not fit in the registers


def paged_attention_triton(
    queries: Tensor, cache: Tensor, attention: AttentionMetadata, scale: float | None = None
) -> Tensor:
    _, heads, dim = queries.shape
    kv_heads = cache.shape[2]
    block_dim = max(16, power_of_two(dim))
    # float32 tiles take twice the shared memory.
    block_keys, stages = (64, 3) if queries.element_size() == 2 and dim <= 128 else (32, 1)
    out = torch.empty_like(queries)
    inputs = (queries, cache[0], cache[1], attention.key_starts)
    tables = (attention.table_starts, attention.block_tables)
    shape = (heads, kv_heads, dim, BLOCK_SIZE)
    scale = scale or dim**-0.5
    if attention.num_decodes:
        rows = attention.num_decodes * heads
        splits = attention.splits
        early = early_start(queries.device)
        parts = out if splits == 1 else queries.new_empty(rows, splits, dim, dtype=torch.float32)
        lses = queries.new_empty(rows, splits, dtype=torch.float32)
        _decode_attention[(attention.num_decodes, kv_heads, splits)](
            *inputs, attention.decode_seq_lens, *tables, parts, lses, scale * LOG2_E, splits,
            *shape, max(16, power_of_two(heads // kv_heads)), block_dim, block_keys, num_stages=stages, **early,
        )  # fmt: skip
        if splits > 1:
            _join_splits[(rows,)](parts, lses, out, splits, dim, block_dim, MAX_SPLITS, **early)
    if len(attention.tiles):
        rows, block_keys, warps, stages = _tiling(block_dim, queries.element_size())
        in_slabs = bool(attention.slabs) and attention.key_starts is None and takes_cudnn(queries, cache)
        skipped = attention.keys_in_slabs if in_slabs else None
        prefill_lses = queries.new_empty(len(queries), heads, dtype=torch.float32) if in_slabs else None
        _prefill_attention[(kv_heads, blocks(TILE * heads // kv_heads, rows), len(attention.tiles) // 2)](
            *inputs, attention.seq_lens, *tables, out, attention.tiles, scale * LOG2_E, skipped, prefill_lses,
            *shape, rows, block_dim, block_keys, num_warps=warps, num_stages=stages,
        )  # fmt: skip
        if prefill_lses is not None:
            by_block = cache.unflatten(1, (-1, BLOCK_SIZE))
            for (tokens, _), own_blocks in zip(attention.slabs, attention.slab_blocks):
                keys, values = by_block.index_select(1, own_blocks).flatten(1, 2)
                add_slab(out[tokens], prefill_lses[tokens], queries[tokens], keys, values, scale)
    return out
