"""Asynchronous scheduling: steps that have been launched, and whose tokens the host has not read yet."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from omnistage.stages.llm.transfers import copy_event, to_host


class PendingOutput[Record](NamedTuple):
    record: Record  # says whose the rows are
    rows: Tensor  # on the host, once the event has passed
    event: torch.cuda.Event | None


class StepQueue[Record]:
    """The next step is launched before the last one is read, so the GPU never waits for the host."""

    def __init__(self, commit: Callable[[Record, list[Any]], None], device: torch.device) -> None:
        self.depth = 2 if device.type == "cuda" else 1  # steps in flight, just after a launch
        self._commit = commit
        self._is_gpu = device.type == "cuda"
        self._pending = deque[PendingOutput[Record]]()

    def __len__(self) -> int:
        return len(self._pending)

    def push(self, record: Record, rows: Tensor, sleeps: bool = False) -> None:
        """Starts the copy to the host. It is whole together with every copy that was started before it."""
        on_host = to_host(rows) if self._is_gpu else rows.clone()
        self._pending.append(PendingOutput(record, on_host, copy_event(sleeps) if self._is_gpu else None))

    def commit_due(self, launched: bool, extra_depth: int = 0) -> None:
        """Commits the steps that have ended, and waits until there is room. With none launched, it waits for one."""
        kept = self.depth + extra_depth - 1 if launched else len(self._pending) - 1
        while self._pending and (len(self._pending) > kept or self._has_ended(self._pending[0])):
            self._commit_oldest()

    def have_ended(self) -> bool:
        return not self._pending or self._pending[-1].event is None or self._has_ended(self._pending[-1])

    def drain(self) -> None:
        while self._pending:
            self._commit_oldest()

    def _commit_oldest(self) -> None:
        oldest = self._pending[0]
        if oldest.event:
            oldest.event.synchronize()
        self._pending.popleft()
        self._commit(oldest.record, oldest.rows.tolist())

    @staticmethod
    def _has_ended(pending: PendingOutput[Record]) -> bool:
        return pending.event is not None and pending.event.query()
