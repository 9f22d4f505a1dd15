"""Runs a function in a worker process, and ends it when it passes its limits or its requester has gone.

A task starts at once, so a small one never waits for a large one. What is shared out is the CPU and the memory: all
the slow tasks of one owner together weigh a third of one process, and when memory is short the greediest owner's goes.
"""

import contextlib
import logging
import math
import os
import pickle
import selectors
import signal
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import loky
import psutil

from omnistage.stages import errors
from omnistage.stages.errors import InputError, OverloadedError, StageError
from omnistage.stages.isolation.channel import receive, send
from omnistage.stages.isolation.fork_server import NUMBER, ForkServer
from omnistage.stages.isolation.requester import current_requester, keep_waiting
from omnistage.stages.isolation.worker import TIME_SIGNAL

log = logging.getLogger(__name__)
_POLL_S = 0.05
_SLOW_S = 0.25
_NICE_STEP = 1.25  # each level of niceness divides a thread's share of the CPU by this
_SLOW_NICENESS = 5  # a slow task gives way to the model
_KEPT_WORKERS = max(4, loky.cpu_count() // 2)
_KEPT_BYTES = 2**28  # a worker that has grown further gives its memory back by ending
_POOL_BUDGETS = 2  # all workers together may hold the memory of this many tasks


class Budget(NamedTuple):
    """What a task may take, and the name of the limit on its time."""

    work: str  # such as "decoding it"
    seconds: float  # of CPU time, for each result or `made_progress`
    seconds_key: str
    memory_mb: float
    crash_cause: str = "the file is damaged"

    def time_error(self) -> InputError:
        return InputError(f"{self.work} takes longer than {self.seconds_key}, which is {self.seconds:g}")

    def memory_error(self) -> InputError:
        return InputError(f"{self.work} needs more than max_worker_memory_mb, which is {self.memory_mb:g}")

    def error_for(self, exit_code: int) -> Exception:
        if exit_code == -TIME_SIGNAL:
            return self.time_error()
        if exit_code == -signal.SIGKILL:  # by the kernel, which says nothing against this input
            return OverloadedError(f"{self.work} was stopped, since the server is short of memory")
        how = signal.strsignal(-exit_code) if exit_code < 0 else f"status {exit_code}"
        memory = f"it needs more than max_worker_memory_mb, which is {self.memory_mb:g}"
        return InputError(f"{self.work} failed ({how}): {self.crash_cause}, or {memory}")


class _Worker:
    def __init__(self, server: ForkServer) -> None:
        self.channel, self._status = server.fork()
        self.process = psutil.Process(self._read_status())
        self.owner = ""
        self.began = 0.0
        self.niceness = 0  # added to its parent's
        self.evicted = False
        self._base_niceness = self.process.nice()
        self._selector = selectors.PollSelector()
        self._selector.register(self.channel, selectors.EVENT_READ)

    def has_message(self, wait_s: float) -> bool:
        return bool(self._selector.select(wait_s))

    def cpu_seconds(self) -> float:
        try:
            return sum(self.process.cpu_times()[:2])
        except psutil.Error:
            return 0

    def resident_bytes(self) -> int:
        try:
            return self.process.memory_info().rss
        except psutil.Error:
            return 0

    def lower_priority(self, niceness: int) -> None:
        """Linux keeps it for each thread, and lets no user raise it again."""
        if niceness <= self.niceness:
            return
        self.niceness = niceness
        with contextlib.suppress(psutil.Error, OSError):
            for id in [thread.id for thread in self.process.threads()] if psutil.LINUX else [self.process.pid]:
                os.setpriority(os.PRIO_PROCESS, id, self._base_niceness + self.niceness)

    def kill(self) -> None:
        with contextlib.suppress(psutil.Error):
            self.process.kill()

    def exit_code(self) -> int:
        return self._read_status()

    def close(self) -> None:
        self.kill()
        self.channel.close()
        self._status.close()

    def _read_status(self) -> int:
        data = self._status.recv(NUMBER.size, socket.MSG_WAITALL)
        if len(data) < NUMBER.size:
            raise StageError("the process that starts workers has died")
        return NUMBER.unpack(data)[0]


class WorkerPool:
    """Any thread may call it. Results are what msgpack holds, and NumPy arrays; a tuple comes back as a list."""

    def __init__(self, *modules: str) -> None:
        """The `modules` are imported once, and not by each worker."""
        self._server = ForkServer(modules)
        self._lock = threading.Lock()
        self._idle: list[_Worker] = []
        self._busy: set[_Worker] = set()

    def warm_up(self) -> None:
        """Starts importing, and does not wait for that."""
        self._server.start()

    def close(self) -> None:
        """Ends its workers, busy or not."""
        self._server.close()
        with self._lock:
            while self._idle:
                self._idle.pop().close()

    def call[T](self, budget: Budget, task: Callable[..., T], *arguments: Any) -> T:
        try:
            next(self.stream(budget, task, *arguments))
        except StopIteration as end:
            return end.value
        raise TypeError(f"{task.__name__} is a generator; use stream")

    def stream(self, budget: Budget, task: Callable[..., Any], *arguments: Any) -> Generator[Any, Any, Any]:
        """What a generator yields. The worker runs one item ahead, except that it waits at an `InputRequest`."""
        call = pickle.dumps((task, arguments))
        worker = self._take()
        reusable = False
        try:
            send(worker.channel, [call, budget.seconds, int(budget.memory_mb * 2**20)])
            del call
            while True:
                kind, value = self._next_message(worker, budget)
                if kind not in ("item", "question"):
                    break
                answer = yield value
                if kind == "question":
                    send(worker.channel, answer)
            reusable = kind in ("done", "refused")
            return _outcome(kind, value, budget)
        except (EOFError, ConnectionError):
            raise budget.error_for(worker.exit_code()) from None
        finally:
            self._release(worker, reusable)

    def _next_message(self, worker: _Worker, budget: Budget) -> Any:
        cpu_seconds = 0.0
        computed_at = time.monotonic()
        while True:
            keep_waiting()
            ready = worker.has_message(_POLL_S)
            if time.monotonic() - worker.began > _SLOW_S:
                self._share_out(worker, budget)
            if ready:
                return receive(worker.channel)
            if worker.cpu_seconds() > cpu_seconds:
                cpu_seconds = worker.cpu_seconds()
                computed_at = time.monotonic()
            elif time.monotonic() - computed_at > budget.seconds:  # it is blocked, so its own timer stands still
                raise budget.time_error()

    def _share_out(self, worker: _Worker, budget: Budget) -> None:
        with self._lock:
            slow = [each for each in self._busy if time.monotonic() - each.began > _SLOW_S and not each.evicted]
        rivals = sum(each.owner == worker.owner for each in slow)
        worker.lower_priority(_SLOW_NICENESS + round(math.log(max(1, rivals), _NICE_STEP)))
        if len(slow) <= _POOL_BUDGETS or worker is not max(slow, key=lambda each: each.began):
            return  # one thread is enough to watch the memory
        sizes = {each: each.resident_bytes() for each in slow}
        if sum(sizes.values()) > _POOL_BUDGETS * budget.memory_mb * 2**20:
            by_owner = Counter[str]()
            for each, size in sizes.items():
                by_owner[each.owner] += size
            victim = max(slow, key=lambda each: (by_owner[each.owner], sizes[each]))
            victim.evicted = True
            victim.kill()

    def _take(self) -> _Worker:
        with self._lock:
            worker = self._idle.pop() if self._idle else None
        if worker and worker.has_message(0):  # it was killed while it was idle
            worker.close()
            worker = None
        worker = worker or _Worker(self._server)
        worker.owner = current_requester().owner
        worker.began = time.monotonic()
        with self._lock:
            self._busy.add(worker)
        return worker

    def _release(self, worker: _Worker, reusable: bool) -> None:
        reusable = reusable and not worker.niceness and not worker.evicted and worker.resident_bytes() < _KEPT_BYTES
        with self._lock:
            self._busy.discard(worker)
            if reusable and len(self._idle) < _KEPT_WORKERS:
                self._idle.append(worker)
                return
        worker.close()


def _outcome(kind: str, value: Any, budget: Budget) -> Any:
    if kind == "done":
        return value
    if kind == "out_of_memory":
        raise budget.memory_error()
    if kind == "refused":
        name, message, param = value
        raise getattr(errors, name, InputError)(message, param=param)
    log.error("a worker failed while %s:\n%s", budget.work, value)
    raise StageError(f"{budget.work} failed: {value.splitlines()[-1]}")
