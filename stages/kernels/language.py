"""Triton where it is installed. Elsewhere the kernels' files must still import, for their definitions."""

from typing import Any

try:
    import triton.language as tl
    from triton import jit
    from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
except ImportError:
    tl = gdc_launch_dependents = gdc_wait = None

    def jit(function: Any = None, **options: Any) -> Any:
        return function or jit


__all__ = ["LOG2_E", "blocks", "gdc_launch_dependents", "gdc_wait", "jit", "power_of_two", "tl"]

LOG2_E = 1.4426950408889634


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
