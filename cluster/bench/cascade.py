"""Live calls to a listener, an LLM and a voice, all on real weights: the wait for an answer, and how many calls fit."""

import asyncio
import time
from random import Random

import numpy as np

from omnistage.cluster.bench.accuracy import texts
from omnistage.cluster.bench.accuracy.recordings import Speaker
from omnistage.cluster.bench.client import Trace
from omnistage.cluster.bench.conversation import MANUAL_TURNS, converse
from omnistage.cluster.bench.interruption import OBJECTION, seconds_to_interrupt
from omnistage.cluster.bench.report import Report, setting_of
from omnistage.cluster.bench.server import serving_model
from omnistage.cluster.bench.suites import Say
from omnistage.cluster.bench.target import Figures, SpokenLoad
from omnistage.cluster.plan.blueprint import draw_up
from omnistage.stages.request.chunks import SAMPLE_RATE

DEFAULT_CASCADE = "voice-cascade.yaml"
_QUESTION_S = 3
_QUESTIONS = 32
_REPLY_TOKENS = 40
_TURNS_ALONE = 7
_TURNS = 2
_ARRIVALS_S = 8
_LOADS = 4, 16, 50, 100, 200, 350  # below the number of streams, which is the last
_LONGEST_WAIT_S = 0.5
_HISS = 0.002


class _Callers:
    """No two turns share audio, and no two calls a prompt, so no cache helps."""

    def __init__(self) -> None:
        lot = Random(0)
        speaker = Speaker()
        self._questions = [speaker.say(texts.question(lot)) / 2 for _ in range(_QUESTIONS)]
        self._objection = speaker.say(OBJECTION) / 2
        self._random = np.random.default_rng(0)
        self._count = 0

    def load(self, url: str, calls: int, turns: int, live: bool) -> SpokenLoad:
        async def all_calls() -> list[list[Trace]]:
            starts = self._random.uniform(0, _ARRIVALS_S, calls).tolist()
            return await asyncio.gather(*(self._call(url, turns, start if live else None) for start in starts))

        began = time.perf_counter()
        traces = [trace for call in asyncio.run(all_calls()) for trace in call]
        return SpokenLoad(calls, traces, time.perf_counter() - began)

    def interrupt_ms(self, url: str) -> float:
        waits = [asyncio.run(seconds_to_interrupt(url, self._objection)) for _ in range(_TURNS_ALONE)]
        return 1000 * float(np.median(waits))

    async def _call(self, url: str, turns: int, live_from: float | None) -> list[Trace]:
        self._count += 1
        instructions = f"Call {self._count}. Answer the caller in one or two short sentences."
        session = MANUAL_TURNS | {"instructions": instructions, "max_output_tokens": _REPLY_TOKENS}
        return await converse(url, session, (self._utterance() for _ in range(turns)), live_from)

    def _utterance(self) -> np.ndarray:
        """The question ends with the turn, so the commit comes at the end of speech."""
        samples = self._random.normal(0, _HISS, _QUESTION_S * SAMPLE_RATE)
        question = self._questions[self._random.integers(_QUESTIONS)][-len(samples) :]
        samples[-len(question) :] += question
        return samples


def cascade(model: str, most_calls: int, say: Say) -> Report:
    blueprint = draw_up(model)
    blueprint.download()
    setting = setting_of(blueprint.deployment)
    say("Starting the server")
    with serving_model(model) as server:
        callers = _Callers()
        server.wait_until_healthy()
        callers.load(server.url, 1, 1, live=False)  # warms up
        say("Timing one call")
        loads = [callers.load(server.url, 1, _TURNS_ALONE, live=False)]
        figures = {}
        if "turn_detector" in blueprint.stages:  # without it, any speech interrupts at once
            say("Timing interruptions")
            figures["cascade_interrupt_ms"] = callers.interrupt_ms(server.url)
        for calls in [*(each for each in _LOADS if each < most_calls), most_calls]:
            if not _keeps_up(loads[-1]):
                break
            say(f"Timing {calls} calls at once")
            loads.append(callers.load(server.url, calls, _TURNS, live=True))
    return Report(setting, {"omnistage": figures_of(loads) | figures}, list(loads))


def figures_of(loads: list[SpokenLoad]) -> Figures:
    """The first is one call alone, and only the last may have fallen behind."""
    return {
        "cascade_turn_ms": loads[0].median("first_audio_ms"),
        "cascade_calls": max((load.streams for load in loads if _keeps_up(load)), default=0),
    }


def _keeps_up(load: SpokenLoad) -> bool:
    waits = [trace.first_audio for trace in load.traces]
    return not load.stalled and bool(np.percentile(waits, 95) < _LONGEST_WAIT_S)
