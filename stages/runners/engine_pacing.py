"""Deadline scheduling for the engines of spoken replies: an Omni model's thinker, and a talker."""

import time
from collections.abc import Collection, Mapping
from typing import Any

from omnistage.stages.host.deadlines import PATIENCE_S, DeadlineScheduler, PlaybackBuffer
from omnistage.stages.host.runner import Defer, Wait
from omnistage.stages.llm.engine.step_queue import StepQueue


class EnginePacer(DeadlineScheduler):
    def __init__(self, claims_folder: str, steps: StepQueue[Any]) -> None:
        super().__init__(claims_folder)
        self._steps = steps

    def next_batch[T](self, work: Mapping[T, PlaybackBuffer], decodes: Collection[T]) -> list[T]:
        """A prefill reads all the weights anyway, so every decode joins it. A newcomer's own decodes run alone."""
        chosen = self.choose(work, in_flight=bool(self._steps))
        if len(chosen) < len(work) and (self.is_late or any(piece not in decodes for piece in chosen)):
            return list(dict.fromkeys([*chosen, *decodes]))
        return chosen

    def after_step[T](self, work: Mapping[T, PlaybackBuffer], batch: list[T], stepped: bool) -> bool | Wait | Defer:
        """Among several listeners no step is queued behind another, since a newcomer would wait for both."""
        if self._steps and len(work) > 1 and any(playback.has_listener for playback in work.values()):
            return Wait(time.monotonic() + PATIENCE_S, self._steps.have_ended)
        return stepped or (len(batch) < len(work) and self.defer())
