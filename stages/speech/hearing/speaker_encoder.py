"""Resemblyzer's speaker encoder: an LSTM trained with the GE2E loss, which maps a moment of speech to a unit vector."""

import hashlib
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from omnistage.stages.media.voice_activity import RATE

_FFT = 400
_HOP = 160
_SAMPLES = 160 * _HOP
_MELS = 40
_HIDDEN = 256
_RMS = 10 ** (-30 / 20)
# Resemblyzer's pretrained.pt and SV2TTS's encoder.pt are the same file.
_PUBLISHED_SHA256 = "39373b86598fa3da9fcddee6142382efe09777e8d37dc9c0561f41f0070f134e"


def _read_weights(path: Path) -> dict[str, torch.Tensor]:
    """The published file predates PyTorch's zip format, so PyTorch 2.16 reads it only as an unrestricted pickle.

    Such a pickle can run code, so no other file is read in that way.
    """
    saved = path.read_bytes()
    is_published = hashlib.sha256(saved).hexdigest() == _PUBLISHED_SHA256
    return torch.load(io.BytesIO(saved), map_location="cpu", weights_only=not is_published)["model_state"]


class SpeakerEncoder(nn.Module):
    def __init__(self, path: Path) -> None:
        from transformers.audio_utils import mel_filter_bank

        super().__init__()
        self.lstm = nn.LSTM(_MELS, _HIDDEN, 3, batch_first=True)
        self.linear = nn.Linear(_HIDDEN, _HIDDEN)
        state = _read_weights(path)
        self.load_state_dict({name: state[name] for name in self.state_dict()})
        filters = mel_filter_bank(_FFT // 2 + 1, _MELS, 0, RATE / 2, RATE, norm="slaney", mel_scale="slaney")
        self.filters = nn.Buffer(torch.tensor(filters, dtype=torch.float32))
        self.window = nn.Buffer(torch.hann_window(_FFT))

    @torch.inference_mode()
    def forward(self, clips: Sequence[np.ndarray]) -> np.ndarray:
        """[clips, 256]. The spectrogram is not logarithmic, so each clip is first brought to one loudness.

        A short clip is repeated to the length on which the encoder was trained.
        """
        levelled = [np.resize(clip * (_RMS / max(float(clip.std()), 1e-6)), _SAMPLES) for clip in clips]
        samples = torch.from_numpy(np.stack(levelled)).to(self.window.device)
        spectra = torch.stft(samples, _FFT, _HOP, window=self.window, pad_mode="constant", return_complex=True)
        states, _ = self.lstm(spectra.abs().square().mT @ self.filters)  # [clips, frames, hidden]
        return F.normalize(self.linear(states[:, -1]).relu()).cpu().numpy()
