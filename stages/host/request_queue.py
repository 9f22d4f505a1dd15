"""The order in which requests are served."""

from collections.abc import Callable, Iterator


class RequestQueue[T]:
    """Iterates by priority, the lowest first, and then by arrival."""

    def __init__(self, priority: Callable[[T], int]) -> None:
        self._priority = priority
        self._priorities: dict[T, int] = {}  # kept in order

    def add(self, request: T) -> None:
        priority = self._priority(request)
        overtakes = priority < next(reversed(self._priorities.values()), priority)
        self._priorities[request] = priority
        if overtakes:
            self._priorities = dict(sorted(self._priorities.items(), key=lambda item: item[1]))

    def discard(self, request: T) -> None:
        self._priorities.pop(request, None)

    def __iter__(self) -> Iterator[T]:
        return iter(self._priorities)

    def __reversed__(self) -> Iterator[T]:
        return reversed(self._priorities)

    def __contains__(self, request: object) -> bool:
        return request in self._priorities

    def __len__(self) -> int:
        return len(self._priorities)
