"""Tool calls as text, in the tagged JSON form that Qwen and Hermes models were trained on."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from omnistage.stages.chunks import Message

CALL_TAG = "<tool_call>"
CALL_END = "}\n</tool_call>"  # a JSON string has no raw line break, so this cannot be part of the arguments
_BEFORE_NAME, _AFTER_NAME = '\n{"name": "', '", "arguments": '


def call_head(name: str) -> str:
    return _BEFORE_NAME + name + _AFTER_NAME


def spell_out_tools(messages: Sequence[Message], tools: Sequence[dict[str, Any]] | None) -> list[Message]:
    """The same conversation in system, user and assistant turns, for a template that knows nothing of tools."""
    spelled = list[Message]()
    for index, message in enumerate(messages):
        role, parts = message["role"], list(message["content"])
        for call in message.get("tool_calls", ()):
            gap = "\n" * any(part.get("text", True) for part in parts)
            parts.append(_text(gap + CALL_TAG + call_head(call["name"]) + call["arguments"] + CALL_END))
        if role == "tool":
            role, parts = "user", [_text("<tool_response>\n"), *parts, _text("\n</tool_response>")]
            if index and messages[index - 1]["role"] == "tool":
                parts = [*spelled.pop()["content"], _text("\n"), *parts]
        spelled.append({"role": role, "content": parts})
    if tools:
        listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        guide = (
            f"You can call these functions:\n<tools>\n{listing}\n</tools>\n"
            f"Write each call like this:\n{CALL_TAG}{call_head('NAME')}{{...}}{CALL_END}"
        )
        before = [*spelled.pop(0)["content"], _text("\n\n")] if spelled[0]["role"] == "system" else []
        spelled.insert(0, {"role": "system", "content": [*before, _text(guide)]})
    return spelled


def _text(text: str) -> Message:
    return {"type": "text", "text": text}


@dataclass
class CallPiece:
    """More of the `index`-th call. Only its first piece has the name."""

    index: int
    name: str | None
    arguments: str


class CallReader:
    """Splits a reply that follows the tools' grammar into content and calls, as it comes."""

    def __init__(self) -> None:
        self.calls = 0
        self._held = ""
        self._awaited = CALL_TAG + _BEFORE_NAME

    def push(self, text: str, last: bool) -> tuple[str, list[CallPiece]]:
        content, pieces = "", list[CallPiece]()
        self._held += text
        while True:
            awaited = self._awaited
            before, found, self._held = self._held.partition(awaited)
            if awaited == _AFTER_NAME:
                if not found:
                    self._held = before
                    return content, pieces
                pieces.append(CallPiece(self.calls, before, ""))
                self.calls, self._awaited = self.calls + 1, CALL_END
                continue
            if not found:
                doubtful = max(size for size in range(len(awaited)) if before.endswith(awaited[:size]))
                # At the end a lone brace is the arguments' own, and a lone bracket is text.
                cut = len(before) - (0 if last and doubtful == 1 else doubtful)
                before, self._held = before[:cut], before[cut:]
            if awaited != CALL_END:
                content += "" if self.calls else before
            elif pieces:
                pieces[-1].arguments += before
            elif before:
                pieces.append(CallPiece(self.calls - 1, None, before))
            if not found:
                return content + (self._held if last and not self.calls else ""), pieces
            self._awaited = CALL_TAG + _BEFORE_NAME if awaited == CALL_END else _AFTER_NAME
