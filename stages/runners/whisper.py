"""`whisper.listener`: speech to text. The windows of all requests, and of one long sound, are heard together."""

import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from pydantic import BaseModel, Field, PositiveFloat

from omnistage.stages.checkpoint import read_config
from omnistage.stages.chunks import Heard, Segment
from omnistage.stages.errors import ConfigError, InputError, listed, quoted
from omnistage.stages.families.qwen3_asr import Qwen3AsrEar
from omnistage.stages.hub import fetch_checkpoint
from omnistage.stages.media.sound import decode_sound
from omnistage.stages.media.voice_activity import FRAME, RATE
from omnistage.stages.options import Style, parse_options
from omnistage.stages.runner import Declaration, Input, Job, Runner, StageContext
from omnistage.stages.speech.ear import Ear, Hearing
from omnistage.stages.speech.whisper import WhisperEar
from omnistage.stages.speech.windows import VoiceMap, Window

DEFAULT_LISTENER = "openai/whisper-base"
LISTENER_TYPES: dict[str, Callable[[Path, StageContext, float], Ear]] = {
    "whisper": WhisperEar,
    "qwen3_asr": Qwen3AsrEar,
}
_WINDOW = 30 * RATE
_SLACK_S = 0.02
_SHORTEST_WORD_S = 0.2


class WhisperSettings(BaseModel):
    model: str = DEFAULT_LISTENER
    vad_threshold: float = Field(0.5, ge=0, le=1)
    kv_cache_gb: PositiveFloat | None = None


def fetch_whisper(context: StageContext) -> Path:
    name = WhisperSettings.model_validate(context.config).model
    revision = context.revision if name == context.model else None
    if (kind := read_config(name, revision=revision).get("model_type")) not in LISTENER_TYPES:
        raise ConfigError(
            f"stage {context.stage!r}: {name!r} has model_type {kind!r}, expected {listed(LISTENER_TYPES)}"
        )
    return fetch_checkpoint(name, not _is_random(context), revision)


def _is_random(context: StageContext) -> bool:
    """`load_format` is said of the deployment's model, and not of a listener beside it."""
    return context.load_format == "dummy" and WhisperSettings.model_validate(context.config).model == context.model


def _default_cache_gb(context: StageContext) -> float:
    return max(1, torch.cuda.mem_get_info()[1] * context.gpu_share / 20 / 2**30) if context.device == "cuda" else 1


@dataclass
class _Sound:
    speech: VoiceMap
    language: str | None
    text: str = ""


@dataclass(eq=False)
class _Part:
    """A window of a sound. A sound with no speech has one part, without a window."""

    index: int  # of the sound
    window: Window | None
    hearing: Hearing | None = None

    @property
    def is_done(self) -> bool:
        return self.hearing.done if self.hearing else self.window is None


@dataclass
class _Request:
    style: Style
    sounds: list[_Sound]
    parts: deque[_Part]  # that are not yet told
    places: int = 0  # that it holds in the ear
    turns: int = 0  # windows begun
    is_short: bool = False  # it came with one part

    def next_part(self) -> _Part | None:
        return next((part for part in self.parts if part.window and not part.hearing), None)


