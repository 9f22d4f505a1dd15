"""Kokoro-82M in PyTorch: StyleTTS 2's prosody model and an iSTFTNet vocoder.

The weights come from its ONNX export. That graph hides the durations, and runs on a GPU only in another build of
ONNX Runtime. Its instance norms span a whole sentence, so a pass takes one sentence.
"""

import math
import re
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from omnistage.stages.request.chunks import SAMPLE_RATE
from omnistage.stages.speech.talking.onnx_layers import read_layers
from omnistage.stages.speech.talking.padding import Extent

FRAME = 600  # samples
STYLE_SIZE = 256
_BERT = "encoder/bert"
_BERT_LAYER = f"{_BERT}/encoder/albert_layer_groups.0/albert_layers.0"
_BERT_DEPTH = 12  # passes through that one layer
_BERT_HEADS = 12
_DECODER = "decoder/decoder"
_GENERATOR = f"{_DECODER}/generator"
_SNAKE_CONVOLUTION = re.compile(rf"{_GENERATOR}/.*/convs[12]\.\d")  # these do most of the arithmetic
_PITCH_HOP = FRAME // 2
_HARMONICS = 9
_LOWEST_PITCH = 10  # Hz; below it a frame is unvoiced
_FFT = 20
_HOP = 5
_GAIN = 1.5  # as loud as the export, whose inverse transform does not divide by its windows' overlap


class Encoded(NamedTuple):
    durations: Tensor  # [tokens], in frames; 0 for padding
    for_prosody: Tensor  # [tokens, 640]
    for_decoder: Tensor  # [tokens, 512]


class Prosody(NamedTuple):
    text: Tensor  # [1, 512, frames]
    pitch: Tensor  # [1, 1, 2 * frames], in Hz
    energy: Tensor  # [1, 1, 2 * frames]


