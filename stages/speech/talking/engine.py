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
from omnistage.stages.speech.talking.talker import NO_CODE, CodecTalker, TalkerPrompt, TextToken


def _code_radix(talker: CodecTalker) -> int:
    return talker.model.config.vocab_size - NO_CODE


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

    def prefill_ids(self, start: int, stop: int) -> list[int]:
        """Each holds a position's text token and its code."""
        radix = _code_radix(self._talker)
        pairs = zip(self._prompt.text_ids[start:stop], self._prompt.codes[start:stop])
        ids = [text_id * radix + code - NO_CODE for text_id, code in pairs]
        return ids + [0] * (stop - start - len(ids))

    def embeds_in(self, start: int, stop: int) -> list[tuple[np.ndarray, Tensor]]:
        found = self._prompt.media.within(start, stop) if self._prompt.media else []
        if stop > self.prompt_length:  # it was pre-empted
            talker = self._talker
            first = max(start, self.prompt_length)
            own = slice(first - self.prompt_length, stop - self.prompt_length)
            text = self.text_read[own]
            audio_embeds = talker.embed_frames(upload(self.frames[own], talker.model.device))
            text_ids = upload([token.id for token in text], talker.model.device)
            embeds = talker.inputs(audio_embeds, text_ids, talker.text_hidden(text))
            found.append((np.arange(first - start, stop - start), embeds[:, None]))
        return found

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
        talker = self._talker
        next_tokens = self.slots.tensors.next_tokens[tokens.slots]
        is_prefill = tokens.indexes >= 0
        radix = _code_radix(talker)
        codes = tokens.token_ids % radix + NO_CODE
        code_embeds = self.model.embed(codes.clamp_min(0)) * (codes != NO_CODE)[:, None]
        audio_embeds = torch.where(is_prefill[:, None], code_embeds, talker.embed_frames(next_tokens[:, :-1]))
        text_ids = torch.where(is_prefill, tokens.token_ids // radix, next_tokens[:, -1])
        text_hidden = None if self._text_hidden is None else self._text_hidden[tokens.slots]
        return talker.inputs(audio_embeds, text_ids, text_hidden)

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
