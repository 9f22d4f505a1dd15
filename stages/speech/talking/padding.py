"""Lets a model that normalises over a whole sentence run on a padded one, as a CUDA graph needs."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

_EPS = 1e-5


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
        return F.group_norm(x, len(scale), scale, shift, _EPS)

    def both_ways(self, lstm: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """A bidirectional LSTM over [steps, features]."""
        return lstm(x)


class PaddedExtent(Extent):
    def __init__(self, size: int, length: Tensor) -> None:
        """`length` is a scalar on the device."""
        super().__init__(size)
        self._length = length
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
            torch.addcmul(shift.view(per_channel), centred, scale.view(per_channel) * (variance + _EPS).rsqrt()) * mask
        )

    def both_ways(self, lstm: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """The backward direction must begin at the last real step, so it reads a copy whose padding comes first."""
        indexes = self._indexes(self.size)
        outputs = lstm(torch.stack([x, x[(indexes + self._length) % self.size]], 1))
        width = outputs.shape[2] // 2
        return torch.cat([outputs[:, 0, :width], outputs[(indexes - self._length) % self.size, 1, width:]], 1)

    def _length_at(self, steps: int) -> Tensor:
        """A centred transform has one step more than a multiple."""
        rate, extra = divmod(steps, self.size)
        return self._length * rate + extra

    def _indexes(self, steps: int) -> Tensor:
        return torch.arange(steps, device=self._length.device)
