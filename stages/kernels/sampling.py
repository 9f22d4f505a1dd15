"""Temperature, top-k, top-p and the draw itself."""

from __future__ import annotations

import torch
from torch import Tensor

from omnistage.stages.kernels.language import jit, power_of_two, tl

_BLOCK = 8192  # logits that a program holds at once
_MOST_RANKED = 1024


def draw(logits: Tensor, settings: Tensor, ranked: int | None = None) -> Tensor:
    """One token a row. A row of `settings` is temperature, top-k, top-p and a random number, which seeds its race.

    Each token waits a random time over its weight, and the first wins. Rounding changes that only in a dead heat,
    while it would shift a running sum by more than a rare token's width. A row does not depend on its neighbours.
    `ranked` promises that no row that draws has a top-k above it, or with 0 that none cuts anything.
    """
    temperature, top_k, top_p, seed = settings.split(1, -1)
    weights = kept_weights(logits, temperature, top_k, top_p, ranked)
    tokens = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
    bits = _scrambled(_scrambled(seed.view(torch.int32).clone()) + tokens * 0x61C88647).bitwise_and_(0x7FFFFFFF)
    waits = bits.float().add_(0.5).mul_(-(2.0**-31)).clamp_min_(2**-24 - 1).log1p_().neg_()
    return torch.where(temperature > 0, weights.div_(waits), logits).argmax(-1)


def _scrambled(x: Tensor) -> Tensor:
    """In place. The masks make the shifts unsigned."""
    x.bitwise_xor_((x >> 16).bitwise_and_(0xFFFF)).mul_(0x7FEB352D)
    x.bitwise_xor_((x >> 15).bitwise_and_(0x1FFFF)).mul_(-0x7B935975)
    return x.bitwise_xor_((x >> 16).bitwise_and_(0xFFFF))


def kept_weights(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, ranked: int | None) -> Tensor:
    """Each token's weight, which is 0 if it is cut. Tokens that tie with the last one kept are kept too."""
    logits = logits.float()
    weights = (logits - logits.amax(-1, keepdim=True)).div_(temperature.clamp_min(1e-6)).exp_()
    if ranked == 0:
        return weights
    if ranked is not None and ranked < logits.shape[1]:  # a full sort costs far more
        top = weights.topk(ranked).values
        floor = top.gather(1, top_k.long().clamp(1, ranked) - 1)
        total = (weights * (weights >= floor)).sum(-1, keepdim=True)  # with ties that `top` has no room for
        last_kept = (top.cumsum(-1) < top_p * total).sum(-1, keepdim=True).clamp_max(ranked - 1)
        floor = torch.where(top_p < 1, top.gather(1, last_kept).maximum(floor), floor)
    else:
        top = weights.sort(-1, descending=True).values
        top = top * (top >= top.gather(1, top_k.long().clamp(1, logits.shape[1]) - 1))
        running = top.cumsum(-1)
        last_kept = (running < top_p * running[:, -1:]).sum(-1, keepdim=True)
        floor = top.gather(1, torch.where(top_p < 1, last_kept, (top > 0).sum(-1, keepdim=True) - 1).clamp_min(0))
    return weights * (weights >= floor)


@jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.uint32, bitcast=True)
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return (x ^ (x >> 16)).to(tl.int32, bitcast=True)


