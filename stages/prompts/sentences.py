"""Cuts a stream of text into pieces that a speech synthesiser can say well."""

import re

_END = re.compile(r"[.!?\u2026]+[\"'\u201d\u2019)\]*]*(?=\s)|[\u3002\uff01\uff1f\n]")
_ABBREVIATION = re.compile(r"(?:\b(?:Mr|Mrs|Ms|Dr|Prof|St|Jr|Sr|vs|No|Fig|e\.g|i\.e|[A-Z])|^\s*\d+)\.$")
_LONGEST = 300


def first_sentence(text: str, complete: bool) -> int:
    """The length of the first sentence, or 0 if more text must come first."""
    for end in _END.finditer(text, 0, _LONGEST):
        if text[: end.end()].strip() and not _ABBREVIATION.search(text[: end.end()]):
            return end.end()
    if len(text) >= _LONGEST:
        return text.rfind(", ", _LONGEST // 2, _LONGEST) + 1 or text.rfind(" ", 1, _LONGEST) + 1 or _LONGEST
    return len(text) if complete else 0
