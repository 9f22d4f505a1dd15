"""`/v1/chat/completions`."""

from collections.abc import Sequence
from typing import Any, Literal

from fastapi import APIRouter, Response
from pydantic import ConfigDict, Field

from omnistage.cluster.api import replies
from omnistage.cluster.api.audio_writer import AsyncAudioWriter
from omnistage.cluster.api.bodies import HINT, Body, Streamable, Voice
from omnistage.cluster.api.errors import ApiError
from omnistage.cluster.api.exchange import Current, Exchange
from omnistage.cluster.api.messages import Messages, convert, load_media
from omnistage.cluster.api.reference import whole_or_streamed
from omnistage.cluster.api.routes.chat_choice import ChatChoiceWriter
from omnistage.cluster.api.routes.choices import head_of, stream_choices, usage_of, videos_of, whole_choices
from omnistage.cluster.api.wire import JsonRoute, StreamedResponse, json_response
from omnistage.cluster.requests.flow import Flow
from omnistage.cluster.requests.query import Query
from omnistage.stages.request.chat_options import ChatOptions
from omnistage.stages.request.options import MAX_LOGPROBS, Count
from omnistage.stages.request.processor_options import ProcessorKwargs

router = APIRouter(route_class=JsonRoute)
_LABEL = "A label, with no effect on the reply."


class AudioOptions(Body):
    voice: Voice | None = None
    format: Literal["wav", "mp3", "aac", "flac", "opus", "pcm16"] = "wav"

    def writer(self) -> AsyncAudioWriter:
        return AsyncAudioWriter("pcm" if self.format == "pcm16" else self.format)


class ChatRequest(ChatOptions, Streamable):
    """Any further key goes to the stages as a sampling key, and is refused if none of them reads it."""

    model_config = ConfigDict(extra="allow")

    messages: Messages
    max_completion_tokens: Count | None = None
    modalities: list[Literal["text", "audio"]] = Field(["text"], min_length=1, fail_fast=True)
    audio: AudioOptions | None = None
    mm_processor_kwargs: ProcessorKwargs | None = None
    logprobs: bool = False
    top_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"
    metadata: dict[str, str] | None = Field(None, description=_LABEL)
    safety_identifier: str | None = Field(None, description=_LABEL)
    prompt_cache_key: str | None = Field(None, description=_LABEL)
    prompt_cache_retention: Literal["in_memory", "24h"] | None = Field(None, description=HINT)
    verbosity: Literal["low", "medium", "high"] | None = Field(None, description=HINT)


@router.post("/v1/chat/completions", responses=whole_or_streamed(replies.ChatCompletion))
async def create_chat_completion(body: ChatRequest, exchange: Current) -> Response:
    """Text, images, documents, video and audio in; text, tool calls and speech out."""
    await exchange.choose_model(body.model)
    exchange.check_choices(body.n)
    body.check_stream_options()
    if body.max_completion_tokens is not None:
        if body.max_tokens not in (None, body.max_completion_tokens):
            raise ApiError("max_tokens and max_completion_tokens differ; send one of them", "max_tokens")
        body.max_tokens = body.max_completion_tokens
    audio = _audio_options(body)
    flows = await ask_chat(body, exchange)
    writers = [ChatChoiceWriter(index, audio.writer() if audio else None, body.logprobs) for index in range(body.n)]
    head = head_of(exchange, "chatcmpl")
    if body.stream:
        chunk_head = {**head, "object": "chat.completion.chunk"}
        return StreamedResponse(stream_choices(exchange, body, chunk_head, flows, writers))
    choices = await whole_choices(flows, writers)
    usage = usage_of([writer.usage for writer in writers], body.n)
    reply: replies.ChatCompletion = {**head, "object": "chat.completion", "choices": choices, "usage": usage}
    if writers[0].usage.videos:
        reply["videos"] = videos_of(writers[0].usage)
    return json_response(reply)


async def ask_chat(body: ChatRequest, exchange: Exchange, params: Sequence[str] = ()) -> list[Flow]:
    """A flow for each choice. `params` name the messages in errors, where the client sent them in another shape."""
    llm = await exchange.lane.run(_llm_options, body)
    audio = _audio_options(body)
    messages, sources = await exchange.lane.run(convert, body.messages, params)
    images, audios, videos = await load_media(sources, exchange, body.mm_processor_kwargs)
    return [
        await exchange.ask(
            Query(
                messages=messages,
                images=images,
                audio=audios,
                videos=videos,
                mm_processor_kwargs=body.mm_processor_kwargs,
                sampling=body.sampling(choice),
                llm=llm,
                speak=audio is not None,
                has_listener=audio is not None and bool(body.stream),
                voice=audio.voice if audio else None,
                priority=body.priority,
            )
        )
        for choice in range(body.n)
    ]


def _llm_options(body: ChatRequest) -> dict[str, Any]:
    options = body.as_llm_request()
    if body.logprobs:
        options["logprobs"] = body.top_logprobs or 0
    elif body.top_logprobs:
        raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
    return options


def _audio_options(body: ChatRequest) -> AudioOptions | None:
    if "audio" not in body.modalities:
        if body.audio:
            raise ApiError("audio is set, but modalities does not have 'audio'", "audio")
        return None
    return body.audio or AudioOptions()
