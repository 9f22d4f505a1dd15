"""`Pipeline`: a deployment for Python callers, blocking and async."""

import asyncio
import contextlib
import os
import threading
from collections.abc import AsyncIterator, Coroutine, Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, Self, TypeVar

from omnistage.cluster.arguments import Prompt, build_query
from omnistage.cluster.blueprint import draw_up
from omnistage.cluster.dispatcher import Dispatcher, Service
from omnistage.cluster.flow import Flow
from omnistage.cluster.query import Query, Reply, answer
from omnistage.stages.chunks import Audio, Text
from omnistage.stages.errors import InputError, StageError
from omnistage.stages.registry import StageRegistry

__all__ = ["Client", "Pipeline", "Reply"]
T = TypeVar("T")


class Client:
    """A dispatcher on a thread of its own, so that any thread or event loop may call it."""

    def __init__(self, service: Service) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="pipeline", daemon=True)
        self._thread.start()
        self.dispatcher = self.run(self._connect(service)).result()

    def run(self, work: Coroutine[Any, Any, T]) -> Future[T]:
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
            while (output := self.run(self._next(flow)).result()) is not None:
                yield output.value
        finally:
            self._close(flow)

    async def astream(self, query: Query) -> AsyncIterator[Any]:
        starting = self.run(self._start(query))
        try:
            flow = await asyncio.shield(asyncio.wrap_future(starting))
            while (output := await asyncio.wrap_future(self.run(self._next(flow)))) is not None:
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
        return query.start(self.dispatcher)

    @staticmethod
    async def _next(flow: Flow) -> Any:
        return await anext(flow, None)


class Pipeline:
    """Deploys MODEL (a hub name, a checkpoint folder or a deployment file) and answers requests.

    Close it, or use it in a `with` block. docs/python.md lists the options of a request.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        address: str | None = None,
        dtype: str | None = None,
        tp: int | None = None,
        registry: StageRegistry | None = None,
    ) -> None:
        from omnistage.cluster.startup import deploy  # only a process that deploys needs Serve

        blueprint = draw_up(None if model is None else os.fspath(model), registry, dtype=dtype, tp=tp)
        self._has_prompt_ids = any(name.endswith(":prompt_ids") for name in blueprint.graph.terminals)
        with contextlib.ExitStack() as stack:
            self._client = Client(stack.enter_context(deploy(blueprint, address)))
            stack.callback(self._client.close)
            self._stack = stack.pop_all()

    def generate(self, prompt: Prompt = "", **options: Any) -> Reply:
        future = self._answer(prompt, options)
        try:
            return future.result()
        finally:
            future.cancel()

    async def agenerate(self, prompt: Prompt = "", **options: Any) -> Reply:
        return await asyncio.wrap_future(self._answer(prompt, options))

    def stream(self, prompt: Prompt = "", **options: Any) -> Iterator[Text | Audio]:
        """Chunks as they are made. Dropping the iterator cancels the request."""
        return self._client.stream(_streamed(prompt, options))

    def astream(self, prompt: Prompt = "", **options: Any) -> AsyncIterator[Text | Audio]:
        return self._client.astream(_streamed(prompt, options))

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _answer(self, prompt: Prompt, options: dict[str, Any]) -> Future[Reply]:
        return self._client.answer(replace(build_query(prompt, **options), prompt_ids=self._has_prompt_ids))


def _streamed(prompt: Prompt, options: dict[str, Any]) -> Query:
    query = build_query(prompt, **options)
    if whole_only := set(query.llm) - {"logprobs"}:
        raise InputError(f"{min(whole_only)} is given by generate, not by stream")
    return query
