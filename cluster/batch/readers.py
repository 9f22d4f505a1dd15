"""Workers that look into files and draw their pages, so that a file which crashes a decoder costs only itself."""

import base64
import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import loky

from omnistage.stages.errors import InputError, StageError
from omnistage.stages.isolation.pool import Budget, WorkerPool
from omnistage.stages.media import files
from omnistage.stages.media.isolated import PRELOADED
from omnistage.stages.media.long_video import pieces
from omnistage.stages.request.clips import Span
from omnistage.stages.request.options import Limits

COUNT = max(2, min(32, loky.cpu_count() // 2))  # the other cores feed the model
_PATIENCE_S = 120


class Readers:
    """Its calls block, and any thread may make them."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._budget = Budget("reading it", _PATIENCE_S, "the limit in seconds", limits.max_worker_memory_mb)
        self._pool = WorkerPool(files.__name__, pieces.__name__, *PRELOADED)

    def inspect(self, path: Path) -> tuple[str, int]:
        """Its kind and its pages."""
        kind, pages = self._call(files.inspect, path, self._limits)
        return kind, pages

    def digest(self, path: Path) -> str:
        return self._call(files.digest, path)

    def read(self, path: Path, page: int) -> bytes:
        """As base64. Page 0 is the whole file."""
        return self._call(files.read_base64, path, page, self._limits)

    def has_sound(self, path: Path) -> bool:
        return self._call(pieces.has_sound, path)

    def length_of(self, path: Path, with_audio: bool) -> float:
        return self._call(pieces.length_of, path, with_audio)

    def read_piece(self, path: Path, span: Span, with_audio: bool) -> tuple[bytes, float]:
        """As base64, and its offset in the clip."""
        data, offset = self._call(pieces.cut, path, span, with_audio, None, self._limits)
        return base64.b64encode(data), offset

    def close(self) -> None:
        self._pool.close()

    def _call[T](self, task: Callable[..., T], *arguments: Any) -> T:
        """A worker may be killed for the memory that others hold, so a fresh one gets a second try."""
        with contextlib.suppress(StageError):
            return self._pool.call(self._budget, task, *arguments)
        try:
            return self._pool.call(self._budget, task, *arguments)
        except StageError as error:
            raise InputError(str(error)) from None
