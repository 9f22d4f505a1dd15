"""Calls to an actor that keep their order, and cost one call however many messages wait."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable


class Sender[T]:
    """One call is in flight at a time, so whatever piles up meanwhile travels as one message."""

    def __init__(self, call: Callable[[list[T]], Awaitable[object]]) -> None:
        self._call = call
        self._waiting: list[T] = []
        self._filled = asyncio.Event()

    def send(self, messages: Iterable[T]) -> None:
        self._waiting += messages
        self._filled.set()

    def take(self) -> list[T]:
        taken = self._waiting
        self._waiting = []
        self._filled.clear()
        return taken

    async def run(self) -> None:
        """Returns only by raising, when a call does."""
        while await self._filled.wait():
            await self._call(self.take())
