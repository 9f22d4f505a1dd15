"""A burst of requests leaves the event loop free for the replies that are under way."""

import asyncio
from collections import Counter

import pytest

from omnistage.cluster.api.middleware.bursts import REQUESTS_PER_TURN, SpreadBursts

BURST = 10 * REQUESTS_PER_TURN


class Server:
    """It notes the turn of the event loop in which each request was routed, and in which it was parsed."""

    def __init__(self):
        self.turn = 0
        self.routed = {}
        self.parsed = {}
        self.bodies_have_come = asyncio.Event()
        self._middleware = SpreadBursts(self._app)
        self._count_turn()

    def _count_turn(self):
        self.turn += 1
        asyncio.get_running_loop().call_soon(self._count_turn)

    async def _app(self, scope, receive, send):
        self.routed[scope["name"]] = self.turn
        await receive()
        self.parsed[scope["name"]] = self.turn

    async def _receive(self):
        await self.bodies_have_come.wait()
        return {"type": "http.request", "body": b"{}"}

    def request(self, name, method="POST"):
        scope = {"type": "http", "method": method, "name": name}
        return asyncio.create_task(self._middleware(scope, self._receive, None))


@pytest.mark.parametrize("bodies_are_late", [False, True])
def test_a_burst_is_routed_and_parsed_in_order_and_a_few_in_each_turn(bodies_are_late):
    async def burst():
        server = Server()
        requests = [server.request(number) for number in range(BURST)]
        while bodies_are_late and len(server.routed) < BURST:  # noqa: ASYNC110
            await asyncio.sleep(0)
        server.bodies_have_come.set()
        await asyncio.gather(*requests)
        return server

    server = asyncio.run(burst())
    for turns in (server.routed, server.parsed):
        assert list(turns) == list(range(BURST))
        assert max(Counter(turns.values()).values()) == REQUESTS_PER_TURN


def test_the_first_request_and_a_health_check_wait_for_no_turn_and_hang_ups_keep_none():
    async def burst():
        server = Server()
        server.bodies_have_come.set()
        requests = [server.request(number) for number in range(BURST)]
        health = server.request("health", "GET")
        next_turn = server.turn + 1
        await asyncio.sleep(0)
        for request in requests[:-1]:
            request.cancel()
        await asyncio.gather(health, requests[-1])
        return server, next_turn

    server, next_turn = asyncio.run(burst())
    assert server.parsed[0] == server.parsed["health"] == next_turn
    assert len(server.parsed) == REQUESTS_PER_TURN + 2
