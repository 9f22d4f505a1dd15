"""The step loop with speculation: a step checks each request's draft, and gives it the tokens that stand.

Steps still overlap. The host goes on as if every guess in flight stood, and the device moves the next step back by
those that did not. The host learns how many when it commits, which is before that next step samples.
"""

import copy
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from omnistage.stages.llm.engine import Engine, Notes, Placed
from omnistage.stages.llm.loop import Flight, take_off
from omnistage.stages.llm.model import Model
from omnistage.stages.llm.outputs import Sampled
from omnistage.stages.llm.request import Request, RowKind, Want
from omnistage.stages.llm.sampler import Policy
from omnistage.stages.llm.scheduler import Span
from omnistage.stages.llm.speculation import MOST_DRAFTING
from omnistage.stages.llm.transfers import upload


@dataclass
class _Draft:
    count: int
    guesses: list[int]  # a head's come from the device before the step samples
    offset: int  # in the step, of the token that the guesses follow
    rows: list[int] = field(default_factory=list)  # the sampler's: that token's, and then each guess's
    # What each guess gives if it stands: output rows, and how far they fill the wants.
    outputs: list[tuple[list[tuple[RowKind, Any]], dict[Want, int]]] = field(default_factory=list)
    verdict: int = 0  # where the flight's picks say how far it falls behind: 0, less each guess that fell


def count_standing(picks: Tensor, guesses: Tensor) -> Tensor:
    """A guess stands if it is the token that was picked there, and all before it stand. So drafts change no reply."""
    return (picks == guesses).cumprod(1).sum(1)


