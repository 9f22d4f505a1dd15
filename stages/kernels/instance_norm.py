"""An instance norm over one padded sequence, with the snake activation that follows it in Kokoro's vocoder."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from omnistage.stages.kernels.language import blocks, jit, tl
from omnistage.stages.kernels.snake import apply_snake, snake_of

EPS = 1e-5
_PARTS = 64  # of the steps, each summed by a program
_STEPS = 64
_CHANNELS = 32


def norm_snake(x: Tensor, scale: Tensor, shift: Tensor, alpha: Tensor, length: Tensor) -> Tensor:
    """`x` is [steps, channels]. The steps from `length` on are padding, and come out as zeros."""
    real = x[: int(length)]
    normed = (real - real.mean(0)) * (real.var(0, correction=0) + EPS).rsqrt() * scale + shift
    return F.pad(apply_snake(normed, alpha, 1 / alpha), (0, 0, 0, len(x) - len(real)))


@jit
def _sum_moments(
    x: tl.tensor, length: tl.tensor, moments: tl.tensor,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, STEPS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """About the mean of the first steps, so that a large mean costs the variance no precision."""
    part = tl.program_id(0)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    count = tl.load(length).to(tl.int32)
    first = tl.arange(0, STEPS)[:, None]
    head = tl.load(x + first * WIDTH + channel, (first < count) & (channel < WIDTH), 0.0).to(tl.float32)
    origin = tl.sum(head, 0, keep_dims=True) / tl.minimum(count, STEPS)
    total = tl.zeros([STEPS, CHANNELS], tl.float32)
    squares = tl.zeros([STEPS, CHANNELS], tl.float32)
    for start in range(part * STEPS, count, PARTS * STEPS):
        inside = (start + first < count) & (channel < WIDTH)
        value = tl.where(inside, tl.load(x + (start + first) * WIDTH + channel, inside, 0.0) - origin, 0.0)
        total += value
        squares += value * value
    at = moments + part * 3 * WIDTH + channel
    tl.store(at, origin, channel < WIDTH)
    tl.store(at + WIDTH, tl.sum(total, 0, keep_dims=True), channel < WIDTH)
    tl.store(at + 2 * WIDTH, tl.sum(squares, 0, keep_dims=True), channel < WIDTH)


@jit(do_not_specialize=["steps"])
def _norm_snake(
    x: tl.tensor, length: tl.tensor, moments: tl.tensor, scale: tl.tensor, shift: tl.tensor, alpha: tl.tensor,
    out: tl.tensor, steps: tl.tensor,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, STEPS: tl.constexpr, CHANNELS: tl.constexpr, EPS: tl.constexpr,
) -> None:  # fmt: skip
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    is_channel = channel < WIDTH
    count = tl.load(length).to(tl.int32)
    parts = moments + tl.arange(0, PARTS)[:, None] * 3 * WIDTH + channel
    offset = tl.sum(tl.load(parts + WIDTH, is_channel, 0.0), 0, keep_dims=True) / count
    variance = tl.sum(tl.load(parts + 2 * WIDTH, is_channel, 0.0), 0, keep_dims=True) / count - offset * offset
    mean = tl.load(moments + channel, is_channel, 0.0) + offset
    gain = tl.load(scale + channel, is_channel, 0.0) * tl.rsqrt(tl.maximum(variance, 0.0) + EPS)
    bias = tl.load(shift + channel, is_channel, 0.0)
    frequency = tl.load(alpha + channel, is_channel, 1.0).to(tl.float32)
    for start in range(tl.program_id(0) * STEPS, steps, tl.num_programs(0) * STEPS):
        step = start + tl.arange(0, STEPS)[:, None]
        value = (tl.load(x + step * WIDTH + channel, (step < count) & is_channel, 0.0) - mean) * gain + bias
        value = tl.where(step < count, snake_of(value, frequency, 1 / frequency, False), 0.0)
        tl.store(out + step * WIDTH + channel, value, (step < steps) & is_channel)


def norm_snake_triton(x: Tensor, scale: Tensor, shift: Tensor, alpha: Tensor, length: Tensor) -> Tensor:
    x = x.contiguous()
    steps, width = x.shape
    moments = x.new_empty(_PARTS, 3, width, dtype=torch.float32)
    out = torch.empty_like(x)
    sizes = (width, _PARTS, _STEPS, _CHANNELS)
    _sum_moments[(_PARTS, blocks(width, _CHANNELS))](x, length, moments, *sizes)
    grid = (min(2 * _PARTS, blocks(steps, _STEPS)), blocks(width, _CHANNELS))
    _norm_snake[grid](x, length, moments, scale, shift, alpha, out, steps, *sizes, EPS)
    return out
