"""code2wav as an engine. A stream's state goes in and comes out as one row."""

import torch
from torch import Tensor

from omnistage.stages.export.program import Program, Range
from omnistage.stages.host.runner import StageContext
from omnistage.stages.kernels import DEFINITIONS
from omnistage.stages.loading.checkpoint import Checkpoint
from omnistage.stages.speech.talking.code2wav import STEP_FRAMES, Code2Wav
from omnistage.stages.tensorrt.engine import BoundEngine
from omnistage.stages.tensorrt.weights import NotedCheckpoint

_MAX_FRAMES = 8  # a longer chunk is decoded in pieces
_MAX_STREAMS = STEP_FRAMES // _MAX_FRAMES


class _Histories:
    """Stands for the state, and gives each layer a copy of its part: a write into the row would copy all of it."""

    def __init__(self, state: Tensor) -> None:
        self.shape = state.shape
        self._state = state
        self._parts: dict[int, Tensor] = {}

    def __getitem__(self, index: tuple[slice, slice]) -> Tensor:
        return self._parts.setdefault(index[1].start, self._state[index].clone())

    def joined(self) -> Tensor:
        return torch.cat([self._parts[start] for start in sorted(self._parts)], 1)


def code2wav_program(checkpoint: Checkpoint) -> Program:
    model = Code2Wav(checkpoint.config.code2wav_config, checkpoint.weights.under("code2wav."), DEFINITIONS)
    checkpoint.refuse_unread("code2wav.")

    def run(codes: Tensor, starts: Tensor, state: Tensor) -> tuple[Tensor, ...]:
        histories = _Histories(state)
        waveform = model.decode(codes, starts, histories)  # type: ignore[arg-type]
        return waveform.unflatten(1, (-1, model.frame_samples)), histories.joined()

    streams = min(checkpoint.context.max_batch, _MAX_STREAMS)
    example = {
        "codes": torch.zeros(3, 5, model.groups, dtype=torch.int64),
        "starts": torch.zeros(3, dtype=torch.int64),
        "state": torch.zeros(3, model.state_size, dtype=checkpoint.dtype),
    }
    return Program(
        run,
        example,
        inputs={"codes": ("streams", "frames"), "starts": ("streams",), "state": ("streams",)},
        outputs={"sound": ("streams", "frames"), "next_state": ("streams",)},
        ranges={"streams": Range(1, min(4, streams), max(2, streams)), "frames": Range(1, _MAX_FRAMES, _MAX_FRAMES)},
    )


class EngineCode2Wav(Code2Wav):
    def __init__(self, context: StageContext) -> None:
        checkpoint = NotedCheckpoint(context, "qwen3_omni_moe", hollow=True)
        super().__init__(checkpoint.config.code2wav_config, checkpoint.weights.under("code2wav."), DEFINITIONS)
        self.engine = BoundEngine(checkpoint)

    def decode(self, codes: Tensor, starts: Tensor, state: Tensor) -> Tensor:
        streams, frames = (self.engine.ranges[axis].most for axis in ("streams", "frames"))
        waveform = codes.new_empty(*codes.shape[:2], self.frame_samples, dtype=torch.float32)
        for first in range(0, len(codes), streams):
            for frame in range(0, codes.shape[1], frames):
                some = slice(first, first + streams)
                then = slice(frame, frame + frames)
                inputs = {"codes": codes[some, then], "starts": starts[some] + frame, "state": state[some]}
                waveform[some, then], state[some] = self.engine.run(inputs)
        return waveform.flatten(1)
