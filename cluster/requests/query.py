"""A request in the pipeline's own terms, and its reply gathered from the chunks."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from omnistage.cluster.requests.clips import with_track_parts
from omnistage.cluster.requests.dispatcher import Dispatcher, terminal
from omnistage.cluster.requests.flow import Flow, Output
from omnistage.stages.errors import InputError, listed, quoted
from omnistage.stages.graph.roles import transcript_port
from omnistage.stages.graph.schema import Graph
from omnistage.stages.host.request_meta import RequestMeta
from omnistage.stages.media.encoding import pcm16, wav_file
from omnistage.stages.request.chunks import (
    SAMPLE_RATE,
    Audio,
    Medium,
    Message,
    PromptIds,
    RawPrompt,
    Text,
    Token,
    ToolCall,
    Usage,
)
from omnistage.stages.request.clips import SeenClip
from omnistage.stages.request.processor_options import ProcessorKwargs

_PORTS_OF_OPTIONS = {
    "output_logits": "logits",
    "output_last_hidden_state": "last_hidden_state",
    "prompt_logprobs": "prompt_logprobs",
    "pooling": "pooled",
}


@dataclass(frozen=True, kw_only=True)
class Query:
    """A part of type `image`, `audio` or `video` in the messages stands for the next such medium."""

    messages: Sequence[Message] | RawPrompt
    images: Sequence[Medium] = ()
    audio: Sequence[Medium] = ()
    videos: Sequence[Medium] = ()
    mm_processor_kwargs: ProcessorKwargs | None = None  # for the pictures and videos
    sampling: Mapping[str, Any] = field(default_factory=dict)
    llm: Mapping[str, Any] = field(default_factory=dict)  # the keys of `LlmRequest`
    style: Mapping[str, Any] = field(default_factory=dict)
    speak: bool = False
    has_listener: bool = False  # the speech is played as it arrives
    voice: str | None = None
    prompt_ids: bool = False
    priority: int = 0  # the lowest goes first in each stage's queue
    model: str | None = None  # one of the deployment's adapters

    def fields(self) -> dict[str, Any]:
        seen = self.mm_processor_kwargs.applied if self.mm_processor_kwargs else list
        messages = self.messages
        if self.videos and not isinstance(messages, RawPrompt):
            messages = with_track_parts(messages, self.videos)
        return {
            "messages": messages,
            "image": seen(self.images),
            "audio": list(self.audio),
            "video": seen(self.videos),
            "sampling": self.sampling,
            "llm_request": self.llm,
            "style": self.style,
            "voice": self.voice,
        }

    def wanted(self, graph: Graph) -> list[str]:
        roles = [port for option, port in _PORTS_OF_OPTIONS.items() if self.llm.get(option) is not None]
        roles += ["audio"] * self.speak + ["prompt_ids"] * self.prompt_ids
        # A graph that only speaks, as Edge-LLM's may, has no text terminal.
        writes = any(port.terminal and port.kind == "text" for port in graph.ports().values())
        if writes or not self.speak or graph.readers("text"):
            transcript = transcript_port(graph) if self.speak else None
            return [*(terminal(graph, role) for role in roles), transcript or terminal(graph, "text")]
        return [terminal(graph, role) for role in roles]

    def start(self, dispatcher: Dispatcher, id: str | None = None) -> Flow:
        service = dispatcher.service
        names = [service.model_name, *service.model_aliases, *service.loras]
        if self.model not in (None, *names):
            raise InputError(f"model is {quoted(self.model)}, expected one of {listed(names)}")
        meta = RequestMeta(self.priority, lora=service.loras.get(self.model or ""), has_listener=self.has_listener)
        return dispatcher.start(self.fields(), self.wanted(service.graph), id=id, meta=meta)


@dataclass
class Reply:
    """A whole answer. What was not asked for is None."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    prompt_ids: list[int] | None = None
    finish_reason: str | None = None
    usage: Usage | None = None
    audio: np.ndarray | None = None  # mono float32
    sample_rate: int = SAMPLE_RATE
    logits: np.ndarray | None = None
    last_hidden_state: np.ndarray | None = None
    logprobs: list[Token] | None = None
    prompt_logprobs: list[Token] | None = None
    pooled: np.ndarray | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    unspoken: str = ""  # why the audio leaves out words that the text has

    @property
    def videos(self) -> list[SeenClip]:
        """What the model was given of each clip."""
        return list(self.usage.videos) if self.usage else []

    def write_wav(self, path: str | os.PathLike[str]) -> None:
        if self.audio is None:
            raise ValueError("this reply has no audio; ask for it with speak=True")
        Path(path).write_bytes(wav_file(pcm16(self.audio), self.sample_rate))


def joined_calls(pieces: Iterable[ToolCall]) -> list[ToolCall]:
    """One piece for each call."""
    calls = list[ToolCall]()
    for piece in pieces:
        if calls and calls[-1].index == piece.index:
            piece = replace(calls[-1], arguments=calls.pop().arguments + piece.arguments)
        calls.append(piece)
    return calls


def gather(query: Query, outputs: Sequence[Output]) -> Reply:
    reply = Reply(logprobs=None if query.llm.get("logprobs") is None else [])
    by_port: dict[str, list[Any]] = {
        port: [] for key, port in _PORTS_OF_OPTIONS.items() if query.llm.get(key) is not None
    }
    sounds = [np.empty(0, np.float32)]
    for name, value in outputs:
        port = name.partition(":")[2]
        if isinstance(value, Text):
            reply.text += value.text
            reply.reasoning += value.reasoning
            reply.tool_calls += value.tool_calls
            reply.token_ids += value.token_ids
            reply.finish_reason = value.finish_reason or reply.finish_reason
            reply.usage = value.usage or reply.usage
            if reply.logprobs is not None:
                reply.logprobs += value.logprobs
        elif isinstance(value, Audio):
            sounds.append(value.samples)
            reply.unspoken = reply.unspoken or value.unspoken
        elif isinstance(value, PromptIds):
            reply.prompt_ids = value.ids.tolist()
        elif port in by_port:
            by_port[port].append(value)
        else:
            raise TypeError(f"{name} gave a {type(value).__name__}, expected Text or Audio")
    reply.tool_calls = joined_calls(reply.tool_calls)
    if query.speak:
        reply.audio = np.concatenate(sounds)
    for port, chunks in by_port.items():
        if port == "prompt_logprobs":
            reply.prompt_logprobs = [token for chunk in chunks for token in chunk]
        else:
            setattr(reply, port, np.concatenate(chunks) if chunks else np.empty((0, 0), np.float32))
    return reply


def _unfolded(tokens: list[Token] | None) -> list[Token] | None:
    """A Python caller may compare, print or save a reply, so its alternatives are made."""
    return tokens and [replace(token, top=tuple(token.top)) for token in tokens]


async def answer(dispatcher: Dispatcher, query: Query, id: str | None = None) -> Reply:
    with query.start(dispatcher, id) as flow:
        reply = gather(query, [output async for output in flow])
    reply.logprobs = _unfolded(reply.logprobs)
    reply.prompt_logprobs = _unfolded(reply.prompt_logprobs)
    return reply
