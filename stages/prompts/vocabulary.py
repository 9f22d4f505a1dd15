"""What llguidance knows of a tokenizer: each token's bytes, and which tokens a grammar allows."""

import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from omnistage.stages.errors import InputError


class Vocabulary:
    """Built at first use, since that takes a second and most deployments never need it."""

    def __init__(self, tokenizer: Any, size: int, end_tokens: Collection[int]) -> None:
        self.size, self._source, self._end_tokens = size, tokenizer, sorted(end_tokens)
        self._lock = threading.Lock()
        self._tokenizer: Any = None
        self._bytes: list[bytes] = []

    def load(self) -> Any:
        if self._tokenizer is None:
            with self._lock:
                self._tokenizer = self._tokenizer or self._build()
        return self._tokenizer

    def bytes_of(self, token: int) -> bytes:
        self.load()
        return self._bytes[token] if token < len(self._bytes) else b""

    def _build(self) -> Any:
        """llguidance alone would bar every added token that looks like a tag, such as Qwen's `<tool_call>`."""
        import llguidance.hf

        size, added = max(self.size, len(self._source)), self._source.added_tokens_decoder
        plain = llguidance.hf.from_tokenizer(self._source, size, self._end_tokens, slices=[])
        self._bytes = [
            added[token].content.encode() if token in added else plain.decode_bytes([token])
            for token in range(len(self._source))
        ]
        controls = {token for token, each in added.items() if each.special} | set(self._end_tokens)
        spelling = _Spelling(self._bytes, sorted(controls), self._end_tokens[0], plain)
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(spelling), size, self._end_tokens)


@dataclass
class _Spelling:
    """A tokenizer as llguidance's wrapper wants one."""

    tokens: list[bytes]
    special_token_ids: list[int]
    eos_token_id: int
    plain: Any
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        tokens, controls = list[int](), set(self.special_token_ids)
        for token in self.plain.tokenize_bytes(text):
            # A schema may spell a control token, and that stays text.
            tokens += self.plain.greedy_tokenize(self.tokens[token].decode()) if token in controls else [token]
        return tokens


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
