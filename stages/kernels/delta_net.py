"""The gated delta rule, which carries each sequence's state from step to step.

One kernel takes the decodes, and another the prefills. They tell them apart on the device, so a CUDA graph serves any
mix.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from omnistage.stages.kernels.language import blocks, jit, power_of_two, tl
from omnistage.stages.kernels.recurrent import RecurrentMetadata

_LEVELS = 4  # a chunk has two to the power of this many tokens; a longer one does not fit in the registers
_COLUMNS = 32  # of a head's values, that a program takes
_PREFILL_LANES = 8  # prefills that are computed side by side; a program for each decode would only exit
_EPS = 1e-6  # under the root of a query's or key's length


def gated_delta_rule(
    qkv: Tensor, rates: Tensor, constants: Tensor, states: Tensor, metadata: RecurrentMetadata
) -> Tensor:
    """Each token decays the state, corrects the value that it stores for the token's key, and reads it with the query.

    `qkv` holds each key head's query, then each one's key, then each head's value. `rates` holds each head's beta, then
    each one's dt. `constants` is [2, heads]: dt_bias and A. It and `states`, [state slots, heads, value dim, key dim],
    are float32.
    """
    heads, dim, size = states.shape[1:]
    bias, decay = constants
    both = qkv[:, : -heads * dim].float().unflatten(1, (2, -1, size, 1))
    both = both * torch.rsqrt(both.square().sum(-2, keepdim=True) + _EPS)
    queries, keys = both.repeat_interleave(heads // both.shape[2], 2).unbind(1)
    values = qkv[:, -heads * dim :].float().unflatten(1, (heads, dim, 1))
    betas, dt = rates.float().chunk(2, 1)
    betas = betas.sigmoid()[..., None, None]
    decays = (decay * F.softplus(dt + bias)).exp()[..., None, None]
    out = torch.zeros_like(values)
    for tokens, read_slot, write_slot in metadata.listed():
        state = states[write_slot].copy_(states[read_slot]) if read_slot else states[write_slot].zero_()
        for t in range(tokens.start, tokens.stop):
            state *= decays[t]
            state.addcmul_(betas[t] * (values[t] - state @ keys[t]), keys[t].mT)
            out[t] = state @ queries[t]
    return (out.flatten(1) * size**-0.5).to(qkv.dtype)


@jit
def _rates_at(
    rates: tl.tensor, constants: tl.tensor, token: tl.tensor, head: tl.tensor, live: tl.tensor, HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A token's beta and log decay. One that is not `live` leaves the state alone."""
    beta = tl.sigmoid(tl.load(rates + token * 2 * HEADS + head, live, 0.0).to(tl.float32))
    dt = tl.load(rates + token * 2 * HEADS + HEADS + head, live, 0.0).to(tl.float32) + tl.load(constants + head)
    dt = tl.maximum(dt, 0.0) + tl.log(1 + tl.exp(-tl.abs(dt)))
    return tl.where(live, beta, 0.0), tl.where(live, dt * tl.load(constants + HEADS + head), 0.0)


@jit
def _delta_step(
    qkv: tl.tensor, rates: tl.tensor, constants: tl.tensor, states: tl.tensor, out: tl.tensor,
    query_starts: tl.tensor, query_lens: tl.tensor, read_slots: tl.tensor, write_slots: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, DIM: tl.constexpr, SIZE: tl.constexpr, BLOCK_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, SCALE: tl.constexpr, EPS: tl.constexpr,
) -> None:  # fmt: skip
    """Some columns of one head of a decode. The state is read once and written once."""
    sequence = tl.program_id(0)
    head = tl.program_id(1)
    is_decode = tl.load(query_lens + sequence) == 1
    if is_decode:
        token = tl.load(query_starts + sequence).to(tl.int64)
        read_slot = tl.load(read_slots + sequence).to(tl.int64)
        column = tl.program_id(2) * BLOCK_DIM + tl.arange(0, BLOCK_DIM)
        n = tl.arange(0, BLOCK_SIZE)
        own = (head * DIM + column)[:, None] * SIZE + n[None, :]
        held = (column < DIM)[:, None] & (n < SIZE)[None, :]
        state = tl.load(states + read_slot * HEADS * DIM * SIZE + own, held & (read_slot > 0), 0.0)
        inputs = qkv + token * (2 * KEY_HEADS * SIZE + HEADS * DIM)
        pair = inputs + head // (HEADS // KEY_HEADS) * SIZE + n
        query = tl.load(pair, n < SIZE, 0.0).to(tl.float32)
        key = tl.load(pair + KEY_HEADS * SIZE, n < SIZE, 0.0).to(tl.float32)
        value = tl.load(inputs + 2 * KEY_HEADS * SIZE + head * DIM + column, column < DIM, 0.0).to(tl.float32)
        beta, log_decay = _rates_at(rates, constants, token, head, is_decode, HEADS)
        key *= tl.rsqrt(tl.sum(key * key) + EPS)
        state *= tl.exp(log_decay)
        state += (beta * (value - tl.sum(state * key[None, :], 1)))[:, None] * key[None, :]
        read = tl.sum(state * query[None, :], 1) * (tl.rsqrt(tl.sum(query * query) + EPS) * SCALE)
        tl.store(out + (token * HEADS + head) * DIM + column, read, column < DIM)
        tl.store(states + tl.load(write_slots + sequence).to(tl.int64) * HEADS * DIM * SIZE + own, state, held)


