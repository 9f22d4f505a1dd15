"""Qwen2-VL and Qwen2.5-VL: Qwen2 with sectioned M-RoPE. The later one's vision tower attends in windows."""

from typing import Any

from omnistage.stages.checkpoint import Checkpoint, Weights
from omnistage.stages.families.family import RANDOM_WEIGHTS, Family, output_head
from omnistage.stages.families.qwen_vision import QwenVision
from omnistage.stages.llm.model import Layout
from omnistage.stages.llm.spec import describe, sectioned_axes

_TOWERS = {
    "qwen2_vl": "Qwen2VisionTransformerPretrainedModel",
    "qwen2_5_vl": "Qwen2_5_VisionTransformerPretrainedModel",
}


class Qwen2VlVision(QwenVision):
    def parts(self, checkpoint: Checkpoint) -> tuple[Any, Any, Weights]:
        tower = getattr(checkpoint.modeling, _TOWERS[checkpoint.model_type])
        return checkpoint.config, tower, checkpoint.weights.under("visual.", "model.visual.")


def layout(checkpoint: Checkpoint) -> Layout:
    config, weights = checkpoint.config, checkpoint.weights
    spec = describe(config.text_config, qkv_bias=True, axes=sectioned_axes(config.text_config))
    return Layout(spec, weights.under("model.language_model.", "model."), output_head(weights, config))


FAMILY = Family(
    name="Qwen2-VL, Qwen2.5-VL",
    model_types=tuple(_TOWERS),
    checked_against=RANDOM_WEIGHTS,
    layout=layout,
    encoders={"image": Qwen2VlVision},
)
