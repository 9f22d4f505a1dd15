"""Encoders built like Qwen's whose patches hold one frame, so that a clip's frames are cut up as images are."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from omnistage.stages.encoders.qwen_vision import QwenVision
from omnistage.stages.encoders.resizing import pixel_bytes
from omnistage.stages.encoders.vision import LOW_DETAIL_PIXELS
from omnistage.stages.media.video import Clip


class FrameVision(QwenVision):
    shrinks_frames = True

    def frames(self, clip: Clip, low_detail: bool, size: Any, merged: int = 1) -> Iterator[Tensor]:
        """Each frame's bytes, within the video processor's `size`. Every `merged` frames share their embeddings."""
        least, most = self._pixel_range(size)
        steps = -(-len(clip.times) // merged)
        most = min(most, self._max_item_pixels, clip.max_embeds * self._merged_patch_size**2 // steps)
        most = min(most, LOW_DETAIL_PIXELS) if low_detail else most
        return (self._resized(pixel_bytes(frame, self.device), min(least, most), most) for frame in clip.frames)
