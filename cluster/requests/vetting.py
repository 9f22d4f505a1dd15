"""The checks of a request whose cost grows with its prompt."""

import contextlib
import hashlib
from collections.abc import Callable, Mapping
from typing import Any

from omnistage.stages.errors import InputError, PromptTooLongError
from omnistage.stages.request.chunks import RawPrompt
from omnistage.stages.request.options import Limits, LlmRequest, parse_options

_AFFINITY_CHARS = 1024  # of each message


class Vetting:
    """For one request. Its choices share their messages and options, so it looks at each of those only once."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._found: dict[tuple[Callable[..., Any], int], tuple[Any, Any]] = {}  # with the value, to keep its id

    def prepare(self, fields: Mapping[str, Any]) -> None:
        """Does the work of the other methods ahead of them, on any thread. They raise what it finds."""
        with contextlib.suppress(InputError):
            self.check_size(fields)
            self.check_options(fields)
            self.affinity(fields)

    def is_prepared(self, fields: Mapping[str, Any]) -> bool:
        """A raw prompt, and options that are only numbers and words, need no preparing."""
        messages = fields.get("messages")
        if isinstance(messages, list) and (_text_length, id(messages)) not in self._found:
            return False
        options = fields.get("llm_request") or {}
        is_flat = not any(isinstance(value, list | dict) for value in options.values())
        return is_flat or (_worded_length, id(options)) in self._found

    def check_size(self, fields: Mapping[str, Any]) -> None:
        self._limits.check_media({kind: len(fields.get(kind) or ()) for kind in ("image", "audio", "video")})
        length = self.characters(fields)
        most = self._limits.max_prompt_chars
        if length > most:
            raise PromptTooLongError(f"the prompt has {length} characters, and max_prompt_chars is {most}")

    def characters(self, fields: Mapping[str, Any]) -> int:
        """Of the prompt, with its tools and schemas."""
        options = fields.get("llm_request")
        return self._once(_text_length, fields.get("messages")) + (
            self._once(_worded_length, options) if options else 0
        )

    def check_options(self, fields: Mapping[str, Any]) -> None:
        options = fields.get("llm_request")
        if options:
            ignore_eos = (fields.get("sampling") or {}).get("ignore_eos", False)
            fault = self._once(_fault_of, options, self._limits.max_schema_depth, ignore_eos)
            if fault:
                raise fault

    def affinity(self, fields: Mapping[str, Any]) -> bytes:
        """What the turns of a conversation, or the questions about one picture, have in common."""
        media = fields.get("image") or fields.get("video") or fields.get("audio")
        if media:
            data = media[0].data
            return hashlib.sha256(data[:4096] + data[-4096:]).digest()
        return self._once(_beginning, fields.get("messages") or [])

    def forget(self) -> None:
        self._found.clear()

    def _once[T](self, work: Callable[..., T], value: Any, *arguments: Any) -> T:
        found = self._found.get((work, id(value)))
        if found is None:
            found = (value, work(value, *arguments))
            self._found[work, id(value)] = found
        return found[1]


def _text_length(value: Any) -> int:
    if isinstance(value, RawPrompt):
        return len(value.content)
    if isinstance(value, dict):
        return sum(_text_length(item) for key, item in value.items() if key not in ("role", "type"))
    return sum(map(_text_length, value)) if isinstance(value, list) else len(value) if isinstance(value, str) else 0


def _worded_length(options: Mapping[str, Any]) -> int:
    return sum(len(str(value)) for value in options.values() if isinstance(value, str | list | dict))


def _fault_of(options: Mapping[str, Any], max_depth: int, ignore_eos: bool) -> InputError | None:
    try:
        parse_options(LlmRequest, options).check(max_depth, ignore_eos)
    except InputError as error:
        return error
    return None


def _beginning(messages: Any) -> bytes:
    if isinstance(messages, RawPrompt):
        return ascii(messages.content[:256]).encode()
    turns = next((index + 1 for index, message in enumerate(messages) if message["role"] == "user"), 0)
    return hashlib.sha256(b"".join(ascii(each)[:_AFFINITY_CHARS].encode() for each in messages[:turns])).digest()
