"""Batches talkers continuously, on the scheduler, KV cache and decoder of the text engine."""

from collections import deque
from collections.abc import Callable, Collection
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from omnistage.stages.llm.batch import upload
from omnistage.stages.llm.outputs import to_host
from omnistage.stages.llm.sampler import Policy, sample
from omnistage.stages.llm.scheduler import Scheduler, Sequence
from omnistage.stages.speech.talker import Opening, Talker


class Speech(Sequence):
    """Its next input needs both its last frame and a text row, so it waits when the thinker is behind."""

    def __init__(
        self, opening: Opening, policy: Policy, predictor_policy: Policy, listener: Callable[[list[int]], None]
    ) -> None:
        super().__init__(opening.positions)
        self.identities = opening.identities
        self.policy, self.predictor_policy, self.listener = policy, predictor_policy, listener
        self.inputs = [opening.inputs]  # all are kept, to recompute after pre-emption
        self.text: deque[Tensor] = deque()
        self.text_ended = False
        self.frame_embed: Tensor | None = None
        self.closed = False

    def between(self, start: int, stop: int) -> Tensor:
        if start == self.length - 1 and len(self.inputs) > 1:
            return self.inputs[-1]
        return torch.cat(self.inputs)[start:stop]


class _Flight(NamedTuple):
    """A step whose frames may still be on the device."""

    speeches: list[Speech]
    frames: Tensor
    landed: torch.cuda.Event | None


class SpeechEngine:
    """A frame's embedding stays on the device, so the next step is launched before the frame is read."""

    def __init__(self, talker: Talker) -> None:
        self.talker, self._model = talker, talker.model
        self.scheduler = Scheduler[Speech](self._model.pool, self._model.max_step_tokens)
        self._flight: _Flight | None = None

    def remove(self, speech: Speech) -> None:
        speech.closed = True
        self.scheduler.remove(speech)

    def step(self, active: Collection[Speech]) -> bool:
        """Tells whether it did anything."""
        if self._flight and (self._flight.landed is None or self._flight.landed.query()):
            self._collect()  # already there, so it need not wait behind the launch
            return True
        self._feed([s for s in active if self._can_go_on(s)])
        spans = self.scheduler.schedule(active)
        worked = bool(spans or self._flight)
        if spans:
            self._model.forward(spans, torch.cat([speech.between(start, stop) for speech, start, stop in spans]))
        self._collect()
        ends = accumulate(stop - start for _, start, stop in spans)
        if rows := {s: end - 1 for (s, _, stop), end in zip(spans, ends) if stop == s.length and not s.closed}:
            self._flight = self._sample(rows)
        self.scheduler.commit(spans)
        return worked

    def _can_go_on(self, speech: Speech) -> bool:
        has_inputs = speech.frame_embed is not None and bool(speech.text or speech.text_ended)
        return has_inputs and speech.length < self._model.max_length

    def _feed(self, speeches: list[Speech]) -> None:
        if not speeches:
            return
        text = torch.cat([speech.text[0] if speech.text else self.talker.pad_row for speech in speeches])
        frames = torch.stack([speech.frame_embed for speech in speeches if speech.frame_embed is not None])
        inputs = self.talker.inputs(frames, upload(text, self._model.device, self._model.dtype))
        for speech, row in zip(speeches, inputs.split(1)):
            speech.inputs.append(row)
            speech.length, speech.frame_embed = speech.length + 1, None
            if speech.text:
                speech.text.popleft()

    def _sample(self, rows: dict[Speech, int]) -> _Flight:
        logits = self._model.logits(list(rows.values())) + self.talker.forbidden
        first_codes = sample(logits, [speech.policy for speech in rows], self._model.kernels)
        codes, embeds = self.talker.frames(list(rows.values()), first_codes, [s.predictor_policy for s in rows])
        flight = _Flight(list(rows), to_host(codes), torch.cuda.Event() if codes.is_cuda else None)
        if flight.landed:
            flight.landed.record()
        for speech, embed in zip(rows, embeds.unbind()):
            speech.frame_embed = embed
        return flight

    def _collect(self) -> None:
        if (flight := self._flight) is None:
            return
        if flight.landed:
            flight.landed.synchronize()
        self._flight = None
        for speech, frame in zip(flight.speeches, flight.frames.tolist()):
            if not speech.closed:
                speech.policy.accept(frame[0])
                speech.predictor_policy.steps += 1
                speech.listener(frame)
