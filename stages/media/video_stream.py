"""A video file's frames, as a player shows them. Only what the wanted frames depend on is decoded."""

import contextlib
import itertools
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import loky
import numpy as np
from PIL import Image, ImageOps

from omnistage.stages.errors import InputError
from omnistage.stages.isolation.threads import chain_in_parallel
from omnistage.stages.isolation.worker import ProgressMeter
from omnistage.stages.media.audio import has_track, open_container
from omnistage.stages.media.colour import is_hdr, on_an_srgb_screen
from omnistage.stages.media.headers import Box, Colours, track_crop
from omnistage.stages.media.images import check_pixels
from omnistage.stages.media.long_video.changes import THUMBNAIL
from omnistage.stages.media.long_video.probes import plan_probes
from omnistage.stages.media.timeline import NOTICEABLE_S, origin
from omnistage.stages.request.chunks import Video
from omnistage.stages.request.clips import Span
from omnistage.stages.request.options import Limits

_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg"
PIXELS_A_STEP = 10**8  # each may take `max_decode_seconds`
ROUNDING_S = 0.002  # WebM keeps times in milliseconds
_THREADS = max(2, min(8, loky.cpu_count() // 2))  # the other cores feed the model
_PIXELS_AT_ONCE = 2**25  # one frame of each decoder, which keeps up to 16
_PIXELS_AHEAD = 2**23  # that a decoder may have ready before they are read
_LEAST_PIXELS = 320 * 240  # a smaller frame is decoded no faster
_SLACK_S = 1  # between what a header declares and what the packets hold
_UNSPECIFIED = 2  # as a frame's colour matrix
_TURNS = {  # by the signs of a display matrix's first four entries
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}


def check_duration(seconds: float, limits: Limits) -> None:
    if round(seconds, 3) > limits.max_video_seconds:
        raise InputError(
            f"it lasts {seconds:.2f} s or more, and max_video_seconds is {limits.max_video_seconds:g}; "
            "ask about a part of it, with start and end"
        )


def check_work(frames: int, width: int, height: int, limits: Limits) -> None:
    if frames > 1 and width * height > limits.max_frame_pixels:
        raise InputError(f"its frames have {width}x{height} pixels, and max_frame_pixels is {limits.max_frame_pixels}")
    if frames * width * height > limits.max_video_gigapixels * 1e9:
        raise InputError(
            f"sampling it takes decoding {frames} frames of {width}x{height} pixels, "
            f"and max_video_gigapixels is {limits.max_video_gigapixels:g}"
        )


def check_whole(container: Any, last: float) -> None:
    """`last` is where the last packet of any track ends."""
    declared = (container.duration or 0) / 1e6
    if declared > last + _SLACK_S:
        raise InputError(f"the file is cut off: it holds {last:.1f} s of {declared:.1f} s")


def zero_of(first: float, container: Any, with_audio: bool) -> float:
    """The timestamp from which a clip's times count: its first frame's, or a player's zero if its track is heard."""
    return origin(container) if with_audio and first - origin(container) >= NOTICEABLE_S else first


class FrameSource(ABC):
    """The frames that are shown in a span of a clip. They are numbered from 0, and `times` count from `start`."""

    size: tuple[int, int]

    def _keep_span(self, times: np.ndarray, end: float, span: Span) -> slice:
        """Given the clip's own times, returns the frames that stay. Until the first begins, it stands in."""
        if span.start >= end:
            raise InputError(f"start is {span.start:g}, and the clip ends at {end:.2f} s", param="start")
        gaps = np.diff(times, append=end)
        self.shortest = float(gaps[gaps > 0].min(initial=end))  # of the times for which a frame is shown
        rounding = min(ROUNDING_S, self.shortest / 2)
        first = max(0, int(np.searchsorted(times, span.start + rounding, "right")) - 1) if span.start else 0
        stop = max(first + 1, int(np.searchsorted(times, span.end - rounding)))
        self.start = span.start
        self.duration = min(end, span.end) - span.start
        self.times = np.maximum(times[first:stop] - span.start, 0)
        self.times[0] = 0
        return slice(first, stop)

    @abstractmethod
    def frames(self, indices: Sequence[int]) -> Generator[Image.Image, None, None]:
        """They have one size. `indices` are in order."""

    @abstractmethod
    def probes(self, count: int) -> np.ndarray | None:
        """The frames among which `count` are to be chosen by change. None if looking would pass the limits."""

    @abstractmethod
    def thumbnails(self, indices: Sequence[int]) -> np.ndarray:
        """As [len(indices), height, width, 3]."""


class _Run(NamedTuple):
    """Packets that are decoded one after another, from a key frame on."""

    key: int  # its index among the key frames; -1 is before the first
    wanted: np.ndarray  # packets, in the order of showing


class _Decoder(NamedTuple):
    context: Any
    reformatter: Any


class VideoStream(FrameSource):
    """Reads the packets up to the span's end for their times, since headers may lack both a length and an index."""

    def __init__(self, video: Video, limits: Limits) -> None:
        self._data = video.data
        self._limits = limits
        self._packets: list[Any] = []
        span = video.span or Span()
        starts: list[float] = []
        shown: list[int] = []
        first = math.inf
        zero = 0.0
        end = 0.0
        last = 0.0
        with video_errors(), open_video(self._data) as (container, stream):
            self.size = stream.width, stream.height
            check_pixels(stream, limits)
            self._aspect = float(stream.sample_aspect_ratio or 1)
            self._crop = track_crop(self._data, stream.index, self.size)
            ticks_s = [float(own.time_base or 0) for own in container.streams]
            index = stream.index
            for packet in filter(lambda packet: packet.size, container.demux()):
                ticks = packet.dts if packet.pts is None else packet.pts
                tick = ticks_s[packet.stream_index]
                start = end if ticks is None else ticks * tick
                length = (packet.duration or 0) * tick
                last = max(last, start + length)
                if packet.stream_index != index:
                    continue
                if not packet.is_discard:  # else trimming hid it, and later frames need it
                    shown.append(len(starts))
                    end = max(end, start + length)
                    if start < first:
                        first = start
                        zero = zero_of(first, container, video.with_audio)
                        zero = zero if span.offset is None else origin(container) - span.offset
                    check_duration(min(end - zero, span.end) - span.start, limits)
                packet.pts = len(starts)  # a frame inherits it, and so tells its packet
                starts.append(start)
                self._packets.append(packet)
                if shown and packet.dts is not None and packet.dts * tick - zero >= span.end:
                    break  # no later packet is shown before this one is decoded
            else:
                check_whole(container, last)
        if not shown:
            raise InputError("it has no frames")
        self._starts = np.array(starts)
        self._keys = np.flatnonzero([packet.is_keyframe for packet in self._packets])
        if (np.diff(self._starts[self._keys]) < 0).any():
            raise InputError("its times run backwards, as when files are joined end to end; join them in an editor")
        in_order = np.array(shown)[self._starts[shown].argsort(kind="stable")]
        times = self._starts[in_order] - zero
        end -= zero
        if end <= times[-1]:  # the file does not say how long its last frame stays
            end = times[-1] + (times[-1] - times[-2] if times[-1] > times[0] else 1)
        self._shown = in_order[self._keep_span(times, end, span)]  # each frame's packet

    def frames(self, indices: Sequence[int]) -> Generator[Image.Image, None, None]:
        def convert(frame: Any, _: _Decoder) -> Image.Image:
            crop = self._crop if (frame.width, frame.height) == self.size else None
            return _as_shown(frame, self._aspect if 0.25 <= self._aspect <= 4 else 1, crop)

        size = None
        for image in self._converted(indices, convert, math.prod(self.size)):
            size = size or image.size
            yield image if image.size == size else ImageOps.pad(image, size)

    def probes(self, count: int) -> np.ndarray | None:
        pixels = max(_LEAST_PIXELS, math.prod(self.size))
        keyframes = np.flatnonzero(np.isin(self._shown, self._keys))
        sizes = np.array([packet.size for packet in self._packets])[self._shown]
        most = self._limits.max_video_gigapixels * 1e9 / 2  # the frames that are chosen are decoded again
        return plan_probes(self.times, keyframes, sizes, lambda own: self._work(self._runs(own)) * pixels, count, most)

    def thumbnails(self, indices: Sequence[int]) -> np.ndarray:
        def convert(frame: Any, decoder: _Decoder) -> np.ndarray:
            small = decoder.reformatter.reformat(frame, *THUMBNAIL, "rgb24", interpolation="AREA", threads=1)
            return small.to_ndarray().copy()

        return np.stack(list(self._converted(indices, convert, math.prod(THUMBNAIL))))

    def _runs(self, indices: Sequence[int] | np.ndarray) -> list[_Run]:
        packets = self._shown[np.asarray(indices)]
        # A frame that is shown before its key frame depends on the previous group.
        by_time = np.searchsorted(self._starts[self._keys], self._starts[packets], "right")
        keys = np.minimum(np.searchsorted(self._keys, packets, "right"), by_time) - 1
        firsts = np.flatnonzero(np.diff(keys, prepend=-2))
        return list(map(_Run, keys[firsts].tolist(), np.split(packets, firsts[1:])))

    def _packets_of(self, run: _Run) -> range:
        return range(self._keys[run.key] if run.key >= 0 else 0, run.wanted.max() + 1)

    def _work(self, runs: list[_Run]) -> int:
        return sum(len(self._packets_of(run)) for run in runs)

    def _converted[T](self, indices: Sequence[int], convert: Callable[[Any, _Decoder], T], pixels: int) -> Iterator[T]:
        """Each run is decoded on a thread, where its frames are converted too, to `pixels` each."""
        runs = self._runs(indices)
        check_work(self._work(runs), *self.size, self._limits)
        threads = max(1, min(_THREADS, _PIXELS_AT_ONCE // max(1, math.prod(self.size))))
        progress = ProgressMeter(PIXELS_A_STEP)
        idle = deque[_Decoder]()

        def of_run(run: _Run) -> Iterator[T | None]:
            try:
                decoder = idle.pop()
            except IndexError:
                decoder = self._new_decoder(stack, max(1, threads // len(runs)))
            for frame in self._nearest(run, decoder.context, progress):
                yield None if frame is None else convert(frame, decoder)
            idle.append(decoder)

        with video_errors(), contextlib.ExitStack() as stack:
            items = chain_in_parallel(map(of_run, runs), threads, max(1, _PIXELS_AHEAD // max(1, pixels)))
            with contextlib.closing(items):
                yield from _without_holes(items)

    def _new_decoder(self, stack: contextlib.ExitStack, threads: int) -> _Decoder:
        from av.video.reformatter import VideoReformatter

        _, stream = stack.enter_context(open_video(self._data))
        context = stream.codec_context
        context.options = {"max_pixels": str(min(self._limits.max_pixels, 2**31 - 1))}  # a stream may grow midway
        context.thread_type = "AUTO"
        context.thread_count = threads
        return _Decoder(context, VideoReformatter())

    def _nearest(self, run: _Run, context: Any, progress: ProgressMeter) -> Iterator[Any]:
        """The frame on the screen when each wanted packet is due, or None. Not every packet gives one."""
        moments = deque(self._starts[run.wanted])
        frames = self._decoded(run, context, progress)
        first = next(frames, None)
        if first is None and run.key > 0:  # with intra refresh, the picture is whole only some way after a key frame
            frames = self._decoded(run._replace(key=run.key - 1), context, progress)
        previous = None
        for frame in itertools.chain([] if first is None else [first], frames):
            start = self._starts[frame.pts or 0]
            while moments and moments[0] <= start:
                yield frame if moments.popleft() == start or previous is None else previous
            previous = frame
        yield from [previous] * len(moments)

    def _decoded(self, run: _Run, context: Any, progress: ProgressMeter) -> Iterator[Any]:
        # Only H.264 says for certain that no frame refers to a packet. A neighbour may hold a frame's other field.
        skips = context.name == "h264"
        kept = {number + step for number in run.wanted.tolist() for step in (-1, 0, 1)}
        for number in self._packets_of(run):
            if skips:
                context.skip_frame = "DEFAULT" if number in kept else "NONREF"
            progress.add(max(_LEAST_PIXELS, math.prod(self.size)))
            yield from context.decode(self._packets[number])
        yield from context.decode(None)
        context.flush_buffers()


def _without_holes[T](items: Iterator[T | None]) -> Iterator[T]:
    """Where no frame could be decoded, the one before stays on the screen."""
    previous = None
    due = 0
    for item in items:
        previous = previous if item is None else item
        due += 1
        if previous is not None:
            yield from [previous] * due
            due = 0
    if due:
        raise InputError("none of its frames can be decoded")


def has_sound(data: bytes) -> bool:
    """False for what is no video too, which is for the vision stage to refuse."""
    with contextlib.suppress(InputError), video_errors(), open_video(data) as (container, _):
        return has_track(container)
    return False


@contextlib.contextmanager
def open_video(file: Any) -> Iterator[tuple[Any, Any]]:
    """The container of some bytes or of an open file, and its video stream."""
    import av

    with open_container(file, _CONTAINERS) as container:
        stream = container.streams.best("video")
        if stream is None or stream.disposition & av.stream.Disposition.attached_pic:
            raise InputError("it has no video track")
        if stream.codec_context is None:
            raise InputError("its video track is in an unknown codec")
        yield container, stream


@contextlib.contextmanager
def video_errors() -> Iterator[None]:
    import av

    try:
        yield
    except (av.FFmpegError, OSError, EOFError) as error:
        cause = getattr(error, "strerror", "")
        raise InputError(f"it is not video in a known format, or is damaged: {cause}") from None


def _as_shown(frame: Any, pixel_aspect: float, crop: Box | None) -> Image.Image:
    from av.video.reformatter import Interpolation

    # Where a file names no matrix, FFmpeg takes BT.601's. Players take BT.709's above standard definition.
    is_bt709 = frame.colorspace == _UNSPECIFIED and (frame.width >= 1280 or frame.height > 576)
    width = round(frame.width * pixel_aspect)
    options = {"src_colorspace": "ITU709"} if is_bt709 else {}
    colours = Colours(frame.color_primaries, frame.color_trc)
    if is_hdr(colours):  # its steep curve would enlarge the errors of the quick conversion
        options["interpolation"] = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
    image = Image.fromarray(frame.to_ndarray(width=width, format="rgb24", threads=1, **options))
    if crop:
        left, top, right, bottom = crop
        image = image.crop((math.floor(left * pixel_aspect), top, min(width, math.ceil(right * pixel_aspect)), bottom))
    image = on_an_srgb_screen(image, colours)
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return image
    a, b, _, c, d = np.sign(np.frombuffer(bytes(matrix), np.int32)[:5]).tolist()
    return image.transpose(_TURNS[a, b, c, d]) if (a, b, c, d) in _TURNS else image
