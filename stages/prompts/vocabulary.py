"""What llguidance knows of a tokenizer: each token's bytes, and which tokens a grammar allows."""

import threading
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from omnistage.stages.errors import InputError


class Vocabulary:
    """Built at first use, since that takes a second and most deployments never need it."""

    def __init__(self, tokenizer: Any, size: int, end_tokens: Collection[int]) -> None:
        self.size, self._source, self._end_tokens = size, tokenizer, sorted(end_tokens)
        self._lock = threading.Lock()
        self._tokenizer: Any = None

    def load(self) -> Any:
        import llguidance.hf

        with self._lock:
            if self._tokenizer is None:
                size = max(self.size, len(self._source))
                self._tokenizer = llguidance.hf.from_tokenizer(self._source, size, self._end_tokens)
        return self._tokenizer

    def bytes_of(self, token: int) -> bytes:
        if added := self._source.added_tokens_decoder.get(token):
            return added.content.encode()
        return self.load().decode_bytes([token]) if token < len(self._source) else b""


class GrammarConstraint:
    def __init__(self, vocabulary: Vocabulary, grammar: str) -> None:
        from llguidance import LLMatcher

        self._matcher = LLMatcher(vocabulary.load(), grammar, log_level=0)
        self._mask = self._matcher.compute_bitmask()  # the first is the costly one
        self.check()

    def allowed(self) -> np.ndarray:
        return np.frombuffer(self._mask, np.uint8)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._mask = self._matcher.compute_bitmask()

    def check(self) -> None:
        if self._matcher.is_error():
            raise InputError(f"the schema cannot be enforced: {self._matcher.get_error().splitlines()[0]}")


class Script:
    """Allows only the given tokens, one after another."""

    def __init__(self, vocabulary: Vocabulary, tokens: Sequence[int]) -> None:
        self._size, self._tokens, self._next = vocabulary.size, tokens, 0

    def allowed(self) -> np.ndarray:
        mask, token = np.zeros(-(-self._size // 32) * 4, np.uint8), self._tokens[self._next]
        mask[token // 8] = 1 << token % 8
        return mask

    def accept(self, token: int) -> None:
        self._next = min(self._next + 1, len(self._tokens) - 1)
