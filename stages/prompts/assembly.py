"""Puts encoded media in the places that a prompt keeps for them."""

import hashlib
from collections import deque
from collections.abc import Mapping, Sequence

import numpy as np

from omnistage.stages.chunks import Message, Piece
from omnistage.stages.errors import InputError
from omnistage.stages.llm.request import Media, Prompt

Encoded = Sequence[Sequence[Piece]]  # for each medium of a request, its pages


def with_media(messages: Sequence[Message], media: Mapping[str, Encoded], transcripts: Sequence[str]) -> list[Message]:
    """One part for each page, and for a model that cannot hear, the words in place of the sound."""
    pages = {kind: deque(encoded) for kind, encoded in media.items()}
    words = deque(transcripts)
    expanded = []
    for message in messages:
        content = message.get("content") or []
        parts = list[Message]()
        for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            if part["type"] == "text":
                parts.append(part)
            elif pages.get(part["type"]):
                parts += [{"type": part["type"]}] * len(pages[part["type"]].popleft())
            elif part["type"] == "audio" and words:
                after_text = bool(parts) and parts[-1]["type"] == "text"
                before_more = part is not content[-1]
                parts.append({"type": "text", "text": " " * after_text + words.popleft() + " " * before_more})
            else:
                raise InputError(f"a message has a part of type {part['type']!r}, but the request brings none")
        expanded.append(message | {"content": parts})
    return expanded


def assemble(ids: Sequence[int], pieces: Sequence[Piece]) -> Prompt:
    """Replaces each placeholder by the next piece of its kind."""
    waiting: dict[int, deque[Piece]] = {}
    for piece in pieces:
        waiting.setdefault(piece.placeholder, deque()).append(piece)
    for placeholder, queue in waiting.items():
        if (found := ids.count(placeholder)) != len(queue):
            raise InputError(f"the prompt has {found} placeholders (token {placeholder}) for {len(queue)} media")

    tokens, identities, media = list[int](), list[int](), list[Media]()
    positions, position, text_start = list[np.ndarray](), 0.0, 0
    for index in [*(index for index, token in enumerate(ids) if token in waiting), len(ids)]:
        text = ids[text_start:index]
        tokens += text
        identities += text
        positions.append(np.tile(position + np.arange(len(text)), (3, 1)))
        position, text_start = position + len(text), index + 1
        if index < len(ids):
            piece = waiting[ids[index]].popleft()
            media.append(Media(len(tokens) + np.flatnonzero(piece.is_row), piece.embeds))
            tokens += piece.ids.tolist()
            identities += np.where(piece.is_row, _row_identities(piece), piece.ids).tolist()
            positions.append(position + piece.positions)
            position += piece.positions.max() + 1
    return Prompt(tokens, np.concatenate(positions, 1, dtype=np.float32), identities, tuple(media))


def _row_identities(piece: Piece) -> np.ndarray:
    """Negative, so that no token can pass for a medium."""
    return np.frombuffer(hashlib.shake_128(piece.key).digest(8 * len(piece.ids)), np.int64) | np.int64(-(2**63))
