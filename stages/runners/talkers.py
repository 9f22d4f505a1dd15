"""`qwen3_omni.talker` and `qwen2_5_omni.talker`: the thinker's token ids and hidden states in, frames of codes out."""

import functools
from abc import abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch

from omnistage.stages.errors import ConfigError, InputError, PromptTooLongError, StageError
from omnistage.stages.families import family_of
from omnistage.stages.host.deadlines import PlaybackBuffer
from omnistage.stages.host.runner import Declaration, Defer, Input, Job, Runner, StageContext, Wait
from omnistage.stages.llm.cache.sizing import EngineSettings
from omnistage.stages.llm.sampling.seeds import hashed_seed, pick_seed
from omnistage.stages.loading.checkpoint import Checkpoint, download_checkpoint
from omnistage.stages.request.options import SamplingParams, TalkerSampling, parse_options
from omnistage.stages.runners.engine_pacing import EnginePacer
from omnistage.stages.speech.talking.engine import Speech, SpeechEngine
from omnistage.stages.speech.talking.talker import CodecTalker, Talker, TalkerPrompt, TextToken


@dataclass(kw_only=True)
class SpeechState:
    """A job's state. Its text is spoken in passages, each of which is one `Speech` in the engine."""

    sampling: TalkerSampling  # for the passage under way
    # The keys that the request set. Lengths that it set cover all passages together; a default length covers each.
    asked: Collection[str]
    playback: PlaybackBuffer
    speech: Speech | None = None
    earlier_frames: int = 0  # of the passages that have ended

    @property
    def num_frames(self) -> int:
        return self.earlier_frames + (self.speech.num_sampled if self.speech else 0)


@dataclass
class _Turn(SpeechState):
    text: list[TextToken] = field(default_factory=list)  # the reply so far
    sentence_starts: set[int] = field(
        default_factory=set
    )  # those of its tokens that the thinker marked as a sentence's first
    chunks_read: int = 0
    ended: bool = False
    start: int = 0  # the passage's first token
    given: int = 0  # the first token that no speech has


def _load(context: StageContext, model_type: str | None = None) -> Talker:
    checkpoint = Checkpoint(context, model_type)
    make_talker = family_of(checkpoint.model_type).talker
    if make_talker is None:
        raise ConfigError(f"model_type {checkpoint.model_type!r} has no talker")
    talker = make_talker(checkpoint)
    checkpoint.refuse_unread("talker.")
    return talker


