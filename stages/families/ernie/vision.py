"""ERNIE-4.5-VL's encoder. Its resampler merges each two frames of a clip, whose times are drawn on them."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor

from omnistage.stages.encoders.base import EncoderInput, Export
from omnistage.stages.encoders.exports import by_item
from omnistage.stages.encoders.frame_vision import FrameVision
from omnistage.stages.encoders.patch_layout import packed
from omnistage.stages.errors import InputError
from omnistage.stages.export.attention import EVEN
from omnistage.stages.export.encoder import embeds_up_to
from omnistage.stages.export.program import Range
from omnistage.stages.llm.transfers import upload
from omnistage.stages.loading.checkpoint import Checkpoint
from omnistage.stages.media.video import Clip
from omnistage.stages.request.chunks import VideoFormat

_ALIASES = {"linear.fc1": "linear.0", "linear.fc2": "linear.2", "linear.ln": "linear.3"}
_LEAST_LABELLED = 10  # pixels: the label's font is a tenth of the shorter side


class ErnieVision(FrameVision):
    prefixes = "vision_model.", "model.vision_model.", "model.vision_tower.", "model.resampler_model."
    processor_name = "Ernie4_5_VLMoeImageProcessor"

    def load_model(self, checkpoint: Checkpoint) -> Any:
        config = checkpoint.config
        modeling = checkpoint.modeling
        weights = checkpoint.weights
        vision = config.vision_config
        encoder_weights = weights.under("vision_model.", "model.vision_model.", "model.vision_tower.")
        self._model = encoder_weights.load(modeling.Ernie4_5_VLMoeVisionTransformerPretrainedModel, vision)
        self._model.config._attn_implementation = self.attention
        resampler = modeling.Ernie4_5_VLMoeVariableResolutionResamplerModel
        self._resampler = weights.under("model.resampler_model.").load(resampler, config, aliases=_ALIASES)
        videos = transformers.Ernie4_5_VLMoeVideoProcessor
        if checkpoint.form:
            self.video_processor = videos(font=str(checkpoint.folder / videos.font))
        else:
            self.video_processor = videos.from_pretrained(checkpoint.folder)
        self.processor_frames = self.video_processor.max_frames
        self.step_frames = 2
        self.video = VideoFormat(config.video_token_id, overlaid=True)
        vision.temporal_patch_size = 1
        vision.out_hidden_size = config.text_config.hidden_size
        self._square = vision.spatial_merge_size**2  # the patches of an embedding
        return config

    def load_processor(self, checkpoint: Checkpoint) -> Any:
        """The published folder's settings are for its own code. transformers' defaults stand for them."""
        return transformers.Ernie4_5_VLMoeImageProcessor() if checkpoint.form else super().load_processor(checkpoint)

    def forward_inputs(self, patches: Tensor, grid: Tensor) -> dict[str, Any]:
        """The resampler joins a step's first frame with its last, and so an image with itself."""
        steps = torch.arange(len(patches) // self._square).split((grid.prod(1) // self._square).tolist())
        pairs = torch.cat([own.view(frames, -1)[[0, -1]] for own, frames in zip(steps, grid[:, 0].tolist())], 1)
        return super().forward_inputs(patches, grid) | {"pairs": upload(pairs, self.device)}

    def forward(self, patches: Tensor, **layout: Any) -> Tensor:
        resampler = self._resampler
        first, last = layout.pop("pairs")
        x = self._model(patches, **layout).last_hidden_state
        x = resampler.spatial_linear(x.reshape(-1, self._square * x.shape[1]))
        x = resampler.temporal_linear(torch.cat([x[first], x[last]], 1))
        return resampler.after_norm(resampler.mlp(x))[:, None]

    def export(self) -> Export:
        """Its inputs are [frames, embeddings, patches of an embedding, ...]."""
        axes = dict.fromkeys(("patches", "position_ids"), ("frames", "rows"))

        def by_frame(item: EncoderInput) -> dict[str, Tensor]:
            patches, grid = self._cut([item])
            inputs = {"patches": patches} | packed(grid, self._vision.spatial_merge_size, self.device)
            return {name: inputs[name].unflatten(0, (int(grid[0, 0]), -1, self._square)) for name in axes}

        def run(patches: Tensor, position_ids: Tensor) -> Tensor:
            frames, num_embeds = patches.shape[:2]
            return self.forward(
                patches.flatten(0, 2),
                pairs=(torch.arange(num_embeds), torch.arange(num_embeds) + (frames - 1) * num_embeds),
                grid_thw=None,
                position_ids=position_ids.flatten(0, 2),
                cu_seqlens=torch.arange(frames + 1),
                max_seqlen=EVEN,
            )

        export = by_item(self, run, axes, embeds_up_to(self._max_item_embeds()) | {"frames": Range(1, 1, 2)}, by_frame)
        return replace(export, example=lambda: self._prepared(self.blank().inputs["pixels"].repeat(2, 1, 1, 1)))

    def preprocess_clip(self, clip: Clip, low_detail: bool) -> Iterator[EncoderInput]:
        if self.video_processor.draw_on_frames and not Path(self.video_processor.font).exists():
            font = Path(self.video_processor.font)
            raise InputError(f"this model writes the time on each frame in {font.name}, which its folder lacks")
        labelled = replace(clip, frames=(self._labelled(frame, time) for frame, time in zip(clip.frames, clip.times)))
        frames = self.frames(labelled, low_detail, self.video_processor.size, merged=2)
        for time, first in enumerate(frames):
            step = self._prepared(torch.cat([first, next(frames, first)]))
            assert step.positions is not None
            yield replace(step, positions=step.positions + np.array([[time], [0], [0]]))

    def _labelled(self, frame: Image.Image, time: float) -> Image.Image:
        from torchvision.transforms.v2.functional import pil_to_tensor, to_pil_image

        if not self.video_processor.draw_on_frames or min(frame.size) < _LEAST_LABELLED:
            return frame
        label = self.video_processor._convert_timestamp(time)
        return to_pil_image(self.video_processor._render_image_with_timestamp(pil_to_tensor(frame), label))
