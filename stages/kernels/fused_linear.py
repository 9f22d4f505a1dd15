"""A linear layer together with the norm before it, or the activation or residual addition after it.

For one row of a small model, a kernel's launch costs as much as its work. So such a row takes one kernel, not three.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from omnistage.stages.kernels.activation import activate, activate_triton
from omnistage.stages.kernels.language import (
    blocks,
    early_start,
    gdc_launch_dependents,
    gdc_wait,
    jit,
    power_of_two,
    tl,
)
from omnistage.stages.kernels.linear import RowLinear
from omnistage.stages.kernels.norm import add_rms_norm_triton, rms_norm

Linear = Callable[[Tensor], Tensor]
_MOST_INPUTS = 4096  # a program holds whole rows of the matrix
_TILE = 4096  # weights of a program


def norm_linear(x: Tensor, linear: Linear, norm_weight: Tensor, eps: float, gated: bool = False) -> Tensor:
    """With `gated`, the outputs are a gate and then an up projection, and SwiGLU joins them."""
    out = linear(rms_norm(x, norm_weight, eps))
    return activate(out, "silu") if gated else out


def add_linear(x: Tensor, linear: Linear, residual: Tensor) -> Tensor:
    """Adds to `residual` in place, and returns it."""
    return residual.add_(linear(x))


@jit
def _fused_row(
    x: tl.tensor, weight: tl.tensor, norm_weight: tl.tensor, out: tl.tensor, eps: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GATED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """With no `norm_weight` it adds to `out`. With EARLY, all its weights load while the kernel before still runs."""
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tl.arange(0, BLOCK_K)[None, :]
    rows = weight + tl.minimum(n, N - 1)[:, None] * K + k
    if EARLY:
        gdc_launch_dependents()
    weights = tl.load(rows, k < K, 0.0)
    if GATED:
        up_weights = tl.load(rows + N * K, k < K, 0.0)
    if norm_weight is not None:
        gain = tl.load(norm_weight + k, k < K, 0.0)
    if EARLY:
        gdc_wait()
    row = tl.load(x + k, k < K, 0.0).to(tl.float32)
    if norm_weight is None:
        result = tl.load(out + n, n < N, 0.0).to(tl.float32) + tl.sum(weights.to(tl.float32) * row, 1)
    else:
        scale = tl.rsqrt(tl.sum(row * row) / K + eps)
        row *= gain.to(tl.float32)
        result = scale * tl.sum(weights.to(tl.float32) * row, 1)
        if GATED:
            result *= tl.sigmoid(result) * scale * tl.sum(up_weights.to(tl.float32) * row, 1)
    tl.store(out + n, result, n < N)


def _plain_weight(linear: Linear) -> Tensor | None:
    """None for a quantised matrix, or one with a bias."""
    return linear.weight if isinstance(linear, RowLinear) and linear.bias is None else None


def _launch(x: Tensor, weight: Tensor, norm_weight: Tensor | None, out: Tensor, eps: float, gated: bool) -> Tensor:
    outputs = out.shape[1]
    block_k = power_of_two(x.shape[1])
    block_n = max(1, _TILE // block_k // (1 + gated))
    _fused_row[(blocks(outputs, block_n),)](
        x.contiguous(), weight, norm_weight, out, eps, outputs, x.shape[1], block_n, block_k, gated,
        **early_start(x.device),
    )  # fmt: skip
    return out


def norm_linear_triton(x: Tensor, linear: Linear, norm_weight: Tensor, eps: float, gated: bool = False) -> Tensor:
    weight = _plain_weight(linear)
    if weight is not None and len(x) == 1 and x.shape[1] <= _MOST_INPUTS:
        return _launch(x, weight, norm_weight, x.new_empty(1, len(weight) // (1 + gated)), eps, gated)
    out = linear(add_rms_norm_triton(x, None, norm_weight, eps)[0])
    return activate_triton(out, "silu") if gated else out


def add_linear_triton(x: Tensor, linear: Linear, residual: Tensor) -> Tensor:
    weight = _plain_weight(linear)
    if weight is None:
        return add_linear(x, linear, residual)
    if len(x) == 1 and x.shape[1] <= _MOST_INPUTS:
        return _launch(x, weight, None, residual, 0.0, False)
    return residual.addmm_(x, weight.T)