class KokoroModel:
    def __init__(self, path: Path, device: str, dtype: torch.dtype = torch.float32) -> None:
        """`dtype` is that of the vocoder's residual convolutions. The rest stays float32, so no duration changes."""
        self.device = device
        self._layers, self._tensors = read_layers(path, device, _SNAKE_CONVOLUTION.fullmatch, dtype)
        self._window = torch.hann_window(_FFT, device=device)

    @torch.inference_mode()
    def __call__(self, ids: Tensor, style: Tensor, speed: float = 1) -> tuple[Tensor, Tensor]:
        """The waveform, and each token's frames of it. `style` is [256]: the timbre, and then the manner."""
        encoded = self.encode(ids, style, speed, Extent(len(ids)))
        frames = Extent(int(encoded.durations.sum()))
        return self.waveform(self.spectrum(encoded, style, self.noise(frames.size), frames)), encoded.durations

    def encode(self, ids: Tensor, style: Tensor, speed: float | Tensor, tokens: Extent) -> Encoded:
        layers = self._layers
        _, manner = style.chunk(2)
        manners = manner.expand(len(ids), -1)
        x = torch.cat([layers["encoder/bert_encoder"](self._bert(ids, tokens)), manners], 1)
        for index in (0, 2, 4):
            x = tokens.both_ways(layers[f"encoder/predictor/text_encoder/lstms.{index}"], x)
            scale, shift = layers[f"encoder/predictor/text_encoder/lstms.{index + 1}/fc"](manner).chunk(2)
            x = torch.cat([F.layer_norm(x, scale.shape, 1 + scale, shift), manners], 1)
        timing = tokens.both_ways(layers["encoder/predictor/lstm"], x)
        logits = layers["encoder/predictor/duration_proj/linear_layer"](timing)
        durations = (logits.sigmoid().sum(1) / speed).round().clamp(min=1).long()
        return Encoded(tokens.zeroed(durations), x, self._text(ids, tokens))

    def noise(self, frames: int) -> Tensor:
        seeded = torch.Generator(self.device).manual_seed(0)  # the same text always sounds the same
        return torch.randn(1, _HARMONICS, frames * FRAME, generator=seeded, device=self.device)

    def spectrum(self, encoded: Encoded, style: Tensor, noise: Tensor, frames: Extent) -> Tensor:
        """The waveform's short-time Fourier transform."""
        timbre, manner = style.chunk(2)
        prosody = self.prosody(encoded, manner, frames)
        return self.decode(prosody, self.excitation(prosody.pitch, noise, frames), timbre, frames)

    def waveform(self, spectrum: Tensor) -> Tensor:
        return _GAIN * torch.istft(spectrum, _FFT, _HOP, window=self._window)

    def prosody(self, encoded: Encoded, manner: Tensor, frames: Extent) -> Prosody:
        layers = self._layers
        ends = encoded.durations.cumsum(0)
        token_of = torch.searchsorted(ends, torch.arange(frames.size, device=self.device), right=True)
        token_of.clamp_max_(len(ends) - 1)
        shared = frames.both_ways(layers["encoder/shared"], encoded.for_prosody[token_of]).T[None]
        curves = []
        for name in ("encoder/F0", "encoder/N"):
            x = shared
            for index in range(3):
                x = self._block(f"{name}.{index}", x, manner, frames)
            curves.append(frames.zeroed(layers[f"{name}_proj"](x)))
        return Prosody(encoded.for_decoder[token_of].T[None], *curves)

    def excitation(self, pitch: Tensor, noise: Tensor, frames: Extent) -> Tensor:
        """The magnitudes and phases of the pitch's harmonics with some noise: [1, 22, 120 * frames + 1]."""
        harmonics = torch.arange(1, _HARMONICS + 1, device=self.device)[:, None]
        cycles = (pitch * harmonics / SAMPLE_RATE % 1).cumsum(2) * _PITCH_HOP
        sines = (2 * math.pi * F.interpolate(cycles, scale_factor=_PITCH_HOP, mode="linear")).sin()
        voiced = (pitch > _LOWEST_PITCH).repeat_interleave(_PITCH_HOP, 2)
        waves = torch.where(voiced, 0.1 * sines + 0.003 * noise, noise / 30)
        source = self._layers[f"{_GENERATOR}/m_source/l_linear"](waves.mT).tanh()[..., 0]
        spectrum = torch.stft(frames.reflected(source), _FFT, _HOP, window=self._window, return_complex=True)
        return frames.zeroed(torch.cat([spectrum.abs(), spectrum.angle()], 1))

    def decode(self, prosody: Prosody, excitation: Tensor, timbre: Tensor, frames: Extent) -> Tensor:
        layers = self._layers
        curves = [layers[f"{_DECODER}/F0_conv"](prosody.pitch), layers[f"{_DECODER}/N_conv"](prosody.energy)]
        x = self._block(f"{_DECODER}/encode", torch.cat([prosody.text, *curves], 1), timbre, frames)
        reminder = torch.cat([layers[f"{_DECODER}/asr_res/asr_res.0"](prosody.text), *curves], 1)
        for index in range(4):
            x = self._block(f"{_DECODER}/decode.{index}", torch.cat([x, reminder], 1), timbre, frames)
        for level in range(2):
            x = layers[f"{_GENERATOR}/ups.{level}"](frames.zeroed(F.leaky_relu(x, 0.1)))
            if level:
                x = F.pad(x, (1, 0), "reflect")
            source = layers[f"{_GENERATOR}/noise_convs.{level}"](excitation)
            x = x + self._snake_block(f"noise_res.{level}", source, timbre, frames)
            names = (f"resblocks.{3 * level + own}" for own in range(3))
            x = torch.stack([self._snake_block(name, x, timbre, frames) for name in names]).mean(0)
        outputs = layers[f"{_GENERATOR}/conv_post"](frames.zeroed(F.leaky_relu(x)))
        log_magnitudes, phases = outputs[0].chunk(2)
        return torch.polar(frames.zeroed(log_magnitudes.exp()), phases.sin())

    def _bert(self, ids: Tensor, tokens: Extent) -> Tensor:
        layers = self._layers
        words, positions, types = (
            self._tensors[f"encoder.bert.embeddings.{name}_embeddings.weight"]
            for name in ("word", "position", "token_type")
        )
        x = layers[f"{_BERT}/embeddings/LayerNorm"](words[ids] + types[0] + positions[: len(ids)])
        x = layers[f"{_BERT}/encoder/embedding_hidden_mapping_in"](x)
        mask = tokens.mask(len(ids))
        is_key = None if mask is None else mask[None]
        for _ in range(_BERT_DEPTH):
            query, key, value = (
                layers[f"{_BERT_LAYER}/attention/{name}"](x).unflatten(1, (_BERT_HEADS, -1)).transpose(0, 1)
                for name in ("query", "key", "value")
            )
            attended = F.scaled_dot_product_attention(query, key, value, is_key).transpose(0, 1).flatten(1)
            x = layers[f"{_BERT_LAYER}/attention/LayerNorm"](x + layers[f"{_BERT_LAYER}/attention/dense"](attended))
            hidden = F.gelu(layers[f"{_BERT_LAYER}/ffn"](x), approximate="tanh")
            x = layers[f"{_BERT_LAYER}/full_layer_layer_norm"](x + layers[f"{_BERT_LAYER}/ffn_output"](hidden))
        return x

    def _text(self, ids: Tensor, tokens: Extent) -> Tensor:
        x = self._tensors["encoder.text_encoder.embedding.weight"][ids]  # [tokens, 512]
        for index in range(3):
            name = f"encoder/text_encoder/cnn.{index}/cnn.{index}"
            x = F.leaky_relu(self._layers[f"{name}.1"](self._layers[f"{name}.0"](tokens.zeroed(x.T)).T), 0.2)
        return tokens.both_ways(self._layers["encoder/text_encoder/lstm"], x)

    def _styled(self, name: str, style: Tensor) -> tuple[Tensor, Tensor]:
        """The scale and the shift of an instance norm, which come from the style."""
        scale, shift = self._layers[f"{name}/fc"](style).chunk(2)
        return 1 + scale, shift

    def _block(self, name: str, x: Tensor, style: Tensor, frames: Extent) -> Tensor:
        """A residual block. One with a `pool` doubles the length, and one with a `conv1x1` changes the width."""
        layers = self._layers
        y = F.leaky_relu(frames.instance_norm(x, *self._styled(f"{name}/norm1", style)), 0.2)
        if f"{name}/pool" in layers:
            y = frames.zeroed(layers[f"{name}/pool"](y))
            x = x.repeat_interleave(2, 2)
        y = layers[f"{name}/conv1"](y)
        y = F.leaky_relu(frames.instance_norm(y, *self._styled(f"{name}/norm2", style)), 0.2)
        if f"{name}/conv1x1" in layers:
            x = layers[f"{name}/conv1x1"](x)
        return (x + layers[f"{name}/conv2"](y)) / math.sqrt(2)

    def _snake_block(self, name: str, x: Tensor, style: Tensor, frames: Extent) -> Tensor:
        x = x[:, :, None].contiguous(memory_format=torch.channels_last)  # [1, channels, 1, length]
        for index in range(3):
            y = x
            for half in (1, 2):
                alpha = self._tensors[f"decoder.decoder.generator.{name}.alpha{half}.{index}"][..., None]
                y = frames.norm_snake(y, *self._styled(f"{_GENERATOR}/{name}/adain{half}.{index}", style), alpha)
                y = self._layers[f"{_GENERATOR}/{name}/convs{half}.{index}"](y)
            x = y.add_(x)
        return x[:, :, 0]
