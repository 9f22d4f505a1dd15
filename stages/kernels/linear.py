"""A weight matrix, kept in the form that its device multiplies fastest."""

import torch
import torch.nn.functional as F
from torch import Tensor


class Linear:
    """A CPU decodes as fast as it can read the weights. So 16-bit ones stay that small, with float32 arithmetic."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight, bias) if _packs_exactly(weight) else None
        self._plain = () if self._packed is not None else (weight, bias)

    def __call__(self, x: Tensor) -> Tensor:
        if self._packed is None:
            return F.linear(x, *self._plain)
        return torch.ops.quantized.linear_dynamic_fp16(x, self._packed)


def _packs_exactly(weight: Tensor) -> bool:
    """Whether float16 holds the matrix to within float32's own rounding, as it does a bfloat16 checkpoint's."""
    if not (weight.is_cpu and weight.dtype == torch.float32 and torch.backends.quantized.engine in ("x86", "fbgemm")):
        return False
    return bool(weight.numel() and (weight - weight.half()).norm() <= 2**-24 * weight.norm())


class TritonLinear(Linear):
    pass
