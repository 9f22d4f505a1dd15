"""Scheduling for decoders that keep a recurrent state for each sequence, beside the KV cache."""

from typing import Any

from omnistage.stages.kernels.attention import BLOCK_SIZE
from omnistage.stages.llm.cache.block_pool import BlockPool
from omnistage.stages.llm.engine.scheduler import Scheduler, SchedulerOutput
from omnistage.stages.llm.engine.sequence import Sequence


class StateScheduler[S: Sequence](Scheduler[S]):
    """A state sums up a whole prefix, so a prefix hit can end only where one was saved.

    A prompt saves one at its last whole block, and one where it parts from the prompts before it. Saving copies
    nothing: the state slot is published, and the next step reads it and writes to a new one.
    """

    def __init__(self, state_pool: BlockPool, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.state_pool = state_pool

    def reset(self, sequence: S) -> None:
        super().reset(sequence)
        self.state_pool.release(sequence.state_slots)
        sequence.state_slots = []

    def room_ahead(self, sequence: S, count: int) -> int:
        """Accepted draft tokens advance a state in place, so it must be the sequence's own."""
        return super().room_ahead(sequence, count) if len(sequence.state_slots) == 1 else 0

    def advance(self, step: SchedulerOutput[S]) -> None:
        super().advance(step)
        for sequence in [own for own in step.sequences if len(own.state_slots) > 1]:
            self.state_pool.release(sequence.state_slots[:-1])
            del sequence.state_slots[:-1]
        for sequence, _, stop in step.prefills:
            fresh = self.state_pool.acquire([], 1) if stop in sequence.cuts else None
            if fresh:
                self.state_pool.publish(sequence.state_slots[0], sequence.block_hashes(stop)[-1])
                sequence.state_slots += fresh

    def _allocate(self, sequence: S, hashes: list[bytes]) -> int | None:
        num_shared = len(self.pool.match(hashes))
        num_hits = next((count for count in range(num_shared, 0, -1) if self.state_pool.match([hashes[count - 1]])), 0)
        state_slots = self.state_pool.acquire(self.state_pool.match(hashes[:num_hits][-1:]), 1)
        if not state_slots:
            return None
        if super()._allocate(sequence, hashes[:num_hits]) is None:
            self.state_pool.release(state_slots)
            return None
        sequence.state_slots = state_slots
        last_whole_block = len(sequence.block_hashes(sequence.prompt_length - 1))
        sequence.cuts = (num_shared * BLOCK_SIZE, last_whole_block * BLOCK_SIZE)
        return num_hits