class SpeechRunner(Runner):
    """Runs a talker's speeches. A job's state is a `SpeechState`."""

    def __init__(self, talker: CodecTalker, context: StageContext) -> None:
        self._talker = talker
        self.engine = SpeechEngine(talker, context)
        self._pacer = EnginePacer(context.gpu_claims, self.engine.steps)

    @abstractmethod
    def _feed_text(self, job: Job) -> bool:
        """Gives the job's speech the text that has come. With no speech, it tells whether one can begin."""

    @abstractmethod
    def _begin(self, job: Job) -> Speech:
        """The next passage's speech."""

    @abstractmethod
    def _next_passage(self, job: Job, frames: int) -> bool:
        """Moves past the passage that has ended after so many frames. False if it is known to be the last."""

    @torch.inference_mode()
    def step(self, jobs: list[Job]) -> bool | Wait | Defer:
        work: dict[Job, PlaybackBuffer] = {}
        for job in jobs:
            can_begin = self._feed_text(job)
            if job.state.speech.has_work if job.state.speech else can_begin:
                work[job] = job.state.playback
        decodes = {job for job in work if job.state.speech and job.state.speech.num_sampled}
        batch = self._begin_passages(self._pacer.next_batch(work, decodes))
        passed_over = work.keys() - batch
        active = (job.state.speech for job in jobs if job.state.speech and job not in passed_over)
        stepped = self.engine.step(dict.fromkeys(active))
        for job in batch:
            job.state.playback.serve(job.state.num_frames * self._talker.frame_s)
        return self._pacer.after_step(work, batch, stepped)

    def _begin_passages(self, batch: list[Job]) -> list[Job]:
        """Those that have a speech. Only as many begin as the step can prefill, since it waits for their prompts."""
        room = self.engine.scheduler.max_step_tokens
        for job in batch:
            if not job.state.speech and room > 0:
                job.state.speech = self._begin(job)
                self._feed_text(job)
            if job.state.speech:
                room -= job.state.speech.length - job.state.speech.num_computed
        return [job for job in batch if job.state.speech]

    def close(self, job: Job) -> None:
        if job.state.speech:
            self.engine.remove(job.state.speech)
        if not self.engine.scheduler.sequences:
            self._pacer.release()
        job.state = None  # its listener makes a cycle, which would keep its tensors until a collection

    def rehearse(self) -> bool:
        self.engine.runner.rehearse()
        return True

    def metrics(self) -> Mapping[str, float]:
        return self.engine.scheduler.metrics()

    def _on_frame(self, job: Job, frame: list[int]) -> None:
        speech = job.state.speech
        sampling = job.state.sampling
        ended = frame[0] in self._talker.end_codes
        frames = len(speech.frames)
        if not ended:
            job.emit("codes", frame)
        if ended:
            self._end_passage(job, frames - 1)
        elif frames >= sampling.max_audio_length:
            if "max_audio_length" in job.state.asked:
                job.finish()
            else:  # passages are cut to fit, so the talker has run away, and nobody knows which words it has said
                job.fail(StageError(f"a passage had not ended after {frames} frames; max_audio_length allows more"))
        elif speech.prompt_length + frames > self.engine.runner.max_length:
            job.fail(StageError(f"the speech passed the talker's {self.engine.runner.max_length} positions"))
        speech.closed |= job.ending is not None

    def _end_passage(self, job: Job, frames: int) -> None:
        """The next passage gets another seed, and what is left of the request's frames."""
        state: SpeechState = job.state
        if not self._next_passage(job, frames):
            return job.finish()
        assert state.speech is not None
        self.engine.remove(state.speech)
        state.speech = None
        state.earlier_frames += frames
        lengths = (key for key in ("min_audio_length", "max_audio_length") if key in state.asked)
        left = {key: max(0, getattr(state.sampling, key) - frames) for key in lengths}
        seed = None if state.sampling.seed is None else state.sampling.seed + 1
        state.sampling = state.sampling.model_copy(update=left | {"seed": seed})

    def _start(self, job: Job, talker_prompt: TalkerPrompt) -> Speech:
        talker = self._talker
        sampling = job.state.sampling
        longest = self.engine.runner.max_length
        if talker_prompt.positions.shape[1] >= longest:
            raise PromptTooLongError(f"the prompt passes the talker's max_model_len, which is {longest}")
        seed = pick_seed(sampling.seed)  # no other stage's noise may repeat the thinker's
        params = SamplingParams(
            temperature=talker.temperature if sampling.talker_temperature is None else sampling.talker_temperature,
            top_k=talker.top_k if sampling.talker_top_k is None else sampling.talker_top_k,
            top_p=talker.top_p if sampling.talker_top_p is None else sampling.talker_top_p,
            seed=hashed_seed(seed, "talker"),
            repetition_penalty=sampling.repetition_penalty,
            min_tokens=min(sampling.min_audio_length, longest),
        )
        predictor_params = SamplingParams(
            temperature=sampling.cp_temperature,
            top_k=sampling.cp_top_k,
            top_p=sampling.cp_top_p,
            seed=hashed_seed(seed, "predictor"),
        )
        speech = Speech(talker, talker_prompt, params, predictor_params, functools.partial(self._on_frame, job))
        speech.priority = job.meta.priority
        speech.cache_salt = job.cache_salt
        self.engine.add(speech)
        return speech


