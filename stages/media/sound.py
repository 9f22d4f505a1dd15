"""Bytes to mono samples, and samples from one rate to another."""

import io
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from omnistage.stages.errors import InputError
from omnistage.stages.options import Limits

# Playlists and other formats that open further files are left out.
_CONTAINERS = "wav,w64,mp3,aac,flac,ogg,mov,matroska,aiff,caf,au,amr,asf,ac3,eac3,wv,avi,mpegts"
_GUESSED_LENGTH = ("mp3", "aac")  # from the first frames' bit rate
_PADDING_S = 0.25  # that an encoder may add, and the decoder takes off


def open_container(data: bytes, formats: str = _CONTAINERS) -> Any:
    import av

    options = {"format_whitelist": formats, "protocol_whitelist": "none"}
    return av.open(io.BytesIO(data), "r", container_options=options, metadata_errors="ignore")


def decode_sound(data: bytes, rate: int, limits: Limits) -> np.ndarray:
    import av

    try:
        with open_container(data) as container:
            if not container.streams.audio:
                raise InputError("it has no sound track")
            _check_declared_length(container, limits)
        with open_container(data) as container:
            samples = _mono(_decoded(container), rate, limits)
    except (av.FFmpegError, OSError, EOFError) as error:
        raise InputError(
            f"it is not sound in a known format, or is damaged: {getattr(error, 'strerror', '')}"
        ) from None
    if not len(samples):
        raise InputError("it has no samples")
    return np.nan_to_num(samples, posinf=1, neginf=-1)


def resample(samples: np.ndarray, rate: int, new_rate: int) -> np.ndarray:
    import av

    if rate == new_rate or not len(samples):
        return samples
    frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), "flt", "mono")
    frame.sample_rate = rate
    return _mono([frame], new_rate, None)


def _check_length(seconds: float, limits: Limits | None, slack: float = 0) -> None:
    if limits and seconds > limits.max_audio_seconds + slack:
        raise InputError(f"it lasts {seconds:.2f} s or more, and max_audio_seconds is {limits.max_audio_seconds:g}")


def _check_declared_length(container: Any, limits: Limits) -> None:
    """By the header, then by the packets, since a browser's recording has no length in its header."""
    stream = container.streams.audio[0]
    if container.format.name not in _GUESSED_LENGTH:
        _check_length((container.duration or 0) / 1e6, limits, _PADDING_S)
    ticks, tick = 0, float(stream.time_base)
    for packet in container.demux(stream):
        ticks += packet.duration or 0
        _check_length(ticks * tick, limits, _PADDING_S)


def _decoded(container: Any) -> Iterator[Any]:
    import av

    for packet in container.demux(audio=0):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            if container.format.name != "mp3":  # there, tags lie between the frames, and players pass over them
                raise


def _mono(frames: Iterable[Any], rate: int, limits: Limits | None) -> np.ndarray:
    import av

    parts, seconds = [np.empty(0, np.float32)], 0.0
    # Files that were joined may change their rate or channels on the way.
    for _, alike in itertools.groupby(frames, lambda frame: (frame.sample_rate, frame.layout.name, frame.format.name)):
        # FFmpeg's own downmix of float samples is louder than its source unless it is normalised.
        resampler = av.AudioResampler("flt", "mono", rate, options={"rematrix_maxval": "1"})
        for frame in alike:
            seconds += frame.samples / frame.sample_rate
            _check_length(round(seconds, 3), limits)  # what a file declares may be false
            frame.pts = None
            parts += [part.to_ndarray()[0] for part in resampler.resample(frame)]
        parts += [part.to_ndarray()[0] for part in resampler.resample(None)]
    return np.concatenate(parts)
