"""Bytes to mono samples, and samples from one rate to another."""

import io
from collections.abc import Iterable
from typing import Any

import numpy as np

from omnistage.stages.errors import InputError
from omnistage.stages.options import Limits

# Playlists and other formats that open further files are left out.
_CONTAINERS = "wav,w64,mp3,aac,flac,ogg,mov,matroska,aiff,caf,au,amr,asf,ac3,eac3,wv,avi,mpegts"


def decode_sound(data: bytes, rate: int, limits: Limits) -> np.ndarray:
    import av

    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
    try:
        with av.open(io.BytesIO(data), "r", container_options=options, metadata_errors="ignore") as container:
            if not container.streams.audio:
                raise InputError("it has no sound track")
            _check_length((container.duration or 0) / av.time_base, limits)
            samples = _mono(container.decode(audio=0), rate, limits)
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


def _check_length(seconds: float, limits: Limits | None) -> None:
    if limits and seconds > limits.max_audio_seconds:
        raise InputError(f"it lasts {seconds:.1f} s or more, and max_audio_seconds is {limits.max_audio_seconds:g}")


def _mono(frames: Iterable[Any], rate: int, limits: Limits | None) -> np.ndarray:
    import av

    # FFmpeg's own downmix of float samples is louder than its source unless it is normalised.
    resampler = av.AudioResampler("flt", "mono", rate, options={"rematrix_maxval": "1"})
    parts, seconds = [np.empty(0, np.float32)], 0.0
    for frame in frames:
        seconds += frame.samples / frame.sample_rate
        _check_length(round(seconds, 3), limits)  # a header may lie, or be absent
        frame.pts = None
        parts += [part.to_ndarray()[0] for part in resampler.resample(frame)]
    parts += [part.to_ndarray()[0] for part in resampler.resample(None)]
    return np.concatenate(parts)
