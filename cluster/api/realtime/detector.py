"""Silero's voice activity detector, on a stream."""

import functools
from importlib.metadata import distribution
from typing import Any

import numpy as np

from omnistage.cluster.api.realtime.codecs import frame_of
from omnistage.stages.chunks import SAMPLE_RATE

_RATE, _FRAME, _CONTEXT = 16_000, 512, 64
FRAME = _FRAME * SAMPLE_RATE // _RATE  # in our own samples: 32 ms


@functools.cache
def _model() -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    # Only the file is read: importing the package would import torch.
    path = distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k_sequence.onnx")
    return onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])


class Detector:
    """It computes, so call it off the event loop."""

    def __init__(self) -> None:
        import av

        self._resampler = av.AudioResampler("flt", "mono", _RATE)
        self._samples = np.zeros(_CONTEXT, np.float32)
        self._hidden = self._cell = np.zeros((1, 1, 128), np.float32)

    def judge(self, pcm: bytes) -> list[float]:
        """The probability of speech in each frame that this sound completes."""
        parts = [part.to_ndarray()[0] for part in self._resampler.resample(frame_of(pcm))]
        self._samples = np.concatenate([self._samples, *parts])
        if len(self._samples) < _CONTEXT + _FRAME:
            return []
        frames = np.lib.stride_tricks.sliding_window_view(self._samples, _CONTEXT + _FRAME)[::_FRAME].copy()
        self._samples = self._samples[len(frames) * _FRAME :].copy()
        inputs = {"input": frames, "h": self._hidden, "c": self._cell}
        chances, self._hidden, self._cell = _model().run(["speech_probs", "hn", "cn"], inputs)
        return chances.ravel().tolist()
