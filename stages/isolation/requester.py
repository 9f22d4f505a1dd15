"""Which requester a thread is working for, so that code deep inside a runner can start a worker on their account."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import NamedTuple


class Requester(NamedTuple):
    owner: str = ""  # such as an API key's name
    has_gone: Callable[[], bool] = lambda: False
    note_waiting: Callable[[], None] = lambda: None


class AbandonedError(Exception):
    """Nobody waits for the result any more."""


_current = ContextVar("requester", default=Requester())  # noqa: B039


def current_requester() -> Requester:
    return _current.get()


def check_wanted() -> None:
    """For a long loop that runs on a requester's account."""
    if _current.get().has_gone():
        raise AbandonedError


def keep_waiting() -> None:
    """Call it again and again in a wait that limits bound, so that the wait is not taken for a hang."""
    check_wanted()
    _current.get().note_waiting()


@contextlib.contextmanager
def working_for(requester: Requester) -> Iterator[None]:
    token = _current.set(requester)
    try:
        yield
    finally:
        _current.reset(token)


async def on_own_thread[T](work: Callable[[], T], owner: str) -> T:
    """For an event loop. Cancelling it kills the workers that `work` waits for, and it holds no shared thread."""
    gone = threading.Event()
    thread = ThreadPoolExecutor(1)
    try:
        return await asyncio.wrap_future(thread.submit(working_for(Requester(owner, gone.is_set))(work)))
    finally:
        gone.set()
        thread.shutdown(wait=False)
