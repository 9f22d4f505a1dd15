"""Residual addition and RMS norm in one pass."""

from __future__ import annotations

import torch
from torch import Tensor

from omnistage.stages.kernels.language import jit, power_of_two, tl


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def add_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The normed sum, and the sum."""
    total = x if residual is None else x + residual
    return rms_norm(total, weight, eps), total


@jit
def _add_norm(
    x: tl.tensor, residual: tl.tensor, weight: tl.tensor, normed: tl.tensor, total: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ADD: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    row = tl.load(x + at, inside, 0.0).to(tl.float32)
    gain = tl.load(weight + column, inside, 0.0).to(tl.float32)
    if ADD:
        row += tl.load(residual + at, inside, 0.0).to(tl.float32)
        tl.store(total + at, row, inside)
    tl.store(normed + at, row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * gain, inside)


def add_norm_triton(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    x = x.contiguous()
    rows, width = x.shape
    normed, total = torch.empty_like(x), x if residual is None else torch.empty_like(x)
    _add_norm[(rows,)](
        x, x if residual is None else residual, weight, normed, total, eps,
        width, power_of_two(width), residual is not None, num_warps=8 if width > 1024 else 4,
    )  # fmt: skip
    return normed, total
