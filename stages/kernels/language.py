"""Triton where it is installed. Elsewhere the kernels' files must still import, for their definitions."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch

try:
    import triton.language as tl
    from triton import jit
    from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait, libdevice
except ImportError:
    tl = gdc_launch_dependents = gdc_wait = libdevice = None

    def jit(function: Any = None, **options: Any) -> Any:
        return function or jit


__all__ = [
    "LOG2_E", "await_inputs", "blocks", "compute_capability", "early_start", "gdc_launch_dependents", "gdc_wait", "jit",
    "libdevice", "power_of_two", "tl",
]  # fmt: skip

LOG2_E = 1.4426950408889634


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


@cache
def compute_capability(device: torch.device) -> tuple[int, int] | None:
    """None on a CPU, where the interpreter runs the kernels."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else None


@cache
def early_start(device: torch.device) -> dict[str, bool]:
    """The launch options for programmatic dependent launch (PDL), which GPUs have from Hopper on.

    With it, a kernel may start while the one before it still runs.
    """
    if (compute_capability(device) or (0, 0)) >= (9, 0):
        return {"EARLY": True, "launch_pdl": True}
    return {"EARLY": False}


@jit
def await_inputs(EARLY: tl.constexpr, AT_ONCE: tl.constexpr = False) -> None:
    """Until this, a kernel that starts early may read only weights, and write nothing. Then the next may start.

    With AT_ONCE the next need not wait even for that, so a product loads while the product before it ends.
    """
    if EARLY:
        if AT_ONCE:
            gdc_launch_dependents()
        gdc_wait()
        if not AT_ONCE:
            gdc_launch_dependents()
