"""Chat messages to token ids. A control token that a user typed stays text."""

import copy
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from omnistage.stages.chunks import Message
from omnistage.stages.errors import InputError
from omnistage.stages.prompts.tools import spell_out_tools


class ChatTemplate:
    def __init__(self, tokenizer: Any, takes_parts: bool, placeholders: Mapping[str, str] | None = None) -> None:
        """A template takes content as a list of parts, or as a string, in which `placeholders` stand for media."""
        self._tokenizer, self._takes_parts, self._placeholders = tokenizer, takes_parts, placeholders
        self._controls = {t.content: id for id, t in tokenizer.added_tokens_decoder.items() if t.special}
        names = sorted(self._controls, key=len, reverse=True)
        self._control = re.compile("(" + ("|".join(map(re.escape, names)) or "(?!)") + ")")
        # The end of one part and the start of the next could spell a control token together.
        self._beginnings = tuple({name[:length] for name in names for length in range(1, len(name))})
        self._guard = f"\ue000{secrets.token_hex(8)}\ue000"
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._literal = copy.deepcopy(self._backend)
        self._literal.encode_special_tokens = True

    def encode_raw(self, text: str) -> list[int]:
        return _encoded(self._backend, text, add_special_tokens=True)

    def encode_literal(self, text: str) -> list[int]:
        return _encoded(self._literal, text)

    def encode(self, messages: Sequence[Message], tools: list[dict[str, Any]] | None = None) -> list[int]:
        if not self._tokenizer.chat_template:
            raise InputError("this checkpoint has no chat template; send it a raw prompt")
        if tools or any(message["role"] == "tool" or "tool_calls" in message for message in messages):
            messages = spell_out_tools(messages, tools)
        try:
            text = self._tokenizer.apply_chat_template(
                [self._shaped(self._guarded(message)) for message in messages],
                add_generation_prompt=True,
                tokenize=False,
            )
        except (TemplateError, TypeError) as error:
            raise InputError(f"the model's chat template refuses these messages: {error}") from None
        if self._guard not in text:
            return _encoded(self._backend, text)
        ids = list[int]()
        for index, part in enumerate(self._control.split(text)):
            ids += [self._controls[part]] if index % 2 else self.encode_literal(part.replace(self._guard, ""))
        return ids

    def _shaped(self, message: Message) -> Message:
        parts = message["content"] or [{"type": "text", "text": ""}]
        if self._placeholders:
            texts = (part["text"] if part["type"] == "text" else self._placeholders[part["type"]] for part in parts)
            return message | {"content": "".join(texts)}
        return message | {"content": parts if self._takes_parts else "\n".join(part["text"] for part in parts)}

    def _guarded(self, value: Any) -> Any:
        """Breaks up every control token in the strings, so that only the template's own are found."""
        if isinstance(value, str):
            value = self._control.sub(lambda found: found[0][0] + self._guard + found[0][1:], value)
            return value + self._guard if value.endswith(self._beginnings) else value
        if isinstance(value, dict):
            return {self._guarded(key): self._guarded(item) for key, item in value.items()}
        return [self._guarded(item) for item in value] if isinstance(value, list) else value


def _encoded(tokenizer: Any, text: str, add_special_tokens: bool = False) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError("the text has half of a UTF-16 surrogate pair, which is not a character") from None
    # Unlike `encode`, this releases the GIL, so a huge prompt does not stall the step thread.
    return tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
