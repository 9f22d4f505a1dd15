"""The step that text and speech share: schedule, launch, commit."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from omnistage.stages.llm.engine.cpu_threads import WIDEST_MODEL, ThreadChoice
from omnistage.stages.llm.engine.model_runner import ModelRunner
from omnistage.stages.llm.engine.scheduler import Scheduler, SchedulerOutput
from omnistage.stages.llm.engine.sequence import Sequence
from omnistage.stages.llm.engine.slot_table import SlotWrites
from omnistage.stages.llm.engine.step_queue import StepQueue
from omnistage.stages.llm.sampling.bitmask import Constraint


class EngineCore[S: Sequence, Record](ABC):
    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner
        self.scheduler: Scheduler[S] = runner.new_scheduler()
        self.steps = StepQueue[Record](self._commit, runner.device)
        is_small = runner.device.type == "cpu" and runner.model.config.hidden_size <= WIDEST_MODEL
        self._threads = ThreadChoice() if is_small else None

    def add(self, sequence: S) -> None:
        self.scheduler.add(sequence)

    def remove(self, sequence: S) -> None:
        sequence.closed = True
        self.scheduler.remove(sequence)

    @torch.inference_mode()
    def step(self, active: Collection[S]) -> bool:
        """Tells whether it did anything. If it raises, its sequences are recomputed by later steps."""
        step = self._schedule(active)
        had_pending = bool(self.steps)
        if step:
            try:
                with self._threads.step(step.num_tokens) if self._threads else nullcontext():
                    self._launch(step)
            except Exception:
                for sequence in step.sequences:
                    self.scheduler.reset(sequence)
                raise
        self.steps.commit_due(bool(step), self._extra_depth(step))
        self._after_commits(step)
        return bool(step) or had_pending

    def _launch(self, step: SchedulerOutput[S]) -> None:
        self._prepare(step, self.runner.slots.changes(step.sequences))
        if not step.prefills and not step.constrained_rows:
            token_ids = self.runner.decode(step)
            self.scheduler.advance(step)
        else:
            self.runner.forward(step)
            self.scheduler.advance(step)
            token_ids = self.runner.sample(self._constraints(step))
        record = self._record(step, token_ids)
        # A wait that spins ends a little sooner, which is worth a core only to a lone request.
        self.steps.push(record, token_ids, sleeps=len(self.scheduler.sequences) > 1)
        self._count_samples(step)  # last, so that a step that raised has sampled nothing

    def _schedule(self, active: Collection[S]) -> SchedulerOutput[S]:
        return self.scheduler.schedule(active)

    def _prepare(self, step: SchedulerOutput[S], writes: SlotWrites) -> None:
        self.runner.write_slots(writes)

    def _constraints(self, step: SchedulerOutput[S]) -> list[Constraint | None]:
        """A grammar's next mask depends on the last token. The GPU runs the forward pass meanwhile."""
        if step.constrained_rows:
            self.steps.drain()
        sequences = (step.sample_rows[row] for row in step.constrained_rows)
        return [None if sequence.closed else sequence.constraint for sequence in sequences]

    def _after_commits(self, step: SchedulerOutput[S]) -> None:  # noqa: B027, an optional hook
        """`step` has just been launched, unless it is empty."""

    def _extra_depth(self, step: SchedulerOutput[S]) -> int:
        return 0

    @abstractmethod
    def _record(self, step: SchedulerOutput[S], token_ids: Tensor) -> Record:
        """What `_commit` will need of a step that has been launched."""

    @abstractmethod
    def _count_samples(self, step: SchedulerOutput[S]) -> None: ...

    @abstractmethod
    def _commit(self, record: Record, rows: list[Any]) -> None:
        """Gives each sequence that is still open what it sampled."""
