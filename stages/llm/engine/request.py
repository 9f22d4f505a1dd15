"""One text generation as the engine holds it."""

import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from torch import Tensor

from omnistage.stages.llm.engine.sequence import Sequence
from omnistage.stages.llm.speculation.config import DraftLength
from omnistage.stages.request.options import SamplingParams
from omnistage.stages.weights.peft import Adapter

OutputKind = Literal[
    "logits", "hidden", "logprobs", "prompt_logprobs", "pooled", "talker_hidden", "talker_media_hidden"
]
# These are paged beside the KV cache, so they do not end a prefix hit.
CACHED_KINDS = ("talker_hidden", "talker_media_hidden")
Outputs = list[tuple[OutputKind, Any]]


@dataclass(frozen=True)
class Media:
    """Embeddings that take the place of some of a prompt's tokens."""

    at: np.ndarray  # ascending indexes into the prompt
    embeds: Tensor  # [tokens, 1 + deepstack layers, hidden]

    def within(self, start: int, stop: int) -> list[tuple[np.ndarray, Tensor]]:
        """As `Sequence.embeds_in` gives them."""
        first, last = np.searchsorted(self.at, (start, stop))
        return [(self.at[first:last] - start, self.embeds[first:last])] if first < last else []


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    positions: np.ndarray  # [3, tokens]
    cache_ids: list[int]  # what the prefix cache hashes: the ids, but negative ones from a medium's content
    media: tuple[Media, ...] = ()


@dataclass(frozen=True)
class OutputRange:
    """The tokens [start, stop) for which a request wants one kind of output."""

    kind: OutputKind
    start: int
    stop: int = sys.maxsize
    top: int = 0  # alternatives beside each logprob

    def overlap(self, start: int, stop: int) -> range:
        return range(max(self.start, start), min(self.stop, stop))


class RequestOutput(NamedTuple):
    """What is new since the last one. Tensors are on the host, and `outputs` are in the order of their tokens."""

    token_ids: list[int]
    outputs: Outputs
    last: bool  # it has reached `max_tokens`


class Request(Sequence):
    def __init__(
        self,
        prompt: Prompt,
        params: SamplingParams,
        ranges: list[OutputRange],
        listener: Callable[[RequestOutput], None],
        end_tokens: Collection[int] = (),
    ) -> None:
        """`params.max_tokens` must be set. The listener hears at once of an end token, and closes the request."""
        super().__init__(prompt.positions, params, end_tokens)
        assert params.max_tokens is not None
        self.max_tokens = params.max_tokens
        self.samples = self.max_tokens > 0
        self.token_ids = list(prompt.ids)  # and then the committed output
        self.cache_ids = list(prompt.cache_ids)
        self.media = prompt.media
        self.ranges = ranges
        self.num_prompt_outputs = 0  # the prompt's tokens whose outputs have been taken

        self.listener = listener
        self.reports_each_token = any(own.kind in ("logits", "hidden", "talker_hidden") for own in ranges)
        self.report_at = self.prompt_length + 1  # the length at which the listener is told, whatever the load
        self.num_reported = self.prompt_length
        self.unreported: Outputs = []

        self.adapter: Adapter = {}
        self.adapter_key = ""  # names its content
        self.draft_length: DraftLength | None = None  # without one, its drafter alone says how much it drafts
        # From the ids so far, up to so many draft tokens. Without one, the model's draft head proposes them.
        self.drafter: Callable[[list[int], int], list[int]] | None = None
        self.num_accepted = 0  # draft tokens
        self.num_rejected = 0

    @property
    def num_committed(self) -> int:
        return len(self.token_ids) - self.prompt_length

    @property
    def first_due(self) -> int:
        """The first token whose outputs are still to be taken."""
        return self.length - 1 if self.num_sampled else self.num_prompt_outputs

    @property
    def reusable(self) -> int:
        due = (own.overlap(self.first_due, self.length) for own in self.ranges if own.kind not in CACHED_KINDS)
        return min([self.length - 1, *(indexes.start for indexes in due if indexes)])

    def reads_hidden_states(self, stop: int) -> bool:
        num_unsampled = min(stop, self.length - self.samples)
        return any(own.start < num_unsampled for own in self.ranges if own.kind not in CACHED_KINDS)

    def prefill_ids(self, start: int, stop: int) -> list[int]:
        return self.token_ids[start:stop]

    def embeds_in(self, start: int, stop: int) -> list[tuple[np.ndarray, Tensor]]:
        return [found for media in self.media for found in media.within(start, stop)]

    def next_tokens(self) -> list[int]:
        return self.token_ids[-1:]

    def penalised_tokens(self) -> tuple[list[int], list[int]]:
        return self.token_ids[: self.prompt_length], self.token_ids[self.prompt_length :]

    def block_hashes(self, num_tokens: int) -> list[bytes]:
        """The last token's place in the KV cache may still hold a rejected draft token."""
        self.cache_ids += self.token_ids[len(self.cache_ids) : -1]
        return super().block_hashes(num_tokens)

    def media_mask(self, *placeholders: int | None) -> np.ndarray:
        """A mask of the prompt: where media stand in for these tokens."""
        is_placeholder = np.isin(self.token_ids, [token for token in placeholders if token is not None])
        return is_placeholder & np.less(self.cache_ids, 0)

    def report(self) -> None:
        final_length = self.prompt_length + self.max_tokens
        length = len(self.token_ids)
        output = RequestOutput(self.token_ids[self.num_reported :], self.unreported, length == final_length)
        self.num_reported = length
        self.unreported = []
        self.report_at = length + 1 if self.reports_each_token else final_length
        self.listener(output)
