"""What the Qwen vision towers share: native resolution, packed patches and M-RoPE positions."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import Tensor, nn

from omnistage.stages.checkpoint import Checkpoint, Weights
from omnistage.stages.families.encoder import Prepared, VisionEncoder

_LOW_DETAIL_PIXELS = 512 * 512


class QwenVision(VisionEncoder):
    @abstractmethod
    def parts(self, checkpoint: Checkpoint) -> tuple[Any, Any, Weights]:
        """The config that has `vision_config` and `text_config`, the tower's class, and its tensors."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config, tower_type, weights = self.parts(checkpoint)
        vision = config.vision_config
        self.placeholder, self._merge = config.image_token_id, vision.spatial_merge_size
        self._processor = transformers.Qwen2VLImageProcessor.from_pretrained(checkpoint.folder)
        self._tower = weights.load(tower_type, vision)
        self.choose_attention(self._tower.config, vision.hidden_size // vision.num_heads)
        self._tower.patch_embed = _PatchProduct(self._tower.patch_embed.proj)
        for block in self._tower.blocks:
            _align_mlp(block.mlp)
        # A picture may take at most half of the context, so that the checkpoint's limit never fills it.
        row_pixels = (vision.patch_size * self._merge) ** 2
        half_context = config.text_config.max_position_embeddings // 2 * row_pixels
        self._most_pixels = min(self._processor.size["longest_edge"], half_context)
        deepstack_layers = len(getattr(vision, "deepstack_visual_indexes", ()))
        self.allocate(config.text_config, vision.out_hidden_size, 2 * self._most_pixels // row_pixels, deepstack_layers)

    def preprocess_picture(self, picture: Image.Image, low_detail: bool) -> Prepared:
        most = min(self._most_pixels, _LOW_DETAIL_PIXELS) if low_detail else self._most_pixels
        size = {"shortest_edge": min(most, self._processor.size["shortest_edge"]), "longest_edge": most}
        inputs = self._processor([picture], size=size, return_tensors="pt")
        _, height, width = (inputs["image_grid_thw"][0] // self._merge).tolist()
        return Prepared(
            {"patches": inputs["pixel_values"].to(self.dtype), "grid": inputs["image_grid_thw"]},
            np.full(height * width, self.placeholder),
            np.indices((1, height, width)).reshape(3, -1),
        )

    def infer(self, items: Sequence[Prepared]) -> Tensor:
        out = self._tower(self.joined(items, "patches"), grid_thw=self.joined(items, "grid"))
        return torch.stack([out.pooler_output, *(getattr(out, "deepstack_features", None) or ())], 1)


class _PatchProduct(nn.Module):
    """The patch convolution covers each patch once, so it is a matrix product, which is far faster."""

    def __init__(self, convolution: nn.Conv3d) -> None:
        super().__init__()
        self._weight, self._bias = convolution.weight.flatten(1), convolution.bias

    def forward(self, patches: Tensor) -> Tensor:
        return F.linear(patches, self._weight, self._bias)


def _align_mlp(mlp: Any) -> None:
    """Pads the inner width with zeros to a multiple of 8, which the GPU's fast products need."""
    if hasattr(mlp, "gate_proj") and (padding := -mlp.gate_proj.out_features % 8):
        for linear in (mlp.gate_proj, mlp.up_proj):
            linear.weight.data = F.pad(linear.weight, (0, 0, 0, padding))
            linear.bias.data = F.pad(linear.bias, (0, padding))
        mlp.down_proj.weight.data = F.pad(mlp.down_proj.weight, (0, padding))
