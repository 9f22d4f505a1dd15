"""`/v1/audio/speech/stream`: text as another model writes it, and its speech sentence by sentence."""

import asyncio
import contextlib
import itertools
from typing import Any, Literal

import numpy as np
from fastapi import WebSocket, WebSocketDisconnect
from pydantic import BaseModel
from pydantic_core import from_json

from omnistage.cluster.api.audio_writer import AsyncAudioWriter
from omnistage.cluster.api.bodies import Body
from omnistage.cluster.api.errors import ApiError, as_api_error, validated
from omnistage.cluster.api.lane import Lane
from omnistage.cluster.api.media_urls import MediaLoader
from omnistage.cluster.api.middleware.client_secrets import SESSION_KEY
from omnistage.cluster.api.middleware.gate import API_KEY_KEY, CALL_KEY, CALLER_KEY, CLAIMANT_KEY
from omnistage.cluster.api.models import choose, sleepers_for
from omnistage.cluster.api.pacing import backlogs
from omnistage.cluster.api.routes.speech import OPENAI_MODELS, SpeechOptions
from omnistage.cluster.api.word_clock import WordClock, timestamps
from omnistage.cluster.plan.deployment import ServerSettings
from omnistage.cluster.requests.dispatcher import Dispatcher, terminal
from omnistage.cluster.requests.flow import Flow
from omnistage.cluster.telemetry.records import Conversations
from omnistage.stages.errors import InputError
from omnistage.stages.host.request_meta import RequestMeta
from omnistage.stages.media.encoding import AudioFileFormat
from omnistage.stages.prompts.speakable.sentences import PAUSE_S, first_sentence
from omnistage.stages.request.chunks import SAMPLE_RATE, GivenText, Reference

_PAUSE = np.zeros(int(PAUSE_S * SAMPLE_RATE), np.float32)
_CONTEXT_CHARS = 300  # go along with each sentence, since a short one does not show its language


class _Config(SpeechOptions):
    """The messages are vLLM-Omni's."""

    type: Literal["session.config"]
    response_format: AudioFileFormat = "wav"
    stream_audio: bool = True  # otherwise each sentence is one frame
    split_granularity: Literal["sentence"] = "sentence"
    word_timestamps: bool = False


class _Input(Body):
    type: Literal["input.text", "input.done"]
    text: str = ""


async def speak(dispatcher: Dispatcher, settings: ServerSettings, tally: Conversations, socket: WebSocket) -> None:
    """An error before the handshake's end becomes its HTTP status, in the gate."""
    if SESSION_KEY in socket.scope:
        raise ApiError("a client secret opens only /v1/realtime", status=401, code="invalid_api_key")
    if len(dispatcher.models) == 1:  # otherwise only its first message tells which must be able to speak
        terminal(dispatcher.service.graph, "audio")
    session = _Session(dispatcher, settings, socket)
    tally.open += 1
    try:
        await socket.accept("realtime" if "realtime" in socket.scope.get("subprotocols", ()) else None)
        with contextlib.suppress(WebSocketDisconnect, ConnectionError):
            await socket.send_json(await session.run())
            await socket.close()
    finally:
        tally.open -= 1


