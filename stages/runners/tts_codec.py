"""`qwen3_tts.cloner` encodes a recording to codes, and `qwen3_tts.code2wav` decodes codes to audio."""

import threading
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from cachetools import LRUCache
from pydantic import BaseModel, Field

from omnistage.stages.errors import InputError
from omnistage.stages.families.qwen3_tts.cloner import Cloner
from omnistage.stages.families.qwen3_tts.published import CodecCheckpoint, download_codec
from omnistage.stages.families.qwen3_tts.vocoder import Vocoder
from omnistage.stages.host.runner import Declaration, Defer, Input, Job, Runner, StageContext, Wait
from omnistage.stages.kernels import kernels_for
from omnistage.stages.llm.transfers import upload
from omnistage.stages.media.isolated import decode_track
from omnistage.stages.prompts.speakable.sentences import PAUSE_S
from omnistage.stages.request.chunks import SAMPLE_RATE, Audio, Reference, SpeakerCodes
from omnistage.stages.runners.code2wav import Code2WavRunner, Code2WavSettings
from omnistage.stages.speech.talking.code2wav import STEP_FRAMES

_SHORTEST_S = 1
_VOICES_KEPT = 256  # each takes some 50 kB at most


class ClonerSettings(BaseModel):
    max_audio_seconds: float = Field(30, ge=_SHORTEST_S)


class ClonerRunner(Runner):
    declaration = Declaration(
        name="qwen3_tts.cloner",
        kind="engine",
        ports={"speaker_codes": "codec"},
        inputs={"ref_audio": Input(("request",), mandatory=True)},
        batches=True,
        gpu_weight=0.5,
        settings=ClonerSettings,
        download=download_codec,
        outline=Cloner,
    )

    def __init__(self, context: StageContext) -> None:
        self._cloner = Cloner(context)
        longest = min(ClonerSettings.model_validate(context.config).max_audio_seconds, context.limits.max_audio_seconds)
        self._limits = context.limits.model_copy(update={"max_audio_seconds": longest})
        self._kept: LRUCache[tuple[str, bytes, bool], SpeakerCodes] = LRUCache(_VOICES_KEPT)
        self._lock = threading.Lock()  # `prepare` reads the cache on side threads

    def prepare(self, job: Job) -> None:
        """A socket sends its recording with every sentence, so most are known."""
        key = _key(job)
        with self._lock:
            job.state = self._kept.get(key)
        if job.state is None:
            try:
                job.state, _ = decode_track(job.value("ref_audio").audio.data, SAMPLE_RATE, self._limits)
                seconds = len(job.state) / SAMPLE_RATE
                if seconds < _SHORTEST_S:
                    raise InputError(f"it lasts {seconds:.2f} s, expected at least {_SHORTEST_S}")
            except InputError as error:
                raise InputError(f"ref_audio: {error}", param="ref_audio") from None

    @torch.inference_mode()
    def step(self, jobs: list[Job]) -> bool:
        job = min(jobs, key=lambda job: not isinstance(job.state, SpeakerCodes))
        cloner = self._cloner
        reference: Reference = job.value("ref_audio")
        key = _key(job)
        with self._lock:
            codes = self._kept.get(key, job.state)
        if not isinstance(codes, SpeakerCodes):
            frames = cloner.frames(codes) if reference.text else np.empty((0, cloner.groups), np.int64)
            codes = SpeakerCodes(cloner.speaker(codes), frames)
        with self._lock:
            self._kept[key] = codes
        job.emit("speaker_codes", replace(codes, text=reference.text))
        job.finish()
        return True


def _key(job: Job) -> tuple[str, bytes, bool]:
    reference: Reference = job.value("ref_audio")
    return job.cache_salt, reference.audio.digest, bool(reference.text)


class VocoderSettings(Code2WavSettings):
    backend: Literal["torch"] = "torch"


class VocoderRunner(Code2WavRunner):
    declaration = replace(
        Code2WavRunner.declaration,
        name="qwen3_tts.code2wav",
        inputs={**Code2WavRunner.declaration.inputs, "speaker_codes": Input(("codec",))},
        settings=VocoderSettings,
        download=download_codec,
        outline=lambda context: VocoderRunner(replace(context, config={})),
    )

    def _load(self, context: StageContext, settings: Code2WavSettings) -> Vocoder:
        return Vocoder(CodecCheckpoint(context), kernels_for(self._device))

    @torch.inference_mode()
    def open(self, job: Job) -> None:
        """A cloned voice goes on from its recording, so the vocoder first decodes that into its state."""
        super().open(job)
        clone = job.value("speaker_codes")
        stream = job.state
        while clone and stream.primed < len(clone.frames):
            frames = clone.frames[stream.primed : stream.primed + STEP_FRAMES]
            codes = upload(frames[None], self._device)
            starts = upload([stream.primed], self._device)
            self._model.decode(codes, starts, stream.state[None])
            stream.primed += len(frames)

    def step(self, jobs: list[Job]) -> bool | Wait | Defer:
        for job in jobs:
            if job.inputs["codes"].ended and not job.inputs["codes"].chunks:  # a file with no samples won't play
                job.emit("audio", Audio(np.zeros(round(PAUSE_S * SAMPLE_RATE), np.float32)))
                job.finish()
        return super().step(jobs)


RUNNERS = [ClonerRunner, VocoderRunner]
