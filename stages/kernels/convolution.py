"""A dilated convolution over time. For some dilations cuDNN picks a kernel that is a hundred times slower."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from omnistage.stages.kernels.language import blocks, jit, power_of_two, tl
from omnistage.stages.kernels.snake import apply_snake, snake_of, takes_fast_sine

Snake = tuple[Tensor, Tensor]  # each channel's frequency and gain


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor, dilation: int, snake: Snake | None = None, residual: Tensor | None = None
) -> Tensor:
    """Without padding. `x` is [streams, time, channels] and `weight` is [outputs, taps, channels].

    The result passes through any `snake`, and any `residual` is added to it.
    """
    if weight.shape[1] == 1:
        out = F.linear(x, weight[:, 0], bias)
    else:
        out = F.conv1d(x.transpose(1, 2), weight.transpose(1, 2), bias, dilation=dilation).transpose(1, 2)
    if snake:
        out = apply_snake(out, *snake)
    return out if residual is None else residual + out


@jit(do_not_specialize=["rows", "steps"])
def _convolve(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, frequency: tl.tensor, gain: tl.tensor, residual: tl.tensor,
    out: tl.tensor, rows: tl.tensor, steps: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, TAPS: tl.constexpr, DILATION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, FAST: tl.constexpr,
) -> None:  # fmt: skip
    across: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N  # neighbouring programs read the same inputs
    row = (tl.program_id(0) // across * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    n = (tl.program_id(0) % across * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    k = tl.arange(0, BLOCK_K)
    source = x + (row + row // steps * ((TAPS - 1) * DILATION)) * K + k[None, :]
    taps = weight + n * (TAPS * K) + k[:, None]
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for piece in range(TAPS * ((K + BLOCK_K - 1) // BLOCK_K)):
        tap = piece % TAPS
        offset = piece // TAPS * BLOCK_K
        values = tl.load(source + tap * (DILATION * K) + offset, (row < rows) & (k[None, :] < K - offset), 0.0)
        weights = tl.load(taps + tap * K + offset, (n < N) & (k[:, None] < K - offset), 0.0)
        total = tl.dot(values, weights, total, input_precision="ieee")
    total += tl.load(bias + n, n < N, 0.0)
    if frequency is not None:
        total = snake_of(total, tl.load(frequency + n, n < N, 0.0), tl.load(gain + n, n < N, 0.0), FAST)
    if residual is not None:
        total += tl.load(residual + row * N + n, (row < rows) & (n < N), 0.0)
    tl.store(out + row * N + n, total, (row < rows) & (n < N))


def _tiling(rows: int, outputs: int, channels: int, element_size: int) -> tuple[int, int, int, int, int]:
    """A program's rows, outputs and inputs at a time, its warps and its stages."""
    if element_size > 2:
        return 32, 32, 32, 4, 3
    if rows * outputs < 2**20:  # small tiles, to keep the whole GPU busy
        return 64, 32, 128 if channels % 128 == 0 else 32, 4, 3
    return 128, min(128, max(16, power_of_two(outputs))), 64 if channels % 64 == 0 else 32, 8, 3


def convolve_triton(
    x: Tensor, weight: Tensor, bias: Tensor, dilation: int, snake: Snake | None = None, residual: Tensor | None = None
) -> Tensor:
    outputs, taps, channels = weight.shape
    steps = x.shape[1] - (taps - 1) * dilation
    out = x.new_empty(len(x), steps, outputs)
    rows = len(x) * steps
    block_m, block_n, block_k, warps, stages = _tiling(rows, outputs, channels, x.element_size())
    _convolve[(blocks(rows, block_m) * blocks(outputs, block_n),)](
        x.contiguous(), weight, bias, *(snake or (None, None)), None if residual is None else residual.contiguous(),
        out, rows, steps, outputs, channels, taps, dilation, block_m, block_n, block_k, takes_fast_sine(x),
        num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out
