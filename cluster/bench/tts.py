"""Qwen3-TTS through `/v1/audio/speech`: 30 tokens of text in, 8 s of PCM out."""

import json
import multiprocessing
import time
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path

from omnistage.cluster.bench import workloads
from omnistage.cluster.bench.checks.agreement import measure_agreement
from omnistage.cluster.bench.client import hear_streams
from omnistage.cluster.bench.report import Report
from omnistage.cluster.bench.server import serving
from omnistage.cluster.bench.suites import Say, random_checkpoint, require_agreement
from omnistage.cluster.bench.target import SpokenLoad
from omnistage.stages.errors import StageError

_TOKENS = 30
_FRAMES = 100
_FRAME_S = 0.08
_SOME_STREAMS = 32
_CLIENTS = 4  # processes: one would be the limit


def tts(shape: Path | None, streams: int, say: Say) -> Report:
    some = min(_SOME_STREAMS, max(1, streams // 4))
    with random_checkpoint(shape, "qwen3-tts-1.7b.json") as (context, report):
        most = {"max_batch": streams} if streams > 256 else {}  # past a cap, requests would wait and never stall
        stages = {"talker": {"max_model_len": 2 * (_TOKENS + _FRAMES), **most}, "code2wav": most}
        with (
            serving({"model": context.model, "load_format": "dummy", "stages": stages}) as server,
            ProcessPoolExecutor(_CLIENTS, multiprocessing.get_context("spawn")) as clients,
        ):
            say("Checking the logits against the PyTorch definitions, while the server starts")
            require_agreement(measure_agreement(context), report, say)
            server.wait_until_healthy()
            _load(clients, server.url, streams, 1)  # warms up
            loads = {}
            for count in sorted({1, some, streams}):
                say(f"Timing speech, {count} at a time")
                rounds = 3 * workloads.SINGLE_RUNS if count == 1 else workloads.ROUNDS
                loads[count] = _load(clients, server.url, count, rounds)
    report.curve += loads.values()
    report.figures["omnistage"] = {
        "tts_first_audio_ms_1": loads[1].median("first_audio_ms"),
        "tts_rtf_1": loads[1].median("rtf"),
        f"tts_first_audio_ms_{some}": loads[some].median("first_audio_ms"),
        f"tts_first_audio_ms_{streams}": loads[streams].median("first_audio_ms"),
        f"tts_audio_s_per_s_{streams}": loads[streams].audio_s_per_s,
        f"tts_stalls_{streams}": loads[streams].stalled,
    }
    return report


def _body() -> bytes:
    lengths = {"min_audio_length": _FRAMES, "max_audio_length": _FRAMES}
    return json.dumps({"input": f"A{workloads.text(_TOKENS - 1)}", "response_format": "pcm", **lengths}).encode()


def _load(clients: Executor, url: str, streams: int, rounds: int) -> SpokenLoad:
    shares = [len(range(first, streams, _CLIENTS)) for first in range(min(streams, _CLIENTS))]
    bodies = [[_body() for _ in range(share * rounds)] for share in shares]
    began = time.perf_counter()
    traces = [trace for part in clients.map(hear_streams, [url] * len(shares), bodies, shares) for trace in part]
    seconds = time.perf_counter() - began
    for trace in traces:
        trace.tokens = round(trace.audio_length / _FRAME_S)  # its tokens are frames
        if trace.tokens != _FRAMES:
            raise StageError(f"a reply has {trace.audio_length:.2f} s of speech, expected {_FRAMES * _FRAME_S:g}")
    return SpokenLoad(streams, traces, seconds)
