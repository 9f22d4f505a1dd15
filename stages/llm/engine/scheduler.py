"""Continuous batching: which sequences the next step decodes, and which chunks of prompts it prefills."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from omnistage.stages.host.request_queue import RequestQueue
from omnistage.stages.kernels.attention import BLOCK_SIZE
from omnistage.stages.llm.cache.block_pool import BlockPool
from omnistage.stages.llm.engine.sequence import Sequence

_BUSY_DECODES = 8
_LEAST_PREFILL_TOKENS = 256  # of a busy step
_BACKLOG_STEPS = 16  # a busy step grows until so many of its size would prefill all the long prompts


class Prefill[S: Sequence](NamedTuple):
    """A chunk of a prompt, or of a pre-empted sequence that is being recomputed."""

    sequence: S
    start: int
    stop: int

    @property
    def samples(self) -> bool:
        return self.stop == self.sequence.length and self.sequence.samples


@dataclass
class SchedulerOutput[S: Sequence]:
    """A step's tokens are its decodes, each followed by its draft tokens, and then its prefills."""

    decodes: list[S]
    prefills: list[Prefill[S]] = field(default_factory=list)
    num_drafts: dict[S, int] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.decodes or self.prefills)

    @property
    def sequences(self) -> list[S]:
        return self.decodes + [prefill.sequence for prefill in self.prefills]

    @property
    def num_tokens(self) -> int:
        return len(self.decodes) + sum(self.num_drafts.values()) + sum(own.stop - own.start for own in self.prefills)

    @cached_property
    def decode_rows(self) -> list[S]:
        """The sequence of each token that precedes the prefills."""
        if not self.num_drafts:
            return self.decodes
        return [sequence for sequence in self.decodes for _ in range(1 + self.num_drafts.get(sequence, 0))]

    @cached_property
    def decode_offsets(self) -> list[int]:
        """For each of `decode_rows`, 0, or which of its sequence's draft tokens it is."""
        if not self.num_drafts:
            return [0] * len(self.decodes)
        return [offset for sequence in self.decodes for offset in range(1 + self.num_drafts.get(sequence, 0))]

    @cached_property
    def sample_rows(self) -> list[S]:
        """The sequence of each row of logits."""
        return self.decode_rows + [prefill.sequence for prefill in self.prefills if prefill.samples]

    @cached_property
    def constrained_rows(self) -> list[int]:
        return [row for row, sequence in enumerate(self.sample_rows) if sequence.constraint]


