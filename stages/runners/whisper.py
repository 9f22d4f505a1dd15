"""`whisper.listener`: speech to text. The windows of all requests, and of one long recording, are batched together."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from pydantic import BaseModel, Field, PositiveFloat

from omnistage.stages.errors import ConfigError, InputError, listed, quoted
from omnistage.stages.families.qwen3_asr import Qwen3AsrEngine
from omnistage.stages.host.runner import Declaration, Input, Job, Runner, StageContext
from omnistage.stages.loading.checkpoint import read_config
from omnistage.stages.loading.hub import fetch_checkpoint
from omnistage.stages.media import isolated
from omnistage.stages.media.recording import Recording
from omnistage.stages.media.voice_activity import FRAME, RATE
from omnistage.stages.request.chunks import AudioTrack, Medium, Segment, Transcript, TranscriptChunk
from omnistage.stages.request.options import Style, parse_options
from omnistage.stages.runners.track_cache import TrackCache
from omnistage.stages.speech.hearing.engine import AsrEngine, AsrRequest
from omnistage.stages.speech.hearing.parts import SHORTEST_WORD_S, AudioInput, Part, retries, settle, untranscribed
from omnistage.stages.speech.hearing.timing import fitted
from omnistage.stages.speech.hearing.whisper import WhisperEngine
from omnistage.stages.speech.hearing.windows import VoiceMap, Window

DEFAULT_LISTENER = "openai/whisper-base"
LISTENER_TYPES: dict[str, Callable[[Path, StageContext, float], AsrEngine]] = {
    "whisper": WhisperEngine,
    "qwen3_asr": Qwen3AsrEngine,
}
_WINDOW = 30 * RATE
_SLACK_S = 0.02


class WhisperSettings(BaseModel):
    model: str = DEFAULT_LISTENER
    vad_threshold: float = Field(0.5, ge=0, le=1)
    kv_cache_gb: PositiveFloat | None = None


def fetch_whisper(context: StageContext) -> Path:
    name = WhisperSettings.model_validate(context.config).model
    revision = context.revision if name == context.model else None
    kind = read_config(name, revision=revision).get("model_type")
    if kind not in LISTENER_TYPES:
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
class _Request:
    style: Style
    recordings: list[AudioInput]
    parts: list[Part]  # not yet emitted
    num_slots: int = 0  # that it holds in the engine
    num_windows: int = 0  # windows begun
    is_short: bool = False  # it came with one part
    cached: dict[int, list[TranscriptChunk]] = field(default_factory=dict)  # by recording
    emitted: dict[int, list[TranscriptChunk]] = field(default_factory=dict)

    def next_part(self) -> Part | None:
        return next((part for part in self.parts if part.window and not part.asr_request), None)

    def new_part(self, index: int, window: Window | None) -> Part:
        return Part(index, window, self.style.language, is_settled=self.style.language is not None)

    def replace(self, part: Part, others: list[Part]) -> None:
        at = self.parts.index(part)
        self.parts[at : at + 1] = others

    def language_before(self, part: Part) -> str | None:
        earlier = reversed(self.parts[: self.parts.index(part)])
        languages = (own.language for own in earlier if own.index == part.index and own.language)
        return next(languages, self.recordings[part.index].language)


class WhisperListener(Runner):
    declaration = Declaration(
        name="whisper.listener",
        kind="iterative",
        ports={"transcripts": "text", "segments": "text"},
        inputs={"audio": Input(("audio",), mandatory=True), "style": Input(("request",))},
        batches=True,
        style_fields=(
            "language",
            "transcript_languages",
            "transcript_hint",
            "transcript_temperature",
            "transcript_task",
            "transcript_words",
        ),
        gpu_weight=1,
        reads_model=False,
        settings=WhisperSettings,
        download=fetch_whisper,
    )

    def __init__(self, context: StageContext) -> None:
        isolated.warm_up()
        folder = fetch_whisper(context)
        self._limits = context.limits
        settings = WhisperSettings.model_validate(context.config)
        self._settings = settings
        new_engine = LISTENER_TYPES[read_config(str(folder))["model_type"]]
        self._device = context.device
        own = replace(context, load_format="dummy" if _is_random(context) else "auto")
        self.engine: AsrEngine = new_engine(folder, own, settings.kv_cache_gb or _default_cache_gb(context))
        if context.device == "cuda":
            torch.set_num_threads(1)  # only the voice detector needs cores, and it takes one for each recording
        VoiceMap(np.zeros(FRAME, np.float32), 0, context.device)  # loads that detector
        self._windows_a_step = 1 if context.device == "cpu" else 8  # all others wait while they are encoded
        self._running: dict[AsrRequest, Job] = {}  # that have a slot
        self._seconds = 0.0
        self._tracks = TrackCache()

    def prepare(self, job: Job) -> None:
        style = self._checked(parse_options(Style, job.value("style")))
        recordings: list[tuple[np.ndarray, tuple[AudioTrack, ...]]] = []
        cached = self._tracks.find(job, style)
        for number, medium in enumerate(job.value("audio"), 1):
            if number - 1 in cached:
                recordings.append((np.zeros(FRAME, np.float32), ()))
                continue
            try:
                recordings.append(self._decoded(medium))
            except InputError as error:
                raise error.within(f"audio {number}") from None
            seconds = sum(len(samples) for samples, _ in recordings) / RATE
            most = self._limits.max_audio_seconds
            if seconds > most + _SLACK_S:
                raise InputError(
                    f"with audio {number} the recordings last {seconds:.1f} s, and max_audio_seconds is {most:g}"
                )
        request = _Request(style, [], [], cached=cached)
        job.state = request
        for index, (samples, tracks) in enumerate(recordings):
            speech = VoiceMap(samples, self._settings.vad_threshold, self._device)
            request.recordings.append(AudioInput(speech, tracks))
            windows = [] if index in cached else speech.windows(_WINDOW, spliced=self.engine.times_words)
            request.parts += [request.new_part(index, window) for window in windows] or [request.new_part(index, None)]
        request.is_short = len(request.parts) == 1

    def step(self, jobs: list[Job]) -> bool:
        for _ in range(self._windows_a_step):
            waiting = self._may_begin(jobs)
            if not waiting:
                break
            self._begin(min(waiting, key=lambda job: (job.meta.priority, job.state.num_slots, job.state.num_windows)))
        try:
            self.engine.step()
        except Exception as error:  # to try each job alone would begin its windows again, perhaps for ever
            for job in self._running.values():
                job.fail(error)
        for asr_request in [asr_request for asr_request in self._running if asr_request.done]:
            self._running.pop(asr_request).state.num_slots -= 1
        for job in jobs:
            try:
                self._settle(job.state)
                self._emit(job)
            except Exception as error:  # a part may have left its queue, so another try would leave it out
                job.fail(error)
        return True

    def close(self, job: Job) -> None:
        for asr_request in [asr_request for asr_request, owner in self._running.items() if owner is job]:
            self._release(asr_request)

    def metrics(self) -> dict[str, float]:
        return {"encoder_audio_seconds_total": self._seconds}

    def _decoded(self, medium: Medium) -> tuple[np.ndarray, tuple[AudioTrack, ...]]:
        if isinstance(medium, Recording):  # a caller is waiting, and a worker process would take longer than Whisper
            return medium.samples(RATE).astype(np.float32), ()
        return isolated.decode_track(medium.data, RATE, self._limits, medium.audio_track, medium.span)

    def _checked(self, style: Style) -> Style:
        asked = [style.language] if style.language else style.transcript_languages
        codes = list(dict.fromkeys(re.split("[-_]", code.lower())[0] for code in asked))  # browsers say en-US
        known = self.engine.languages
        for code in codes:
            if code not in known:
                raise InputError(f"language is {quoted(code)}, expected one of {', '.join(sorted(known))}")
        if not self.engine.detects:
            codes = list(known)
        if style.transcript_task == "translate" and not self.engine.translates:
            raise InputError("this listener cannot translate: that takes a multilingual Whisper other than turbo")
        if style.transcript_words is True and not self.engine.times_words:
            raise InputError("this listener cannot time words: that takes a Whisper", param="timestamp_granularities")
        settled = {
            "language": codes[0] if len(codes) == 1 else None,
            "transcript_languages": codes,
            "transcript_words": bool(style.transcript_words) and self.engine.times_words,
        }
        return style.model_copy(update=settled)

    def _may_begin(self, jobs: list[Job]) -> list[Job]:
        """Long audio takes spare slots, but leaves some for new requests, and takes none while a short one runs."""
        free = self.engine.num_slots - len(self._running)
        if not free:
            return []
        has_spare = free > self.engine.num_slots // 4 and not any(job.state.is_short for job in self._running.values())

        def may(request: _Request) -> bool:
            if request.num_slots and not has_spare:
                return False
            part = request.next_part()
            if part is None:
                return False
            return not request.num_slots or bool(part.language or request.language_before(part))

        return [job for job in jobs if may(job.state)]

    def _begin(self, job: Job) -> None:
        request: _Request = job.state
        part = request.next_part()
        assert part and part.window
        speech = request.recordings[part.index].speech
        wants_words = bool(request.style.transcript_words) or len(part.window.spans) > 1
        language = part.language or request.language_before(part)
        asr_request = AsrRequest(part.window.cut_from(speech.samples), request.style, language, wants_words)
        asr_request.detects = not part.is_settled
        if asr_request.detects:
            passages = speech.passages(part.window)
            asr_request.passages = passages if len(passages) > 1 else ()
        if self._settings.vad_threshold:  # otherwise noise counts as speech, and only the model can tell
            asr_request.speech_end = speech.end_in(part.window) - SHORTEST_WORD_S
        self.engine.add(asr_request)
        part.asr_request = asr_request
        part.language = asr_request.language
        self._running[asr_request] = job
        request.num_slots += 1
        request.num_windows += 1
        self._settle(request)

    def _release(self, asr_request: AsrRequest) -> None:
        self.engine.remove(asr_request)
        job = self._running.pop(asr_request, None)
        if job:
            job.state.num_slots -= 1

    def _settle(self, request: _Request) -> None:
        """Decides the parts' languages in order, since each depends on the one before."""
        while part := next((part for part in request.parts if part.window and not part.is_settled), None):
            if not part.asr_request or part.asr_request.language_probs is None:
                return
            speech = request.recordings[part.index].speech
            others = settle(part, speech, request.language_before(part), list(self.engine.languages))
            if others:
                self._release(part.asr_request)
                request.replace(part, others)

    def _emit(self, job: Job) -> None:
        """Emits the parts that are done, in order."""
        request: _Request = job.state
        while request.parts and request.parts[0].is_done:
            part = request.parts[0]
            recording = request.recordings[part.index]
            if (
                part.window
                and part.asr_request
                and (halves := retries(recording.speech, part.window, part.asr_request))
            ):
                request.replace(part, [request.new_part(part.index, half) for half in halves])
                continue
            request.parts.pop(0)
            recording.language = part.language
            segments = self._segments(request, part)
            seconds = len(recording.speech.samples) / RATE
            language = self.engine.languages[recording.language or "en"]
            chunk = TranscriptChunk(part.index, tuple(segments), language, seconds, recording.tracks)
            emitted = request.emitted.setdefault(part.index, [])
            for own in request.cached.get(part.index, [chunk]):
                job.emit("segments", own)
                emitted.append(own)
            is_last = not request.parts or request.parts[0].index != part.index
            if is_last and part.index not in request.cached:
                self._seconds += seconds
                self._tracks.keep(job, request.style, emitted)
        if not request.parts:
            job.emit(
                "transcripts",
                [
                    Transcript.of([own for chunk in chunks for own in chunk.segments])
                    for chunks in request.emitted.values()
                ],
            )
            job.finish()

    def _segments(self, request: _Request, part: Part) -> list[Segment]:
        """In the recording's time. What the model left untranscribed becomes the request's next part."""
        if not part.window or not part.asr_request:
            return []
        speech = request.recordings[part.index].speech
        segments = list(part.asr_request.segments)
        covered = part.window
        rest = untranscribed(speech, part.window, part.asr_request)
        if rest:
            covered = part.window.before(segments[-1].end)
            request.parts.insert(0, request.new_part(part.index, rest))
        elif part.asr_request.unfinished and part.asr_request.unfinished.text:
            segments.append(part.asr_request.unfinished)
        segments = fitted(segments, speech.runs_in(covered))
        segments = [each for segment in segments for each in part.window.placed(segment)]
        return segments if request.style.transcript_words else [replace(segment, words=()) for segment in segments]


RUNNERS = [WhisperListener]
