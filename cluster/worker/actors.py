"""The Ray actors that host runners. Pipelines send them orders, and long-poll for updates."""

import asyncio
import functools
import logging
import os
import sys
import threading
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import ray
from prometheus_client import Metric

from omnistage.cluster.named_actors import find_actor
from omnistage.cluster.plan.placement import ActorPlan
from omnistage.cluster.telemetry.metrics import StageMeters
from omnistage.cluster.worker import memory, tensors
from omnistage.cluster.worker.jobs import HEARTBEAT_S, HostedStage, JobTable
from omnistage.cluster.worker.loading import load_runners
from omnistage.cluster.worker.watchdog import Watchdog
from omnistage.stages.errors import BrokenRunnerError, StageError
from omnistage.stages.graph.splice import TEXT_FILTER
from omnistage.stages.host.loop import Host
from omnistage.stages.host.messages import Event, Finished
from omnistage.stages.host.runner import Runner, StageContext
from omnistage.stages.host.step_thread import StepThread
from omnistage.stages.loading.gpu_support import see_group

log = logging.getLogger(__name__)
_CPU_SHARE = 8  # slots of one request or API key, while others are there


class StageActor(JobTable):
    """Runners on their hosts. The event loop only passes messages, so it answers during a step."""

    def __init__(self, plan: ActorPlan, namespace: str, replica: str) -> None:
        super().__init__(lambda key: asyncio.to_thread(find_actor, namespace, key), replica)
        self._plan = plan
        self._launcher = StepThread()  # threads of their own would pass the GIL to and fro at every launch
        self._promised: dict[str, tensors.Arrays] = {}

    async def load(self) -> None:
        loaded = await asyncio.to_thread(load_runners, self._plan)
        self.stages |= {stage.id: self._host(stage.id, stage.context, *loaded[stage.id]) for stage in self._plan.stages}
        self.settled.set()

    async def run(self) -> None:
        """Returns only by raising, when the actor can serve no more."""
        device = self._plan.first.context.device
        hosts = {id: stage.host for id, stage in self.stages.items()}
        watchdogs = {own.id: Watchdog(hosts[own.id], device, own.step_timeout_s) for own in self._plan.stages}
        stops = {id: asyncio.wrap_future(host.stopped) for id, host in hosts.items()}

        def faults() -> Iterator[tuple[str, str]]:
            for id, stop in stops.items():
                fault = f"its step loop stopped: {stop.exception()}" if stop.done() else watchdogs[id].hang()
                if fault:
                    yield id, fault

        trimmer = memory.IdleTrimmer(device)
        found = None
        while not found:
            await asyncio.wait(stops.values(), timeout=HEARTBEAT_S / 2, return_when=asyncio.FIRST_COMPLETED)
            await self.drop_silent_clients()
            trimmer.check(bool(await self.active()), sum(client.serial for client in self._clients.values()))
            found = next(faults(), None)
        id, fault = found
        log.error("stage %r: %s", id, fault)
        self.on_events(id, [Finished(job, "failed", StageError(fault), 0, 0) for job in self.stages[id].active])
        await asyncio.sleep(0.1)  # so that the pipelines hear why, before the actor is killed
        raise StageError(fault)

    async def redeem(self, promise_id: str) -> Any:
        return await asyncio.to_thread(self._promised.pop(promise_id))

    async def metrics(self, id: str) -> list[Metric]:
        stage = self.stages.get(id)
        if stage is None:
            return []
        active = len(stage.active)
        host = stage.host
        queued = min(active, host.queued + max(0, active - host.active))
        return stage.meters.collect(active, queued, host.runner.metrics())

    def _host(self, id: str, context: StageContext, runner: Runner, set_up_thread: Callable[[], None]) -> HostedStage:
        loop = asyncio.get_running_loop()
        itself = ray.get_runtime_context().current_actor
        stays = functools.partial(self.stays_here, id)

        def promise(arrays: tensors.Arrays) -> Any:
            """Only a call's result has a ref before it has a value."""
            promise_id = uuid.uuid4().hex
            self._promised[promise_id] = arrays
            return itself.redeem.remote(promise_id)

        def send(events: list[Event]) -> None:
            packed = tensors.pack_events(events, promise if runner.declaration.sends_ahead else None, stays)
            if context.device == "cuda" and any(map(_is_failure, packed)):
                _check_gpu()
            loop.call_soon_threadsafe(self.on_events, id, packed)

        meters = StageMeters()
        # A GPU's step hardly grows with its batch, but a CPU's does.
        on_gpu = context.device == "cuda"
        # A filter's jobs mostly wait for the LLM, which has shared its own slots out already.
        cpu_share = context.max_batch if runner.declaration.name == TEXT_FILTER else _CPU_SHARE
        host = Host(
            runner,
            context.max_batch,
            send,
            meters.on_step,
            side_threads=4 if on_gpu else 2,
            group_cap=max(1, context.max_batch // 2) if on_gpu else cpu_share,
            set_up_thread=set_up_thread,
            owner_cap=None if on_gpu else cpu_share,
            thread=self._launcher if on_gpu and runner.declaration.shares_thread else None,
        )
        return HostedStage(host, meters)


def _is_failure(event: Event) -> bool:
    return isinstance(event, Finished) and isinstance(event.error, StageError)


def _check_gpu() -> None:
    """Some CUDA errors stay with the process, and would fail every later request."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            raise BrokenRunnerError(f"its GPU can run nothing more: {str(error).splitlines()[0]}") from None


class TensorParallelActor(StageActor):
    """One rank of a group. Rank 0 hosts the scheduler and the output processor; the others mirror it."""

    async def gpu(self) -> str:
        """The device that Ray gave this rank."""
        return os.environ["CUDA_VISIBLE_DEVICES"]

    async def see_group(self, gpus: list[str]) -> None:
        see_group(gpus, self._plan.first.context.rank)

    async def load(self) -> None:
        if self._plan.first.context.rank == 0:
            return await super().load()
        [loaded] = (await asyncio.to_thread(load_runners, self._plan)).values()
        self._follower = threading.Thread(target=loaded.runner.follow, name="follow", daemon=True)
        self._follower.start()

    async def run(self) -> None:
        if self._plan.first.context.rank == 0:
            return await super().run()
        await asyncio.to_thread(self._follower.join)
        raise StageError(f"rank {self._plan.first.context.rank} stopped following")


def actor_base(tensor_parallel: bool) -> type[StageActor]:
    return TensorParallelActor if tensor_parallel else StageActor


def actor_class(plan: ActorPlan) -> Any:
    """Ray makes a process's title from its actor's class name, so each stage gets a class of its own."""
    base = actor_base(plan.first.tensor_parallel)
    rank = f"-rank{plan.first.context.rank}" if plan.first.context.ranks > 1 else ""
    titled = type(f"Stage[{plan.id.replace('.', '_')}{rank}]", (base,), {})  # Ray cuts a title at a dot
    return ray.remote(enable_task_events=False)(titled)  # or each step's calls would be reported to the head node
