"""Cuts a recording at its pauses into the windows to transcribe. Whisper hallucinates on audio with no speech."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from omnistage.stages.media.voice_activity import FRAME, RATE
from omnistage.stages.request.chunks import Segment, Word
from omnistage.stages.speech.hearing.engine import MAX_PASSAGES, Passage
from omnistage.stages.speech.hearing.speech_probs import speech_probs

_BLOCK = 1024 * FRAME  # samples that the detector takes at once
_SILENT_PEAK = 1e-4
# In frames of 32 ms:
_MARGIN = 16  # kept on each side of speech, whose soft edges the detector misses
_LONG_PAUSE = 62  # is left out
_SHORTEST_SPEECH = 3
# In seconds:
_CLEAR_PAUSE_S = 0.5  # ends a passage; a shorter one only ends a long passage
_LONG_PASSAGE_S = 5
_SHORTEST_PASSAGE_S = 1


class SampleSpan(NamedTuple):
    """In samples."""

    start: int
    end: int


@dataclass(frozen=True)
class Window:
    """Spans of a recording that are transcribed as one clip, without the long pauses between them."""

    spans: tuple[SampleSpan, ...]

    @property
    def seconds(self) -> float:
        return sum(end - start for start, end in self.spans) / RATE

    def cut_from(self, track: np.ndarray, step: int = 1) -> np.ndarray:
        """`track` has a value for every `step` samples of the recording."""
        return np.concatenate([track[start // step : -(-end // step)] for start, end in self.spans])

    def after(self, seconds: float) -> "Window":
        left = (SampleSpan(start + max(0, round((seconds - at) * RATE)), end) for (start, end), at in self._starts())
        return Window(tuple(span for span in left if span.start < span.end))

    def before(self, seconds: float) -> "Window":
        kept = (
            SampleSpan(start, min(end, start + round((seconds - at) * RATE))) for (start, end), at in self._starts()
        )
        return Window(tuple(span for span in kept if span.start < span.end))

    def placed(self, segment: Segment) -> list[Segment]:
        """In the recording's time. It is split between its words where a pause was left out."""
        if not segment.words:
            return [self._moved(segment, self._span_of(segment))]
        indexes = itertools.accumulate(map(self._span_of, segment.words), max)
        pieces = []
        for index, group in itertools.groupby(zip(indexes, segment.words), lambda pair: pair[0]):
            words = [word for _, word in group]
            piece = replace(
                segment,
                start=segment.start if words[0] is segment.words[0] else words[0].start,
                end=segment.end if words[-1] is segment.words[-1] else words[-1].end,
                text="".join(word.text for word in words),
                token_ids=tuple(token for word in words for token in word.token_ids),
                words=tuple(self._moved(word, index) for word in words),
            )
            if piece.end <= piece.start or self._span_of(piece) != index:  # the words' times are more exact
                piece = replace(piece, start=words[0].start, end=words[-1].end)
            pieces.append(self._moved(piece, index))
        return pieces

    def _starts(self) -> list[tuple[SampleSpan, float]]:
        """Each span, and the second of the window at which it begins."""
        lengths = ((end - start) / RATE for start, end in self.spans)
        return list(zip(self.spans, itertools.accumulate(lengths, initial=0.0)))

    def _span_of(self, said: Segment | Word) -> int:
        """The one whose speech it overlaps most, or is nearest to. A word's times may take in a pause beside it."""
        margin = _MARGIN * FRAME / RATE
        overlaps = [
            min(said.end, at + (end - start) / RATE - margin) - max(said.start, at + margin)
            for (start, end), at in self._starts()
        ]
        return overlaps.index(max(overlaps))

    def _moved[Said: (Segment, Word)](self, said: Said, index: int) -> Said:
        (first, last), at = self._starts()[index]
        start, end = (min(max(time - at, 0) + first / RATE, last / RATE) for time in (said.start, said.end))
        return replace(said, start=round(start, 2), end=round(end, 2))


