"""A bidirectional LSTM over one padded sequence. cuDNN takes four times as long, and needs the length on the host."""

from __future__ import annotations

import torch
from torch import Tensor

from omnistage.stages.kernels.language import await_inputs, blocks, early_start, jit, power_of_two, tl

_UNITS = 4  # of a program


def bidirectional_lstm(
    inputs: Tensor,  # [steps, directions, 4 * hidden]: the input's part of each gate, in PyTorch's order
    weight: Tensor,  # [directions, 4 * hidden, hidden]: the recurrent one
    length: Tensor,  # a scalar; the steps from here on are padding
) -> Tensor:
    """[steps, 2 * hidden], with zeros for the padding."""
    out = inputs.new_zeros(len(inputs), 2, weight.shape[2])
    for direction, steps in enumerate((range(int(length)), reversed(range(int(length))))):
        hidden = inputs.new_zeros(weight.shape[2])
        cell = torch.zeros_like(hidden)
        for step in steps:
            keep_new, keep_old, new, show = (inputs[step, direction] + weight[direction] @ hidden).chunk(4)
            cell = keep_old.sigmoid() * cell + keep_new.sigmoid() * new.tanh()
            hidden = show.sigmoid() * cell.tanh()
            out[step, direction] = hidden
    return out.flatten(1)


@jit
def _tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


@jit(do_not_specialize=["number"])
def _lstm_step(
    inputs: tl.tensor, weight: tl.tensor, length: tl.tensor, cells: tl.tensor, out: tl.tensor, number: tl.tensor,
    HIDDEN: tl.constexpr, UNITS: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Some units of one direction. The weights load while the step before still runs."""
    direction = tl.program_id(0)
    unit = tl.program_id(1) * UNITS + tl.arange(0, UNITS)
    column = tl.arange(0, BLOCK)[None, :]
    inside = unit < HIDDEN
    rows = weight + (direction * 4 * HIDDEN + unit[:, None]) * HIDDEN + column
    has_weight = inside[:, None] & (column < HIDDEN)
    keep_new_weights = tl.load(rows, has_weight, 0.0)
    keep_old_weights = tl.load(rows + HIDDEN * HIDDEN, has_weight, 0.0)
    new_weights = tl.load(rows + 2 * HIDDEN * HIDDEN, has_weight, 0.0)
    show_weights = tl.load(rows + 3 * HIDDEN * HIDDEN, has_weight, 0.0)
    await_inputs(EARLY)
    count = tl.load(length)
    if number < count:
        step = tl.where(direction == 0, number, count - 1 - number)
        before = step - 1 + 2 * direction
        hidden = tl.load(out + (2 * before + direction) * HIDDEN + column, (column < HIDDEN) & (number > 0), 0.0)
        hidden = hidden.to(tl.float32)
        own = inputs + (2 * step + direction) * 4 * HIDDEN + unit
        keep_new = tl.load(own, inside, 0.0) + tl.sum(keep_new_weights * hidden, 1)
        keep_old = tl.load(own + HIDDEN, inside, 0.0) + tl.sum(keep_old_weights * hidden, 1)
        new = tl.load(own + 2 * HIDDEN, inside, 0.0) + tl.sum(new_weights * hidden, 1)
        show = tl.load(own + 3 * HIDDEN, inside, 0.0) + tl.sum(show_weights * hidden, 1)
        # The cells alternate between two rows, since several threads read each.
        old_cell = tl.load(cells + (number % 2 * 2 + direction) * HIDDEN + unit, inside, 0.0)
        cell = tl.sigmoid(keep_old) * old_cell + tl.sigmoid(keep_new) * _tanh(new)
        tl.store(cells + ((number + 1) % 2 * 2 + direction) * HIDDEN + unit, cell, inside)
        tl.store(out + (2 * step + direction) * HIDDEN + unit, tl.sigmoid(show) * _tanh(cell), inside)


def bidirectional_lstm_triton(inputs: Tensor, weight: Tensor, length: Tensor) -> Tensor:
    """One launch a step, so it is for a CUDA graph."""
    hidden = weight.shape[2]
    inputs = inputs.contiguous()
    out = inputs.new_zeros(len(inputs), 2 * hidden)
    cells = inputs.new_zeros(2, 2, hidden, dtype=torch.float32)
    for number in range(len(inputs)):
        _lstm_step[(2, blocks(hidden, _UNITS))](
            inputs, weight, length, cells, out, number, hidden, _UNITS, power_of_two(hidden),
            **early_start(inputs.device),
        )  # fmt: skip
    return out
