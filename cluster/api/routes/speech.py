"""`/v1/audio/speech`: the body streams as the talker makes it."""

from collections.abc import AsyncIterator
from typing import Any, Literal

from fastapi import APIRouter, Response
from pydantic import ConfigDict, Field

from omnistage.cluster.api.audio_writer import AsyncAudioWriter
from omnistage.cluster.api.bodies import Body, NonEmpty, Priority, Voice
from omnistage.cluster.api.errors import ApiError
from omnistage.cluster.api.exchange import Current
from omnistage.cluster.api.media_urls import MediaLoader
from omnistage.cluster.api.wire import EVENTS, JsonRoute, StreamedResponse, event
from omnistage.cluster.requests.dispatcher import Dispatcher, terminal
from omnistage.stages.errors import InputError
from omnistage.stages.graph.roles import spoken_text_port, talker_of
from omnistage.stages.graph.schema import Graph
from omnistage.stages.media.encoding import MEDIA_TYPES, AudioFileFormat
from omnistage.stages.request.chunks import GivenText, Medium, Reference, Text

router = APIRouter(route_class=JsonRoute)
OPENAI_MODELS = ("tts-1", "gpt-4o-mini-tts")
# An Omni talker reads the prompt again for each passage. A long text is quoted only so far, and is all written.
_QUOTED_CHARS = 2000


class SpeechOptions(Body):
    """Any further key goes to the talker as a sampling key, and is refused if it does not read it."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    voice: Voice | None = None
    response_format: AudioFileFormat = "mp3"
    speed: float = Field(1, ge=0.25, le=4)
    instructions: str = Field("", description="A hint: Qwen3-TTS and an Omni model read it, and Piper cannot.")
    priority: Priority = 0
    language: str | None = Field(None, description="The text's, as a name or a code. By default it is detected.")
    # vLLM-Omni's, for Qwen3-TTS.
    task_type: Literal["CustomVoice", "VoiceDesign", "Base"] | None = None
    ref_audio: NonEmpty | None = Field(None, description="A recording of the voice to clone, as a URL or base64.")
    ref_text: str | None = Field(None, description="The words of that recording.")
    x_vector_only_mode: bool | None = Field(None, description="Takes only its timbre, and needs no `ref_text`.")

    async def reference(self, graph: Graph, loader: MediaLoader) -> Reference | None:
        if not self.ref_audio:
            key = "ref_text" if self.ref_text else "x_vector_only_mode" if self.x_vector_only_mode else None
            if key:
                raise ApiError(f"{key} is given, but ref_audio is not", key)
            return None
        if not graph.readers("ref_audio"):
            remedy = "It needs a Qwen3-TTS Base checkpoint, deployed with `stages: {cloner: true}`"
            raise ApiError(f"ref_audio is not supported: cloning is off. {remedy}", "ref_audio")
        text = "" if self.x_vector_only_mode else (self.ref_text or "").strip()
        if not (text or self.x_vector_only_mode):
            raise ApiError("ref_audio needs its words as ref_text, or else x_vector_only_mode", "ref_text")
        try:
            return Reference(Medium(await loader.load(self.ref_audio, bare_base64=True)), text)
        except InputError as error:
            raise ApiError(f"ref_audio: {error}", "ref_audio") from None

    def to_say(
        self, text: Text, reference: Reference | None, dispatcher: Dispatcher
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The request's fields, and the ports whose values it brings."""
        graph = dispatcher.service.graph
        style = self.model_dump(include={"language", "task_type"}, exclude_none=True)
        fields = {"voice": self.voice, "sampling": self.model_extra, "style": style, "ref_audio": reference}
        port = spoken_text_port(graph)
        if port:
            talker = talker_of(graph)
            if self.instructions and talker and "instructions" in dispatcher.declaration(talker[0].id).style_fields:
                style["instructions"] = self.instructions
            reads_sampling = any(stage.id != port.partition(":")[0] for stage in graph.readers("sampling"))
            if self.model_extra and not reads_sampling:
                raise ApiError(f"{min(self.model_extra)[:80]} is not supported", min(self.model_extra)[:80])
            return fields, {port: text}
        asked = f"{self.instructions}\nRead this aloud:\n{text.text[:_QUOTED_CHARS]}".lstrip()
        request = [{"role": "user", "content": [{"type": "text", "text": asked}]}]
        return fields | {"messages": request, "llm_request": {"forced_text": text.text}}, {}


class SpeechRequest(SpeechOptions):
    input: str = Field(pattern=r"\S")
    stream_format: Literal["audio", "sse"] = "audio"


@router.post(
    "/v1/audio/speech",
    response_class=Response,
    responses={200: {"content": {kind: {} for kind in (*MEDIA_TYPES.values(), EVENTS)}}},
)
async def create_speech(body: SpeechRequest, exchange: Current) -> Response:
    await exchange.choose_model(body.model, "audio", OPENAI_MODELS)
    most = exchange.limits.max_speech_chars
    if len(body.input) > most:
        raise ApiError(f"input has {len(body.input)} characters, and max_speech_chars is {most}", "input")
    loader = MediaLoader(exchange.settings.allowed_media_hosts, exchange.limits, exchange.hold)
    reference = await body.reference(exchange.graph, loader)
    fields, ports = body.to_say(GivenText(body.input), reference, exchange.dispatcher)
    flow = exchange.start(fields, [terminal(exchange.graph, "audio")], ports, body.priority, has_listener=True)
    writer = AsyncAudioWriter(body.response_format, body.speed)

    async def data() -> AsyncIterator[bytes]:
        async for _, chunks in exchange.batches([flow]):
            yield await writer.write([chunk.samples for chunk in chunks], last=not chunks)

    async def events() -> AsyncIterator[bytes]:
        async for _, chunks in exchange.batches([flow]):
            audio = await writer.write_base64([chunk.samples for chunk in chunks], last=not chunks)
            if audio:
                yield event({"type": "speech.audio.delta", "audio": audio})
        yield event({"type": "speech.audio.done"})

    return (
        StreamedResponse(events())
        if body.stream_format == "sse"
        else StreamedResponse(data(), MEDIA_TYPES[body.response_format])
    )
