"""Attention within each of several sequences that are packed end to end, as encoders have them."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def attend_packed(queries: Tensor, keys: Tensor, values: Tensor, bounds: Tensor, longest: int) -> Tensor:
    """Tensors are [tokens, heads, dim], and `bounds` has each sequence's start and the last one's end."""
    parts = []
    for start, stop in pairwise(bounds.tolist()):
        query, key, value = (part[None, start:stop].transpose(1, 2) for part in (queries, keys, values))
        parts.append(F.scaled_dot_product_attention(query, key, value)[0].transpose(0, 1))
    return torch.cat(parts)


def attend_packed_flash(queries: Tensor, keys: Tensor, values: Tensor, bounds: Tensor, longest: int) -> Tensor:
    """One call of PyTorch's flash attention, for the inputs that it takes."""
    if not queries.is_cuda or queries.element_size() != 2 or queries.shape[2] % 8:
        return attend_packed(queries, keys, values, bounds, longest)
    from torch.nn.attention.varlen import varlen_attn

    seen: Any = varlen_attn(queries, keys, values, bounds, bounds, longest, longest)
    return seen
