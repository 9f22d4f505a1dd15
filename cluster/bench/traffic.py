"""The load that users bring: ordinary options, images of any size, and arrivals that wait for nobody.

Each is defined for 64 streams, and shrinks with fewer.
"""

import timeit
from collections.abc import Callable
from functools import partial

import numpy as np

from omnistage.cluster.bench import workloads
from omnistage.cluster.bench.server import Server
from omnistage.cluster.bench.target import Body, Figures, Load, Target
from omnistage.cluster.bench.workloads import image_part, omni_body, text_body, vl_body

_QWEN3 = {"temperature": 0.7, "top_p": 0.8, "top_k": 20}
_LONG_STRING = {"type": "object", "properties": {"text": {"type": "string", "minLength": 900}}, "required": ["text"]}
OPTIONS: dict[str, Body] = {
    "sampled": _QWEN3,
    "penalty": _QWEN3 | {"presence_penalty": 1.5},
    # The string outlasts the reply, so its length is forced too.
    "json": {
        "response_format": {"type": "json_schema", "json_schema": {"name": "long", "schema": _LONG_STRING}},
        "ignore_eos": False,
    },
    "logprobs": {"logprobs": True, "top_logprobs": 5},
}
PAGE = (1654, 2339)
_SCREEN = (1280, 720)
_ARRIVALS_PER_S = 25
_ARRIVALS_S = 12
_random = np.random.default_rng(0)


def text_tokens_per_s(target: Target, streams: int, options: Body | None = None) -> float:
    return _text_load(target, streams, options).tokens_per_s


def _text_load(target: Target, streams: int, options: Body | None = None) -> Load:
    def body() -> Body:
        return text_body() | (options or {})

    target.load(body, 1, 1)  # a grammar's first use reads the vocabulary
    return target.load(body, streams, workloads.ROUNDS * streams)


def measure_text_streams(target: Target, server: Server, streams: int) -> Figures:
    """A decode step is counted for every token that all the streams have had, so prefills add to its cost."""
    gaps = [trace.longest_gap for trace in _text_load(target, streams).traces]
    many = 4 * streams
    cpu_seconds = server.cpu_seconds("thinker")
    load = target.load(lambda: text_body() | _QWEN3, many, workloads.ROUNDS * many)
    cpu_seconds = server.cpu_seconds("thinker") - cpu_seconds
    steps = sum(trace.tokens for trace in load.traces) / many
    return {
        f"vl7b_longest_gap_ms_{streams}": 1000 * float(np.median(gaps)),
        f"vl7b_text_tokens_per_s_{many}": load.tokens_per_s,
        f"host_ms_per_step_{many}": 1000 * cpu_seconds / steps,
        "host_python_ms": 1000 * min(timeit.repeat("sum(i * i for i in range(1_000_000))", number=1)),
    }


def first_request_ratio(target: Target, body: Callable[[], Body], timing: str) -> Figures:
    """For a server that has had no request."""
    first = target.load(body, 1, 1)
    later = target.load(body, 1, 3)
    return {"first_request_ratio": first.median(timing) / later.median(timing)}


def _any_side() -> int:
    return int(_random.integers(700, 1101))


def measure_vl_traffic(target: Target, streams: int, greedy: float) -> Figures:
    """`greedy` is the tokens a second of the same text with no options."""
    target.say("Timing options and other images")
    figures = {f"vl7b_{name}_share": text_tokens_per_s(target, streams, own) / greedy for name, own in OPTIONS.items()}
    bodies: dict[str, Callable[[], Body]] = {
        "any_size": lambda: vl_body((_any_side(), _any_side())),
        "page": partial(vl_body, PAGE),
    }
    for name, body in bodies.items():
        figures[f"vl7b_{name}_first_token_ms"] = target.load(body, 1, workloads.SINGLE_RUNS).median("first_token_ms")
    return figures


def measure_omni_traffic(target: Target, streams: int) -> Figures:
    target.say("Timing open arrivals, and speech about images")
    rate = max(1, _ARRIVALS_PER_S * streams // 64)
    # A Poisson process, given its count.
    arrivals = np.sort(_random.uniform(0, _ARRIVALS_S, rate * _ARRIVALS_S)).tolist()
    open_loop = target.load(lambda: omni_body() | _QWEN3, len(arrivals), len(arrivals), arrivals)
    looking = target.load(_about_an_image, streams, 2 * streams)
    looking_alone = target.load(_about_an_image, 1, workloads.SINGLE_RUNS)
    return {
        "omni_picture_first_audio_ms": looking_alone.median("first_audio_ms"),
        f"omni_first_audio_ms_{rate}_per_s": open_loop.median("first_audio_ms"),
        f"omni_stalls_{rate}_per_s": open_loop.stalled,
        f"omni_picture_stalls_{streams}": looking.stalled,
    }


def _about_an_image() -> Body:
    return omni_body(image_part(_SCREEN), prompt=30) | _QWEN3
