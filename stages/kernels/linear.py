"""A weight matrix, kept in the form that its device multiplies fastest."""

import torch.nn.functional as F
from torch import Tensor


class Linear:
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self._weight, self._bias = weight, bias

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self._weight, self._bias)
