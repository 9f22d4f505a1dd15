"""Kokoro as two CUDA graph replays a sentence. Eagerly it takes some 1,500 launches, and plans for each new length."""

import torch
from torch import Tensor

from omnistage.stages.llm.cuda_graphs import Graphs
from omnistage.stages.speech.talking.kokoro import FRAME, STYLE_SIZE, Encoded, KokoroModel
from omnistage.stages.speech.talking.padding import PaddedExtent

_TOKEN_SIZES = [32, 64, 96, 128, 192, 256, 336]
_FRAME_SIZES = [64, 96, 128, 192, 256, 320, 384, 512, 640, 768, 1024]  # a longer sentence runs eagerly


class GraphedKokoro:
    @torch.inference_mode()
    def __init__(self, model: KokoroModel) -> None:
        self.device = model.device
        self._model = model
        self._ids = torch.zeros(_TOKEN_SIZES[-1], dtype=torch.int64, device=model.device)
        self._num_tokens = self._ids.new_ones(())
        self._style = torch.zeros(STYLE_SIZE, device=model.device)
        self._speed = self._style.new_ones(())
        self._noise = model.noise(_FRAME_SIZES[-1])
        self._encoded = self._encode(_TOKEN_SIZES[-1])  # what the second graph reads
        self._encoding = Graphs(self._encode, _TOKEN_SIZES)
        self._decoding = Graphs(self._decode, _FRAME_SIZES)
        for size in _FRAME_SIZES:  # the inverse transform plans for each size, and cannot be captured
            model.waveform(self._decoding.replay(size))

    @torch.inference_mode()
    def __call__(self, ids: Tensor, style: Tensor, speed: float = 1) -> tuple[Tensor, Tensor]:
        token_size = self._encoding.size_for(len(ids))
        if not token_size:
            return self._model(ids, style, speed)
        self._ids[: len(ids)] = ids
        self._num_tokens.fill_(len(ids))
        self._style.copy_(style)
        self._speed.fill_(speed)
        self._encoded.durations.zero_()
        for kept, new in zip(self._encoded, self._encoding.replay(token_size)):
            kept[:token_size] = new
        durations = self._encoded.durations[: len(ids)].cpu()
        frames = int(durations.sum())
        frame_size = self._decoding.size_for(frames + 1)  # one more for the reflection at the end
        if not frame_size:
            return self._model(ids, style, speed)
        return self._model.waveform(self._decoding.replay(frame_size))[: frames * FRAME], durations

    def _encode(self, size: int) -> Encoded:
        return self._model.encode(self._ids[:size], self._style, self._speed, PaddedExtent(size, self._num_tokens))

    def _decode(self, size: int) -> Tensor:
        frames = PaddedExtent(size, self._encoded.durations.sum())
        return self._model.spectrum(self._encoded, self._style, self._noise[..., : size * FRAME], frames)
