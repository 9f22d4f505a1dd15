"""Continuous batching: which positions of which sequences the next step computes."""

import hashlib
from array import array
from collections.abc import Collection
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from omnistage.stages.kernels.attention import PAGE
from omnistage.stages.llm.blocks import BlockPool

VARIANT, BEHIND, AHEAD = range(3)  # the rows of a sequence's marks; `Marks` says what they mean
_BUSY_DECODES = 8
_LEAST_PROMPT_TOKENS = 256  # of a busy step


class Sequence:
    """Positions [0, computed) are in `blocks`; the inputs of [computed, length) are known."""

    def __init__(self, positions: np.ndarray) -> None:
        self.prompt_positions = positions
        self.prompt_length = self.length = positions.shape[1]
        self.computed = 0
        self.priority = 0  # the lower runs first, and is pre-empted last; set before it is added
        self.closed = False  # what a step in flight gives it is dropped
        self.blocks: list[int] = []
        self.identities: list[int] = []  # what each position holds, for the prefix cache
        self.shares_prefix = True
        self.cache_salt = ""  # it shares blocks only with those that have the same
        self.cached: int | None = None  # positions that the prefix cache gave at the first start
        self.published = 0
        self.position_shift = float(positions.max()) + 1 - self.prompt_length
        self.marks: np.ndarray | None = None  # [3, prompt + 1]; the last column is every later token's
        self.adapter_slot = 0  # what holds it must be part of `cache_salt`
        self.long = False  # it takes LongRoPE's long frequencies
        self.state_slots: list[int] = []  # a step reads its recurrent state from the first, and writes it to the last
        self.cuts: tuple[int, ...] = ()  # positions at which a chunk must end
        self._digests: list[bytes] = []

    @property
    def reusable(self) -> int:
        """A prefix hit must end here, at the first position whose output is wanted."""
        return self.length - 1

    def digests(self, positions: int) -> list[bytes]:
        """One for each whole block before `positions`, covering all that precedes it too."""
        count = min(positions, len(self.identities)) // PAGE if self.shares_prefix else 0
        for index in range(len(self._digests), count):
            content = array("q", self.identities[index * PAGE : (index + 1) * PAGE]).tobytes()
            if self.marks is not None:  # the same tokens in another pool or under another RoPE have other keys
                content += self.marks_in(index * PAGE, (index + 1) * PAGE).tobytes() + bytes([self.long])
            before = self._digests[-1] if index else self.cache_salt.encode()
            self._digests.append(hashlib.sha256(before + content).digest())
        return self._digests[:count]

    def marks_in(self, start: int, stop: int) -> np.ndarray:
        assert self.marks is not None
        return self.marks.take(np.arange(start, stop), 1, mode="clip")

    def chunk_end(self, stop: int) -> int:
        """A picture that attends both ways is computed whole, even past the step's budget."""
        stop = min([stop, *(cut for cut in self.cuts if cut > self.computed)])
        return stop + int(self.marks_in(stop - 1, stop)[AHEAD, 0])

    def turn_long(self) -> None:
        self.long, self._digests = True, []

    def slots(self, start: int, stop: int) -> np.ndarray:
        positions = np.arange(start, stop)
        blocks = np.array(self.blocks[start // PAGE : -(-stop // PAGE)])
        return blocks[positions // PAGE - start // PAGE] * PAGE + positions % PAGE


S = TypeVar("S", bound=Sequence)


class Span(NamedTuple, Generic[S]):
    sequence: S
    start: int
    stop: int


class Scheduler(Generic[S]):
    """By priority, then first come, first served. When the cache is full the last is pre-empted, to be recomputed."""

    def __init__(
        self, pool: BlockPool, max_step_tokens: int, long_after: int | None = None, busy_step_tokens: int | None = None
    ) -> None:
        """`busy_step_tokens` spreads prompts over more steps while many sequences decode, which then ride along."""
        self.pool = pool
        self.preemptions = self.cache_queries = self.cache_hits = 0
        self._max_step_tokens, self._long_after = max_step_tokens, long_after
        self._busy_step_tokens = busy_step_tokens or max_step_tokens
        self._sequences: dict[S, None] = {}

    def metrics(self) -> dict[str, float]:
        return {
            "kv_blocks": self.pool.capacity,
            "kv_blocks_used": self.pool.capacity - self.pool.free,
            "preemptions_total": self.preemptions,
            "prefix_cache_queried_tokens_total": self.cache_queries,
            "prefix_cache_hit_tokens_total": self.cache_hits,
        }

    def add(self, sequence: S) -> None:
        last = next(reversed(self._sequences), sequence)
        self._sequences[sequence] = None
        if sequence.priority < last.priority:
            self._sequences = dict.fromkeys(sorted(self._sequences, key=lambda s: s.priority))

    def remove(self, sequence: S) -> None:
        self._sequences.pop(sequence, None)
        self.reset(sequence)

    def reset(self, sequence: S) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed, sequence.published = [], 0, 0

    def schedule(self, active: Collection[S]) -> list[Span[S]]:
        """Decodes come first, so that a long prompt never starves them."""
        ready = [s for s in self._sequences if s in active and s.computed < s.length]
        for sequence in ready:
            if self._long_after and sequence.length > self._long_after and not sequence.long:
                sequence.turn_long()
                self.reset(sequence)  # every key changes, so it is recomputed
            if len(sequence.blocks) * PAGE < sequence.length:
                self._grow(sequence, active)
        running = [sequence for sequence in ready if sequence.blocks]
        pending, budget = [sequence.length - sequence.computed for sequence in running], self._max_step_tokens
        if (decodes := pending.count(1)) >= _BUSY_DECODES:
            budget = min(budget, max(self._busy_step_tokens, decodes + _LEAST_PROMPT_TOKENS))
        if len(running) < len(ready):
            ahead = 0
            for sequence in ready:
                if not sequence.blocks and (ahead >= budget or not self._start(sequence, active)):
                    break
                ahead += sequence.length - sequence.computed
            running = [sequence for sequence in ready if sequence.blocks]
        spans = []
        for sequence in sorted(running, key=lambda s: s.length - s.computed > 1):
            if budget <= 0:
                break
            stop = min(sequence.computed + budget, sequence.length)
            if sequence.marks is not None and sequence.computed < sequence.prompt_length:
                stop = sequence.chunk_end(stop)
            spans.append(Span(sequence, sequence.computed, stop))
            budget -= stop - sequence.computed
        return spans

    def room_ahead(self, sequence: S, count: int) -> int:
        """How many of `count` positions past its length it can be given, with nobody pre-empted."""
        if self._long_after and not sequence.long:
            count = max(0, min(count, self._long_after - sequence.length - 1))  # a guess must not turn it long
        while len(sequence.blocks) * PAGE < sequence.length + count and (block := self.pool.acquire([], 1)):
            sequence.blocks += block
        return min(count, len(sequence.blocks) * PAGE - sequence.length)

    def advance(self, spans: list[Span[S]]) -> None:
        """The step was launched, so later steps may read what it writes. Only committed tokens are published."""
        for sequence, _, stop in spans:
            sequence.computed = stop
            if sequence.identities and stop // PAGE > sequence.published:
                digests = sequence.digests(stop)
                for index in range(sequence.published, len(digests)):
                    self.pool.publish(sequence.blocks[index], digests[index])
                sequence.published = len(digests)

    def _start(self, sequence: S, active: Collection[S]) -> bool:
        while (known := self._take(sequence, sequence.digests(sequence.reusable))) is None:
            outranked = [s for s in self._sequences if s.priority > sequence.priority]
            if not self._preempt(outranked + [s for s in self._sequences if s not in active]):
                return False
        sequence.computed, sequence.published = known * PAGE, known
        if sequence.cached is None:
            sequence.cached = sequence.computed
            self.cache_queries += sequence.length
            self.cache_hits += sequence.computed
        return True

    def _take(self, sequence: S, digests: list[bytes]) -> int | None:
        """Gives it its blocks, and tells how many the prefix cache filled. None if there is no room."""
        known = self.pool.match(digests)
        sequence.blocks = self.pool.acquire(known, -(-sequence.length // PAGE) - len(known)) or []
        return len(known) if sequence.blocks else None

    def _grow(self, sequence: S, active: Collection[S]) -> None:
        while sequence.blocks and len(sequence.blocks) * PAGE < sequence.length:
            if block := self.pool.acquire([], 1):
                sequence.blocks += block
            else:
                self._preempt(sorted(self._sequences, key=lambda s: s not in active))

    def _preempt(self, candidates: list[S]) -> bool:
        """Takes the blocks of the last candidate that has any."""
        for victim in reversed(candidates):
            if victim.blocks:
                self.reset(victim)
                self.preemptions += 1
                return True
        return False
