"""Keeps the words of a spoken reply coming while long prompts fill the steps."""

import time
from collections.abc import Collection

from omnistage.stages.llm.request import Request

_TOKENS_PER_S = 14  # a talker takes 12.5
_MOST_IN_A_ROW = 3  # steps without the prompts, so that those still move on where every step is too slow


class Pacer:
    def __init__(self) -> None:
        self.spoken: dict[Request, float | None] = {}  # and when each had its first token
        self._in_a_row = 0

    def choose(self, requests: Collection[Request]) -> Collection[Request]:
        """Those that the next step may serve: while a speech is short of words, no prompt."""
        now, behind = time.monotonic(), False
        for request, began in self.spoken.items():
            if began is not None:
                behind |= request.sampled < (now - began) * _TOKENS_PER_S and request in requests
            elif request.sampled:
                self.spoken[request] = now
        self._in_a_row = self._in_a_row + 1 if behind and self._in_a_row < _MOST_IN_A_ROW else 0
        return {request for request in requests if request.sampled} if self._in_a_row else requests
