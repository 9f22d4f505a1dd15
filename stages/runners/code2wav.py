"""`qwen3_omni.code2wav`: frames in, audio out, in chunks that are short only while the player needs them soon."""

import functools
import math
import time
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omnistage.stages.host.deadlines import LEAD_S, PATIENCE_S, RESERVE_S, DeadlineScheduler, PlaybackBuffer
from omnistage.stages.host.runner import Declaration, Defer, Input, Job, Runner, StageContext, Wait
from omnistage.stages.kernels import kernels_for
from omnistage.stages.llm.cuda_graphs import Graphs
from omnistage.stages.llm.transfers import copy_event, to_host, upload
from omnistage.stages.loading.checkpoint import Checkpoint, download_checkpoint
from omnistage.stages.request.chunks import SAMPLE_RATE, Audio
from omnistage.stages.speech.talking.code2wav import CHUNK_FRAMES, STEP_FRAMES, Code2Wav
from omnistage.stages.tensorrt.code2wav import EngineCode2Wav
from omnistage.stages.tensorrt.settings import BackendSettings
from omnistage.stages.torch_internals import copy_each

_STREAMS_FOR_A_FIRST_FRAME = 56
_MOST_STREAMS = 64  # of a step


class Code2WavSettings(BackendSettings):
    cuda_graphs: bool = True


@dataclass
class _Stream:
    state: Tensor
    playback: PlaybackBuffer
    decoded: int = 0
    primed: int = 0  # frames of a reference recording that were decoded before the first


class _PendingChunks(NamedTuple):
    jobs: list[Job]
    num_frames: list[int]  # of each, without padding
    waveform: Tensor  # [jobs, samples]; on the host, once the event has passed
    event: torch.cuda.Event | None


def _ready_at(playback: PlaybackBuffer, waiting: int, first_frames: int) -> float:
    """When a stream should stop gathering frames. Longer chunks cost the GPU and the hosts less for each."""
    if waiting >= CHUNK_FRAMES[-1]:
        return 0
    if playback.dry_at is None:
        return 0 if playback.has_listener and waiting >= first_frames else math.inf
    return playback.dry_at - min(RESERVE_S, LEAD_S * waiting)  # so each chunk is about as long as what the player has


def _chunk_frames(playback: PlaybackBuffer, waiting: int, ended: bool, first_frames: int) -> int:
    """All first chunks are as long, so that newcomers share a step. A last chunk is padded."""
    if playback.has_listener and playback.dry_at is None:
        return first_frames
    if ended:
        return next((frames for frames in CHUNK_FRAMES if frames >= waiting), CHUNK_FRAMES[-1])
    return max(frames for frames in CHUNK_FRAMES if frames <= waiting)


