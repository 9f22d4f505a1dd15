"""Runs generators on several threads, and reads them as if they ran one after another."""

import itertools
import queue
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

_END: Any = object()


def chain_in_parallel[T](generators: Iterable[Iterator[T]], threads: int, ahead: int) -> Generator[T, None, None]:
    """Each runs at most `ahead` items ahead of the reader, which bounds the memory."""
    closed = threading.Event()

    def run(items: Iterator[T], out: queue.SimpleQueue[T], room: threading.Semaphore) -> None:
        try:
            for item in () if closed.is_set() else items:
                out.put(item)
                room.acquire()
                if closed.is_set():
                    break
        finally:
            out.put(_END)

    waiting = iter(generators)
    begun = deque[tuple[Future[None], queue.SimpleQueue[T], threading.Semaphore]]()
    with ThreadPoolExecutor(threads) as pool:
        try:
            while True:
                # Twice the threads, so that none idles while the reader waits for a long one.
                for items in itertools.islice(waiting, 2 * threads - len(begun)):
                    out = queue.SimpleQueue[T]()
                    room = threading.Semaphore(ahead)
                    begun.append((pool.submit(run, items, out, room), out, room))
                if not begun:
                    return
                done, out, room = begun[0]
                while (item := out.get()) is not _END:
                    room.release()
                    yield item
                done.result()
                begun.popleft()
        finally:
            closed.set()
            for _, _, room in begun:
                room.release()
