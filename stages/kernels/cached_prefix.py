"""A long prefill chunk's attention to the keys before it, by cuDNN, which on Hopper is 1.7 times as fast as ours.

cuDNN reads no paged cache, and takes 45 ms to plan for each new shape. So the keys are gathered in slabs of a few
sizes, the queries are padded, and each slab's result is merged in by its log-sum-exp.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from omnistage.stages.kernels.language import LOG2_E, blocks, compute_capability, jit, power_of_two, tl
from omnistage.stages.torch_internals import cudnn_attention

_SLAB_KEYS = 16384, 8192, 4096, 2048
_QUERY_STEP = 1024
_LEAST_SCORES = 2**23  # with fewer, gathering and merging cost what cuDNN gains
_MERGED_ROWS = 32


class Slab(NamedTuple):
    tokens: slice  # of the step
    keys: slice  # of their sequence


def slabs_of(first_token: int, num_tokens: int, num_cached: int) -> list[Slab]:
    """They cover the chunk's earliest keys, or none."""
    if num_tokens < _QUERY_STEP or num_tokens * num_cached < _LEAST_SCORES:
        return []
    slabs = []
    start = 0
    for size in _SLAB_KEYS:
        while start + size <= num_cached:
            slabs.append(Slab(slice(first_token, first_token + num_tokens), slice(start, start + size)))
            start += size
    return slabs


def takes_cudnn(queries: Tensor, cache: Tensor) -> bool:
    """Only where it has been timed."""
    has_kernel = queries.element_size() == 2 and cache.dtype == queries.dtype and queries.shape[2] == 128
    return has_kernel and compute_capability(queries.device) == (9, 0) and torch.backends.cudnn.is_available()


@jit(do_not_specialize=["rows", "padded_tokens"])
def _merge(
    out: tl.tensor, lses: tl.tensor, other: tl.tensor, other_lses: tl.tensor, rows: tl.tensor, padded_tokens: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, BLOCK_DIM: tl.constexpr, LOG2_E: tl.constexpr,
) -> None:  # fmt: skip
    """`lses` is [tokens, heads] in base 2, and `other_lses` is [heads, padded tokens] in base e."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK_DIM)[None, :]
    inside = (row < rows) & (column < DIM)
    lse = tl.load(lses + row, row < rows, 0.0)
    other_lse = tl.load(other_lses + row % HEADS * padded_tokens + row // HEADS, row < rows, 0.0) * LOG2_E
    peak = tl.maximum(lse, other_lse)
    weight = tl.exp2(lse - peak)
    other_weight = tl.exp2(other_lse - peak)
    at = row.to(tl.int64) * DIM + column
    total = tl.load(out + at, inside, 0.0) * weight + tl.load(other + at, inside, 0.0) * other_weight
    tl.store(out + at, total / (weight + other_weight), inside)
    tl.debug_barrier()  # threads that share a row have all read its log-sum-exp
    tl.store(lses + row, peak + tl.log2(weight + other_weight), row < rows)


def add_slab(out: Tensor, lses: Tensor, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> None:
    """Updates a chunk's `out` and `lses` with more keys. Tensors are [tokens, heads, dim], and `lses` has no dim."""
    count, heads, dim = queries.shape
    if count % _QUERY_STEP:
        queries = F.pad(queries, (0, 0, 0, 0, 0, -count % _QUERY_STEP))
    other, other_lses = cudnn_attention(queries, keys, values, scale)
    _merge[(blocks(count * heads, _MERGED_ROWS),)](
        out, lses, other, other_lses, count * heads, len(queries), heads, dim, _MERGED_ROWS, power_of_two(dim), LOG2_E
    )
