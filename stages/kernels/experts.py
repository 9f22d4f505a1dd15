"""A mixture of experts: routing, both products and the activation, with no sort and no host sync."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from omnistage.stages.kernels.activation import gated_silu
from omnistage.stages.kernels.language import blocks, jit, power_of_two, tl


def mix_experts(x: Tensor, scores: Tensor, gate_up: Tensor, down: Tensor, top_k: int, renormalise: bool) -> Tensor:
    """`scores` is [tokens, experts], `gate_up` [experts, 2 * inner, hidden], `down` [experts, hidden, inner]."""
    shares, chosen = scores.float().softmax(-1).sort(dim=-1, descending=True, stable=True)
    shares, chosen = shares[:, :top_k], chosen[:, :top_k]
    if renormalise:
        shares = shares / shares.sum(-1, keepdim=True)
    out = torch.zeros_like(x)
    for expert in chosen.unique().tolist():
        token, choice = torch.where(chosen == expert)
        result = F.linear(gated_silu(F.linear(x[token], gate_up[expert])), down[expert])
        out.index_add_(0, token, result * shares[token, choice, None].to(x.dtype))
    return out


@jit(do_not_specialize=["tokens"])
def _route(
    scores: tl.tensor, shares: tl.tensor, counts: tl.tensor, queues: tl.tensor, tiles: tl.tensor, tokens: tl.tensor,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, RENORMALISE: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Queues each (token, choice) pair with its expert. Every ROWS-th pair of a queue opens a tile."""
    token, expert = tl.program_id(0), tl.arange(0, BLOCK)
    score = tl.load(scores + token * EXPERTS + expert, expert < EXPERTS, float("-inf")).to(tl.float32)
    weight = tl.exp(score - tl.max(score))
    # A NaN row must still make TOP_K distinct choices, or it would corrupt other tokens' queues.
    left = tl.where(expert < EXPERTS, tl.where(weight >= 0, weight, 0.0), -1.0)
    choice = tl.full([BLOCK], -1, tl.int32)
    for rank in tl.static_range(TOP_K):
        is_best = expert == tl.argmax(left, 0)
        choice = tl.where(is_best, rank, choice)
        left = tl.where(is_best, -1.0, left)
    chosen = choice >= 0
    if RENORMALISE:
        weight = tl.where(chosen, weight, 0.0)
    pair = token * TOP_K + choice
    tl.store(shares + pair, weight / tl.sum(weight), chosen)
    place = tl.atomic_add(counts + expert, 1, chosen, sem="relaxed")
    tl.store(queues + expert * tokens + place, pair, chosen)
    opens = chosen & (place % ROWS == 0)
    tile = tl.atomic_add(counts + EXPERTS + expert * 0, 1, opens, sem="relaxed")
    tl.store(tiles + tile, expert * tokens + place, opens)


@jit(do_not_specialize=["tokens"])
def _expert_product(
    x: tl.tensor, weights: tl.tensor, out: tl.tensor, shares: tl.tensor, counts: tl.tensor, queues: tl.tensor,
    tiles: tl.tensor, tokens: tl.tensor,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, N: tl.constexpr, K: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of one expert's pairs. GATED is the first product, from tokens; the second is from pairs."""
    if tl.program_id(1) < tl.load(counts + EXPERTS):
        first = tl.load(tiles + tl.program_id(1))
        expert = first // tokens
        filled = first % tokens + tl.arange(0, ROWS) < tl.load(counts + expert)
        pair = tl.load(queues + first + tl.arange(0, ROWS), filled, 0).to(tl.int64)
        n, k = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
        source = x + (pair // TOP_K if GATED else pair)[:, None] * K + k[None, :]
        weight = weights + (expert.to(tl.int64) * (2 * N if GATED else N) + n[None, :]) * K + k[:, None]
        total = tl.zeros([ROWS, BLOCK_N], tl.float32)
        up = tl.zeros([ROWS, BLOCK_N], tl.float32)
        for offset in range(0, K, BLOCK_K):
            rows = tl.load(source + offset, filled[:, None] & (k[None, :] < K - offset), 0.0)
            inside = (n[None, :] < N) & (k[:, None] < K - offset)
            total = tl.dot(rows, tl.load(weight + offset, inside, 0.0), total, input_precision="ieee")
            if GATED:
                up = tl.dot(rows, tl.load(weight + N * K + offset, inside, 0.0), up, input_precision="ieee")
        if GATED:
            total *= tl.sigmoid(total) * up
        else:
            total *= tl.load(shares + pair, filled, 0.0)[:, None]
        tl.store(out + pair[:, None] * N + n[None, :], total, filled[:, None] & (n[None, :] < N))


def _tiling(pairs: int, experts: int, wide: bool) -> tuple[int, int, int, int]:
    """Rows, columns and depth of a tile, and pipeline stages. Few pairs need narrow tiles to fill the GPU."""
    if wide:
        return 16, 32, 32, 1
    if pairs <= 32:
        return 16, 32, 128, 5
    return (16, 64, 128, 3) if pairs <= 16 * experts else (64, 64, 64, 4)


def mix_experts_triton(
    x: Tensor, scores: Tensor, gate_up: Tensor, down: Tensor, top_k: int, renormalise: bool
) -> Tensor:
    tokens, (experts, hidden, inner) = len(x), down.shape
    pairs = tokens * top_k
    rows, block_n, block_k, stages = _tiling(pairs, experts, x.element_size() > 2)
    most_tiles = min(pairs, pairs // rows + experts)
    shares = x.new_empty(pairs, dtype=torch.float32)
    counts = x.new_zeros(experts + 1, dtype=torch.int32)  # pairs of each expert, then tiles in all
    routing = shares, counts, counts.new_empty(experts * tokens), counts.new_empty(most_tiles), tokens
    block = max(32, power_of_two(experts))
    _route[(tokens,)](scores, *routing, experts, top_k, renormalise, block, rows, num_warps=1)
    activated, out = x.new_empty(pairs, inner), x.new_empty(tokens, top_k, hidden)
    for source, weights, target, gated in ((x, gate_up, activated, True), (activated, down, out, False)):
        n, k = target.shape[-1], source.shape[-1]
        _expert_product[(blocks(n, block_n), most_tiles)](
            source, weights, target, *routing, experts, top_k, n, k, gated,
            rows, block_n, block_k, num_stages=stages,
        )  # fmt: skip
    return out.sum(1)
