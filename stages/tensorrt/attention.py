"""The towers' kernels in forms that export with dynamic shapes."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from omnistage.stages.kernels import DEFINITIONS

WHOLE = -1


def attend_packed(queries: Tensor, keys: Tensor, values: Tensor, bounds: Tensor, longest: int) -> Tensor:
    """One sequence if `longest` is WHOLE. Otherwise windows, each padded to that length: the cost stays linear."""
    if longest == WHOLE:
        queries, keys, values = (part.transpose(0, 1)[None] for part in (queries, keys, values))
        return F.scaled_dot_product_attention(queries, keys, values)[0].transpose(0, 1)
    places = bounds[:-1, None] + torch.arange(longest)
    real = places < bounds[1:, None]
    query, key, value = (part[torch.where(real, places, 0)].transpose(1, 2) for part in (queries, keys, values))
    mask = torch.where(real, 0.0, -torch.inf).to(queries.dtype)[:, None, None].expand(-1, 1, longest, -1)
    seen = F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(0, 1)
    tokens = torch.arange(queries.shape[0])
    window = (tokens[:, None] >= bounds[1:]).sum(1)
    return seen[window * longest + tokens - bounds[window]]


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> tuple[Tensor, None]:
    """As transformers calls it: with [batch, heads, tokens, dim], and the bounds if they are packed."""
    parts, bounds = (query, key, value), options.get("cu_seq_lens_q")
    if options.get("max_length_q", WHOLE) != WHOLE:
        query, key, value = (part[0].transpose(0, 1) for part in parts)
        return attend_packed(query, key, value, options["cu_seq_lens_q"], options["max_length_q"])[None], None
    if bounds is not None:  # sequences of one length
        query, key, value = (part[0].unflatten(1, (len(bounds) - 1, -1)).transpose(0, 1) for part in parts)
    grouped = key.shape[1] != query.shape[1]
    seen = F.scaled_dot_product_attention(query, key, value, scale=options.get("scaling"), enable_gqa=grouped)
    return seen.transpose(1, 2), None


def use_exported_attention(tower: Any) -> Any:
    """For a tower borrowed from transformers, which hands the bounds only to a name with "flash" in it."""
    transformers.AttentionInterface.register(name := "omnistage_flash_exported", _attend)
    tower.config._attn_implementation = name
    return tower


def _rotate_and_store(*arguments: Any) -> Tensor:
    """A tower stores its keys in order, so the last argument, their slots, need not become a scatter's indices."""
    return DEFINITIONS.rotate_and_store(*arguments[:-1], slice(None))


KERNELS = replace(DEFINITIONS, attend_packed=attend_packed, rotate_and_store=_rotate_and_store)
