"""The two workloads, and the figures taken from them. No two requests share a text or a picture."""

import asyncio
import base64
import io
import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np
from PIL import Image

from omnistage.cluster.bench.client import Trace, run_streams
from omnistage.cluster.bench.stand_in import words
from omnistage.stages.errors import StageError

MODEL_NAME = "bench"
PICTURE_SIDE, VL_PROMPT, VL_REPLY = 896, 64, 128
_OMNI_PROMPT = _OMNI_REPLY = _OMNI_FRAMES = 100
_SINGLE_RUNS, _ROUNDS = 7, 3
_LONGEST_STALL_S = 0.1
_STREAM_COUNTS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256)
_WORDS = list(itertools.islice(words(), 100_000))
_random = np.random.default_rng(0)

Figures = dict[str, float]
Say = Callable[[str], None]


def text(tokens: int) -> str:
    return "".join(f" {_WORDS[index]}" for index in _random.integers(len(_WORDS), size=tokens))


def jpeg() -> bytes:
    """Blotches with some grain, which compress about as a photograph does."""
    picture = Image.fromarray(_random.integers(256, size=(112, 112, 3), dtype=np.uint8))
    picture.resize((PICTURE_SIDE, PICTURE_SIDE), Image.Resampling.BICUBIC).save(
        file := io.BytesIO(), "JPEG", quality=85
    )
    return file.getvalue()


def _body(content: list[dict[str, Any]], **options: Any) -> bytes:
    fixed = {"model": MODEL_NAME, "stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}
    return json.dumps(fixed | options | {"messages": [{"role": "user", "content": content}]}).encode()


def _vl_body() -> bytes:
    picture = {"url": f"data:image/jpeg;base64,{base64.b64encode(jpeg()).decode()}", "detail": "high"}
    content: list[dict[str, Any]] = [
        {"type": "image_url", "image_url": picture},
        {"type": "text", "text": text(VL_PROMPT)},
    ]
    return _body(content, max_tokens=VL_REPLY, temperature=0)


def _omni_body() -> bytes:
    return _body(
        [{"type": "text", "text": text(_OMNI_PROMPT)}],
        max_tokens=_OMNI_REPLY,
        temperature=1,
        modalities=["text", "audio"],
        audio={"voice": "alloy", "format": "pcm16"},
        min_audio_length=_OMNI_FRAMES,
        max_audio_length=_OMNI_FRAMES,
    )


def _load(url: str, body: Callable[[], bytes], tokens: int, streams: int, count: int) -> tuple[list[Trace], float]:
    traces, seconds = asyncio.run(run_streams(url, [body() for _ in range(count)], streams))
    if short := [trace for trace in traces if trace.tokens != tokens]:
        raise StageError(f"a reply had {short[0].tokens} tokens, expected {tokens}")
    return traces, seconds


def measure_vl(url: str, streams: int, say: Say) -> Figures:
    _load(url, _vl_body, VL_REPLY, min(streams, 16), min(streams, 16) + 1)  # warms up
    say("Timing one stream")
    alone, _ = _load(url, _vl_body, VL_REPLY, 1, _SINGLE_RUNS)
    say(f"Timing {streams} streams")
    together, seconds = _load(url, _vl_body, VL_REPLY, streams, _ROUNDS * streams)
    return {
        "vl7b_decode_step_ms": 1000 * median(trace.decode_step for trace in alone),
        "vl7b_first_token_ms": 1000 * median(trace.first_token for trace in alone),
        f"vl7b_tokens_per_s_{streams}": sum(trace.tokens for trace in together) / seconds,
    }


def measure_omni(url: str, streams: int, say: Say) -> Figures:
    runs: dict[int, list[Trace]] = {}

    def is_gapless(count: int) -> bool:
        if count not in runs:
            runs[count], _ = _load(url, _omni_body, _OMNI_REPLY, count, max(_SINGLE_RUNS, _ROUNDS * count))
        stalled = sum(trace.longest_stall > _LONGEST_STALL_S for trace in runs[count])
        first, rtf = timings(count)
        say(f"{count} streams: first audio {first:.0f} ms, RTF {rtf:.3f}, {stalled} of {len(runs[count])} stalled")
        return stalled <= 0.01 * len(runs[count])

    def timings(count: int) -> tuple[float, float]:
        first = 1000 * median(trace.first_audio for trace in runs[count])
        return first, median(trace.end / trace.audio_length for trace in runs[count])

    _load(url, _omni_body, _OMNI_REPLY, min(streams, 16), min(streams, 16) + 1)  # warms up
    is_gapless(1)
    if is_gapless(streams):
        most = max(
            [streams, *itertools.takewhile(is_gapless, (n for n in _STREAM_COUNTS if streams < n <= 4 * streams))]
        )
    else:
        most = next(filter(is_gapless, (n for n in reversed(_STREAM_COUNTS) if n < streams)), 0)
    figures = {}
    for count in (1, streams):
        figures[f"omni_first_audio_ms_{count}"], figures[f"omni_rtf_{count}"] = timings(count)
    return figures | {"omni_gapless_streams": most}


@dataclass(frozen=True)
class Workload:
    shape: str  # a file in configs/shapes
    measure: Callable[[str, int, Say], Figures]
    check_overrides: dict[str, Any]  # makes a float32 copy fit beside the server


WORKLOADS = {
    "vl": Workload("qwen2.5-vl-7b.json", measure_vl, {}),
    "omni": Workload(
        "qwen3-omni-30b-a3b.json", measure_omni, {"thinker_config": {"text_config": {"num_hidden_layers": 4}}}
    ),
}