@jit
def _inverse(lower: tl.tensor, LEVELS: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """Of the identity plus what `lower` holds below its diagonal. Each level joins the inverses of two diagonal blocks.

    The shorter series in powers of `lower` would lose every digit where a token repeats.
    """
    row = tl.arange(0, 1 << LEVELS)
    apart = row[:, None] ^ row[None, :]
    lower = tl.where(row[:, None] > row[None, :], lower, 0.0)
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    for level in tl.static_range(1, LEVELS):
        corner = tl.dot(tl.where(apart >> level == 1, lower, 0.0), inverse, input_precision=PRECISION)
        inverse -= tl.dot(inverse, corner, input_precision=PRECISION)
    return inverse


@jit(do_not_specialize=["num_sequences"])
def _delta_chunks(
    qkv: tl.tensor, rates: tl.tensor, constants: tl.tensor, states: tl.tensor, out: tl.tensor,
    query_starts: tl.tensor, query_lens: tl.tensor, read_slots: tl.tensor, write_slots: tl.tensor,
    num_sequences: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, DIM: tl.constexpr, SIZE: tl.constexpr, BLOCK_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, SCALE: tl.constexpr, EPS: tl.constexpr, LEVELS: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Some columns of one head of a lane's prefills. A chunk's corrections solve a triangular system.

    Queries and keys enter the products unnormalised, because TF32 then holds them exactly.
    """
    head = tl.program_id(1)
    row = tl.arange(0, 1 << LEVELS)
    n = tl.arange(0, BLOCK_SIZE)[None, :]
    column = tl.program_id(2) * BLOCK_DIM + tl.arange(0, BLOCK_DIM)
    own = (head * DIM + column)[:, None] * SIZE + n
    held = (column < DIM)[:, None] & (n < SIZE)
    for sequence in range(tl.program_id(0), num_sequences, tl.num_programs(0)):
        count = tl.load(query_lens + sequence)
        if count > 1:
            first = tl.load(query_starts + sequence).to(tl.int64)
            read_slot = tl.load(read_slots + sequence).to(tl.int64)
            state = tl.load(states + read_slot * HEADS * DIM * SIZE + own, held & (read_slot > 0), 0.0)
            for start in range(0, count, 1 << LEVELS):
                token = first + start + row
                live = start + row < count
                inputs = qkv + token[:, None] * (2 * KEY_HEADS * SIZE + HEADS * DIM)
                pair = inputs + head // (HEADS // KEY_HEADS) * SIZE + n
                keys = tl.load(pair + KEY_HEADS * SIZE, live[:, None] & (n < SIZE), 0.0).to(tl.float32)
                channel = head * DIM + column[None, :]
                inside = live[:, None] & (column < DIM)[None, :]
                values = tl.load(inputs + 2 * KEY_HEADS * SIZE + channel, inside, 0.0).to(tl.float32)
                key_scale = tl.rsqrt(tl.sum(keys * keys, 1) + EPS)
                beta, token_log_decay = _rates_at(rates, constants, token, head, live, HEADS)
                log_decay = tl.cumsum(token_log_decay, 0)
                chunk_log_decay = tl.sum(token_log_decay)
                between = tl.where(row[:, None] >= row[None, :], log_decay[:, None] - log_decay[None, :], float("-inf"))
                carried = tl.exp(between) * key_scale[None, :]

                overlap = tl.dot(keys, tl.trans(keys), input_precision=PRECISION) * carried
                inverse = _inverse(overlap * (beta * key_scale)[:, None], LEVELS, PRECISION)
                recalled = tl.dot(keys, tl.trans(state), input_precision=PRECISION)
                missed = values - recalled * (tl.exp(log_decay) * key_scale)[:, None]
                corrections = tl.dot(inverse, missed * beta[:, None], input_precision=PRECISION)

                # Loaded only now: held through the solve, the queries would spill registers.
                queries = tl.load(pair, live[:, None] & (n < SIZE), 0.0).to(tl.float32)
                query_scale = tl.rsqrt(tl.sum(queries * queries, 1) + EPS) * SCALE
                mixing = tl.dot(queries, tl.trans(keys), input_precision=PRECISION) * carried
                read = tl.dot(queries, tl.trans(state), input_precision=PRECISION) * tl.exp(log_decay)[:, None]
                read = tl.dot(mixing, corrections, read, input_precision=PRECISION) * query_scale[:, None]
                tl.store(out + token[:, None] * HEADS * DIM + channel, read, inside)
                added = tl.trans(corrections * (tl.exp(chunk_log_decay - log_decay) * key_scale)[:, None])
                state = state * tl.exp(chunk_log_decay) + tl.dot(added, keys, input_precision=PRECISION)
            tl.store(states + tl.load(write_slots + sequence).to(tl.int64) * HEADS * DIM * SIZE + own, state, held)


def gated_delta_rule_triton(
    qkv: Tensor, rates: Tensor, constants: Tensor, states: Tensor, metadata: RecurrentMetadata
) -> Tensor:
    heads, dim, size = states.shape[1:]
    count = len(metadata.query_lens)
    out = qkv.new_empty(len(qkv), heads * dim)
    key_heads = (qkv.shape[1] - heads * dim) // (2 * size)
    tensors = qkv.contiguous(), rates.contiguous(), constants, states, out, *metadata
    shape = heads, key_heads, dim, size, _COLUMNS, max(16, power_of_two(size)), size**-0.5, _EPS
    _delta_step[(count, heads, blocks(dim, _COLUMNS))](*tensors, *shape)
    if len(qkv) > 1:
        _delta_chunks[(min(count, _PREFILL_LANES), heads, blocks(dim, _COLUMNS))](
            *tensors, count, *shape, _LEVELS, "ieee" if qkv.element_size() > 2 else "tf32", num_stages=1
        )
    return out
