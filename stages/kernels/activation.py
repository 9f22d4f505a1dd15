"""The gated activation of an MLP."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from omnistage.stages.kernels.language import blocks, jit, tl


def gated_silu(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, -1)
    return F.silu(gate) * up


@jit
def _gated_silu(source: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    gate = tl.load(source + row * 2 * WIDTH + column, inside).to(tl.float32)
    up = tl.load(source + (row * 2 + 1) * WIDTH + column, inside).to(tl.float32)
    tl.store(out + row * WIDTH + column, gate * tl.sigmoid(gate) * up, inside)


def gated_silu_triton(gate_and_up: Tensor) -> Tensor:
    rows, width = gate_and_up.shape[0], gate_and_up.shape[1] // 2
    out = gate_and_up.new_empty(rows, width)
    _gated_silu[(rows, blocks(width, 1024))](gate_and_up, out, width, 1024)
    return out