@jit
def _block_of(row: tl.tensor, start: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    at = start + tl.arange(0, BLOCK)
    return tl.load(row + at, at < size, float("-inf")).to(tl.float32)


@jit
def _above(weight: tl.tensor, floor: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """`floor` is a weight's bits, which are in the same order as the weights."""
    return tl.where(weight.to(tl.int32, bitcast=True) >= floor, 1.0 if COUNT else weight, 0.0)


@jit
def _amount_above(
    first: tl.tensor, row: tl.tensor, size: tl.tensor, peak: tl.tensor, temperature: tl.tensor, floor: tl.tensor,
    COUNT: tl.constexpr, WHOLE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """How many of a row's weights reach the floor, or their sum. `first` is its first block's, and WHOLE if all."""
    amounts = _above(first, floor, COUNT)
    if not WHOLE:
        for start in range(first.shape[0], size, first.shape[0]):
            amounts += _above(tl.exp((_block_of(row, start, size, first.shape[0]) - peak) / temperature), floor, COUNT)
    return tl.sum(amounts)


@jit
def _floor_that_keeps(
    first: tl.tensor, row: tl.tensor, size: tl.tensor, peak: tl.tensor, temperature: tl.tensor, wanted: tl.tensor,
    COUNT: tl.constexpr, WHOLE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The highest floor above which the amount reaches `wanted`."""
    floor = 0
    for bit in range(30):  # weights are at most 1.0, whose bits are below 2**30
        trial = floor | (1 << (29 - bit))
        floor = tl.where(
            _amount_above(first, row, size, peak, temperature, trial, COUNT, WHOLE) >= wanted, trial, floor
        )
    return floor


@jit(do_not_specialize=["ranked"])
def _draw(
    logits: tl.tensor, top: tl.tensor, settings: tl.tensor, out: tl.tensor, ranked: tl.tensor,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr, TOP_BLOCK: tl.constexpr, TOP_WHOLE: tl.constexpr,
) -> None:  # fmt: skip
    """`top` has each row's `ranked` best logits, in any order."""
    row = tl.program_id(0).to(tl.int64)
    logits, top, settings = logits + row * VOCABULARY, top + row * ranked, settings + row * 4
    draws, top_k, top_p = tl.load(settings) > 0, tl.load(settings + 1), tl.load(settings + 2)
    temperature, key = tl.maximum(tl.load(settings), 1e-6), _scramble(tl.load(settings + 3))
    best = _block_of(top, 0, ranked, TOP_BLOCK)
    peaks = best
    if not TOP_WHOLE:
        for start in range(TOP_BLOCK, ranked, TOP_BLOCK):
            peaks = tl.maximum(peaks, _block_of(top, start, ranked, TOP_BLOCK))
    peak, floor = tl.max(peaks), 0
    best = tl.exp((best - peak) / temperature)
    if draws & (top_k < VOCABULARY):
        floor = _floor_that_keeps(best, top, ranked, peak, temperature, top_k, True, TOP_WHOLE)
    if draws & (top_p < 1):
        first = tl.exp((_block_of(logits, 0, VOCABULARY, BLOCK) - peak) / temperature)
        total = _amount_above(first, logits, VOCABULARY, peak, temperature, floor, False, VOCABULARY <= BLOCK)
        wanted = tl.maximum(top_p * total, 0.5)  # the best token alone weighs 1
        floor = tl.maximum(floor, _floor_that_keeps(best, top, ranked, peak, temperature, wanted, False, TOP_WHOLE))
    speeds, winners = tl.full([BLOCK], float("-inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    for start in range(0, VOCABULARY, BLOCK):
        token, logit = start + tl.arange(0, BLOCK), _block_of(logits, start, VOCABULARY, BLOCK)
        u = ((_scramble(key + token * 0x61C88647) & 0x7FFFFFFF).to(tl.float32) + 0.5) * 2.0**-31
        # The short waits are the ones that win, and 1 - u would round them away.
        wait = tl.where(u < 0.01, u * (1 + u * (0.5 + u / 3)), -tl.log(tl.maximum(1 - u, 2.0**-24)))
        speed = tl.where(draws, _above(tl.exp((logit - peak) / temperature), floor, False) / wait, logit)
        winners = tl.where(speed > speeds, token, winners)
        speeds = tl.maximum(speed, speeds)
    tl.store(out + row, tl.min(tl.where(speeds == tl.max(speeds), winners, VOCABULARY - 1)))


def draw_triton(logits: Tensor, settings: Tensor, ranked: int | None = None) -> Tensor:
    (rows, vocabulary), logits = logits.shape, logits.contiguous()
    top, block = logits, min(_BLOCK, power_of_two(vocabulary))
    top_block = block
    if vocabulary > block and ranked and ranked <= _MOST_RANKED:
        top, top_block = logits.topk(ranked, sorted=False).values, _MOST_RANKED
    out, count = logits.new_empty(rows, dtype=torch.int64), top.shape[1]
    _draw[(rows,)](
        logits, top, settings.contiguous(), out, count, vocabulary, block, top_block, count <= top_block,
        num_warps=max(4, block // 512),
    )  # fmt: skip
    return out
