"""Scheduling for decoders with sliding-window layers, whose keys and values have a pool of their own."""

from collections.abc import Collection
from typing import Any

from omnistage.stages.kernels.attention import BLOCK_SIZE
from omnistage.stages.kernels.language import blocks
from omnistage.stages.llm.cache.block_pool import SCRATCH_BLOCK, BlockPool
from omnistage.stages.llm.engine.scheduler import Scheduler, SchedulerOutput
from omnistage.stages.llm.engine.sequence import BEHIND, Sequence


class SlidingWindowScheduler[S: Sequence](Scheduler[S]):
    """A sequence holds that pool's blocks only from the start of its window to the end of its next step.

    Those that it has left stay in the prefix cache until they are evicted. A prefix hit can end only where the whole
    window before it is still there.
    """

    def __init__(self, window: int, window_pool: BlockPool, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.window_pool = window_pool
        self._window = window

    def metrics(self) -> dict[str, float]:
        pool = self.window_pool
        return super().metrics() | {"window_blocks": pool.capacity, "window_blocks_used": pool.capacity - pool.free}

    def reset(self, sequence: S) -> None:
        super().reset(sequence)
        self.window_pool.release(sequence.window_blocks[sequence.first_window_block :])
        sequence.window_blocks = []
        sequence.first_window_block = 0

    def schedule(self, active: Collection[S]) -> SchedulerOutput[S]:
        running = [sequence for sequence in self.sequences if sequence.blocks]
        for sequence in running:
            self._release_passed(sequence)
        for sequence in running:
            if len(sequence.window_blocks) * BLOCK_SIZE < sequence.length and sequence in active:
                self._grow_window(sequence, active)
        return super().schedule(active)

    def room_ahead(self, sequence: S, count: int) -> int:
        count = super().room_ahead(sequence, count)
        return min(count, self.window_pool.extend(sequence.window_blocks, sequence.length + count) - sequence.length)

    def _publish(self, sequence: S) -> None:
        first = max(sequence.num_published, sequence.first_window_block)
        super()._publish(sequence)
        hashes = sequence.block_hashes(sequence.num_computed)
        for index in range(first, len(hashes)):
            self.window_pool.publish(sequence.window_blocks[index], hashes[index])

    def _allocate(self, sequence: S, hashes: list[bytes]) -> int | None:
        num_hits = self._longest_hit(sequence, hashes[: len(self.pool.match(hashes))])
        first = self._first_block_seen(sequence, num_hits * BLOCK_SIZE)
        hits = self.window_pool.match(hashes[first:num_hits])
        stop = self._next_stop(sequence, num_hits * BLOCK_SIZE)
        held = self.window_pool.acquire(hits, blocks(stop, BLOCK_SIZE) - num_hits)
        if held is None:
            return None
        if super()._allocate(sequence, hashes[:num_hits]) is None:
            self.window_pool.release(held)
            return None
        sequence.window_blocks = [SCRATCH_BLOCK] * first + held
        sequence.first_window_block = first
        return num_hits

    def _longest_hit(self, sequence: S, hashes: list[bytes]) -> int:
        """The most blocks of this prefix whose last window the pool still has."""
        num_hits = len(hashes)
        while num_hits:
            first = self._first_block_seen(sequence, num_hits * BLOCK_SIZE)
            num_found = len(self.window_pool.match(hashes[first:num_hits]))
            if first + num_found == num_hits:
                break
            num_hits = first + num_found
        return num_hits

    def _release_passed(self, sequence: S) -> None:
        # `num_computed` counts draft tokens in flight, and the window moves back if they are rejected.
        next_index = min(sequence.num_computed, sequence.prompt_length + sequence.num_committed)
        first = self._first_block_seen(sequence, next_index)
        if first > sequence.first_window_block:
            self._publish(sequence)
            # In this order the pool evicts the earliest first, since a later turn needs only the last window.
            self.window_pool.release(sequence.window_blocks[sequence.first_window_block : first][::-1])
            sequence.first_window_block = first

    def _grow_window(self, sequence: S, active: Collection[S]) -> None:
        stop = self._next_stop(sequence, sequence.num_computed)
        while sequence.blocks and self.window_pool.extend(sequence.window_blocks, stop) < stop:
            self._make_room(active)

    def _first_block_seen(self, sequence: S, index: int) -> int:
        """By the token at `index`, or any later one. A token in an image may see all of that image."""
        behind = self._window - 1
        if index < sequence.prompt_length:
            behind = max(behind, int(sequence.metadata_in(index, index + 1)[BEHIND, 0]))
        return max(0, index - behind) // BLOCK_SIZE

    def _next_stop(self, sequence: S, start: int) -> int:
        """The furthest that a step from `start` can reach."""
        stop = min(sequence.length, start + self.max_step_tokens)
        return sequence.chunk_end(stop) if start < sequence.prompt_length else stop
