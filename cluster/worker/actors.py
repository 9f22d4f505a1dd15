"""The Ray actors that host runners. Pipelines send them orders, and long-poll for news."""

import asyncio
import functools
import gc
import logging
import os
import sys
import threading
import uuid
from typing import Any

import ray.cloudpickle
from prometheus_client import Metric

from omnistage.cluster.plan.placement import StagePlan
from omnistage.cluster.telemetry.metrics import StageMeters
from omnistage.cluster.worker import memory, tensors
from omnistage.cluster.worker.jobs import HEARTBEAT_S, HostedStage, JobTable
from omnistage.cluster.worker.watchdog import Watchdog
from omnistage.stages.errors import BrokenRunnerError, ConfigError, StageError
from omnistage.stages.host import Host
from omnistage.stages.messages import Event, Finished
from omnistage.stages.runner import Runner

log = logging.getLogger(__name__)


class StageActor(JobTable):
    """A runner on its host. The event loop only passes messages, so it answers during a step."""

    def __init__(self, plan: StagePlan, namespace: str) -> None:
        super().__init__(functools.partial(asyncio.to_thread, ray.get_actor, namespace=namespace))
        self._plan = plan
        self._promised: dict[str, tensors.Arrays] = {}

    async def load(self) -> None:
        context, runner = self._plan.context, await asyncio.to_thread(self._build)
        loop, itself = asyncio.get_running_loop(), ray.get_runtime_context().current_actor

        def promise(arrays: tensors.Arrays) -> Any:
            """Only a call's result has a ref before it has a value."""
            self._promised[ticket := uuid.uuid4().hex] = arrays
            return itself.redeem.remote(ticket)

        def send(events: list[Event]) -> None:
            ahead = promise if runner.declaration.sends_ahead else None
            packed = tensors.pack_events(events, ahead)
            if context.device == "cuda" and any(map(_is_failure, packed)):
                _check_gpu()
            loop.call_soon_threadsafe(self.on_events, self._plan.id, packed)

        meters = StageMeters()
        # A GPU's step hardly grows with its batch, but a CPU's does.
        side_threads, group_cap = (4, max(1, context.max_batch // 2)) if context.device == "cuda" else (2, 8)
        host = Host(runner, context.max_batch, send, meters.on_step, side_threads, group_cap)
        self.stages[self._plan.id] = HostedStage(host, meters)
        self.settled.set()

    async def run(self) -> None:
        """Returns only by raising, when the actor can serve no more."""
        stage = self.stages[self._plan.id]
        watchdog = Watchdog(stage.host, self._plan.context.device, self._plan.step_timeout_s)
        stopped = asyncio.wrap_future(stage.host.stopped)
        trimmer = memory.IdleTrimmer(self._plan.context.device)
        while not (fault := f"its step loop stopped: {stopped.exception()}" if stopped.done() else watchdog.hang()):
            await asyncio.wait([stopped], timeout=HEARTBEAT_S / 2)
            await self.drop_silent_clients()
            trimmer.check(bool(stage.active), sum(client.serial for client in self._clients.values()))
        log.error("stage %r: %s", self._plan.id, fault)
        self.on_events(self._plan.id, [Finished(job, "failed", StageError(fault), 0, 0) for job in stage.active])
        await asyncio.sleep(0.1)  # so that the pipelines hear why, before the actor is killed
        raise StageError(fault)

    async def redeem(self, ticket: str) -> Any:
        return await asyncio.to_thread(self._promised.pop(ticket))

    async def metrics(self) -> list[Metric]:
        if (stage := self.stages.get(self._plan.id)) is None:
            return []
        active, host = len(stage.active), stage.host
        queued = min(active, host.queued + max(0, active - host.active))
        return stage.meters.collect(active, queued, host.runner.metrics())

    def _build(self) -> Runner:
        context = self._plan.context
        # Set before torch is imported. Spinning threads would starve the stages that share the cores.
        os.environ |= {"OMP_NUM_THREADS": str(context.threads), "OMP_WAIT_POLICY": "PASSIVE"}
        os.environ |= {"TOKENIZERS_PARALLELISM": "false", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        if context.device == "cpu":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Ray shows every GPU to an actor that asked for none
        else:
            memory.keep_freed_memory()
        sys.setswitchinterval(0.0005)  # the step thread must not keep the event loop waiting
        try:
            factory = ray.cloudpickle.loads(self._plan.factory)
            if torch := sys.modules.get("torch"):
                torch.set_num_threads(context.threads)
                torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for every shape
            runner = factory(context)
            if context.device == "cuda" and torch:
                from omnistage.stages.gpu_memory import hold_to_share

                hold_to_share(runner, context)
        except ConfigError:
            raise
        except Exception as error:
            log.exception("stage %r did not load", context.stage)
            raise StageError(f"{type(error).__name__}: {error}") from None
        memory.return_freed_memory()
        gc.freeze()  # a full collection over the imported libraries would stall the streams
        return runner


def _is_failure(event: Event) -> bool:
    return isinstance(event, Finished) and isinstance(event.error, StageError)


def _check_gpu() -> None:
    """Some CUDA errors stay with the process, and would fail every later request."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            raise BrokenRunnerError(f"its GPU can run nothing more: {str(error).splitlines()[0]}") from None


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
    rank = f"-rank{plan.context.rank}" if plan.context.ranks > 1 else ""
    titled = type(f"Stage[{plan.id.replace('.', '_')}{rank}]", (base,), {})  # Ray cuts a title at a dot
    return ray.remote(enable_task_events=False)(titled)  # or each step's calls would be reported to the head node
