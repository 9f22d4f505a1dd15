"""The output processor: the rows that requests want besides their tokens."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from omnistage.stages.llm.model import Model
from omnistage.stages.llm.request import STORED_KINDS, Request, RowKind, Want
from omnistage.stages.llm.scheduler import Span
from omnistage.stages.llm.transfers import to_host, upload

Scores = tuple[int, float, list[float], list[int]]  # a row of `Logprobs`


class Logprobs(NamedTuple):
    """Arrays, since each slice of a tensor would hand the interpreter to another thread."""

    tokens: np.ndarray  # [rows]
    chosen: np.ndarray  # [rows]
    top: np.ndarray  # [rows, alternatives]
    top_tokens: np.ndarray

    def listed(self) -> list[Scores]:
        return list(zip(*map(np.ndarray.tolist, self)))


class StepLogprobs:
    """Of all the requests that a step sampled for. They are read only once they have landed."""

    def __init__(self, rows: Iterable[int], arrays: Logprobs) -> None:
        self._rows, self._arrays = rows, arrays

    @cached_property
    def by_row(self) -> dict[int, Scores]:
        return dict(zip(self._rows, self._arrays.listed()))


class SampledLogprobs(NamedTuple):
    """One request's. To slice the arrays for each would take longer than the rest of its step."""

    step: StepLogprobs
    row: int
    top: int

    def listed(self) -> list[Scores]:
        token, chosen, top, top_tokens = self.step.by_row[self.row]
        return [(token, chosen, top[: self.top], top_tokens[: self.top])]


def due(want: Want, span: Span[Any], sampled: bool, written: int = 0) -> range:
    """The positions from `written` on that this step writes. The caller then moves `want.start` past them."""
    if want.kind not in STORED_KINDS:
        return want.overlap(span.start, span.stop)
    return want.overlap(written, span.stop + (sampled and want.kind == "embeds"))


@dataclass
class Sampled:
    """The sampler's rows in one step."""

    model: Model
    logits: Tensor
    tokens: Tensor
    scored: Mapping[int, int]  # for each row whose logprobs are wanted, how many alternatives

    @cached_property
    def embeds(self) -> tuple[Tensor, ...]:
        return to_host(self.model.embed(self.tokens)).split(1)

    @cached_property
    def logprobs(self) -> StepLogprobs:
        """One pass and one copy serve the step."""
        logits, tokens = self.logits, self.tokens
        if list(self.scored) != list(range(len(logits))):
            rows = upload(list(self.scored), logits.device)
            logits, tokens = logits[rows], tokens[rows]
        return StepLogprobs(self.scored, _score(logits, tokens, max(self.scored.values())))


def _score(logits: Tensor, targets: Tensor, top: int) -> Logprobs:
    logprobs = torch.log_softmax(logits, -1, dtype=torch.float32)
    chosen = logprobs.gather(1, targets[:, None])[:, 0]
    best = logits.topk(min(top, logits.shape[1])).indices  # 16-bit logits rank in half the passes
    return Logprobs(*(to_host(part).numpy() for part in (targets, chosen, logprobs.gather(1, best), best)))


class OutputProcessor:
    def __init__(self, model: Model, max_logits_len: int) -> None:
        self._model, self._max_logits_len = model, max_logits_len

    def rows(
        self, want: Want, positions: range, span: Span[Request], offset: int, sampled: tuple[Sampled, int] | None
    ) -> Iterator[tuple[RowKind, Any]]:
        """`offset` is the span's first row in the batch; `sampled` is the sampler's result and the span's row."""
        model, request = self._model, span.sequence
        shift = offset - span.start
        rows = range(positions.start + shift, positions.stop + shift)
        if want.kind == "hidden":
            yield want.kind, to_host(model.hidden(rows).float())
        elif want.kind == "pooled":
            yield want.kind, to_host(model.hidden(rows).float().sum(0) / (want.stop - want.origin))
        elif want.kind == "tap":
            yield want.kind, to_host(model.tapped(request.slots(positions.start, positions.stop)))
        elif want.kind == "embeds":
            if known := range(positions.start, min(positions.stop, span.stop)):
                yield want.kind, to_host(self._prompt_embeds(request, known))
            if sampled and positions.stop > span.stop:
                yield want.kind, sampled[0].embeds[sampled[1]]
        elif sampled and positions.start == span.stop - 1:
            step, row = sampled
            if want.kind == "logprobs":
                yield want.kind, SampledLogprobs(step.logprobs, row, want.top)
            else:
                yield want.kind, self._reduce(want, step.logits[row, None], step.tokens[row, None])
        else:
            targets = upload(request.ids[positions.start + 1 : positions.stop + 1], model.device)
            for first in range(0, len(rows), self._max_logits_len):
                piece = slice(first, first + self._max_logits_len)
                yield want.kind, self._reduce(want, model.logits(rows[piece]), targets[piece])

    def _prompt_embeds(self, request: Request, positions: range) -> Tensor:
        embeds = self._model.embed(upload(request.ids[positions.start : positions.stop], self._model.device))
        for at, rows in request.media_in(positions.start, positions.stop):
            embeds[upload(at, embeds.device)] = upload(rows[:, 0], embeds.device, embeds.dtype)
        return embeds

    @staticmethod
    def _reduce(want: Want, logits: Tensor, targets: Tensor) -> Tensor | Logprobs:
        return to_host(logits.float()) if want.kind == "logits" else _score(logits, targets, want.top)
