"""When to launch the next step: as late as still keeps the GPU busy, so that what arrives meanwhile is in it."""

from collections import deque

_LEAD_S, _LEAD_S_EACH = 0.003, 0.00004  # enough for the host to launch a step, and more for each sequence


class LaunchTimer:
    """It expects a step to be as quick as the quickest of the last few that were not much larger."""

    def __init__(self) -> None:
        self._landed_at = 0.0
        self._recent = deque[tuple[int, float]](maxlen=8)  # tokens and seconds

    def note_landing(self, tokens: int, now: float) -> None:
        self._recent.append((tokens, now - self._landed_at))
        self._landed_at = now

    def next_launch(self, tokens: int, sequences: int) -> float:
        """For a step of this size, which began as the last one landed."""
        alike = [seconds for size, seconds in self._recent if size <= 1.5 * tokens]
        # One alone may have followed a pause, and so seem long.
        return self._landed_at + min(alike) - _LEAD_S - _LEAD_S_EACH * sequences if len(alike) > 2 else 0
