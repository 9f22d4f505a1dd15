"""The thread that runs step loops. One thread can launch several stages' GPU work, each on its own CUDA stream."""

import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass


@dataclass(eq=False)
class StepLoop:
    naps: Iterator[float]  # it runs until it yields how many seconds it can sleep, and its mail wakes it sooner
    has_mail: Callable[[], bool]
    enter: Callable[[], None]  # makes its CUDA stream the thread's
    wakes_at: float = 0


class StepThread(threading.Thread):
    """Runs its loops in turn, the latest first, and ends with the last of them."""

    def __init__(self) -> None:
        super().__init__(name="step", daemon=True)
        self._loops = list[StepLoop]()
        self._wake_calls = queue.SimpleQueue[None]()

    def add(self, loop: StepLoop) -> None:
        self._loops.append(loop)
        if self.ident is None:
            self.start()
        self.wake()

    def wake(self) -> None:
        """Call it after a loop has been given mail."""
        self._wake_calls.put(None)

    def run(self) -> None:
        entered = None
        while self._loops:
            self._sleep_until(min(loop.wakes_at for loop in self._loops))
            for loop in self._loops[::-1]:
                if loop.wakes_at > time.monotonic() and not loop.has_mail():
                    continue
                if loop is not entered:
                    loop.enter()
                    entered = loop
                nap_s = next(loop.naps, None)
                if nap_s is None:
                    self._loops.remove(loop)
                else:
                    loop.wakes_at = time.monotonic() + nap_s

    def _sleep_until(self, until: float) -> None:
        nap_s = until - time.monotonic()
        if nap_s > 0:
            with contextlib.suppress(queue.Empty):
                self._wake_calls.get(timeout=None if nap_s == math.inf else nap_s)
        for _ in range(self._wake_calls.qsize()):
            self._wake_calls.get()
