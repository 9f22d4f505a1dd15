"""`qwen3_tts.talker`: text in, frames of codes out."""

from dataclasses import dataclass, replace

import torch

from omnistage.stages.errors import PromptTooLongError
from omnistage.stages.families.qwen3_tts.published import MODEL_TYPE
from omnistage.stages.families.qwen3_tts.talker import TtsTalker, VoicePrompt
from omnistage.stages.host.deadlines import PlaybackBuffer
from omnistage.stages.host.runner import Declaration, Input, Job, StageContext
from omnistage.stages.llm.cache.sizing import EngineSettings
from omnistage.stages.loading.checkpoint import Checkpoint, download_checkpoint
from omnistage.stages.prompts.speakable.passages import Passages
from omnistage.stages.request.options import Style, TalkerSampling, parse_options
from omnistage.stages.runners.talkers import SpeechRunner, SpeechState
from omnistage.stages.speech.talking.engine import Speech
from omnistage.stages.speech.talking.talker import TextToken


@dataclass
class _Reading(SpeechState):
    voice_prompt: VoicePrompt
    passages: Passages
    read: int = 0  # chunks
    ended: bool = False


def _load(context: StageContext) -> TtsTalker:
    return TtsTalker(Checkpoint(context, MODEL_TYPE))


class TtsTalkerRunner(SpeechRunner):
    declaration = Declaration(
        name="qwen3_tts.talker",
        kind="autoregressive",
        ports={"codes": "codec"},
        inputs={
            "text": Input(("text",), mandatory=True),
            "voice": Input(("request",)),
            "sampling": Input(("request",)),
            "style": Input(("request",)),
            "speaker_codes": Input(("codec",)),
        },
        batches=True,
        sampling_keys=tuple(TalkerSampling.model_fields),
        style_fields=("language", "task_type"),
        shares_thread=True,
        gpu_weight=3,
        settings=EngineSettings,
        download=download_checkpoint,
        outline=_load,
    )
    _talker: TtsTalker

    @torch.inference_mode()
    def __init__(self, context: StageContext) -> None:
        talker = _load(context)
        super().__init__(talker, context)
        self._defaults = talker.default_sampling()
        self._most_chars = context.limits.max_speech_chars
        styles = self.declaration.style_fields + ("instructions",) * talker.takes_instructions
        self.declaration = replace(self.declaration, voices=talker.voices, style_fields=styles)

    def prepare(self, job: Job) -> None:
        asked = job.value("sampling", {})
        style = parse_options(Style, job.value("style"))
        clone = job.value("speaker_codes")
        length = len(style.instructions) + len(clone.text if clone else "")
        if length > self._most_chars:
            limit = f"max_speech_chars is {self._most_chars}"
            raise PromptTooLongError(f"instructions and ref_text have {length} characters, and {limit}")
        voice_prompt = self._talker.voice_prompt(
            job.value("voice", self._talker.voices[0]), style, clone, self.engine.runner.max_length
        )
        sampling = parse_options(TalkerSampling, self._defaults | asked)
        playback = PlaybackBuffer(job.meta.has_listener)
        passages = Passages(self._talker.encode)
        job.state = _Reading(voice_prompt, passages, sampling=sampling, asked=asked, playback=playback)
        self._read(job)

    def _read(self, job: Job) -> None:
        reading = job.state
        stream = job.inputs["text"]
        if not reading.ended:
            ended = stream.ended
            chunks = stream.chunks[reading.read :]  # read after `ended`, since more may come meanwhile
            if chunks or ended:
                reading.passages.add("".join(chunk.text for chunk in chunks), ended)
            reading.read = reading.read + len(chunks)
            reading.ended = ended

    def _feed_text(self, job: Job) -> bool:
        reading: _Reading = job.state
        self._read(job)
        if reading.speech:
            return False
        if reading.ended and not reading.passages:
            job.finish()
        return bool(reading.passages)

    def _begin(self, job: Job) -> Speech:
        reading: _Reading = job.state
        talker_prompt, later = self._talker.build_prompt(reading.voice_prompt, reading.passages.first())
        speech = self._start(job, talker_prompt)
        speech.text.extend(map(TextToken, later))
        speech.text_ended = True
        reading.passages.drop_first()
        return speech

    def _next_passage(self, job: Job, frames: int) -> bool:
        return bool(job.state.passages) or not job.state.ended


RUNNERS = [TtsTalkerRunner]
