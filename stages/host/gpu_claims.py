"""How the stages on one GPU tell each other that they have work which cannot wait."""

import fcntl
import itertools
import mmap
import time
from pathlib import Path

import numpy as np

_SEATS = 128  # stages on one GPU


class GpuClaims:
    """For each stage, the time until which it claims the GPU. A claim lapses, so a dead stage holds nobody up.

    The times are in a file that every stage maps, and `time.monotonic` is the same in all of a machine's processes.
    """

    def __init__(self, folder: str = "") -> None:
        """The stages of one GPU give the same folder. With none, this stage is alone."""
        self._seat = 0
        self._until = np.zeros(1)
        if folder:
            self._take_seat(Path(folder))

    def claim(self, until: float) -> None:
        self._until[self._seat] = until

    def is_free(self) -> bool:
        return bool(self._until.max() <= time.monotonic())

    def _take_seat(self, folder: Path) -> None:
        """A seat is held by a lock, which the system frees when its process dies."""
        folder.mkdir(exist_ok=True)
        with (folder / "claims").open("a+b") as file:
            file.truncate(8 * _SEATS)
            self._until = np.frombuffer(mmap.mmap(file.fileno(), 0))
        for number in itertools.count():
            self._lock = (folder / f"seat-{number}").open("w")
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._lock.close()
                continue
            self._seat = number % _SEATS
            return
