"""Times how long a spoken reply goes on after the caller has begun to object, with `semantic_vad`."""

import asyncio
import base64
import time

import aiohttp
import numpy as np

from omnistage.stages.errors import StageError
from omnistage.stages.media.encoding import pcm16
from omnistage.stages.request.chunks import SAMPLE_RATE

OBJECTION = "No, wait."
_PIECE_S = 0.02  # as a telephone sends it
_BEFORE_S = 0.5
_AFTER_S = 2
_AUDIBLE = 0.02  # of the loudest sample
_PATIENCE_S = 60
_SESSION = {
    "type": "realtime",
    "audio": {"input": {"turn_detection": {"type": "semantic_vad", "create_response": False}}},
    "max_output_tokens": 40,  # which take longer to say than the objection
    "sampling": {"ignore_eos": True},
}
_QUESTION = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Tell me about the sea."}]}


async def seconds_to_interrupt(url: str, objection: np.ndarray) -> float:
    """From the objection's first audible sample to `speech_started`, at which a client stops playing."""
    loudness = np.abs(objection)
    onset = int(np.argmax(loudness > _AUDIBLE * loudness.max()))
    samples = np.pad(objection[onset:], (round(_BEFORE_S * SAMPLE_RATE), round(_AFTER_S * SAMPLE_RATE)))
    async with aiohttp.ClientSession() as session, session.ws_connect(f"{url}/v1/realtime") as socket:
        await socket.send_json({"type": "session.update", "session": _SESSION})
        await socket.send_json({"type": "conversation.item.create", "item": _QUESTION})
        await socket.send_json({"type": "response.create"})
        await _wait_for(socket, "response.output_audio.delta")
        began = time.perf_counter()
        speaking = asyncio.create_task(_speak(socket, samples, began))
        try:
            await _wait_for(socket, "input_audio_buffer.speech_started")
        finally:
            speaking.cancel()
        return time.perf_counter() - began - _BEFORE_S


async def _speak(socket: aiohttp.ClientWebSocketResponse, samples: np.ndarray, began: float) -> None:
    """A piece is sent when its last sample has been spoken."""
    size = round(_PIECE_S * SAMPLE_RATE)
    for end in range(size, len(samples), size):
        await asyncio.sleep(began + end / SAMPLE_RATE - time.perf_counter())
        audio = base64.b64encode(pcm16(samples[end - size : end])).decode()
        await socket.send_json({"type": "input_audio_buffer.append", "audio": audio})


async def _wait_for(socket: aiohttp.ClientWebSocketResponse, kind: str) -> None:
    try:
        async with asyncio.timeout(_PATIENCE_S):
            async for message in socket:
                event = message.json()
                if event["type"] == kind:
                    return
                if event["type"] == "error":
                    raise StageError(f"a conversation failed: {event['error']['message']}")
    except TimeoutError:
        raise StageError(f"a conversation had no {kind} within {_PATIENCE_S} s") from None
    raise StageError(f"a conversation was closed before its {kind}")
