"""The vocoder's periodic activation."""

from __future__ import annotations

import torch
from torch import Tensor

from omnistage.stages.kernels.language import blocks, jit, tl


def snake(x: Tensor, frequency: Tensor, gain: Tensor, silent: Tensor) -> Tensor:
    """`x` is [streams, time, channels]. The first `silent[stream]` steps become zero."""
    out = x + gain.to(x.dtype) * torch.sin(x * frequency.to(x.dtype)).square()
    return out * (torch.arange(x.shape[1], device=x.device) >= silent[:, None])[:, :, None]


@jit(do_not_specialize=["steps"])
def _snake(
    x: tl.tensor,
    frequency: tl.tensor,
    gain: tl.tensor,
    silent: tl.tensor,
    out: tl.tensor,
    steps: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, stream = at < steps * CHANNELS, tl.program_id(1)
    start = stream.to(tl.int64) * steps * CHANNELS
    value = tl.load(x + start + at, inside, 0.0).to(tl.float32)
    wave = tl.sin(value * tl.load(frequency + at % CHANNELS))
    value += tl.load(gain + at % CHANNELS) * wave * wave
    tl.store(out + start + at, tl.where(at // CHANNELS >= tl.load(silent + stream), value, 0.0), inside)


def snake_triton(x: Tensor, frequency: Tensor, gain: Tensor, silent: Tensor) -> Tensor:
    x = x.contiguous()
    streams, steps, channels = x.shape
    out = torch.empty_like(x)
    _snake[(blocks(steps * channels, 1024), streams)](x, frequency, gain, silent, out, steps, channels, 1024)
    return out
