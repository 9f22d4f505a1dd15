"""Scheduling for decoders that keep a recurrent state for each sequence, beside the KV cache."""

from typing import Any

from omnistage.stages.kernels.attention import PAGE
from omnistage.stages.llm.blocks import BlockPool
from omnistage.stages.llm.scheduler import S, Scheduler, Span


class SeatedScheduler(Scheduler[S]):
    """A state sums up a whole prefix, so a prefix hit can end only where one was saved.

    A prompt saves one at its last whole block, and one where it parts from the prompts before it. Saving copies
    nothing: the seat is published, and the next step reads it and writes to a new one.
    """

    def __init__(self, seats: BlockPool, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._seats = seats

    def reset(self, sequence: S) -> None:
        super().reset(sequence)
        self._seats.release(sequence.seats)
        sequence.seats = []

    def commit(self, spans: list[Span[S]]) -> None:
        super().commit(spans)
        for sequence, _, stop in spans:
            self._seats.release(sequence.seats[:-1])
            del sequence.seats[:-1]
            if stop in sequence.cuts and (fresh := self._seats.acquire([], 1)):
                self._seats.publish(sequence.seats[0], sequence.digests(stop)[-1])
                sequence.seats += fresh

    def _take(self, sequence: S, digests: list[bytes]) -> int | None:
        shared = len(self.pool.match(digests))
        hit = next((count for count in range(shared, 0, -1) if self._seats.match([digests[count - 1]])), 0)
        if not (seats := self._seats.acquire(self._seats.match(digests[:hit][-1:]), 1)):
            return None
        if super()._take(sequence, digests[:hit]) is None:
            self._seats.release(seats)
            return None
        sequence.seats = seats
        sequence.cuts = shared * PAGE, len(sequence.digests(sequence.prompt_length - 1)) * PAGE
        return hit
