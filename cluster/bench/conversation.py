"""Holds live conversations over `/v1/realtime`, and times the wait between a turn's end and its answer."""

import asyncio
import base64
import time
from collections.abc import AsyncIterator
from statistics import median
from typing import Any

import aiohttp
import numpy as np

from omnistage.cluster.bench.client import FIRST_AUDIO_S
from omnistage.cluster.bench.target import Figures, Target
from omnistage.stages.chunks import SAMPLE_RATE
from omnistage.stages.errors import StageError
from omnistage.stages.media.encoding import pcm16

TURNS, _TURN_S, _CONVERSATIONS = 10, 5, 5
_REPLY_TOKENS = _REPLY_FRAMES = 40
_APPENDS_PER_SECOND = 10
_SESSION = {
    "type": "realtime",
    "audio": {"input": {"turn_detection": None}},
    "max_output_tokens": _REPLY_TOKENS,
    "truncation": "disabled",  # the last turn must carry all the others
    "sampling": {
        "ignore_eos": True,
        "temperature": 1,
        "min_audio_length": _REPLY_FRAMES,
        "max_audio_length": _REPLY_FRAMES,
    },
}
_random = np.random.default_rng(0)


def measure_conversation(target: Target) -> Figures:
    """One conversation at a time. A manual commit ends each turn, so there is no silence to subtract."""
    target.say(f"Timing {_CONVERSATIONS} conversations of {TURNS} turns")
    waits = [asyncio.run(_converse(target.url)) for _ in range(1 + _CONVERSATIONS)][1:]  # the first warms up
    return {f"omni_turn_{turn}_first_audio_ms": 1000 * median(each[turn - 1] for each in waits) for turn in (1, TURNS)}


async def _converse(url: str) -> list[float]:
    async with aiohttp.ClientSession() as session, session.ws_connect(f"{url}/v1/realtime") as socket:
        await socket.send_json({"type": "session.update", "session": _SESSION})
        return [await _turn(socket) for _ in range(TURNS)]


async def _turn(socket: aiohttp.ClientWebSocketResponse) -> float:
    """No two turns share a sound. The clock starts with its last piece, when the rest has arrived, as it would live."""
    sound = _random.uniform(-0.3, 0.3, (_TURN_S * _APPENDS_PER_SECOND, SAMPLE_RATE // _APPENDS_PER_SECOND))
    *earlier, last = (
        {"type": "input_audio_buffer.append", "audio": base64.b64encode(pcm16(p)).decode()} for p in sound
    )
    for event in earlier:
        await socket.send_json(event)
    await asyncio.sleep(1 / _APPENDS_PER_SECOND)
    ended, wait, seconds = time.perf_counter(), None, 0.0
    for event in (last, {"type": "input_audio_buffer.commit"}, {"type": "response.create"}):
        await socket.send_json(event)
    async for reply in _response(socket):
        if reply["type"] == "response.output_audio.delta":
            seconds += len(base64.b64decode(reply["delta"])) / 2 / SAMPLE_RATE
        if wait is None and seconds >= FIRST_AUDIO_S:
            wait = time.perf_counter() - ended
    if wait is None:
        raise StageError("a response had no speech")
    return wait


async def _response(socket: aiohttp.ClientWebSocketResponse) -> AsyncIterator[dict[str, Any]]:
    async for message in socket:
        event = message.json()
        if error := event.get("error") or (event.get("response", {}).get("status_details") or {}).get("error"):
            raise StageError(f"a conversation failed: {error['message']}")
        if event["type"] == "response.done":
            return
        yield event
    raise StageError("a conversation was closed in the middle of a response")
