"""Vision towers built like Qwen's: native resolution, packed patches and M-RoPE positions."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import Tensor, nn

from omnistage.stages.checkpoint import Checkpoint, Weights
from omnistage.stages.families.encoder import PACKED_ATTENTION, Prepared, VisionEncoder
from omnistage.stages.families.qwen_windowed_tower import WindowedTower
from omnistage.stages.kernels import kernels_for
from omnistage.stages.llm.batch import upload

_LOW_DETAIL_PIXELS = 512 * 512


class QwenVision(VisionEncoder):
    """Pictures are resized on the host as bytes, and normalised and cut into patches on the device."""

    processor_name: ClassVar[str] = "Qwen2VLImageProcessor"
    frames_counted: ClassVar[int] = 1  # some processors bound the pixels of a picture's repeated frames together

    @abstractmethod
    def parts(self, checkpoint: Checkpoint) -> tuple[Any, Any, Weights]:
        """The config that has `vision_config` and `text_config`, the tower's class, and its tensors."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config, tower_type, weights = self.parts(checkpoint)
        self._vision = vision = config.vision_config
        self.placeholder, self._row_side = config.image_token_id, vision.patch_size * vision.spatial_merge_size
        self._processor = getattr(transformers, self.processor_name).from_pretrained(checkpoint.folder)
        self._tower = weights.load(tower_type, vision)
        self._tower.config._attn_implementation = PACKED_ATTENTION
        self._tower.patch_embed = _PatchProduct(self._tower.patch_embed.proj)
        if hasattr(vision, "fullatt_block_indexes"):
            self._tower = WindowedTower(self._tower, kernels_for(self.device))
        # A picture may take at most half of the context, so that the checkpoint's limit never fills it.
        half_context = config.text_config.max_position_embeddings // 2 * self._row_side**2 * self.frames_counted
        self._most_pixels = min(self._processor.size["longest_edge"], half_context)
        deepstack_layers = len(getattr(vision, "deepstack_visual_indexes", ()))
        most_rows = 2 * self._most_pixels // self._row_side**2
        width = getattr(vision, "out_hidden_size", vision.hidden_size)
        self.allocate(config.text_config, width, most_rows, deepstack_layers)

    def preprocess_picture(self, picture: Image.Image, low_detail: bool) -> Prepared:
        from transformers.image_utils import SizeDict

        most = min(self._most_pixels, _LOW_DETAIL_PIXELS * self.frames_counted) if low_detail else self._most_pixels
        size = SizeDict(shortest_edge=min(most, self._processor.size["shortest_edge"]), longest_edge=most)
        pixels = torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None]
        pixels = self._processor.resize(
            pixels, size, self._processor.resample, self._row_side, temporal_factor=self.frames_counted
        )
        height, width = (side // self._row_side for side in pixels.shape[2:])
        positions = np.indices((1, height, width)).reshape(3, -1)
        return Prepared({"pixels": pixels}, np.full(height * width, self.placeholder), positions)

    def infer(self, items: Sequence[Prepared]) -> Tensor:
        pictures = [item.inputs["pixels"] for item in items]
        patches = torch.cat([self._patches(pixels) for pixels in pictures])
        grid = torch.tensor([(1, *(side // self._vision.patch_size for side in p.shape[2:])) for p in pictures])
        if isinstance(self._tower, WindowedTower):
            return self._tower(patches, grid)[:, None]
        out = self._tower(patches, grid_thw=grid.to(self.device))
        return torch.stack([out.pooler_output, *getattr(out, "deepstack_features", ())], 1)

    def _patches(self, pixels: Tensor) -> Tensor:
        processor, vision = self._processor, self._vision
        scaling = processor.do_rescale, processor.rescale_factor, processor.do_normalize
        colours = tuple(processor.image_mean), tuple(processor.image_std)
        normal = processor.rescale_and_normalize(upload(pixels, self.device, torch.uint8), *scaling, *colours)
        sizes = vision.patch_size, vision.spatial_merge_size, vision.temporal_patch_size
        return processor.patchify(normal.to(self.dtype), *sizes)[0][0]


class _PatchProduct(nn.Module):
    """The patch convolution covers each patch once, so it is a matrix product, which is far faster."""

    def __init__(self, convolution: nn.Conv3d) -> None:
        super().__init__()
        self._weight, self._bias = convolution.weight.flatten(1), convolution.bias

    def forward(self, patches: Tensor) -> Tensor:
        return F.linear(patches, self._weight, self._bias)
