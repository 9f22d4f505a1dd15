"""One HTTP request's flows. However the request ends, they end with it."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any

from fastapi import Depends, Request
from starlette.types import Receive

from omnistage.cluster.api.errors import ApiError
from omnistage.cluster.api.lane import Lane
from omnistage.cluster.api.middleware.keys import Caller, Key
from omnistage.cluster.api.models import Role, choose, sleepers_for
from omnistage.cluster.api.pacing import backlogs
from omnistage.cluster.plan.deployment import ServerSettings
from omnistage.cluster.requests.dispatcher import Dispatcher
from omnistage.cluster.requests.flow import Flow
from omnistage.cluster.requests.query import Query, Reply, gather
from omnistage.cluster.requests.shares import Claim
from omnistage.cluster.requests.vetting import Vetting
from omnistage.cluster.telemetry.records import Call
from omnistage.stages.errors import OverloadedError, UnavailableError
from omnistage.stages.host.request_meta import RequestMeta
from omnistage.stages.loading.lora import Lora

SCOPE_KEY = "omnistage.exchange"
_NOBODY = Key(Caller())
Batch = tuple[int, list[Any]]  # a flow's index and its backlog, which is empty once: at the flow's end


class Exchange:
    def __init__(self, dispatcher: Dispatcher, settings: ServerSettings, receive: Receive, call: Call) -> None:
        self.id = call.id
        self.created = int(call.started_at)
        self.call = call
        self.key = _NOBODY  # until the gate has found it
        self.dispatcher = dispatcher  # of the port's first model, until the request has chosen its own
        self.settings = settings
        self.graph = dispatcher.service.graph
        self.limits = dispatcher.service.limits
        self.model = dispatcher.service.model_name
        self.lora: Lora | None = None
        self.hung_up = False
        self.hold: Callable[[int], None] = lambda size: None  # counts bytes against the bound that all requests share
        self.flows: list[Flow] = []
        self._queue = dispatcher.arrivals
        self._awake = contextlib.ExitStack()
        self._is_arriving = False
        self._vetting = Vetting(self.limits)
        self._receive = receive
        self._spoken: set[str] = set()  # flow ids
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def caller(self) -> Caller:
        return self.key.caller

    @cached_property
    def lane(self) -> Lane:
        return Lane(self.caller, self.limits, takes_token_ids=True)

    @cached_property
    def _slots(self) -> Claim:
        return self._queue.claim(self.caller.claimant, self._give_way)

    def arrive(self) -> None:
        """Takes a slot in the queue, and keeps it for the first flow."""
        self._slots.grow(1)
        self._is_arriving = True

    async def choose_model(self, name: str | None, role: Role = "text", families: tuple[str, ...] = ()) -> None:
        """Call it once the body is read, and before the graph or the limits are. It waits for a model that sleeps."""
        dispatcher, self.lora = await choose(self.dispatcher, name, role, families)
        service = dispatcher.service
        self.dispatcher = dispatcher
        self.graph = service.graph
        self.limits = service.limits
        self.model = self.lora.name if self.lora else service.model_name
        self.call.model = service.label
        self._vetting = Vetting(self.limits)
        try:
            self._join_queue()
            await self._wake(sleepers_for(dispatcher, role))
        except (OverloadedError, UnavailableError) as error:
            self.call.records.append(dispatcher.note_refusal(self.id, error))
            raise

    def check_choices(self, count: int) -> None:
        if count > self.limits.max_choices:
            raise ApiError(f"the request asks for {count} choices, and max_choices is {self.limits.max_choices}", "n")
        try:
            self._slots.make_room(count - self._is_arriving)  # so that no choice starts only to be cancelled
        except OverloadedError as error:
            self.call.records.append(self.dispatcher.note_refusal(self.id, error))
            raise

    async def vet(self, fields: Mapping[str, Any]) -> None:
        """After it, `start` is quick however large the prompt is."""
        if self.lane.is_heavy and not self._vetting.is_prepared(fields):
            await self.lane.run(self._vetting.prepare, fields)

    def start(
        self,
        fields: Mapping[str, Any],
        wanted: Collection[str],
        ports: Mapping[str, Any] | None = None,
        priority: int = 0,
        has_listener: bool = False,
    ) -> Flow:
        """Call it only once the body is read: from here on, all that the client can send is a hang-up."""
        if self.hung_up:
            raise ApiError("the client hung up", status=499)
        self._begin_watching()
        id = f"{self.id}-{len(self.flows)}" if self.flows else self.id
        self._end_arrival()
        flow = self.dispatcher.start(
            fields,
            wanted,
            ports=ports,
            id=id,
            meta=RequestMeta(
                priority=self.caller.priority(priority),
                owner=self.caller.name,
                group=self.id,
                cache_salt=self.caller.cache_salt,
                lora=self.lora,
                has_listener=has_listener,
            ),
            claim=self._slots,
            vetting=self._vetting,
            on_end=self.call.records.append,
        )
        self.flows.append(flow)
        ports_of_graph = self.graph.ports()
        if any(ports_of_graph[name].kind == "audio" for name in wanted):
            self._spoken.add(id)
        return flow

    async def ask(self, query: Query) -> Flow:
        fields = query.fields()
        await self.vet(fields)
        return self.start(fields, query.wanted(self.graph), priority=query.priority, has_listener=query.has_listener)

    async def answers(self, queries: Sequence[Query]) -> list[Reply]:
        async def read(query: Query, flow: Flow) -> Reply:
            return gather(query, [output async for output in flow])

        flows = [await self.ask(query) for query in queries]
        return await asyncio.gather(*map(read, queries, flows))

    def batches(self, flows: Sequence[Flow]) -> AsyncGenerator[Batch]:
        return self._batches_of(0, flows[0]) if len(flows) == 1 else self._merged(flows)

    def close(self) -> None:
        for flow in self.flows:
            flow.close()
        for task in self._tasks:
            task.cancel()
        self._end_arrival()
        self._vetting.forget()
        self._awake.close()

    def _join_queue(self) -> None:
        is_moving = self._is_arriving and self._queue is not self.dispatcher.queue
        self._queue = self.dispatcher.queue
        if is_moving:
            self._end_arrival()
            del self._slots
            self.arrive()

    async def _wake(self, stages: Collection[str]) -> None:
        waker = self.dispatcher.waker
        self._awake.enter_context(waker.holding(stages))
        if not waker.asleep(stages):
            return
        self._begin_watching()
        waking = asyncio.create_task(self.dispatcher.woken(stages))
        self._tasks.append(waking)
        await asyncio.wait(self._tasks, return_when=asyncio.FIRST_COMPLETED)
        if self.hung_up:
            raise ApiError("the client hung up", status=499)
        waking.result()

    def _begin_watching(self) -> None:
        if not self._tasks:
            self._tasks.append(asyncio.create_task(self._watch()))

    def _end_arrival(self) -> None:
        if self._is_arriving:
            self._slots.shrink(1)
            self._is_arriving = False

    def _give_way(self) -> None:
        """Until its reply begins, a request that loses its slots is only refused a little later."""
        if not any(flow.has_output for flow in self.flows):
            most = self.limits.max_queue
            refusal = OverloadedError(f"max_queue is {most}, and this key held more than its share of it")
            for flow in self.flows:
                flow.fail(refusal)

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.hung_up = True
        for flow in self.flows:
            flow.close()

    async def _merged(self, flows: Sequence[Flow]) -> AsyncGenerator[Batch]:
        queue = asyncio.Queue[Batch | Exception](len(flows))  # bounded, so that a slow reader holds the flows back

        async def pump(index: int, flow: Flow) -> None:
            try:
                async for batch in self._batches_of(index, flow):
                    await queue.put(batch)
            except Exception as error:
                await queue.put(error)

        self._tasks += [asyncio.create_task(pump(index, flow)) for index, flow in enumerate(flows)]
        running = len(flows)
        while running:
            batch = await queue.get()
            if isinstance(batch, Exception):
                raise batch
            running -= not batch[1]
            yield batch

    async def _batches_of(self, index: int, flow: Flow) -> AsyncGenerator[Batch]:
        async for values in backlogs(flow, flow.id in self._spoken, self.dispatcher):
            yield index, values


async def _current(request: Request) -> Exchange:
    return request.scope[SCOPE_KEY]


Current = Annotated[Exchange, Depends(_current)]
