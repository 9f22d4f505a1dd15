"""Keeps a burst of new requests from pausing the replies that are under way."""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send

# A request takes up to 2 ms to route, parse and submit. These take less than the 80 ms of audio that a new player has.
REQUESTS_PER_TURN = 16


class SpreadBursts:
    """The event loop runs all that is ready before it reads a stage's output again, so only a few may be ready.

    A request has work to do at two moments: when its headers have come, and when its body has.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._headers = asyncio.Semaphore(REQUESTS_PER_TURN)
        self._bodies = asyncio.Semaphore(REQUESTS_PER_TURN)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":  # a health check waits for no burst
            return await self._app(scope, receive, send)

        async def receive_in_turn() -> Message:
            message = await receive()
            if message["type"] == "http.request" and not message.get("more_body"):
                await _take_turn(self._bodies)
            return message

        await _take_turn(self._headers)
        await self._app(scope, receive_in_turn, send)


async def _take_turn(turns: asyncio.Semaphore) -> None:
    """It does not suspend while the loop's present turn has room."""
    await turns.acquire()
    asyncio.get_running_loop().call_soon(turns.release)
