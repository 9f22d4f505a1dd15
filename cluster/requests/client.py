"""Blocking and async calls on a running deployment, for Python and the command line."""

import asyncio
import threading
from collections.abc import AsyncIterator, Coroutine, Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from omnistage.cluster.requests.dispatcher import Dispatcher, Service
from omnistage.cluster.requests.flow import Flow
from omnistage.cluster.requests.query import Query, Reply, answer
from omnistage.stages.errors import StageError


class Client:
    """A dispatcher on a thread of its own, so that any thread or event loop may call it."""

    def __init__(self, service: Service) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="pipeline", daemon=True)
        self._thread.start()
        self.dispatcher = self.run(self._connect(service)).result()

    def run[T](self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if self._loop.is_closed():
            work.close()
            raise StageError("the pipeline is closed")
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def answer(self, query: Query) -> Future[Reply]:
        """Cancelling the future cancels the request."""
        return self.run(answer(self.dispatcher, query))

    def stream(self, query: Query) -> Iterator[Any]:
        flow = self.run(self._start(query)).result()
        try:
            for output in iter(lambda: self.run(self._next(flow)).result(), None):
                yield output.value
        finally:
            self._close(flow)

    async def astream(self, query: Query) -> AsyncIterator[Any]:
        starting = self.run(self._start(query))
        try:
            flow = await asyncio.shield(asyncio.wrap_future(starting))
            while True:
                output = await asyncio.wrap_future(self.run(self._next(flow)))
                if output is None:
                    return
                yield output.value
        finally:
            starting.add_done_callback(lambda done: None if done.exception() else self._close(done.result()))

    def close(self) -> None:
        self.run(self.dispatcher.close()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _close(self, flow: Flow) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(flow.close)

    @staticmethod
    async def _connect(service: Service) -> Dispatcher:
        dispatcher = Dispatcher(service)
        await dispatcher.ready()
        return dispatcher

    async def _start(self, query: Query) -> Flow:
        return replace(query, has_listener=query.speak).start(self.dispatcher)

    @staticmethod
    async def _next(flow: Flow) -> Any:
        return await anext(flow, None)
