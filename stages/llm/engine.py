"""The step loop for text: tokens and media in, tokens and the wanted rows out."""

from collections.abc import Collection
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from omnistage.stages.llm.adapter_slots import AdapterSlots
from omnistage.stages.llm.loop import Flight, StepLoop, take_off
from omnistage.stages.llm.model import Model
from omnistage.stages.llm.outputs import OutputProcessor, Sampled, due
from omnistage.stages.llm.request import Request, RowKind, Update, Want
from omnistage.stages.llm.sampler import Policy, sample
from omnistage.stages.llm.scheduler import Span
from omnistage.stages.llm.transfers import upload

Placed = tuple[Span[Request], int]  # with its first row in the step


class Notes(NamedTuple):
    updates: dict[Request, Update]
    rows: dict[Request, int]  # of the picks: each request's last token


class Engine(StepLoop[Request, Notes]):
    def __init__(self, model: Model, max_logits_len: int = 256, overlap: bool | None = None) -> None:
        super().__init__(model, model.new_scheduler(model.max_step_tokens), overlap)
        self._outputs = OutputProcessor(model, max_logits_len)
        pool = model.decoder.adapters
        self._slots = AdapterSlots(pool.slots if pool else range(0), model.fill_slot)

    def add(self, request: Request) -> None:
        if self.model.decoder.marked:
            request.marks = np.zeros((3, request.prompt_length + 1), np.int32)
            self.model.decoder.mark(request, request.marks)
        if request.adapter:
            self._slots.requests[request] = None
        super().add(request)

    def remove(self, request: Request) -> None:
        self._slots.requests.pop(request, None)
        super().remove(request)

    def _schedule(self, active: Collection[Request]) -> list[Span[Request]]:
        return self.scheduler.schedule(self._slots.admit(active) if self._slots.requests else active)

    def _forward(self, spans: list[Span[Request]]) -> None:
        self._launch(spans, self._tokens(spans))

    def _tokens(self, spans: list[Span[Request]]) -> Tensor:
        ids = list[int]()
        for request, start, stop in spans:
            ids += request.ids[start:stop]
            if stop > len(request.ids):
                ids += self._ids_past(request)
        tokens = upload(ids, self.model.device)
        if self._flight and min(ids) < 0:
            tokens = torch.where(tokens < 0, self._flight.picks[(-1 - tokens).clamp_min(0)], tokens)
        return tokens

    def _ids_past(self, request: Request) -> list[int]:
        """Those that its `ids` lack. A negative one names a pick in flight."""
        assert self._flight is not None
        return [-1 - self._flight.notes.rows[request]]

    def _launch(self, spans: list[Span[Request]], tokens: Tensor, behind: Tensor | None = None) -> None:
        device, offset, media = self.model.device, 0, list[tuple[np.ndarray, Tensor]]()
        for request, start, stop in spans:
            if start < request.prompt_length:
                media += [(at + offset, rows) for at, rows in request.media_in(start, stop)]
            offset += stop - start
        x = self.model.embed(tokens)
        deep_at, deep_rows = [], []
        for at, rows in media:
            index, rows = upload(at, device), upload(rows, device, x.dtype)
            x[index] = rows[:, 0]
            if rows.shape[1] > 1:
                deep_at.append(index)
                deep_rows.append(rows[:, 1:])
        deepstack = (torch.cat(deep_at), torch.cat(deep_rows)) if deep_at else None
        self.model.forward(spans, x, deepstack, tokens, behind)

    def _place(self, spans: list[Span[Request]]) -> list[Placed]:
        """Those that are still open."""
        offsets = accumulate((stop - start for _, start, stop in spans), initial=0)
        return [(span, offset) for span, offset in zip(spans, offsets) if not span.sequence.closed]

    def _sample(self, spans: list[Span[Request]]) -> Flight[Notes]:
        live = self._place(spans)
        last_rows = {
            request: offset + request.length - start - 1
            for (request, start, stop), offset in live
            if stop >= request.length and request.max_tokens
        }
        rows = {request: row for row, request in enumerate(last_rows)}
        sampled = self._pick([*last_rows.values()], [*rows], [request.policy for request in rows]) if rows else None
        updates, written = {span.sequence: Update([], []) for span, _ in live}, dict[Want, int]()
        for span, offset in live:
            if (request := span.sequence).wants:
                own = (sampled, rows[request]) if sampled and request in rows else None
                updates[request].rows = self._wanted_rows(span, offset, own, written)
        flight = self._take_off(Notes(updates, rows), sampled, written)

        # Nothing below can fail, so a step that raised has changed no request.
        for want, stop in written.items():
            want.start = stop
        for (request, _, stop), _ in live:
            if stop >= request.length:
                request.sampled += request in rows
                updates[request].last = request.sampled == request.max_tokens
                request.length += not updates[request].last
        return flight._replace(urgent=bool(rows) and all(request.sampled == 1 for request in updates))

    def _pick(self, step_rows: list[int], requests: list[Request], policies: list[Policy]) -> Sampled:
        logits = self.model.logits(step_rows)
        scored = {row: want.top for row, own in enumerate(requests) for want in own.wants if want.kind == "logprobs"}
        return Sampled(self.model, logits, sample(logits, policies, self.model.kernels), scored)

    def _wanted_rows(
        self, span: Span[Request], offset: int, sampled: tuple[Sampled, int] | None, written: dict[Want, int]
    ) -> list[tuple[RowKind, Any]]:
        """Notes in `written` how far they fill each want."""
        rows = list[tuple[RowKind, Any]]()
        for want in span.sequence.wants:
            if positions := due(want, span, sampled is not None, written.get(want, 0)):
                rows += self._outputs.rows(want, positions, span, offset, sampled)
                written[want] = positions.stop
        return rows

    def _take_off(self, notes: Notes, sampled: Sampled | None, written: dict[Want, int]) -> Flight[Notes]:
        return take_off(notes, sampled.tokens if sampled else torch.empty(0, dtype=torch.int64), self.model.device)

    def _report(self, notes: Notes, picks: list[int]) -> None:
        for request, update in notes.updates.items():
            if request.closed:
                continue
            if request in notes.rows:
                update.tokens.append(picks[notes.rows[request]])
                for token in update.tokens:
                    request.ids.append(token)
                    request.identities.append(token)
                    request.policy.accept(token)
            request.listener(update)
