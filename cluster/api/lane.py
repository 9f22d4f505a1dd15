"""Keeps the work on a large document off the event loop."""

import asyncio
from collections.abc import Callable
from typing import Any

from omnistage.cluster.api.middleware.keys import Caller
from omnistage.stages.request.options import Limits
from omnistage.stages.request.structure import Census, has_few_marks

# A document within both takes the loop a few milliseconds at worst, and spares the changes of thread.
_LIGHT_MARKS = 4000
_LIGHT_BYTES = 4 * 2**20
# What a parsed and validated body holds beyond its text, as measured on chat's messages and on token ids.
_ITEM_BYTES = 400
_VALUE_BYTES = 48


class Lane:
    """For one body or event. Once that is found heavy, the work on it runs on its key's own thread.

    So a key's heavy documents wait for each other, and those of another key for none of them.
    """

    def __init__(self, caller: Caller, limits: Limits, takes_token_ids: bool = False) -> None:
        self.is_heavy = False
        self._thread = caller.thread
        self._max_items = limits.max_json_items
        self._max_token_ids = limits.max_prompt_chars if takes_token_ids else 0

    async def run[T](self, work: Callable[..., T], *arguments: Any) -> T:
        if not self.is_heavy:
            return work(*arguments)
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)

    async def weigh_json(self, data: bytes) -> int:
        """Gives the bytes that its structure will take. Raises `InputError` if it passes `max_json_items`."""
        if len(data) <= _LIGHT_BYTES and has_few_marks(data, min(_LIGHT_MARKS, self._max_items)):
            return 0
        return await self._weigh(Census.count_json, data)

    async def weigh_msgpack(self, data: bytes) -> int:
        if len(data) <= min(_LIGHT_MARKS, self._max_items):
            return 0
        return await self._weigh(Census.count_msgpack, data)

    async def _weigh(self, count: Callable[[Census, bytes], None], data: bytes) -> int:
        self.is_heavy = True
        census = Census(self._max_items, self._max_token_ids)
        await self.run(count, census, data)
        return census.items * _ITEM_BYTES + census.values * _VALUE_BYTES
