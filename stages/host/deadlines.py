"""Deadline scheduling for speech. A piece of work is due shortly before its listener would run out of audio.

Late work goes first, and then a newcomer's, which is always due now. While any stage of a GPU has either, all other
work on that GPU waits, and later runs in larger batches.
"""

import math
import time
from collections.abc import Mapping
from operator import itemgetter

from omnistage.stages.host.gpu_claims import GpuClaims
from omnistage.stages.host.runner import Defer

FIRST_CHUNK_S = 0.16  # two frames of Qwen3's codec, the fewest from which Qwen3-Omni's vocoder makes 80 ms of audio
# A deadline comes this long before the listener would run out. That is time for a step of each stage, and as the
# audio plays it grows into a reserve against a pause of the ingress, the network or the client.
LEAD_S = 0.08
RESERVE_S = 0.6
_LEAD_GROWTH = 1 / 3  # for each second of audio that has been produced
PATIENCE_S = 0.25  # the longest that a newcomer, or work with no listener, is passed over
_CLAIM_S = 0.1  # longer than a step
_HAND_OFF_S = 0.002  # for the next stage to receive what was due here, and to claim the GPU in turn


class PlaybackBuffer:
    """A listener's player, as one stage can tell from the audio that its own output stands for."""

    def __init__(self, has_listener: bool, first_chunk_s: float = FIRST_CHUNK_S) -> None:
        self.has_listener = has_listener
        self.dry_at: float | None = None  # None until it plays
        self.waiting_since: float | None = None
        self._first_chunk_s = first_chunk_s
        self._produced_s = 0.0
        self._lead_s = LEAD_S

    def serve(self, produced_s: float = 0) -> None:
        """It was in a step, and the stage has now produced so many seconds for it in all."""
        self.waiting_since = None
        if self.has_listener and produced_s > self._produced_s and produced_s >= self._first_chunk_s:
            self.dry_at = max(self.dry_at or 0, time.monotonic()) + produced_s - self._produced_s
            self._produced_s = produced_s
            self._lead_s = min(RESERVE_S, LEAD_S + _LEAD_GROWTH * max(0, produced_s - FIRST_CHUNK_S))

    def deadline(self, now: float) -> float:
        if self.dry_at is not None:
            return self.dry_at - self._lead_s
        if self.waiting_since is not None and self.waiting_since + PATIENCE_S < now:
            return self.waiting_since
        return now if self.has_listener else math.inf


class DeadlineScheduler:
    """One stage's. Each call of `choose` is followed by a step, or by `defer` if it chose nothing."""

    def __init__(self, claims_folder: str = "") -> None:
        self.is_late = False  # some of the work that was last chosen is
        self._claims = GpuClaims(claims_folder)
        self._is_claiming = False
        self._next_deadline = math.inf

    def choose[T](self, work: Mapping[T, PlaybackBuffer], in_flight: bool = False) -> list[T]:
        """Of the work that could run, that which may, the earliest deadline first.

        With a step `in_flight`, the stage keeps its claim.
        """
        now = time.monotonic()
        deadlines = []
        for piece, playback in work.items():
            playback.waiting_since = playback.waiting_since or now
            deadlines.append((playback.deadline(now), piece))
        deadlines.sort(key=itemgetter(0))
        earliest = deadlines[0][0] if deadlines else math.inf
        self.is_late = earliest < now
        self._next_deadline = earliest
        if earliest <= now:
            self._is_claiming = True
            self._claims.claim(now + _CLAIM_S)
            return [piece for deadline, piece in deadlines if (deadline < now if self.is_late else deadline == now)]
        if not in_flight:
            self.release()
        return [piece for _, piece in deadlines] if self._claims.is_free() else []

    def release(self) -> None:
        """The work that was due has ended."""
        if self._is_claiming:
            self._is_claiming = False
            self._claims.claim(time.monotonic() + _HAND_OFF_S)

    def defer(self) -> Defer:
        """Until the GPU is free, or some of the work that was passed over is due."""
        return Defer(min(self._next_deadline, time.monotonic() + PATIENCE_S / 4), self._claims.is_free)