class Code2WavRunner(Runner):
    declaration = Declaration(
        name="qwen3_omni.code2wav",
        kind="iterative",
        ports={"audio": "audio"},
        inputs={"codes": Input(("codec",), mandatory=True)},
        batches=True,
        prepares=False,
        shares_thread=True,
        gpu_weight=1.5,
        settings=Code2WavSettings,
        download=download_checkpoint,
        outline=lambda context: Code2WavRunner(replace(context, config={})),
    )

    @torch.inference_mode()
    def __init__(self, context: StageContext) -> None:
        self._device = torch.device(context.device)
        settings = Code2WavSettings.model_validate(context.config)
        model = self._load(context, settings)
        self._model = model
        self._max_batch = context.max_batch
        self._scheduler = DeadlineScheduler(context.gpu_claims)
        self._pending: _PendingChunks | None = None
        most = self._largest_batch(1)
        self._codes = torch.zeros(most, CHUNK_FRAMES[-1], model.groups, dtype=torch.int64, device=self._device)
        self._starts = self._codes.new_zeros(most)
        self._states = torch.zeros(most, model.state_size, dtype=getattr(torch, context.dtype), device=self._device)
        self._graphs: dict[int, Graphs[Tensor]] = {}
        if context.device == "cuda" and settings.cuda_graphs and settings.backend == "torch":
            for frames in reversed(CHUNK_FRAMES):
                largest = self._largest_batch(frames)
                sizes = [size for size in (1, 2, 4, 8, 16, 32) if size < largest] + [largest]
                larger = next(iter(self._graphs.values()), None)  # a result is read at once, so all share one pool
                self._graphs[frames] = Graphs(functools.partial(self._decode, frames), sizes, after=larger)

    def _load(self, context: StageContext, settings: Code2WavSettings) -> Code2Wav:
        checkpoint = Checkpoint(context, "qwen3_omni_moe")
        if settings.backend != "torch":
            return EngineCode2Wav(context)
        weights = checkpoint.weights.under("code2wav.")
        model = Code2Wav(checkpoint.config.code2wav_config, weights, kernels_for(self._device))
        checkpoint.refuse_unread("code2wav.")
        return model

    def rehearse(self) -> bool:
        if not self._graphs:
            return False
        self._states.new_zeros(self._max_batch, self._states.shape[1])  # the graphs keep what a step takes
        return True

    @torch.inference_mode()
    def open(self, job: Job) -> None:
        job.state = _Stream(torch.zeros_like(self._states[0]), PlaybackBuffer(job.meta.has_listener, first_chunk_s=0))

    @torch.inference_mode()
    def step(self, jobs: list[Job]) -> bool | Wait | Defer:
        """Launches a chunk of the stream with the earliest deadline, and of others whose chunks are as long.

        The next step sends the audio, so the thread is free while the GPU works.
        """
        if self._pending:
            self._commit(self._pending)
        now = time.monotonic()
        first_frames = self._first_frames(len(jobs))
        ready: dict[Job, int] = {}
        next_ready_at = math.inf
        for job in jobs:
            codes = job.inputs["codes"]
            waiting = len(codes.chunks) - job.state.decoded
            if codes.ended and not waiting:
                job.finish()
            elif waiting:
                ready_at = 0 if codes.ended else _ready_at(job.state.playback, waiting, first_frames)
                if ready_at <= now:
                    ready[job] = _chunk_frames(job.state.playback, waiting, codes.ended, first_frames)
                else:
                    next_ready_at = min(next_ready_at, ready_at)
        chosen = self._scheduler.choose({job: job.state.playback for job in ready})
        if not chosen:
            until, is_free = self._scheduler.defer() if ready else Defer(math.inf)
            until = min(until, next_ready_at)
            return until < math.inf and Defer(until, is_free)
        frames = ready[chosen[0]]
        batch = [job for job in dict.fromkeys([*chosen, *ready]) if ready[job] == frames]
        self._pending = self._launch(batch[: self._largest_batch(frames)], frames)
        return Wait(now + PATIENCE_S, self._pending.event.query) if self._pending.event else True

    def _first_frames(self, num_streams: int) -> int:
        """A first chunk is all that a new player has. The more streams there are, the later the next may come."""
        if num_streams == 1 and not self._model.missing_samples:
            return 1
        return next(frames for frames in (2, 4, 8) if frames >= min(8, num_streams / _STREAMS_FOR_A_FIRST_FRAME))

    def _largest_batch(self, frames: int) -> int:
        return min(self._max_batch, _MOST_STREAMS, STEP_FRAMES // frames)

    def _launch(self, jobs: list[Job], frames: int) -> _PendingChunks:
        model = self._model
        count = len(jobs)
        streams = [job.state for job in jobs]
        new = [job.inputs["codes"].chunks[job.state.decoded : job.state.decoded + frames] for job in jobs]
        codes = np.zeros((count, frames, model.groups), np.int64)  # a last chunk is padded: later frames change nothing
        for row, own in zip(codes, new):
            row[: len(own)] = own
        self._codes[:count, :frames] = upload(codes, self._device)
        self._starts[:count] = upload([stream.primed + stream.decoded for stream in streams], self._device)
        torch.stack([stream.state for stream in streams], out=self._states[:count])
        graphs = self._graphs.get(frames)
        size = graphs and graphs.size_for(count)
        waveform = to_host((graphs.replay(size) if graphs and size else self._decode(frames, count))[:count])
        copy_each([stream.state for stream in streams], self._states[:count].unbind())
        event = copy_event() if self._device.type == "cuda" else None
        return _PendingChunks(jobs, [len(own) for own in new], waveform, event)

    def _commit(self, pending: _PendingChunks) -> None:
        model = self._model
        if pending.event:
            pending.event.synchronize()
        self._pending = None
        for job, num_frames, samples in zip(pending.jobs, pending.num_frames, pending.waveform.numpy()):
            skip = max(0, model.missing_samples - job.state.decoded * model.frame_samples)
            job.emit("audio", Audio(samples[skip : num_frames * model.frame_samples].copy()))
            job.state.decoded += num_frames
            job.state.playback.serve((job.state.decoded * model.frame_samples - model.missing_samples) / SAMPLE_RATE)
        self._scheduler.release()

    def _decode(self, frames: int, count: int) -> Tensor:
        return self._model.decode(self._codes[:count, :frames], self._starts[:count], self._states[:count])


RUNNERS = [Code2WavRunner]