class _TalkerRunner(SpeechRunner):
    model_type: ClassVar[str]
    # A passage ends with the first sentence past this, or at half as much again. At 0.3 s a token, those are about
    # 45% and 70% of the frames that it has by default.
    passage_tokens: ClassVar[int]
    _talker: Talker

    @torch.inference_mode()
    def __init__(self, context: StageContext) -> None:
        super().__init__(_load(context, self.model_type), context)
        self.declaration = replace(self.declaration, voices=self._talker.voices)

    def open(self, job: Job) -> None:
        for name in ("speaker_codes", "ref_audio"):
            if job.value(name):
                raise InputError(f"{name} is given, but this talker cannot clone a voice")
        asked = job.value("sampling", {})
        job.state = _Turn(
            sampling=parse_options(TalkerSampling, asked), asked=asked, playback=PlaybackBuffer(job.meta.has_listener)
        )

    def _feed_text(self, job: Job) -> bool:
        turn: _Turn = job.state
        if turn.speech and turn.speech.text_ended:
            return False
        self._read(job)
        if not turn.speech:
            if turn.ended and not self._has_passage(turn):
                job.finish()
            return self._has_passage(turn)
        while turn.given < len(turn.text) and not self._is_full(turn):
            turn.speech.text.append(turn.text[turn.given])
            turn.given += 1
        if turn.ended or turn.given < len(turn.text):
            turn.speech.text.append(TextToken(self._talker.end_id))
            turn.speech.text_ended = True
        return False

    def _next_passage(self, job: Job, frames: int) -> bool:
        turn: _Turn = job.state
        turn.start = min(turn.given, turn.start + frames + 1)  # a talker that ends early leaves tokens unread
        return not turn.ended or self._has_passage(turn)

    def _has_passage(self, turn: _Turn) -> bool:
        """A short reply is one speech however that ends, as in transformers."""
        return turn.start < len(turn.text) and (not turn.start or len(turn.text) > self.passage_tokens)

    def _is_full(self, turn: _Turn) -> bool:
        share = (turn.given - turn.start) / self.passage_tokens
        return share >= 1.5 or (share >= 1 and turn.given in turn.sentence_starts)

    def _read(self, job: Job) -> None:
        """`SpokenTokens` tells what the two inputs carry."""
        turn: _Turn = job.state
        ids = job.inputs["embeds"]
        hidden = job.inputs["hidden"]
        for chunk in ids.chunks[turn.chunks_read :]:
            has_hidden = 1 + len(turn.text) < len(hidden.chunks)
            if not chunk:
                turn.sentence_starts.add(len(turn.text))
            # The only token of a reply never enters the thinker, so it has no hidden state to wait for.
            elif has_hidden or hidden.ended or not self._talker.text_hidden_size:
                turn.text.append(TextToken(chunk[0], hidden.chunks[1 + len(turn.text)] if has_hidden else None))
            else:
                break
            turn.chunks_read += 1
        turn.ended = ids.ended and turn.chunks_read == len(ids.chunks)

    def _begin(self, job: Job) -> Speech:
        talker = self._talker
        turn: _Turn = job.state
        first = turn.text[turn.start]
        turn.given = turn.start + 1
        voice = job.value("voice", talker.voices[0])
        return self._start(job, talker.build_prompt(job.value("prompt_ids"), job.value("hidden"), first, voice))


def _declare(name: str, predictor: bool) -> Declaration:
    return Declaration(
        name=name,
        kind="autoregressive",
        ports={"codes": "codec"},
        inputs={
            "hidden": Input(("hidden",), mandatory=True),
            "embeds": Input(("embeds",), mandatory=True),  # Edge-LLM's name; it carries the spoken tokens' ids
            "prompt_ids": Input(("text",), mandatory=True),
            "text_ids": Input(("text",)),  # Edge-LLM binds it; `embeds` says the same
            "voice": Input(("request",)),
            "sampling": Input(("request",)),
            "style": Input(("request",)),
            "speaker_codes": Input(("codec", "request")),
            "ref_audio": Input(("audio", "request")),
        },
        batches=True,
        prepares=False,
        sampling_keys=tuple(key for key in TalkerSampling.model_fields if predictor or not key.startswith("cp_")),
        shares_thread=True,
        gpu_weight=3,
        settings=EngineSettings,
        download=download_checkpoint,
        outline=_load,
    )


class Qwen3OmniTalkerRunner(_TalkerRunner):
    model_type = "qwen3_omni_moe"
    passage_tokens = 500  # 12.5 frames a second
    declaration = _declare("qwen3_omni.talker", predictor=True)


class Qwen25OmniTalkerRunner(_TalkerRunner):
    model_type = "qwen2_5_omni"
    passage_tokens = 125  # 50 frames a second
    declaration = _declare("qwen2_5_omni.talker", predictor=False)


RUNNERS = [Qwen3OmniTalkerRunner, Qwen25OmniTalkerRunner]
