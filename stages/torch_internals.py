"""Every private name of PyTorch that is used. pyproject.toml bounds its version, and a test calls each of them."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """In one launch."""
    torch._foreach_copy_(list(targets), list(sources))


def assume(condition: Any) -> None:
    """Tells a trace what holds of its symbolic sizes."""
    torch._check(condition)


def free_unused_pinned_memory() -> None:
    """By itself PyTorch keeps every block that it has pinned."""
    torch._C._host_emptyCache()


def gloo_on_loopback(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    """The public constructor listens on whatever address the host's name has."""
    gloo: Any = torch.distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname="127.0.0.1")]
    options._timeout = timeout
    return gloo(store, rank, size, options)


def pack_as_halves(weight: Tensor, bias: Tensor | None) -> Any:
    """For `multiply_halves`, on an x86 CPU."""
    return torch.ops.quantized.linear_prepack_fp16(weight, bias)


def multiply_halves(x: Tensor, packed: Any) -> Tensor:
    """Float32 arithmetic on float16 weights."""
    return torch.ops.quantized.linear_dynamic_fp16(x, packed)


def multiply_fp8(x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` of FP8 operands, in bfloat16. The scales are [rows, 1] and [1, outputs]."""
    return torch._scaled_mm(x, weight.T, x_scales, weight_scales, bias, out_dtype=torch.bfloat16, use_fast_accum=True)


def cudnn_attention(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """With no mask, of [tokens, heads, dim]. The public function does not give the log-sum-exp, [heads, tokens]."""
    batch = (part.transpose(0, 1)[None] for part in (queries, keys, values))
    out, lses, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(*batch, None, True, scale=scale)
    return out[0].transpose(0, 1).contiguous(), lses.view(queries.shape[1], -1)
