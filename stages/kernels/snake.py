"""The vocoder's periodic activation."""

from __future__ import annotations

import torch
from torch import Tensor

from omnistage.stages.kernels.language import blocks, jit, libdevice, tl


def apply_snake(x: Tensor, frequency: Tensor, gain: Tensor) -> Tensor:
    return x + gain.to(x.dtype) * torch.sin(x * frequency.to(x.dtype)).square()


def snake(x: Tensor, frequency: Tensor, gain: Tensor, silent: Tensor, history: Tensor | None = None) -> Tensor:
    """`x` is [streams, time, channels]. The first `silent[stream]` steps become zero. Any `history` goes before."""
    out = apply_snake(x, frequency, gain) * (torch.arange(x.shape[1], device=x.device) >= silent[:, None])[:, :, None]
    return out if history is None else torch.cat([history, out], 1)


def takes_fast_sine(x: Tensor) -> bool:
    """The hardware's sine is far more exact than 16 bits. The library's would cost more than reading the values."""
    return x.is_cuda and x.element_size() == 2


@jit
def snake_of(value: tl.tensor, frequency: tl.tensor, gain: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    wave = libdevice.fast_sinf(value * frequency) if FAST else tl.sin(value * frequency)
    return value + gain * wave * wave


@jit(do_not_specialize=["steps"])
def _snake(
    x: tl.tensor, frequency: tl.tensor, gain: tl.tensor, silent: tl.tensor, history: tl.tensor, out: tl.tensor,
    steps: tl.tensor, CHANNELS: tl.constexpr, KEPT: tl.constexpr, KEPT_STRIDE: tl.constexpr, BLOCK: tl.constexpr,
    FAST: tl.constexpr,
) -> None:  # fmt: skip
    """A stream's history has KEPT steps."""
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    stream = tl.program_id(1).to(tl.int64)
    at = place - KEPT * CHANNELS
    channel = place % CHANNELS
    inside = at < steps * CHANNELS
    value = tl.load(x + stream * steps * CHANNELS + at, inside & (at >= 0), 0.0).to(tl.float32)
    value = snake_of(value, tl.load(frequency + channel), tl.load(gain + channel), FAST)
    value = tl.where(place // CHANNELS - KEPT >= tl.load(silent + stream), value, 0.0)
    if KEPT:
        value = tl.where(at < 0, tl.load(history + stream * KEPT_STRIDE + place, at < 0, 0.0).to(tl.float32), value)
    tl.store(out + stream * (KEPT + steps) * CHANNELS + place, value, inside)


def snake_triton(x: Tensor, frequency: Tensor, gain: Tensor, silent: Tensor, history: Tensor | None = None) -> Tensor:
    """Each stream's history is in one piece."""
    streams, steps, channels = x.shape
    kept, stride = (0, 0) if history is None else (history.shape[1], history.stride(0))
    out = x.new_empty(streams, kept + steps, channels)
    _snake[(blocks((kept + steps) * channels, 1024), streams)](
        x.contiguous(), frequency, gain, silent, history, out, steps, channels, kept, stride, 1024, takes_fast_sine(x)
    )
    return out
