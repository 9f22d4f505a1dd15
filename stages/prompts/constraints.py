"""Which tokens may come next: by a grammar, by a script, or because a thought has used up its budget.

A `copy` of each advances independently, to verify draft tokens.
"""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from omnistage.stages.errors import InputError
from omnistage.stages.kernels.logits_processing import bitmask_bytes
from omnistage.stages.llm.sampling.bitmask import MatcherConstraint
from omnistage.stages.prompts.reader import ThoughtReader
from omnistage.stages.prompts.rules import cause_in
from omnistage.stages.prompts.vocabulary import Vocabulary


class GrammarConstraint(MatcherConstraint):
    def __init__(self, vocabulary: Vocabulary, grammar: str, cache_salt: str = "") -> None:
        self._bytes = bitmask_bytes(vocabulary.size)  # a tokenizer may have more tokens than its model
        self._matcher, self._mask = vocabulary.begin(grammar, cache_salt)
        self._own_bytes = bitmask_bytes(vocabulary.load().vocab_size)
        self.check()

    def __copy__(self) -> Self:
        self.allowed()
        twin = _twin(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    def allowed(self) -> np.ndarray:
        if self._mask is None:
            self._mask = self._matcher.compute_bitmask()
        return np.frombuffer(self._mask, np.uint8, self._bytes)

    def unfilled(self) -> tuple[Any, int] | None:
        return (self._matcher, self._own_bytes) if self._mask is None else None

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._mask = None

    def check(self) -> None:
        if self._matcher.is_error():
            raise InputError(f"the schema cannot be enforced: {cause_in(self._matcher.get_error())}")


class Script:
    """Allows only the given tokens, one after another."""

    def __init__(self, vocabulary: Vocabulary, tokens: Sequence[int]) -> None:
        self._size = vocabulary.size
        self._tokens = tokens
        self._next = 0

    def allowed(self) -> np.ndarray:
        mask = np.zeros(bitmask_bytes(self._size), np.uint8)
        token = self._tokens[self._next]
        mask[token // 8] = 1 << token % 8
        return mask

    def accept(self, token: int) -> None:
        self._next = min(self._next + 1, len(self._tokens) - 1)


class ThoughtBudget(MatcherConstraint):
    """Writes the end of a thought that has had `budget` tokens. Otherwise the grammar rules, if there is one."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        budget: int,
        thought: ThoughtReader,
        ending: Sequence[int],
        grammar: GrammarConstraint | None,
    ) -> None:
        vocabulary.load()
        self._vocabulary = vocabulary
        self._left = budget
        self._thought = thought
        self._grammar = grammar
        self._ending = Script(vocabulary, ending)
        self._anything = np.full(bitmask_bytes(vocabulary.size), 255, np.uint8)

    def __copy__(self) -> Self:
        twin = _twin(self)
        twin._thought = copy.copy(self._thought)
        twin._grammar = copy.copy(self._grammar)
        twin._ending = copy.copy(self._ending)
        return twin

    def allowed(self) -> np.ndarray:
        return self._ending.allowed() if self._is_ending() else self._free()

    def unfilled(self) -> tuple[Any, int] | None:
        return self._grammar.unfilled() if self._grammar and not self._is_ending() else None

    def accept(self, token: int) -> None:
        if self._is_ending():
            self._ending.accept(token)
        if self._grammar:
            self._grammar.accept(token)
        if not self._thought.done:
            self._left -= self._thought.thinking
            self._thought.push(self._vocabulary.bytes_of(token).decode(errors="replace"), last=False)

    def _free(self) -> np.ndarray:
        return self._grammar.allowed() if self._grammar else self._anything

    def _is_ending(self) -> bool:
        """Not in the middle of a character."""
        return self._thought.thinking and self._left <= 0 and bool((self._ending.allowed() & self._free()).any())


def _twin[Own](original: Own) -> Own:
    twin = object.__new__(type(original))
    vars(twin).update(vars(original))
    return twin
