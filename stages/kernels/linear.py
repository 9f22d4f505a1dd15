"""The product with a weight matrix, in the way that its device does fastest."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from omnistage.stages.kernels.language import blocks, early_start, gdc_launch_dependents, gdc_wait, jit, tl
from omnistage.stages.kernels.packed import Packed
from omnistage.stages.kernels.packed_linear import PackedLinear
from omnistage.stages.torch_internals import multiply_halves, pack_as_halves


def linear(weight: Tensor, bias: Tensor | None = None) -> Callable[[Tensor], Tensor]:
    """A CPU decodes as fast as it can read the weights. So 16-bit ones stay that small, with float32 arithmetic."""
    if _packs_exactly(weight):
        return partial(multiply_halves, packed=pack_as_halves(weight, bias))
    return partial(F.linear, weight=weight, bias=bias)


def _packs_exactly(weight: Tensor) -> bool:
    """Whether float16 holds the matrix to within float32's own rounding, as it does a bfloat16 checkpoint's."""
    if not (weight.is_cpu and weight.dtype == torch.float32 and torch.backends.quantized.engine in ("x86", "fbgemm")):
        return False
    return bool(weight.numel() and (weight - weight.half()).norm() <= 2**-24 * weight.norm())


@jit
def _multiply_row(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BIAS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """EARLY starts it while the kernel before still runs: the weights do not depend on that one."""
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tl.arange(0, BLOCK_K)
    rows = weight + tl.minimum(n, N - 1).to(tl.int64)[:, None] * K + k[None, :]
    if EARLY:
        gdc_launch_dependents()
    first = tl.load(rows, k[None, :] < K, 0.0)
    if EARLY:
        gdc_wait()
    total = first.to(tl.float32) * tl.load(x + k, k < K, 0.0).to(tl.float32)[None, :]
    for offset in range(BLOCK_K, K, BLOCK_K):
        weights = tl.load(rows + offset, k[None, :] < K - offset, 0.0).to(tl.float32)
        total += weights * tl.load(x + offset + k, k < K - offset, 0.0).to(tl.float32)[None, :]
    result = tl.sum(total, 1)
    if BIAS:
        result += tl.load(bias + n, n < N, 0.0).to(tl.float32)
    tl.store(out + n, result, n < N)


class RowLinear:
    """For one row, cuBLAS takes up to four times as long as reading the weights does."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.weight = weight.contiguous()
        self.bias = bias
        rows, width = weight.shape
        # Few rows need small blocks, to fill the GPU.
        block_n, block_k, warps = (2, 2048, 8) if rows <= 1024 < width else (4, 512 if width <= 1024 else 1024, 4)
        self._grid = (blocks(rows, block_n),)
        self._sizes = (rows, width, block_n, block_k, bias is not None)
        self._options = {"num_warps": warps, **early_start(weight.device)}

    def __call__(self, x: Tensor) -> Tensor:
        weight = self.weight
        bias = self.bias
        if x.numel() != weight.shape[1] or not weight.numel():
            return F.linear(x, weight, bias)
        out = x.new_empty(*x.shape[:-1], len(weight))
        inputs = x.contiguous(), weight, weight if bias is None else bias
        _multiply_row[self._grid](*inputs, out, *self._sizes, **self._options)
        return out


def linear_triton(weight: Tensor | Packed, bias: Tensor | None = None) -> Callable[[Tensor], Tensor]:
    return PackedLinear(weight, bias) if isinstance(weight, Packed) else RowLinear(weight, bias)
