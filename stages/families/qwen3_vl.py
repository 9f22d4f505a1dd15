"""Qwen3-VL, dense and MoE: interleaved M-RoPE, and deepstack features added after the first layers."""

from typing import Any

from omnistage.stages.checkpoint import Checkpoint, Weights
from omnistage.stages.families.family import RANDOM_WEIGHTS, Family, output_head
from omnistage.stages.families.qwen_vision import QwenVision
from omnistage.stages.llm.model import Layout
from omnistage.stages.llm.spec import describe, interleaved_axes

_TOWERS = {"qwen3_vl": "Qwen3VLVisionModel", "qwen3_vl_moe": "Qwen3VLMoeVisionModel"}


class Qwen3VlVision(QwenVision):
    def parts(self, checkpoint: Checkpoint) -> tuple[Any, Any, Weights]:
        tower = getattr(checkpoint.modeling, _TOWERS[checkpoint.model_type])
        return checkpoint.config, tower, checkpoint.weights.under("model.visual.")


def layout(checkpoint: Checkpoint) -> Layout:
    config, weights = checkpoint.config, checkpoint.weights
    spec = describe(config.text_config, qk_norm=True, axes=interleaved_axes(config.text_config))
    return Layout(spec, weights.under("model.language_model."), output_head(weights, config))


FAMILY = Family(
    name="Qwen3-VL, Qwen3-VL-MoE",
    model_types=tuple(_TOWERS),
    checked_against=RANDOM_WEIGHTS,
    layout=layout,
    encoders={"image": Qwen3VlVision},
)
