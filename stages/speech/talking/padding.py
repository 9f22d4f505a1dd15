"""Lets a model that normalises over a whole sentence run on a padded one, as a CUDA graph needs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from omnistage.stages.kernels import kernels_for
from omnistage.stages.kernels.instance_norm import EPS


class Extent:
    """A sequence with no padding. Time is a tensor's last axis, unless a method says otherwise."""

    def __init__(self, size: int) -> None:
        self.size = size

    def mask(self, steps: int) -> Tensor | None:
        """[steps]: which are not padding, at the sequence's rate or at a multiple of it. None if all."""
        return None

    def zeroed(self, x: Tensor) -> Tensor:
        """A convolution then sees what it would at the sequence's end."""
        return x

    def reflected(self, x: Tensor) -> Tensor:
        """The same, for a transform that pads by reflection."""
        return x

    def instance_norm(self, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        """Of [1, channels, ...]. The result is `zeroed`."""
        return F.group_norm(x, len(scale), scale, shift, EPS)

    def norm_snake(self, x: Tensor, scale: Tensor, shift: Tensor, alpha: Tensor) -> Tensor:
        """An instance norm and then a snake, of [1, channels, 1, steps] in channels-last order."""
        x = self.instance_norm(x, scale, shift)
        return x.addcdiv_((alpha * x).sin_().square_(), alpha)

    def both_ways(self, lstm: Any, x: Tensor) -> Tensor:
        """A `BidirectionalLstm` over [steps, features]."""
        return lstm(x)


class PaddedExtent(Extent):
    def __init__(self, size: int, length: Tensor) -> None:
        """`length` is a scalar on the device."""
        super().__init__(size)
        self._length = length
        self._kernels = kernels_for(length.device)
        self._lengths: dict[int, Tensor] = {}
        self._masks: dict[int, Tensor] = {}

    def mask(self, steps: int) -> Tensor:
        if steps not in self._masks:
            self._masks[steps] = self._indexes(steps) < self._length_at(steps)
        return self._masks[steps]

    def zeroed(self, x: Tensor) -> Tensor:
        return x * self.mask(x.shape[-1])

    def reflected(self, x: Tensor) -> Tensor:
        last = self._length_at(x.shape[-1]) - 1
        return x[..., (last - (self._indexes(x.shape[-1]) - last).abs()).clamp_min(0)]

    def instance_norm(self, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        mask = self.mask(x.shape[-1])
        count = mask.sum()
        per_channel = (1, -1, *[1] * (x.ndim - 2))
        centred = (x - (x * mask).sum(-1, keepdim=True) / count).mul_(mask)
        variance = torch.linalg.vector_norm(centred, dim=-1, keepdim=True).square() / count
        return (
            torch.addcmul(shift.view(per_channel), centred, scale.view(per_channel) * (variance + EPS).rsqrt()) * mask
        )

    def norm_snake(self, x: Tensor, scale: Tensor, shift: Tensor, alpha: Tensor) -> Tensor:
        out = self._kernels.norm_snake(x[0, :, 0].T, scale, shift, alpha.flatten(), self._length_at(x.shape[-1]))
        return out[None, None].permute(0, 3, 1, 2)

    def both_ways(self, lstm: Any, x: Tensor) -> Tensor:
        return self._kernels.bidirectional_lstm(lstm.gate_inputs(x), lstm.recurrent_weight, self._length)

    def _length_at(self, steps: int) -> Tensor:
        """A centred transform has one step more than a multiple."""
        if steps not in self._lengths:
            rate, extra = divmod(steps, self.size)
            self._lengths[steps] = self._length * rate + extra
        return self._lengths[steps]

    def _indexes(self, steps: int) -> Tensor:
        return torch.arange(steps, device=self._length.device)
