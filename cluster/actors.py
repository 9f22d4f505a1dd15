"""The Ray actors that host runners. Pipelines send them commands, and long-poll for events."""

import asyncio
import contextlib
import gc
import logging
import os
import sys
import threading
import time
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import ray.cloudpickle

from omnistage.cluster import parcels
from omnistage.cluster.placement import StagePlan
from omnistage.stages.errors import ConfigError, StageError
from omnistage.stages.host import Host
from omnistage.stages.messages import Cancel, Chunk, Command, Event, Finished, Open
from omnistage.stages.runner import Declaration, Runner

log = logging.getLogger(__name__)
HEARTBEAT_S = 1.0
_LEASE_S = 30.0  # a pipeline that has not polled for this long is dead


class Report(NamedTuple):
    """A poll's answer: all that happened since the last one."""

    events: list[Event]
    load: int
    draining: bool


class Status(NamedTuple):
    active: int
    queued: int
    step_age_s: float
    runner_metrics: dict[str, float]


@dataclass
class _Mailbox:
    events: list[Event] = field(default_factory=list)
    filled: asyncio.Event = field(default_factory=asyncio.Event)
    polled: float = field(default_factory=time.monotonic)


class StageActor:
    """A runner on its host. The event loop only passes messages, so it answers during a step."""

    def __init__(self, plan: StagePlan) -> None:
        self._plan = plan
        self._loaded = asyncio.Event()
        self._mailboxes: dict[str, _Mailbox] = {}
        self._owners: dict[str, str] = {}  # a job stays here until its pipeline lets it go
        self._draining = False

    async def load(self) -> None:
        runner = await asyncio.to_thread(self._build)
        loop = asyncio.get_running_loop()

        def send(events: list[Event]) -> None:
            packed = [e._replace(value=parcels.pack(e.value)) if isinstance(e, Chunk) else e for e in events]
            loop.call_soon_threadsafe(self._deliver, packed)

        context = self._plan.context
        self._host = Host(runner, context.max_batch, send, side_threads=4 if context.device == "cuda" else 2)
        self._loaded.set()

    async def run(self) -> None:
        """Returns only by raising, when the actor can serve no more."""
        while not self._host.stopped.done():
            await asyncio.wait([asyncio.wrap_future(self._host.stopped)], timeout=HEARTBEAT_S)
            self._expire_leases()
        raise StageError(f"the step loop stopped: {self._host.stopped.exception()}")

    async def attach(self, client: str) -> Declaration:
        await self._loaded.wait()
        self._mailboxes[client] = _Mailbox()
        return replace(self._host.runner.declaration, settings=None, download=None)

    async def submit(self, client: str, commands: list[Command]) -> None:
        """A pipeline sends its next commands only when this has returned, which keeps them in order."""
        for index, command in enumerate(commands):
            if isinstance(command, Open):
                self._owners[command.job] = client
            elif isinstance(command, Cancel):
                self._owners.pop(command.job, None)
            elif isinstance(command, Chunk):
                commands[index] = await self._opened(command)
        self._host.post(commands)

    async def poll(self, client: str) -> Report:
        mailbox = self._mailboxes[client]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(HEARTBEAT_S):
                await mailbox.filled.wait()
        events, mailbox.events, mailbox.polled = mailbox.events, [], time.monotonic()
        mailbox.filled.clear()
        return Report(events, self._host.active, self._draining)

    async def status(self) -> Status:
        host, began = self._host, self._host.step_began
        return Status(host.active, host.queued, time.monotonic() - began if began else 0, dict(host.runner.metrics()))

    async def drain(self) -> None:
        """Returns when the pipelines have gone elsewhere, and no request needs this actor or its refs."""
        self._draining = True
        for mailbox in self._mailboxes.values():
            mailbox.filled.set()
        await asyncio.sleep(HEARTBEAT_S / 2)
        while self._owners:  # noqa: ASYNC110
            await asyncio.sleep(0.1)

    def _build(self) -> Runner:
        context = self._plan.context
        # Set before torch is imported. Spinning threads would starve the stages that share the cores.
        os.environ |= {"OMP_NUM_THREADS": str(context.threads), "OMP_WAIT_POLICY": "PASSIVE"}
        os.environ |= {"TOKENIZERS_PARALLELISM": "false", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        sys.setswitchinterval(0.0005)  # the step thread must not keep the event loop waiting
        try:
            factory = ray.cloudpickle.loads(self._plan.factory)
            if torch := sys.modules.get("torch"):
                torch.set_num_threads(context.threads)
                torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for every shape
            runner = factory(context)
        except ConfigError:
            raise
        except Exception as error:
            log.exception("stage %r did not load", context.stage)
            raise StageError(f"{type(error).__name__}: {error}") from None
        gc.freeze()  # a full collection over the imported libraries would stall the streams
        return runner

    async def _opened(self, chunk: Chunk) -> Command:
        try:
            fetched = {ref: await ref for ref in parcels.refs_in(chunk.value)}
            return chunk._replace(value=parcels.unpack(chunk.value, fetched))
        except Exception as error:
            lost = StageError(f"its input {chunk.stream!r} was lost: {type(error).__name__}")
            self._deliver([Finished(chunk.job, "failed", lost, 0, 0)])
            return Cancel(chunk.job)

    def _deliver(self, events: list[Event]) -> None:
        for event in events:
            if mailbox := self._mailboxes.get(self._owners.get(event.job, "")):
                mailbox.events.append(event)
                mailbox.filled.set()

    def _expire_leases(self) -> None:
        now = time.monotonic()
        self._mailboxes = {client: box for client, box in self._mailboxes.items() if now - box.polled < _LEASE_S}
        if orphans := [job for job, client in self._owners.items() if client not in self._mailboxes]:
            self._owners = {job: client for job, client in self._owners.items() if client in self._mailboxes}
            self._host.post([Cancel(job) for job in orphans])


class TensorParallelActor(StageActor):
    """One rank of a group. Rank 0 hosts the scheduler and the output processor; the others mirror it."""

    async def load(self) -> None:
        if self._plan.context.rank == 0:
            return await super().load()
        runner = await asyncio.to_thread(self._build)
        self._follower = threading.Thread(target=runner.follow, name="follow", daemon=True)
        self._follower.start()

    async def run(self) -> None:
        if self._plan.context.rank == 0:
            return await super().run()
        await asyncio.to_thread(self._follower.join)
        raise StageError(f"rank {self._plan.context.rank} stopped following")


def actor_class(plan: StagePlan) -> Any:
    """Ray makes a process's title from its actor's class name, so each stage gets a class of its own."""
    base = TensorParallelActor if plan.tensor_parallel else StageActor
    rank = f".rank{plan.context.rank}" if plan.context.ranks > 1 else ""
    return ray.remote(type(f"Stage[{plan.id}{rank}]", (base,), {}))
