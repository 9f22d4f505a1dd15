"""The tokens that a step's constraints allow, as one table on the device."""

import functools
import os
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from omnistage.stages.llm.transfers import upload

_MOST_THREADS = 4  # waking more takes longer than they save


class Constraint(Protocol):
    def allowed(self) -> np.ndarray:
        """A bit for each token that may come next, as little-endian uint8."""

    def accept(self, token: int) -> None: ...


class MatcherConstraint:
    """The base of those whose mask llguidance can write straight into the table."""

    def unfilled(self) -> tuple[Any, int] | None:
        """The matcher whose next mask `allowed` would compute, and that mask's bytes. None if it would not."""
        raise NotImplementedError


def mask_table(constraints: Sequence[Constraint | None], device: torch.device) -> Tensor | None:
    """A row for each, or None if nothing is constrained. Bits past the vocabulary mean nothing."""
    matchers, masks, width = list[tuple[Any, int]](), dict[int, np.ndarray](), 0
    for row, constraint in enumerate(constraints):
        if isinstance(constraint, MatcherConstraint) and (unfilled := constraint.unfilled()):
            matchers.append((unfilled[0], row))
            width = max(width, unfilled[1])
        elif constraint:
            masks[row] = constraint.allowed()
            width = max(width, len(masks[row]))
    if not width:
        return None
    table = torch.empty(len(constraints), width, dtype=torch.uint8, pin_memory=device.type == "cuda")
    rows = table.numpy()
    rows[[row for row, constraint in enumerate(constraints) if not constraint]] = 255
    for row, mask in masks.items():
        rows[row, : len(mask)] = mask
    if matchers:
        from llguidance.numpy import fill_next_token_bitmask_par

        fill_next_token_bitmask_par(_executor(), matchers, rows.view(np.int32))
    return upload(table, device, torch.uint8)


@functools.cache
def _executor() -> Any:
    from llguidance import LLExecutor

    return LLExecutor(min(_MOST_THREADS, os.cpu_count() or 1))
