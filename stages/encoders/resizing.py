"""Resizing on any device, to the same bytes as PyTorch's or Pillow's on the host.

The host's resize uses fixed point. The GPU's uses floats, which changes some bytes by one, and so changes the logits.
"""

import functools
import math

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from omnistage.stages.llm.transfers import upload

# Of the filters that it has.
RADII: dict[int, int] = {Image.Resampling.BILINEAR: 1, Image.Resampling.BICUBIC: 2, Image.Resampling.LANCZOS: 3}
MAX_PINNED_PIXELS = 2**22  # an A4 page at 200 dpi; PyTorch never gives pinned memory back
_MOST_BITS = 22


def pixel_bytes(image: Image.Image, device: torch.device) -> Tensor:
    """As [1, 4, height, width], with Pillow's spare byte in each pixel: dropping it takes longer than the copy."""
    pinned = device.type == "cuda" and image.width * image.height <= MAX_PINNED_PIXELS
    pixels = torch.empty(image.height, image.width, 4, dtype=torch.uint8, pin_memory=pinned)
    view = Image.frombuffer("RGBX", image.size, pixels.numpy(), "raw", "RGBX", 0, 1)
    view.im.paste(image.im, (0, 0, *image.size))  # `view.paste` would write to a copy
    return pixels.permute(2, 0, 1)[None]


def resize_exactly(pixels: Tensor, height: int, width: int, resample: int, as_pillow: bool = False) -> Tensor:
    """`pixels` are contiguous bytes, as [height, width, 4].

    The width goes first. Pillow may take the height first if that shrinks far more, which moves some bytes a little.
    """
    for dim, length in ((1, width), (0, height)):
        if pixels.shape[dim] != length:
            pixels = _resize_along(pixels, dim, length, RADII[resample], as_pillow)
    return pixels


def _resize_along(pixels: Tensor, dim: int, length: int, radius: int, as_pillow: bool) -> Tensor:
    table, bits = _taps(pixels.shape[dim], length, radius, as_pillow)
    sources, weights = upload(table, pixels.device, torch.int32)
    shape = (*pixels.shape[:dim], length, *pixels.shape[dim + 1 :])
    total = torch.full(shape, 1 << bits - 1, dtype=torch.int32, device=pixels.device)
    whole = pixels.view(torch.int32)  # so that a pixel is gathered as one number
    for source, weight in zip(sources, weights[:, :, None] if dim else weights[:, :, None, None]):
        total.addcmul_(whole.index_select(dim, source).view(torch.uint8), weight)
    return total.bitwise_right_shift_(bits).clamp_(0, 255).to(torch.uint8)


@functools.lru_cache(64)
def _taps(given: int, wanted: int, radius: int, as_pillow: bool) -> tuple[np.ndarray, int]:
    """Each output pixel's sources and weights, as [2, taps, wanted], and the weights' number of fractional bits."""
    scale = given / wanted
    stretch = max(scale, 1)
    centres = scale * (np.arange(wanted) + 0.5)
    firsts, stops = (np.clip(centres + side * radius * stretch + 0.5, 0, given).astype(int) for side in (-1, 1))
    sources = firsts + np.arange((stops - firsts).max())[:, None]
    x = np.abs((sources - centres + 0.5) * (1 / stretch))
    cubic = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2)
    weights = (1 - x, cubic, np.sinc(x) * np.sinc(x / 3))[radius - 1] * ((x < radius) & (sources < stops))
    weights /= weights.sum(0)
    fitting = math.ceil(math.log2((2**15 - 0.5) / weights.max())) - 1  # PyTorch's weights have 16 bits
    bits = _MOST_BITS if as_pillow else min(_MOST_BITS, fitting)
    fixed = np.trunc(weights * 2**bits + np.copysign(0.5, weights))
    return np.array([sources.clip(max=given - 1), fixed], np.int32), bits
