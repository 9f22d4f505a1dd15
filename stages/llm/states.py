"""Scheduling for decoders that keep a recurrent state for each sequence, beside the KV cache."""

from typing import Any

from omnistage.stages.kernels.attention import PAGE
from omnistage.stages.llm.blocks import BlockPool
from omnistage.stages.llm.scheduler import S, Scheduler, Span


class StateScheduler(Scheduler[S]):
    """A state sums up a whole prefix, so a prefix hit can end only where one was saved.

    A prompt saves one at its last whole block, and one where it parts from the prompts before it. Saving copies
    nothing: the state slot is published, and the next step reads it and writes to a new one.
    """

    def __init__(self, state_slots: BlockPool, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._state_slots = state_slots

    def reset(self, sequence: S) -> None:
        super().reset(sequence)
        self._state_slots.release(sequence.state_slots)
        sequence.state_slots = []

    def room_ahead(self, sequence: S, count: int) -> int:
        return super().room_ahead(sequence, count) if len(sequence.state_slots) == 1 else 0  # it settles in place

    def advance(self, spans: list[Span[S]]) -> None:
        super().advance(spans)
        for sequence, _, stop in spans:
            self._state_slots.release(sequence.state_slots[:-1])
            del sequence.state_slots[:-1]
            if stop in sequence.cuts and (fresh := self._state_slots.acquire([], 1)):
                self._state_slots.publish(sequence.state_slots[0], sequence.digests(stop)[-1])
                sequence.state_slots += fresh

    def _take(self, sequence: S, digests: list[bytes]) -> int | None:
        shared = len(self.pool.match(digests))
        hit = next((count for count in range(shared, 0, -1) if self._state_slots.match([digests[count - 1]])), 0)
        if not (state_slots := self._state_slots.acquire(self._state_slots.match(digests[:hit][-1:]), 1)):
            return None
        if super()._take(sequence, digests[:hit]) is None:
            self._state_slots.release(state_slots)
            return None
        sequence.state_slots = state_slots
        sequence.cuts = shared * PAGE, len(sequence.digests(sequence.prompt_length - 1)) * PAGE
        return hit
