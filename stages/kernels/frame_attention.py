"""The code predictor's attention over the few codes of one frame, with the norms, RoPE and the write to the cache."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from omnistage.stages.kernels.language import await_inputs, early_start, jit, power_of_two, tl
from omnistage.stages.kernels.rope import rope_and_cache


def attend_frame(
    qkv: Tensor,  # [frames, (heads + 2 * KV heads) * dim], of each frame's token at `position`
    cache: Tensor,  # [2, at least as many frames, codes, KV heads, dim]
    norm_weights: Tensor,  # [2, dim], for the queries and the keys
    cos: Tensor,  # [dim / 2], at `position`
    sin: Tensor,
    eps: float,
    position: int,
) -> Tensor:
    """[frames, heads * dim]."""
    slots = torch.arange(len(qkv), device=qkv.device) * cache.shape[2] + position
    queries = rope_and_cache(qkv, cos[None], sin[None], norm_weights, eps, cache.flatten(1, 2), slots)
    keys, values = cache[:, : len(qkv), : position + 1].transpose(2, 3)
    return F.scaled_dot_product_attention(queries.unflatten(1, (cache.shape[3], -1)), keys, values).flatten(1)


@jit
def _norm_and_rotate(
    head: tl.tensor, norm_weight: tl.tensor, cos: tl.tensor, sin: tl.tensor, eps: tl.tensor, column: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    inside = column < DIM
    pair = (column + DIM // 2) % DIM
    own = tl.load(head + column, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(own * own) / DIM + eps)
    own *= tl.load(norm_weight + column, inside, 0.0).to(tl.float32)
    other = tl.load(head + pair, inside, 0.0).to(tl.float32) * tl.load(norm_weight + pair, inside, 0.0).to(tl.float32)
    angle = column % (DIM // 2)
    return scale * (own * tl.load(cos + angle) + tl.where(column < DIM // 2, -other, other) * tl.load(sin + angle))


@jit(do_not_specialize=["position"])
def _attend_frame(
    qkv: tl.tensor, keys: tl.tensor, values: tl.tensor, norm_weights: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    out: tl.tensor, eps: tl.tensor, position: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, CODES: tl.constexpr, BLOCK_CODES: tl.constexpr,
    BLOCK_DIM: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """One query head. Each makes the new key for itself, so none reads what another writes."""
    frame = tl.program_id(0)
    head = tl.program_id(1)
    kv_head = head // (HEADS // KV_HEADS)
    column = tl.arange(0, BLOCK_DIM)[None, :]
    code = tl.arange(0, BLOCK_CODES)[:, None]
    heads = qkv + frame * (HEADS + 2 * KV_HEADS) * DIM
    first = (frame * CODES * KV_HEADS + kv_head) * DIM + column
    is_earlier = (code < position) & (column < DIM)
    await_inputs(EARLY, AT_ONCE=True)
    earlier_keys = tl.load(keys + first + code * (KV_HEADS * DIM), is_earlier, 0.0)
    earlier_values = tl.load(values + first + code * (KV_HEADS * DIM), is_earlier, 0.0)
    value = tl.load(heads + (HEADS + KV_HEADS + kv_head) * DIM + column, column < DIM, 0.0)
    query = _norm_and_rotate(heads + head * DIM, norm_weights, cos, sin, eps, column, DIM)
    key = _norm_and_rotate(heads + (HEADS + kv_head) * DIM, norm_weights + DIM, cos, sin, eps, column, DIM)
    all_keys = tl.where(code == position, key, earlier_keys.to(tl.float32))
    all_values = tl.where(code == position, value.to(tl.float32), earlier_values.to(tl.float32))
    scores = tl.where(code <= position, tl.sum(all_keys * query, 1, keep_dims=True) * DIM**-0.5, float("-inf"))
    weights = tl.exp(scores - tl.max(scores))
    output = tl.sum(all_values * weights, 0, keep_dims=True) / tl.sum(weights)
    tl.store(out + (frame * HEADS + head) * DIM + column, output, column < DIM)
    writes = (head % (HEADS // KV_HEADS) == 0) & (column < DIM)
    tl.store(keys + first + position * (KV_HEADS * DIM), key, writes)
    tl.store(values + first + position * (KV_HEADS * DIM), value, writes)


def attend_frame_triton(
    qkv: Tensor, cache: Tensor, norm_weights: Tensor, cos: Tensor, sin: Tensor, eps: float, position: int
) -> Tensor:
    _, _, codes, kv_heads, dim = cache.shape
    heads = qkv.shape[1] // dim - 2 * kv_heads
    out = qkv.new_empty(len(qkv), heads * dim)
    _attend_frame[(len(qkv), heads)](
        qkv.contiguous(), cache[0], cache[1], norm_weights, cos, sin, out, eps, position,
        heads, kv_heads, dim, codes, power_of_two(codes), power_of_two(dim), num_warps=1,
        **early_start(qkv.device),
    )  # fmt: skip
    return out
