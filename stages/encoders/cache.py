"""An encoder stage's LRU cache of its outputs."""

import threading
from collections.abc import Callable

from cachetools import LRUCache


class EncoderCache[Value]:
    """Drops the least recently used entry once it holds more than `limit` bytes."""

    def __init__(self, limit: float, size_of: Callable[[Value], int]) -> None:
        self.hits = 0
        self.queries = 0
        self._entries: LRUCache[bytes, Value] = LRUCache(limit, size_of)
        self._lock = threading.Lock()

    @property
    def size(self) -> float:
        return self._entries.currsize

    def get(self, key: bytes) -> Value | None:
        value = self.peek(key)
        with self._lock:
            self.queries += 1
            self.hits += value is not None
        return value

    def peek(self, key: bytes) -> Value | None:
        """Like `get`, but it is not counted in the metrics."""
        with self._lock:
            return self._entries.get(key)

    def put(self, key: bytes, value: Value) -> None:
        with self._lock:
            if self._entries.getsizeof(value) <= self._entries.maxsize:
                self._entries[key] = value