class VoiceMap:
    """Where in a recording somebody speaks. With a `threshold` of 0, that is wherever it is not silent."""

    def __init__(self, samples: np.ndarray, threshold: float, device: str = "cpu") -> None:
        self.samples = samples
        levels = []

        def blocks() -> Iterator[np.ndarray]:
            for start in range(0, len(samples), _BLOCK):
                block = samples[start : start + _BLOCK]
                block = np.pad(block, (0, -len(block) % FRAME))
                levels.append(np.abs(block).reshape(-1, FRAME).max(1))
                # The detector misses a voice that was recorded very softly.
                yield block / max(levels[-1].max(), _SILENT_PEAK)

        self._probs = speech_probs(blocks(), device)
        self._levels = np.concatenate(levels)
        self._voiced = np.zeros(len(self._probs), bool)
        # Speech that has begun goes on at a lower probability.
        for start, end in _runs((self._probs >= 0.7 * threshold) & (self._levels >= _SILENT_PEAK)):
            self._voiced[start:end] = end - start >= _SHORTEST_SPEECH and self._probs[start:end].max() >= threshold

    def seconds_in(self, start: int, end: int) -> float:
        return float(self._voiced[start // FRAME : -(-end // FRAME)].sum()) * FRAME / RATE

    def seconds_of(self, window: Window) -> float:
        return sum(self.seconds_in(*span) for span in window.spans)

    def runs_in(self, window: Window) -> list[Passage]:
        """Its stretches of unbroken speech."""
        runs = _runs(window.cut_from(self._voiced, FRAME))
        return [Passage(start * FRAME / RATE, end * FRAME / RATE) for start, end in runs]

    def passages(self, window: Window) -> list[Passage]:
        """Its speech, divided at the longest pauses."""
        runs = self.runs_in(window)
        if not runs:
            return []
        firsts = [0, len(runs)]
        for at in sorted(range(1, len(runs)), key=lambda at: runs[at - 1].end - runs[at].start):
            index = bisect.bisect(firsts, at)
            left = runs[at - 1].end - runs[firsts[index - 1]].start
            right = runs[firsts[index] - 1].end - runs[at].start
            is_due = runs[at].start - runs[at - 1].end >= _CLEAR_PAUSE_S or left + right > _LONG_PASSAGE_S
            if is_due and min(left, right) >= _SHORTEST_PASSAGE_S and len(firsts) <= MAX_PASSAGES:
                firsts.insert(index, at)
        return [Passage(runs[first].start, runs[after - 1].end) for first, after in itertools.pairwise(firsts)]

    def halves(self, window: Window) -> list[Window]:
        """Cut at a pause of its middle third."""
        probs = window.cut_from(self._probs, FRAME)
        cost = _pause_cost(probs, window.cut_from(self._levels, FRAME))
        third = len(cost) // 3
        cut = (third + int(cost[third:-third].argmin())) * FRAME / RATE
        return self.cut(window, [cut])

    def cut(self, window: Window, times: Sequence[float]) -> list[Window]:
        """At these seconds of it. What has no speech is left out."""
        pieces = (window.before(end).after(start) for start, end in itertools.pairwise([0, *times, window.seconds]))
        voiced = (tuple(span for span in piece.spans if self.seconds_in(*span)) for piece in pieces)
        return [Window(spans) for spans in voiced if spans]

    def end_in(self, window: Window) -> float:
        """The second of the window at which its last speech ends."""
        voiced = window.cut_from(self._voiced, FRAME)
        return (len(voiced) - int(voiced[::-1].argmax())) * FRAME / RATE

    def windows(self, longest: int, spliced: bool = False) -> list[Window]:
        """Of at most `longest` samples. Each costs the same, so `spliced` fills them across long pauses."""
        frames = []
        most = longest // FRAME
        for start, end in self._stretches():
            while end - start > most:
                cut = self._best_pause(start + most * 2 // 3, start + most)
                frames.append((start, cut))
                start = cut
            frames.append((start, end))
        windows = list[tuple[SampleSpan, ...]]()
        for span in (SampleSpan(start * FRAME, min(end * FRAME, len(self.samples))) for start, end in frames):
            if self.seconds_in(*span):
                fits = spliced and windows and sum(end - start for start, end in (*windows[-1], span)) <= longest
                windows.append((*windows.pop(), span) if fits else (span,))
        return [Window(spans) for spans in windows]

    def _stretches(self) -> list[tuple[int, int]]:
        """Speech with its margins and its short pauses."""
        stretches = list[tuple[int, int]]()
        for start, end in _runs(self._voiced):
            joins = stretches and start - stretches[-1][1] < _LONG_PAUSE
            stretches.append((stretches.pop()[0] if joins else start, end))
        return [(max(0, start - _MARGIN), min(len(self._voiced), end + _MARGIN)) for start, end in stretches]

    def _best_pause(self, first: int, last: int) -> int:
        """The middle of a long and late one; or, where the speaker takes no breath, a soft moment."""
        around = slice(first - _MARGIN, last + _MARGIN)
        cost = _pause_cost(self._probs[around], self._levels[around])[_MARGIN : _MARGIN + last - first]
        return first + int(np.argmin(cost - np.linspace(0, 0.5, len(cost))))  # a full window costs no more


def _pause_cost(probs: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Of a cut at each frame."""
    cost = np.convolve(probs, np.hanning(_MARGIN + 1) / (_MARGIN / 2), "same")
    return cost + np.convolve(levels / max(levels.max(), _SILENT_PEAK), np.hanning(7) / 3, "same")


def _runs(mask: np.ndarray) -> list[tuple[int, int]]:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2]))
