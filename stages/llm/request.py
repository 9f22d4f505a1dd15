"""One generation as the engine holds it."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from torch import Tensor

from omnistage.stages.llm.sampler import Policy
from omnistage.stages.llm.scheduler import Sequence
from omnistage.stages.llm.speculation import Pace
from omnistage.stages.weights.peft import Adapter

RowKind = Literal["logits", "hidden", "logprobs", "prompt_logprobs", "pooled", "tap", "embeds"]
# These need not be computed in the step that gives them, so they do not end a prefix hit.
STORED_KINDS = ("tap", "embeds")


@dataclass(frozen=True)
class Media:
    """Embeddings that take the place of some of a prompt's tokens."""

    at: np.ndarray  # ascending indexes into the prompt
    embeds: Tensor  # [rows, 1 + deepstack layers, hidden]


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    positions: np.ndarray  # [3, tokens]
    identities: list[int]  # the ids, but a medium's rows are numbered after its content
    media: tuple[Media, ...] = ()


@dataclass(eq=False)
class Want:
    """The pending interval [start, stop) of one kind of output row."""

    kind: RowKind
    start: int
    stop: int = sys.maxsize
    top: int = 0  # alternatives beside each logprob

    def __post_init__(self) -> None:
        self.origin = self.start

    def overlap(self, start: int, stop: int) -> range:
        return range(max(self.start, start), min(self.stop, stop))


@dataclass(slots=True)
class Update:
    """What one step gave one request. Tensors are on the host, and rows are in the order of their tokens."""

    tokens: list[int] = field(default_factory=list)
    rows: list[tuple[RowKind, Any]] = field(default_factory=list)
    last: bool = False


class Request(Sequence):
    """`length` runs ahead of `ids` while sampled tokens are still on the device."""

    def __init__(
        self, prompt: Prompt, policy: Policy, max_tokens: int, wants: list[Want], listener: Callable[[Update], None]
    ) -> None:
        super().__init__(prompt.positions)
        self.ids, self.identities, self.media = list(prompt.ids), list(prompt.identities), prompt.media
        self.policy, self.max_tokens, self.wants, self.listener = policy, max_tokens, wants, listener
        self.sampled = 0
        self.adapter: Adapter = {}
        self.adapter_key = ""  # names its content
        self.pace: Pace | None = None  # if it drafts
        # From the ids so far, up to so many guesses at the next ones. Without one, the model's head guesses.
        self.drafter: Callable[[list[int], int], list[int]] | None = None

    @property
    def reusable(self) -> int:
        live = [w.start for w in self.wants if w.kind not in STORED_KINDS and w.start < w.stop]
        return min([self.length - 1, *live])

    def rows_of(self, *placeholders: int | None) -> np.ndarray:
        """A mask of the prompt: where media stand in for these tokens."""
        return np.isin(self.ids, [token for token in placeholders if token is not None]) & np.less(self.identities, 0)

    def media_in(self, start: int, stop: int) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Indexes from `start`, and their rows."""
        for media in self.media:
            first, last = np.searchsorted(media.at, (start, stop))
            if first < last:
                yield media.at[first:last] - start, media.embeds[first:last]