class _Session:
    def __init__(self, dispatcher: Dispatcher, settings: ServerSettings, socket: WebSocket) -> None:
        self._dispatcher = dispatcher
        self._socket = socket
        self._limits = dispatcher.service.limits
        self._call = socket.scope[CALL_KEY]
        self._caller = socket.scope[CALLER_KEY]
        self._awake = contextlib.ExitStack()
        self._media_hosts = settings.allowed_media_hosts
        self._reference: Reference | None = None
        self._sentences = asyncio.Queue[str | None]()

    async def run(self) -> dict[str, Any]:
        """Gives the last event."""
        tasks = list[asyncio.Task[Any]]()
        try:
            async with self._socket.scope[API_KEY_KEY].in_force():
                config = await self._parse(_Config, await self._receive())
                await self._choose_model(config.model)
                loader = MediaLoader(self._media_hosts, self._limits)
                self._reference = await config.reference(self._dispatcher.service.graph, loader)
                tasks += map(asyncio.create_task, (self._read(), self._say_all(config)))
                return {"type": "session.done", "total_sentences": await next(asyncio.as_completed(tasks))}
        except (WebSocketDisconnect, ConnectionError):
            raise
        except Exception as error:
            failure = as_api_error(error).body()["error"]
            return {"type": "error", "message": failure["message"], "code": failure["code"]}
        finally:
            for task in tasks:
                task.cancel()
            self._awake.close()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _choose_model(self, name: str | None) -> None:
        dispatcher, _ = await choose(self._dispatcher, name, "audio", OPENAI_MODELS)
        self._dispatcher = dispatcher
        self._limits = dispatcher.service.limits
        self._call.model = dispatcher.service.label
        self._wanted = [terminal(dispatcher.service.graph, "audio")]
        self._slots = dispatcher.queue.claim(self._socket.scope[CLAIMANT_KEY])
        sleepers = sleepers_for(dispatcher, "audio")
        self._awake.enter_context(dispatcher.waker.holding(sleepers))
        await dispatcher.woken(sleepers)

    async def _receive(self, patient: bool = False) -> bytes:
        most = self._limits.max_idle_seconds
        try:
            message = await asyncio.wait_for(self._socket.receive(), None if patient else most)
        except TimeoutError:
            raise ApiError(f"no message came for max_idle_seconds, which is {most:g}") from None
        if message["type"] == "websocket.disconnect":
            raise WebSocketDisconnect
        return message.get("bytes") or (message.get("text") or "").encode()

    async def _parse[Model: BaseModel](self, model: type[Model], data: bytes) -> Model:
        lane = Lane(self._caller, self._limits)
        try:
            await lane.weigh_json(data)
            return await lane.run(lambda: validated(model, from_json(data)))
        except InputError as error:
            raise error.within("the message") from None
        except ValueError as error:
            raise ApiError(f"the message is not valid JSON: {error}", code="invalid_json") from None

    async def _read(self) -> None:
        """It ends only by raising."""
        unsaid = ""
        length = 0
        done = False
        while not done:
            message = await self._parse(_Input, await self._receive())
            length += len(message.text)
            most = self._limits.max_speech_chars
            if length > most:
                raise ApiError(f"the text has {length} characters so far, and max_speech_chars is {most}")
            unsaid += message.text
            done = message.type == "input.done"
            while end := first_sentence(unsaid, done):
                sentence = unsaid[:end].strip()
                if sentence:
                    self._sentences.put_nowait(sentence)
                unsaid = unsaid[end:]
        self._sentences.put_nowait(None)
        await self._receive(patient=True)
        raise ApiError("a message came after input.done; open another socket for more text")

    async def _say_all(self, config: _Config) -> int:
        count = itertools.count()
        said = ""
        while sentence := await self._sentences.get():
            text = GivenText(sentence, before=said)
            said = f"{said}{sentence}\n"[-_CONTEXT_CHARS:]
            index = next(count)
            with self._start(config, text, index) as flow:
                which = {"sentence_index": index, "format": config.response_format, "sample_rate": SAMPLE_RATE}
                await self._socket.send_json({"type": "audio.start", "sentence_text": sentence, **which})
                writer = AsyncAudioWriter(config.response_format, config.speed)
                before = [_PAUSE] * bool(index)
                clock = WordClock(config.speed, len(before) * PAUSE_S / config.speed)
                unsent = bytearray()
                async for chunks in backlogs(flow, True, self._dispatcher):
                    words = timestamps(word for chunk in chunks for word in clock.words_of(chunk))
                    if words and config.word_timestamps:
                        await self._socket.send_json({"type": "audio.words", "timestamps": words, **which})
                    unsent += await writer.write([*before, *(chunk.samples for chunk in chunks)], last=not chunks)
                    if unsent and (config.stream_audio or not chunks):
                        await self._socket.send_bytes(bytes(unsent))
                        unsent.clear()
                    before = []
            await self._socket.send_json({"type": "audio.done", **which})
        return next(count)

    def _start(self, config: _Config, text: GivenText, index: int) -> Flow:
        fields, ports = config.to_say(text, self._reference, self._dispatcher)
        return self._dispatcher.start(
            fields,
            self._wanted,
            ports=ports,
            id=f"{self._call.id}-{index}",
            meta=RequestMeta(
                priority=self._caller.priority(config.priority),
                owner=self._caller.name,
                cache_salt=self._caller.cache_salt,
                has_listener=True,
            ),
            claim=self._slots,
            on_end=self._call.records.append,
        )
