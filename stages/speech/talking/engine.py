"""The engine for a talker: text tokens in, frames of codes out."""

from collections import deque
from collections.abc import Callable, Collection

import numpy as np
import torch
from torch import Tensor

from omnistage.stages.host.runner import StageContext
from omnistage.stages.kernels.logits_processing import SampleRows
from omnistage.stages.kernels.slots import ModelInputs, ScheduledTokens
from omnistage.stages.llm.engine.core import EngineCore
from omnistage.stages.llm.engine.model_runner import ModelRunner
from omnistage.stages.llm.engine.scheduler import SchedulerOutput
from omnistage.stages.llm.engine.sequence import Sequence
from omnistage.stages.llm.engine.slot_table import SlotWrites
from omnistage.stages.llm.transfers import upload
from omnistage.stages.request.options import SamplingParams
from omnistage.stages.speech.talking.talker import CodecTalker, TalkerPrompt, TextToken


class Speech(Sequence):
    """Its next input needs both its last frame and a text token, so it waits when the thinker is behind."""

    def __init__(
        self,
        talker: CodecTalker,
        prompt: TalkerPrompt,
        params: SamplingParams,
        predictor_params: SamplingParams,
        listener: Callable[[list[int]], None],
    ) -> None:
        super().__init__(prompt.positions, params, talker.end_codes)
        self.predictor_params = predictor_params
        self.cache_ids = prompt.cache_ids
        self.listener = listener
        self.text: deque[TextToken] = deque()  # still to be read
        self.text_ended = False
        self.text_read: list[TextToken] = []  # one beside each frame
        self.frames: list[list[int]] = []
        self._talker = talker
        self._prompt = prompt

    @property
    def num_committed(self) -> int:
        return len(self.frames)

    @property
    def has_work(self) -> bool:
        return super().has_work or self.can_read_text

    @property
    def can_read_text(self) -> bool:
        has_frame = self.num_sampled > len(self.text_read)
        return has_frame and bool(self.text or self.text_ended)

    def embeds_in(self, start: int, stop: int) -> list[tuple[np.ndarray, Tensor]]:
        embeds = self._prompt.embeds[start:stop]
        if stop > self.prompt_length:  # it was pre-empted
            own = slice(max(0, start - self.prompt_length), stop - self.prompt_length)
            text = self.text_read[own]
            frames = upload(self.frames[own], embeds.device)
            text_ids = upload([token.id for token in text], embeds.device)
            embeds = torch.cat([embeds, self._talker.inputs(frames, text_ids, self._talker.text_hidden(text))])
        return [(np.arange(stop - start), embeds[:, None])]

    def next_tokens(self) -> list[int]:
        return self.frames[-1] if self.frames else []

    def penalised_tokens(self) -> tuple[list[int], list[int]]:
        return self._prompt.penalised, [frame[0] for frame in self.frames]


class TalkerModelRunner(ModelRunner):
    """A decode step runs the code predictor too. A slot holds its last frame, and after that its text token."""

    def __init__(self, talker: CodecTalker, context: StageContext) -> None:
        self._talker = talker
        self._text_hidden = None  # [slots, thinker's hidden]
        if talker.text_hidden_size:
            model = talker.model
            shape = (1 + context.max_batch, talker.text_hidden_size)
            self._text_hidden = torch.zeros(shape, device=model.device, dtype=model.dtype)
        super().__init__(talker.model, context, talker.num_codes + 1)

    def set_text(self, writes: SlotWrites, speeches: list[Speech]) -> None:
        for speech in speeches:
            self.slots.set_next_tokens(writes, speech, [speech.text_read[-1].id], self._talker.num_codes)
        if self._text_hidden is not None and speeches:
            slots = upload([speech.slot for speech in speeches], self.device)
            hidden = self._talker.text_hidden([speech.text_read[-1] for speech in speeches])
            assert hidden is not None
            self._text_hidden[slots] = hidden

    def _embed_inputs(self, tokens: ScheduledTokens, inputs: ModelInputs) -> Tensor:
        """A prefill's are all given, and replace these."""
        next_tokens = self.slots.tensors.next_tokens[tokens.slots]
        text_hidden = None if self._text_hidden is None else self._text_hidden[tokens.slots]
        return self._talker.inputs(next_tokens[:, :-1], next_tokens[:, -1], text_hidden)

    def _sample_tokens(self, rows: SampleRows, counters: Tensor, logits: Tensor, normed: Tensor) -> Tensor:
        first_codes = super()._sample_tokens(rows, counters, logits + self._talker.suppress_bias, normed)
        predictor = self._talker.predictor
        if not predictor:
            return first_codes
        first_embeds = self.model.embed(first_codes[:, 0])
        others = predictor.predict(normed, first_embeds, self.slots.tensors.predictor_params, rows.slots, counters)
        return torch.cat([first_codes, others], 1)


class SpeechEngine(EngineCore[Speech, list[Speech]]):
    """A step gives each speech one frame."""

    runner: TalkerModelRunner

    def __init__(self, talker: CodecTalker, context: StageContext) -> None:
        super().__init__(TalkerModelRunner(talker, context))
        self._padding = TextToken(talker.pad_id)

    def _schedule(self, active: Collection[Speech]) -> SchedulerOutput[Speech]:
        for speech in active:
            if speech.can_read_text and speech.length < self.runner.max_length:
                speech.text_read.append(speech.text.popleft() if speech.text else self._padding)
                speech.length += 1
        return super()._schedule(active)

    def _prepare(self, step: SchedulerOutput[Speech], writes: SlotWrites) -> None:
        self.runner.set_text(writes, step.decodes)
        super()._prepare(step, writes)

    def _record(self, step: SchedulerOutput[Speech], token_ids: Tensor) -> list[Speech]:
        return step.sample_rows

    def _count_samples(self, step: SchedulerOutput[Speech]) -> None:
        for speech in step.sample_rows:
            speech.num_sampled += 1

    def _commit(self, record: list[Speech], rows: list[list[int]]) -> None:
        for speech, frame in zip(record, rows):
            if not speech.closed:
                speech.frames.append(frame)
                speech.listener(frame)
