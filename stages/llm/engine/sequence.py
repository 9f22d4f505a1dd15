"""What the scheduler and the slots know of one generation, be it text or speech."""

import hashlib
from array import array
from collections.abc import Collection
from collections.abc import Sequence as Items

import numpy as np
from torch import Tensor

from omnistage.stages.kernels.attention import BLOCK_SIZE
from omnistage.stages.llm.sampling.bitmask import Constraint
from omnistage.stages.llm.sampling.seeds import seeded
from omnistage.stages.request.options import SamplingParams

VARIANT, BEHIND, AHEAD = range(3)  # the rows of a sequence's metadata; `TokenMetadata` says what they mean
GREEDY = SamplingParams(temperature=0, seed=0)


class Sequence:
    """Tokens [0, num_computed) are in the KV cache, and those up to `length` can be computed next.

    Both count the steps that are in flight, whose tokens the host has not read yet.
    """

    def __init__(
        self, positions: np.ndarray, params: SamplingParams = GREEDY, end_tokens: Collection[int] = ()
    ) -> None:
        self.prompt_positions = positions  # [3, prompt tokens]
        self.prompt_length = positions.shape[1]
        self.position_shift = float(positions.max()) + 1 - self.prompt_length
        self.length = self.prompt_length
        self.num_computed = 0
        self.num_sampled = 0
        self.priority = 0  # the lower runs first, and is pre-empted last; set before it is added
        self.closed = False  # what a step in flight gives it is dropped

        self.params = seeded(params)
        self.predictor_params = GREEDY
        self.end_tokens = end_tokens
        self.constraint: Constraint | None = None
        self.samples = True  # or it only reads its prompt

        self.slot = 0  # its row in the device's tables, or 0
        self.blocks: list[int] = []
        self.num_blocks_in_slot = 0  # none until its slot has been written
        self.window_blocks: list[int] = []  # like `blocks`, for sliding-window layers
        self.first_window_block = 0  # it has released those before this one
        self.num_window_blocks_in_slot = 0
        self.state_slots: list[int] = []  # a step reads its recurrent state from the first, and writes it to the last

        self.cache_ids: list[int] = []  # what the prefix cache hashes for each token
        self.shares_prefix = True
        self.cache_salt = ""  # it shares blocks only with those that have the same
        self.num_cached: int | None = None  # tokens that the prefix cache gave at the first start
        self.num_published = 0  # blocks
        self._block_hashes: list[bytes] = []

        self.metadata: np.ndarray | None = None  # [3, prompt tokens + 1]; the last column stands for all later tokens
        self.adapter_slot = 0  # what holds it must be part of `cache_salt`
        self.long = False  # it takes LongRoPE's long frequencies
        self.cuts: tuple[int, ...] = ()  # indexes at which a prefill chunk must end

    @property
    def num_committed(self) -> int:
        """The samples that the host has read."""
        return self.num_sampled

    @property
    def has_work(self) -> bool:
        return self.num_computed < self.length and not self.closed

    @property
    def reusable(self) -> int:
        """A prefix hit must end here, at the first token whose output is wanted."""
        return self.length - 1

    def reads_hidden_states(self, stop: int) -> bool:
        """Whether a prefill up to `stop` must give the last layer's output for tokens that sample nothing."""
        return False

    def prefill_ids(self, start: int, stop: int) -> Items[int]:
        return [0] * (stop - start)

    def embeds_in(self, start: int, stop: int) -> list[tuple[np.ndarray, Tensor]]:
        """Indexes from `start`, and the [tokens, 1 + deepstack layers, hidden] that stand in for those tokens."""
        return []

    def next_tokens(self) -> Items[int]:
        """The input of its next decode."""
        return ()

    def penalised_tokens(self) -> tuple[Items[int], Items[int]]:
        """Those of its prompt, and those of its output."""
        return (), ()

    def block_hashes(self, num_tokens: int) -> list[bytes]:
        """One for each whole block before `num_tokens`, covering all that precedes it too."""
        count = min(num_tokens, len(self.cache_ids)) // BLOCK_SIZE if self.shares_prefix else 0
        for index in range(len(self._block_hashes), count):
            start = index * BLOCK_SIZE
            content = array("q", self.cache_ids[start : start + BLOCK_SIZE]).tobytes()
            if self.metadata is not None:  # the same tokens in another pool or under another RoPE have other keys
                content += self.metadata_in(start, start + BLOCK_SIZE).tobytes() + bytes([self.long])
            parent = self._block_hashes[-1] if index else self.cache_salt.encode()
            self._block_hashes.append(hashlib.sha256(parent + content).digest())
        return self._block_hashes[:count]

    def metadata_in(self, start: int, stop: int) -> np.ndarray:
        assert self.metadata is not None
        return self.metadata.take(np.arange(start, stop), 1, mode="clip")

    def chunk_end(self, stop: int) -> int:
        """An image that attends both ways is prefilled whole, even past the step's budget."""
        stop = min([stop, *(cut for cut in self.cuts if cut > self.num_computed)])
        return stop + int(self.metadata_in(stop - 1, stop)[AHEAD, 0])

    def turn_long(self) -> None:
        self.long = True
        self._block_hashes = []

    def slot_mapping(self, indexes: np.ndarray) -> np.ndarray:
        """Where the KV cache holds these tokens, which are in ascending order."""
        first = indexes[0] // BLOCK_SIZE
        blocks = np.array(self.blocks[first : indexes[-1] // BLOCK_SIZE + 1])
        return blocks[indexes // BLOCK_SIZE - first] * BLOCK_SIZE + indexes % BLOCK_SIZE
