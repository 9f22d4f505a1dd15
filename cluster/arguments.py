"""Turns what Python callers and request files give into a `Query`. Paths are allowed here, never over HTTP."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from omnistage.cluster.query import Query
from omnistage.stages.chunks import Detail, Medium, Message, RawPrompt
from omnistage.stages.errors import InputError, quoted

Source = str | os.PathLike[str] | bytes
Prompt = str | Sequence[int] | Sequence[Message]
_LLM_OPTIONS = ("output_logits", "output_last_hidden_state", "logprobs", "prompt_logprobs", "pooling")
_ROLES = ("system", "user", "assistant")


def read_medium(source: Source, detail: Detail = "auto", folder: Path = Path()) -> Medium:
    if detail not in ("auto", "low", "high"):
        raise InputError(f"detail is {quoted(detail)}, expected 'auto', 'low' or 'high'")
    if not isinstance(source, str | os.PathLike | bytes):
        raise InputError(f"a medium is {quoted(source)}, expected a path or bytes")
    try:
        return Medium(
            source if isinstance(source, bytes) else (folder / Path(source).expanduser()).read_bytes(), detail
        )
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {quoted(str(source), 300)}: {getattr(error, 'strerror', error)}") from None


def build_query(
    prompt: Prompt = "",
    *,
    images: Sequence[Source] = (),
    audio: Sequence[Source] = (),
    detail: Detail = "auto",
    raw: bool = False,
    speak: bool = False,
    voice: str | None = None,
    style: Mapping[str, Any] | None = None,
    folder: Path = Path(),
    **options: Any,
) -> Query:
    media = {
        kind: [
            read_medium(source, detail, folder)
            for source in ([given] if isinstance(given, str | os.PathLike | bytes) else given)
        ]
        for kind, given in (("image", images), ("audio", audio))
    }
    messages: Sequence[Message] | RawPrompt
    if isinstance(prompt, str) and not raw:
        parts = [{"type": kind} for kind, each in media.items() for _ in each]
        if not (prompt or parts):
            raise InputError("there is nothing to answer: give a prompt, an image or audio")
        messages = [{"role": "user", "content": parts + [{"type": "text", "text": prompt}] * bool(prompt)}]
    elif isinstance(prompt, str):
        messages = RawPrompt(prompt)
    elif len(prompt) and all(hasattr(token, "__index__") for token in prompt):
        messages = RawPrompt([int(token) for token in prompt])  # type: ignore[arg-type]
    elif not prompt or raw or any(media.values()):
        raise InputError("messages must not be empty or raw, and carry their own images and audio as parts")
    else:
        messages = [_message(message, media, detail, folder) for message in prompt]
    options = {key: value for key, value in options.items() if value is not None}
    if isinstance(options.get("stop"), str):
        options["stop"] = [options["stop"]]
    return Query(
        messages=messages,
        images=media["image"],
        audio=media["audio"],
        sampling={key: value for key, value in options.items() if key not in _LLM_OPTIONS},
        llm={key: value for key, value in options.items() if key in _LLM_OPTIONS},
        style=style or {},
        speak=speak,
        voice=voice,
    )


def _message(message: Any, media: dict[str, list[Medium]], detail: Detail, folder: Path) -> Message:
    match message:
        case {"role": role, "content": str() | list() as content, **rest} if role in _ROLES and not rest:
            parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
            return {"role": role, "content": [_part(part, media, detail, folder) for part in parts]}
    raise InputError(f"a message is {quoted(message)}, expected only a role ({', '.join(_ROLES)}) and content")


def _part(part: Any, media: dict[str, list[Medium]], detail: Detail, folder: Path) -> Message:
    match part:
        case {"type": "text", "text": str(), **rest} if not rest:
            return dict(part)
        case {"type": "image" | "audio" as kind, **rest} if set(rest) == {kind}:
            source: Any = rest[kind]
            media[kind].append(read_medium(source, detail, folder))
            return {"type": kind}
    raise InputError(f"a part is {quoted(part)}, expected {{type, text}}, {{type, image}} or {{type, audio}}")
