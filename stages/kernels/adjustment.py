"""A step's penalties, biases and grammar masks, applied to its logits in one pass."""

from __future__ import annotations

import torch
from torch import Tensor

from omnistage.stages.kernels.language import blocks, jit, power_of_two, tl

_BLOCK, _ENTRIES = 8192, 512  # the logits that a program has, and the entries that it reads at once


def mask_bytes(vocabulary: int) -> int:
    return blocks(vocabulary, 32) * 4


def adjust(logits: Tensor, table: Tensor, allowed: Tensor | None) -> Tensor:
    """A float32 copy. `allowed` has a bit for each of a row's tokens, as little-endian uint8.

    `table` is int32, so that one copy brings it: bounds, then the entries' tokens, then their float32 amounts. The
    bounds part the entries into two runs for each row: repetition penalties, and then what is added.
    """
    rows, width = logits.shape
    bounds, (tokens, amounts) = table[: 2 * rows + 1], table[2 * rows + 1 :].tensor_split(2)
    runs, amounts = torch.repeat_interleave(bounds.diff().long()), amounts.view(torch.float32)
    at, is_added = runs // 2 * width + tokens, runs % 2 == 1
    flat = logits.to(torch.float32, copy=True).view(-1)
    repeated, penalty = flat[at[~is_added]], amounts[~is_added]
    flat[at[~is_added]] = torch.where(repeated < 0, repeated * penalty, repeated / penalty)
    out = flat.index_add_(0, at[is_added], amounts[is_added]).view(rows, width)
    if allowed is None:
        return out
    bits = allowed[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=logits.device) & 1
    return out.masked_fill_(bits.flatten(1)[:, :width] == 0, -torch.inf)


@jit(do_not_specialize=["rows"])
def _adjust(
    logits: tl.tensor, table: tl.tensor, allowed: tl.tensor, out: tl.tensor, rows: tl.tensor,
    WIDTH: tl.constexpr, MASK_BYTES: tl.constexpr, BLOCK: tl.constexpr, ENTRIES: tl.constexpr,
) -> None:  # fmt: skip
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token = block * BLOCK + tl.arange(0, BLOCK)
    logit = tl.load(logits + row * WIDTH + token, token < WIDTH).to(tl.float32)
    if allowed is not None:
        byte = tl.load(allowed + row * MASK_BYTES + token // 8, token < WIDTH, 0).to(tl.int32)
        logit = tl.where((byte >> token % 8) & 1 == 1, logit, float("-inf"))
    out += row * WIDTH
    tl.store(out + token, logit, token < WIDTH)
    tokens = table + 2 * rows + 1
    amounts = tokens + tl.load(table + 2 * rows)
    for adds in tl.static_range(2):
        tl.debug_barrier()  # other threads wrote what these read
        stop = tl.load(table + 2 * row + adds + 1)
        for start in range(tl.load(table + 2 * row + adds), stop, ENTRIES):
            entry = start + tl.arange(0, ENTRIES)
            own = tl.load(tokens + entry, entry < stop, 0)
            here = (entry < stop) & (own // BLOCK == block)
            amount = tl.load(amounts + entry, here, 1).to(tl.float32, bitcast=True)
            if adds:
                tl.atomic_add(out + own, amount, here, sem="relaxed")  # a token may have several entries
            else:
                value = tl.load(out + own, here, 0.0)
                tl.store(out + own, tl.where(value < 0, value * amount, value / amount), here)


def adjust_triton(logits: Tensor, table: Tensor, allowed: Tensor | None) -> Tensor:
    rows, width = logits.shape
    out, block = logits.new_empty(rows, width, dtype=torch.float32), min(_BLOCK, power_of_two(width))
    row_bytes = 0 if allowed is None else allowed.shape[1]
    _adjust[(rows, blocks(width, block))](
        logits.contiguous(), table, allowed, out, rows, width, row_bytes, block, _ENTRIES, num_warps=8
    )
    return out