class WhisperListener(Runner):
    declaration = Declaration(
        name="whisper.listener",
        kind="iterative",
        ports={"transcripts": "text", "segments": "text"},
        inputs={"audio": Input(("audio",), mandatory=True), "style": Input(("request",))},
        batches=True,
        style_fields=("language", "transcript_hint", "transcript_temperature", "transcript_task", "transcript_words"),
        gpu_weight=1,
        settings=WhisperSettings,
        download=fetch_whisper,
    )

    def __init__(self, context: StageContext) -> None:
        folder, self._limits = fetch_whisper(context), context.limits
        self._settings = settings = WhisperSettings.model_validate(context.config)
        new_ear, self._device = LISTENER_TYPES[read_config(str(folder))["model_type"]], context.device
        own = replace(context, load_format="dummy" if _is_random(context) else "auto")
        self.ear: Ear = new_ear(folder, own, settings.kv_cache_gb or _default_cache_gb(context))
        if context.device == "cuda":
            torch.set_num_threads(1)  # only the voice detector needs cores, and it takes one for each sound
        VoiceMap(np.zeros(FRAME, np.float32), 0, context.device)  # loads that detector
        self._windows_a_step = 1 if context.device == "cpu" else 8  # all others wait while they are encoded
        self._hearings: dict[Hearing, Job] = {}  # that have a place
        self._seconds = 0.0

    def prepare(self, job: Job) -> None:
        style, sounds = self._checked(parse_options(Style, job.value("style"))), []
        for number, medium in enumerate(job.value("audio"), 1):
            try:
                sounds.append(decode_sound(medium.data, RATE, self._limits))
            except InputError as error:
                raise error.within(f"audio {number}") from None
            if (seconds := sum(map(len, sounds)) / RATE) > (most := self._limits.max_audio_seconds) + _SLACK_S:
                raise InputError(
                    f"with audio {number} the sounds last {seconds:.1f} s, and max_audio_seconds is {most:g}"
                )
        job.state = request = _Request(style, [], deque())
        for index, samples in enumerate(sounds):
            speech = VoiceMap(samples, self._settings.vad_threshold, self._device)
            request.sounds.append(_Sound(speech, style.language))
            windows = speech.windows(_WINDOW, spliced=self.ear.times_words)
            request.parts += [_Part(index, window) for window in windows] or [_Part(index, None)]
        request.is_short = len(request.parts) == 1

    def step(self, jobs: list[Job]) -> bool:
        for _ in range(self._windows_a_step):
            if not (waiting := self._may_begin(jobs)):
                break
            self._begin(min(waiting, key=lambda job: (job.priority, job.state.places, job.state.turns)))
        try:
            self.ear.step()
        except Exception as error:  # to try each job alone would begin its windows again, perhaps for ever
            for job in self._hearings.values():
                job.fail(error)
        for hearing in [hearing for hearing in self._hearings if hearing.done]:
            self._hearings.pop(hearing).state.places -= 1
        for job in jobs:
            self._tell(job)
        return True

    def close(self, job: Job) -> None:
        for hearing in [hearing for hearing, owner in self._hearings.items() if owner is job]:
            self.ear.remove(hearing)
            del self._hearings[hearing]

    def metrics(self) -> dict[str, float]:
        return {"encoder_audio_seconds_total": self._seconds}

    def _checked(self, style: Style) -> Style:
        language = style.language and re.split("[-_]", style.language.lower())[0]  # browsers say en-US
        if language is not None and language not in (known := self.ear.languages):
            raise InputError(f"language is {quoted(language)}, expected one of {', '.join(sorted(known))}")
        if style.transcript_task == "translate" and not self.ear.translates:
            raise InputError("this listener cannot translate: that takes a multilingual Whisper")
        if style.transcript_words and not self.ear.times_words:
            raise InputError("this listener cannot time words: that takes a Whisper", param="timestamp_granularities")
        return style.model_copy(update={"language": language})

    def _may_begin(self, jobs: list[Job]) -> list[Job]:
        """A long sound takes the places that are spare, but leaves some for newcomers, and slows no short one down."""
        if not (free := self.ear.places - len(self._hearings)):
            return []
        has_spare = free > self.ear.places // 4 and not any(job.state.is_short for job in self._hearings.values())

        def may(request: _Request) -> bool:
            if (request.places and not has_spare) or (part := request.next_part()) is None:
                return False
            return not request.places or request.sounds[part.index].language is not None

        return [job for job in jobs if may(job.state)]

    def _begin(self, job: Job) -> None:
        request, part = job.state, job.state.next_part()
        sound, wants_words = request.sounds[part.index], request.style.transcript_words or len(part.window.spans) > 1
        hearing = Hearing(part.window.cut_from(sound.speech.samples), request.style, sound.language, wants_words)
        if self._settings.vad_threshold:  # otherwise noise counts as speech, and only the model can tell
            hearing.speech_end = sound.speech.end_in(part.window) - _SHORTEST_WORD_S
        self.ear.add(hearing)
        part.hearing, self._hearings[hearing], sound.language = hearing, job, hearing.language
        request.places, request.turns = request.places + 1, request.turns + 1

    def _tell(self, job: Job) -> None:
        """The parts that are done, in their order."""
        request: _Request = job.state
        while request.parts and (part := request.parts[0]).is_done:
            sound, segments = request.sounds[request.parts.popleft().index], list[Segment]()
            if part.window and (hearing := part.hearing):
                sound.language = hearing.language
                if rest := _unheard(sound.speech, part.window, hearing):
                    request.parts.appendleft(_Part(part.index, rest))
                elif hearing.unfinished and hearing.unfinished.text:
                    hearing.segments.append(hearing.unfinished)
                segments = [each for segment in hearing.segments for each in part.window.placed(segment)]
            if not request.style.transcript_words:
                segments = [replace(segment, words=()) for segment in segments]
            seconds = len(sound.speech.samples) / RATE
            chunk = Heard(part.index, tuple(segments), self.ear.languages[sound.language or "en"], seconds)
            job.emit("segments", chunk)
            sound.text += chunk.text
            if not request.parts or request.parts[0].index != part.index:
                self._seconds += seconds
        if not request.parts:
            job.emit("transcripts", [sound.text.strip() for sound in request.sounds])
            job.finish()


def _unheard(speech: VoiceMap, window: Window, hearing: Hearing) -> Window | None:
    """The rest of a window in which the model stopped early."""
    if not hearing.segments or (stop := hearing.segments[-1].end) < 0.5:
        return None
    rest = window.after(stop)
    # A segment that is begun says that more follows. Otherwise the last time may only be a little early.
    least = _SHORTEST_WORD_S if hearing.unfinished else 1
    return rest if sum(speech.seconds_in(*span) for span in rest.spans) > least else None


RUNNERS = [WhisperListener]
