"""Batches talkers continuously, on the scheduler, KV cache and decoder of the text engine."""

from collections import deque
from collections.abc import Collection
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from omnistage.stages.llm.batch import upload
from omnistage.stages.llm.sampler import Policy, sample
from omnistage.stages.llm.scheduler import Scheduler, Sequence
from omnistage.stages.speech.talker import Opening, Talker


class Speech(Sequence):
    """Its next input needs both its last frame and a text row, so it waits when the thinker is behind."""

    def __init__(self, opening: Opening, policy: Policy, predictor_policy: Policy) -> None:
        super().__init__(opening.positions)
        self.policy, self.predictor_policy = policy, predictor_policy
        self.inputs = [opening.inputs]  # all are kept, to recompute after pre-emption
        self.text: deque[Tensor] = deque()
        self.text_ended = False
        self.frame_embed: Tensor | None = None

    def between(self, start: int, stop: int) -> Tensor:
        if start == self.length - 1 and len(self.inputs) > 1:
            return self.inputs[-1]
        return torch.cat(self.inputs)[start:stop]


class SpeechEngine:
    def __init__(self, talker: Talker) -> None:
        self.talker, self._model = talker, talker.model
        self.scheduler = Scheduler[Speech](self._model.pool, self._model.max_step_tokens)

    def step(self, active: Collection[Speech]) -> dict[Speech, np.ndarray] | None:
        """The new frames, or None if every speech is waiting."""
        self._feed([s for s in active if s.frame_embed is not None and (s.text or s.text_ended)])
        if not (spans := self.scheduler.schedule(active)):
            return None
        self._model.forward(spans, torch.cat([speech.between(start, stop) for speech, start, stop in spans]))
        ends = accumulate(stop - start for _, start, stop in spans)
        rows = {speech: end - 1 for (speech, _, stop), end in zip(spans, ends) if stop == speech.length}
        frames = self._sample(rows) if rows else {}
        self.scheduler.commit(spans)
        return frames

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

    def _sample(self, rows: dict[Speech, int]) -> dict[Speech, np.ndarray]:
        logits = self._model.logits(list(rows.values())) + self.talker.forbidden
        first_codes = sample(logits, [speech.policy for speech in rows], self._model.kernels)
        codes, embeds = self.talker.frames(list(rows.values()), first_codes, [s.predictor_policy for s in rows])
        frames = dict(zip(rows, codes.cpu().numpy()))
        for (speech, frame), embed in zip(frames.items(), embeds.unbind()):
            speech.frame_embed = embed
            speech.policy.accept(int(frame[0]))
            speech.predictor_policy.steps += 1
        return frames