class DraftingEngine(Engine):
    """A request drafts if it has a `pace`: by its `drafter`, or else by the model's head."""

    def __init__(self, model: Model, max_logits_len: int = 256, overlap: bool | None = None) -> None:
        super().__init__(model, max_logits_len, overlap)
        self.drafted = self.accepted = 0  # tokens
        self._drafts: dict[Request, _Draft] = {}  # this step's
        self._unsettled: dict[Request, _Draft] = {}  # the flight's
        self._moved: set[Request] = set()  # those of this step whose place the device decided
        self._from_head: Flight[list[_Draft]] | None = None

    def _schedule(self, active: Collection[Request]) -> list[Span[Request]]:
        self._drafts, self._from_head, spans = {}, None, super()._schedule(active)
        if self._unsettled and any(own in self._unsettled and start + 1 < own.length for own, start, _ in spans):
            self._commit()  # it was pre-empted, and only known tokens can be recomputed
            spans = super()._schedule(active)
        if len(spans) > MOST_DRAFTING:
            return spans
        offset, spare = 0, self.model.max_step_tokens - sum(stop - start for _, start, stop in spans)
        for index, (request, start, stop) in enumerate(spans):
            if request.pace and request.sampled and start + 1 == request.length:
                # Only a step with no draft gives the last token, so the host never has to guess at the end.
                count = min(request.pace.count(request.sampled), spare, request.max_tokens - request.sampled - 2)
                guesses = self._look_up(request, count) if count > 0 and request.drafter else []
                count = len(guesses) if request.drafter else count
                if count > 0 and (count := self.scheduler.room_ahead(request, count)):
                    self._drafts[request] = _Draft(count, guesses[:count], offset)
                    spans[index], spare = Span(request, start, stop + count), spare - count
            offset += spans[index].stop - start
        return spans

    def _look_up(self, request: Request, count: int) -> list[int]:
        """The drafter knows no token in flight. It goes on from where that step will end if its own guess is right."""
        assert request.drafter is not None
        unknown = request.length - len(request.ids)
        guesses = request.drafter(request.ids, unknown + count)
        if draft := self._unsettled.get(request):
            unknown = 1 + next((at for at, (a, b) in enumerate(zip(guesses, draft.guesses)) if a != b), draft.count)
        return guesses[unknown : unknown + count]

    def _forward(self, spans: list[Span[Request]]) -> None:
        self._moved = (
            {span.sequence for span in spans if span.sequence in self._unsettled} if self._unsettled else set()
        )
        if not (self._drafts or self._moved):
            return super()._forward(spans)
        tokens, behind = self._tokens(spans), None
        if self._flight and self._moved:  # the flight's last pick is a 0 for the others
            verdicts = [self._unsettled[own].verdict if own in self._moved else -1 for own, _, _ in spans]
            by_token = [verdict for verdict, (_, start, stop) in zip(verdicts, spans) for _ in range(start, stop)]
            behind = self._flight.picks[upload(by_token, self.model.device)]
        if guessing := [span for span in spans if span.sequence in self._drafts and not span.sequence.drafter]:
            self._ask_head(guessing, tokens, behind)
        self._launch(spans, tokens, behind)

    def _ids_past(self, request: Request) -> list[int]:
        draft = self._drafts.get(request)
        in_flight = super()._ids_past(request) if request.length > len(request.ids) else []
        return in_flight + (draft.guesses or [0] * draft.count) if draft else in_flight

    def _ask_head(self, spans: list[Span[Request]], tokens: Tensor, behind: Tensor | None) -> None:
        """Puts its guesses among the tokens."""
        drafts, device = [self._drafts[span.sequence] for span in spans], self.model.device
        firsts = upload([draft.offset for draft in drafts], device)
        guesses = self.model.draft(spans, tokens[firsts], None if behind is None else behind[firsts])
        places = [
            (draft.offset + 1 + at, at * len(drafts) + column)
            for column, draft in enumerate(drafts)
            for at in range(draft.count)
        ]
        targets, sources = upload(list(zip(*places)), device)
        tokens[targets] = guesses.flatten()[sources]
        self._from_head = take_off(drafts, guesses, device)

    def _place(self, spans: list[Span[Request]]) -> list[Placed]:
        """Where they truly were, and without their drafts."""
        placed = super()._place(spans)
        for index, ((request, _, _), offset) in enumerate(placed if self._drafts or self._moved else ()):
            if request in self._drafts or request in self._moved:
                placed[index] = Span(request, request.length - 1, request.length), offset
        return placed

    def _sample(self, spans: list[Span[Request]]) -> Flight[Notes]:
        if head := self._from_head:
            if head.landed:
                head.landed.synchronize()  # the layers are queued behind it, so the GPU does not wait
            for draft, guesses in zip(head.notes, head.on_host.T.tolist()):
                draft.guesses = guesses[: draft.count]
        self._drafts = {request: draft for request, draft in self._drafts.items() if not request.closed}
        flight = super()._sample(spans)
        for request, draft in self._drafts.items():
            request.length += draft.count
            request.sampled += draft.count
        self._unsettled = self._drafts
        return flight

    def _pick(self, step_rows: list[int], requests: list[Request], policies: list[Policy]) -> Sampled:
        """After a token for each request, one to follow each guess."""
        for row, request in enumerate(requests[:] if self._drafts else ()):
            if draft := self._drafts.get(request):
                draft.rows = [row, *range(len(requests), len(requests) + draft.count)]
                step_rows += range(draft.offset + 1, draft.offset + 1 + draft.count)
                requests += [request] * draft.count
                policies += _policies_after(request.policy, draft.guesses)
        return super()._pick(step_rows, requests, policies)

    def _take_off(self, notes: Notes, sampled: Sampled | None, written: dict[Want, int]) -> Flight[Notes]:
        if not (self._drafts and sampled):
            return super()._take_off(notes, sampled, written)
        drafts, picks, written = list(self._drafts.values()), sampled.tokens, dict(written)
        for request, draft in self._drafts.items():
            for at, row in enumerate(draft.rows[1:] if request.wants else (), 1):
                span = Span(request, request.length - 1 + at, request.length + at)
                rows = self._wanted_rows(span, draft.offset + at, (sampled, row), written)
                draft.outputs.append((rows, {want: written[want] for want in request.wants if want in written}))
        width = max(draft.count for draft in drafts)
        table = upload(
            [[*_padded(d.rows, width + 1, 0), *_padded(d.guesses, width, -1), d.count] for d in drafts], picks.device
        )
        own_picks = picks[table[:, : width + 1]]
        standing = count_standing(own_picks[:, :-1], table[:, width + 1 : -1])
        self.model.settle([(request.state_slots, draft.offset) for request, draft in self._drafts.items()], standing)
        lasts, behind = own_picks.gather(1, standing[:, None])[:, 0], standing - table[:, -1]
        for at, (request, draft) in enumerate(self._drafts.items(), len(picks)):
            notes.rows[request], draft.verdict = at, at + len(drafts)
        return take_off(notes, torch.cat([picks, lasts, behind, picks.new_zeros(1)]), self.model.device)

    def _report(self, notes: Notes, picks: list[int]) -> None:
        drafts, self._unsettled = self._unsettled, {}
        for request, draft in drafts.items():
            fallen, update = -picks[draft.verdict], notes.updates[request]
            standing = draft.count - fallen
            if request.computed + 1 >= request.length:  # or it was pre-empted
                request.computed -= fallen
            request.length -= fallen
            request.sampled -= fallen
            update.tokens = draft.guesses[:standing]
            for rows, written in draft.outputs[:standing]:
                update.rows += rows
                for want, stop in written.items():
                    want.start = stop
            self.drafted, self.accepted = self.drafted + draft.count, self.accepted + standing
            if request.pace:
                request.pace.note(draft.count, standing, request.sampled)
        super()._report(notes, picks)


class _Mask(NamedTuple):
    """A constraint as it stood at one token."""

    bits: np.ndarray

    def allowed(self) -> np.ndarray:
        return self.bits

    def accept(self, token: int) -> None:
        raise NotImplementedError("a guess's policy only picks")


def _policies_after(policy: Policy, guesses: Sequence[int]) -> Iterator[Policy]:
    """One for each guess, as if it stood. None that follows a guess against the grammar will count."""
    constraint = copy.copy(policy.constraint)
    for count, guess in enumerate(guesses, 1):
        after = policy.after(guesses[:count])
        if constraint:
            if constraint.allowed()[guess // 8] >> guess % 8 & 1:
                constraint.accept(guess)
            after.constraint = _Mask(constraint.allowed())
        yield after


def _padded(values: list[int], length: int, padding: int) -> list[int]:
    return values + [padding] * (length - len(values))