class Scheduler[S: Sequence]:
    """By priority, then first come, first served. When the cache is full the last is pre-empted, to be recomputed."""

    def __init__(
        self,
        pool: BlockPool,
        num_slots: int,
        max_step_tokens: int,
        long_after: int | None = None,
        busy_step_tokens: int | None = None,
    ) -> None:
        """`busy_step_tokens` spreads prefills over more steps while many sequences decode, which then ride along."""
        self.pool = pool
        self.max_step_tokens = max_step_tokens
        self.sequences = RequestQueue[S](lambda sequence: sequence.priority)
        self.preemptions = 0
        self.cache_queries = 0
        self.cache_hits = 0
        self._long_after = long_after
        self._busy_step_tokens = busy_step_tokens or max_step_tokens
        self._free_slots = list(range(num_slots, 0, -1))

    def metrics(self) -> dict[str, float]:
        return {
            "kv_blocks": self.pool.capacity,
            "kv_blocks_used": self.pool.capacity - self.pool.free,
            "preemptions_total": self.preemptions,
            "prefix_cache_queried_tokens_total": self.cache_queries,
            "prefix_cache_hit_tokens_total": self.cache_hits,
        }

    def add(self, sequence: S) -> None:
        self.sequences.add(sequence)

    def remove(self, sequence: S) -> None:
        self.sequences.discard(sequence)
        self.reset(sequence)

    def reset(self, sequence: S) -> None:
        """Frees all that it holds. The prefix cache keeps its output's blocks, for a next turn or for recomputing."""
        self._publish(sequence)
        self.pool.release(sequence.blocks)
        self._free_slot(sequence)
        sequence.blocks = []
        sequence.num_computed = 0
        sequence.num_published = 0

    def schedule(self, active: Collection[S]) -> SchedulerOutput[S]:
        """Decodes come first, so that a long prompt never starves them."""
        ready = [s for s in self.sequences if s.num_computed < s.length and s in active and not s.closed]
        if self._long_after:
            for sequence in [s for s in ready if s.length > self._long_after and not s.long]:
                self.reset(sequence)  # every key changes, so it is recomputed
                sequence.turn_long()
        for sequence in [s for s in ready if s.blocks and (not s.slot or len(s.blocks) * BLOCK_SIZE < s.length)]:
            self._grow(sequence, active)
        decodes = _decodes_among(ready)
        if len(decodes) == len(ready):
            return SchedulerOutput(decodes[: self.max_step_tokens])
        budget = self._token_budget(ready, len(decodes))
        self._start_waiting(ready, budget, active)
        decodes = _decodes_among(ready)[:budget]  # a start may have pre-empted some
        unfinished = [s for s in ready if s.slot and (s.num_computed + 1 < s.length or s.length == s.prompt_length)]
        return SchedulerOutput(decodes, _prefills(unfinished, budget - len(decodes)))

    def room_ahead(self, sequence: S, count: int) -> int:
        """How many of `count` tokens past its length it can be given, with nobody pre-empted."""
        if self._long_after and not sequence.long:
            count = max(0, min(count, self._long_after - sequence.length - 1))  # a draft must not turn it long
        return min(count, self.pool.extend(sequence.blocks, sequence.length + count) - sequence.length)

    def advance(self, step: SchedulerOutput[S]) -> None:
        """The step was launched, so later steps may read what it writes."""
        for sequence in step.decode_rows:
            sequence.num_computed += 1
        for sequence, _, stop in step.prefills:
            sequence.num_computed = stop
            self._publish(sequence)

    def _token_budget(self, ready: list[S], num_decodes: int) -> int:
        """Short steps keep the decodes' pauses short, but prefill less efficiently. So long prompts lengthen them."""
        if num_decodes < _BUSY_DECODES:
            return self.max_step_tokens
        backlog = sum(max(0, s.prompt_length - s.num_computed) for s in ready if s.prompt_length > self.max_step_tokens)
        wanted = max(self._busy_step_tokens, num_decodes + _LEAST_PREFILL_TOKENS, backlog // _BACKLOG_STEPS)
        return min(self.max_step_tokens, wanted)

    def _publish(self, sequence: S) -> None:
        hashes = sequence.block_hashes(sequence.num_computed)
        for index in range(sequence.num_published, len(hashes)):
            self.pool.publish(sequence.blocks[index], hashes[index])
        sequence.num_published = len(hashes)

    def _start_waiting(self, ready: list[S], budget: int, active: Collection[S]) -> None:
        for sequence in ready:
            if not sequence.blocks and (budget <= 0 or not self._start(sequence, active)):
                return
            budget -= sequence.length - sequence.num_computed

    def _start(self, sequence: S, active: Collection[S]) -> bool:
        if not self._take_slot(sequence, active):
            return False
        hashes = sequence.block_hashes(sequence.reusable)
        while (num_hits := self._allocate(sequence, hashes)) is None:
            outranked = [s for s in self.sequences if s.priority > sequence.priority]
            if not self._preempt(outranked + [s for s in self.sequences if s not in active]):
                self._free_slot(sequence)
                return False
        sequence.num_computed = num_hits * BLOCK_SIZE
        sequence.num_published = num_hits
        if sequence.num_cached is None:
            sequence.num_cached = sequence.num_computed
            self.cache_queries += sequence.length
            self.cache_hits += sequence.num_computed
        return True

    def _allocate(self, sequence: S, hashes: list[bytes]) -> int | None:
        """Gives it its blocks, and tells how many the prefix cache filled. None if there is no room."""
        hits = self.pool.match(hashes)
        sequence.blocks = self.pool.acquire(hits, -(-sequence.length // BLOCK_SIZE) - len(hits)) or []
        return len(hits) if sequence.blocks else None

    def _grow(self, sequence: S, active: Collection[S]) -> None:
        while sequence.blocks and self.pool.extend(sequence.blocks, sequence.length) < sequence.length:
            self._make_room(active)
        if sequence.blocks and not sequence.slot:
            self._take_slot(sequence, active)

    def _make_room(self, active: Collection[S]) -> None:
        """For a running sequence. Paused sequences are pre-empted first."""
        self._preempt(sorted(self.sequences, key=lambda s: s not in active))

    def _take_slot(self, sequence: S, active: Collection[S]) -> bool:
        """A paused sequence gives up its slot and keeps its blocks: the host can write the slot again."""
        if sequence.num_committed < sequence.num_sampled:  # but only once it has read all its tokens
            return False
        if not self._free_slots:
            paused = next((s for s in reversed(self.sequences) if s.slot and (s.closed or s not in active)), None)
            if paused is None:
                return False
            self._free_slot(paused)
        sequence.slot = self._free_slots.pop()
        return True

    def _free_slot(self, sequence: S) -> None:
        if sequence.slot:
            self._free_slots.append(sequence.slot)
        sequence.slot = 0
        sequence.num_blocks_in_slot = 0

    def _preempt(self, candidates: list[S]) -> bool:
        """Takes the blocks of the last candidate that has any."""
        for victim in reversed(candidates):
            if victim.blocks:
                self.reset(victim)
                self.preemptions += 1
                return True
        return False


def _decodes_among[S: Sequence](ready: list[S]) -> list[S]:
    return [s for s in ready if s.slot and s.num_computed + 1 == s.length > s.prompt_length]


def _prefills[S: Sequence](sequences: list[S], budget: int) -> list[Prefill[S]]:
    prefills = []
    for sequence in sequences:
        if budget <= 0:
            break
        stop = min(sequence.num_computed + budget, sequence.length)
        if sequence.metadata is not None and sequence.num_computed < sequence.prompt_length:
            stop = sequence.chunk_end(stop)
        prefills.append(Prefill(sequence, sequence.num_computed, stop))
        budget -= stop - sequence.num_computed
    return prefills
