"""Reads text that is still arriving. A parser is a generator, which yields when it needs more."""

from collections.abc import Callable, Generator, Sequence

type Reading[T] = Generator[None, None, T]


def split_at(text: str, ends: Sequence[str]) -> tuple[str, str, str]:
    """As `partition`, at the first of `ends`. If there is none, the last part is what may yet become one."""
    found = [(at, end) for end in ends if (at := text.find(end)) >= 0]
    if found:
        at, end = min(found)
        return text[:at], end, text[at + len(end) :]
    doubtful = range(max(0, len(text) - max(map(len, ends)) + 1), len(text))
    at = next((at for at in doubtful if any(end.startswith(text[at:]) for end in ends)), len(text))
    return text[:at], "", text[at:]


class Cursor:
    def __init__(self) -> None:
        self.unread = ""
        self.ended = False

    def until(self, *ends: str) -> Reading[tuple[str, str]]:
        """The text before the first of `ends`, and which that was."""
        parts = list[str]()
        end = yield from self.pour(parts.append, *ends)
        return "".join(parts), end

    def pour(self, into: Callable[[str], None], *ends: str) -> Reading[str]:
        """Hands over the text before the first of `ends` as it comes."""
        while True:
            before, end, self.unread = split_at(self.unread, ends)
            if self.ended and not end and len(self.unread) == 1:  # a lone bracket is more likely text than a tag
                before = before + self.unread
                self.unread = ""
            if before:
                into(before)
            if end:
                return end
            yield
