"""A thinker, a talker and a vocoder with the real schedulers, on a simulated GPU that time-slices their steps.

A step's cost is roughly Qwen3-Omni's on an H200. Times are in seconds.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

from omnistage.cluster.api.middleware import bursts
from omnistage.stages.host import deadlines, gpu_claims
from omnistage.stages.host.deadlines import DeadlineScheduler, PlaybackBuffer
from omnistage.stages.host.runner import Defer, Stream
from omnistage.stages.runners import code2wav, engine_pacing

TICK_S = 0.00025
HOP_S = 0.0015
FRAME_S = 0.08
FRAMES = 100
PROMPT = 100
STEP_TOKENS = 2048
_MISSING_S = 555 / 24000


@dataclass(eq=False)
class Caller:
    arrived: float
    has_listener: bool = True
    first_audio: float | None = None
    ended: float | None = None
    longest_stall: float = 0
    dry_at: float | None = None
    frames: int = 0
    chunks: int = 0

    def hear(self, frames, now):
        if self.dry_at is None:
            self.first_audio = now - self.arrived
            self.dry_at = now - _MISSING_S
        else:
            self.longest_stall = max(self.longest_stall, now - self.dry_at)
            self.dry_at = max(self.dry_at, now)
        self.dry_at += frames * FRAME_S
        self.frames += frames
        self.chunks += 1
        self.ended = now if self.frames == FRAMES else None


@dataclass(eq=False)
class _Generation:
    caller: Caller
    playback: PlaybackBuffer
    inputs: int = 0
    outputs: int = 0


@dataclass
class _Stage:
    left_s: float = 0  # of the step in flight
    outputs: list = field(default_factory=list)
    wait: Defer | None = None
    inbox: deque = field(default_factory=deque)


class _Engine(_Stage):
    def __init__(self, folder, cost):
        super().__init__()
        self.cost = cost
        self.pacer = engine_pacing.EnginePacer(folder, [])
        self.jobs = {}

    def receive(self, caller, count):
        self.jobs.setdefault(caller, _Generation(caller, PlaybackBuffer(caller.has_listener))).inputs += count

    def step(self):
        work = {job: job.playback for job in self.jobs.values() if job.outputs < job.inputs}
        batch = self.pacer.next_batch(work, {job for job in work if job.outputs})
        decodes = [job for job in batch if job.outputs]
        prefills = [job for job in batch if not job.outputs][: (STEP_TOKENS - len(decodes)) // PROMPT]
        for job in decodes + prefills:
            job.outputs += 1
            self.outputs.append((job.caller, 1))
        for job in batch:
            job.playback.serve(job.outputs * FRAME_S)
            if job.outputs == FRAMES:
                del self.jobs[job.caller]
        if batch:
            self.left_s = self.cost(len(decodes), PROMPT * len(prefills))
        else:
            self.wait = self.pacer.defer() if work else Defer(math.inf)

    def end_step(self):
        pass


class _VocoderJob:
    def __init__(self, caller):
        self.caller = caller
        self.inputs = {"codes": Stream()}
        self.state = code2wav._Stream(None, PlaybackBuffer(caller.has_listener, first_chunk_s=0))
        self.is_finished = False

    def finish(self):
        self.is_finished = True


class _Vocoder(_Stage):
    def __init__(self, folder):
        super().__init__()
        self.jobs = {}
        self.runner = code2wav.Code2WavRunner.__new__(code2wav.Code2WavRunner)
        self.runner._model = SimpleNamespace(missing_samples=555)
        self.runner._max_batch = 512
        self.runner._pending = None
        self.runner._launch = self._launch
        self.runner._scheduler = DeadlineScheduler(folder)

    def receive(self, caller, count):
        codes = self.jobs.setdefault(caller, _VocoderJob(caller)).inputs["codes"]
        codes.chunks += [None] * count
        codes.ended = len(codes.chunks) == FRAMES

    def step(self):
        self.jobs = {caller: job for caller, job in self.jobs.items() if not job.is_finished}
        answer = self.runner.step(list(self.jobs.values()))
        self.wait = None if answer is True else answer or Defer(math.inf)

    def _launch(self, jobs, frames):
        self.left_s = (1.2 + len(jobs) * (0.008 + 0.035 * frames)) / 1000
        self.outputs = [(job.caller, min(frames, len(job.inputs["codes"].chunks) - job.state.decoded)) for job in jobs]
        return SimpleNamespace(event=None)

    def end_step(self):
        for caller, frames in self.outputs:
            state = self.jobs[caller].state
            state.decoded += frames
            state.playback.serve(state.decoded * FRAME_S - _MISSING_S)
        self.runner._pending = None
        self.runner._scheduler.release()


def _thinker_cost(decodes, prefill):
    experts_read = 1 - (15 / 16) ** (decodes + prefill)
    return (2.6 + 11.5 * experts_read + 0.011 * (decodes + prefill)) / 1000


def _talker_cost(decodes, prefill):
    experts_read = 1 - (61 / 64) ** (decodes + prefill)
    return (2.8 + 2.2 * experts_read + 0.012 * decodes + 0.002 * prefill) / 1000


class _Ingress:
    """One event loop, which sends no audio while it parses requests."""

    def __init__(self, request_s):
        self.request_s = request_s
        self.waiting = deque()
        self.busy_until = 0

    def read(self, thinker, now):
        callers = []
        while self.waiting and self.waiting[0].arrived <= now and len(callers) < bursts.REQUESTS_PER_TURN:
            callers.append(self.waiting.popleft())
        self.busy_until = now + self.request_s * len(callers)
        thinker.inbox += [(self.busy_until + 2 * HOP_S, caller, FRAMES) for caller in callers]


def simulate(folder, arrivals, rounds=1, request_s=0):
    """`arrivals` are callers. Each calls `rounds` times, as soon as its last reply has ended. Returns all the calls.

    The ingress takes `request_s` to parse a request.
    """
    clock = SimpleNamespace(now=1.0)
    fake = SimpleNamespace(monotonic=lambda: clock.now)
    with (
        mock.patch.object(deadlines, "time", fake),
        mock.patch.object(gpu_claims, "time", fake),
        mock.patch.object(code2wav, "time", fake),
    ):
        stages = [_Engine(folder, _thinker_cost), _Engine(folder, _talker_cost), _Vocoder(folder)]
        for caller in arrivals:
            caller.arrived += clock.now
        ingress = _Ingress(request_s)
        ingress.waiting += sorted(arrivals, key=lambda caller: caller.arrived)
        calls = list(arrivals)
        heard = deque()
        num_ended = 0
        while num_ended < len(calls):
            clock.now += TICK_S
            _tick(stages, heard, clock.now)
            if ingress.busy_until > clock.now:
                continue
            while heard and heard[0][0] <= clock.now:
                _, caller, frames = heard.popleft()
                caller.hear(frames, clock.now)
                num_ended += bool(caller.ended)
                if caller.ended and len(calls) < rounds * len(arrivals):
                    calls.append(Caller(clock.now, caller.has_listener))
                    ingress.waiting.append(calls[-1])
            ingress.read(stages[0], clock.now)
    return calls


def _tick(stages, heard, now):
    share = TICK_S / max(1, sum(stage.left_s > 0 for stage in stages))
    for stage, following in zip(stages, [*(stage.inbox for stage in stages[1:]), heard]):
        while stage.inbox and stage.inbox[0][0] <= now:
            stage.receive(*stage.inbox.popleft()[1:])
            stage.wait = None
        if stage.left_s > 0:
            stage.left_s -= share
            if stage.left_s <= 0:
                stage.end_step()
                following += [(now + HOP_S, caller, count) for caller, count in stage.outputs]
                stage.outputs = []
        elif not stage.wait or stage.wait.until <= now or (stage.wait.ready and stage.wait.ready()):
            stage.wait = None
            stage.step()
