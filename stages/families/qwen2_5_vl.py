"""Qwen2.5-VL: a windowed vision tower, and Qwen2 with sectioned M-RoPE."""

from typing import Any

from omnistage.stages.checkpoint import Checkpoint, Weights
from omnistage.stages.families.family import RANDOM_WEIGHTS, Family, output_head
from omnistage.stages.families.qwen_vision import QwenVision
from omnistage.stages.llm.model import Layout
from omnistage.stages.llm.spec import describe, sectioned_axes


class Qwen25VlVision(QwenVision):
    def parts(self, checkpoint: Checkpoint) -> tuple[Any, Any, Weights]:
        from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel

        weights = checkpoint.weights.under("visual.", "model.visual.")
        return checkpoint.config, Qwen2_5_VisionTransformerPretrainedModel, weights


def layout(checkpoint: Checkpoint) -> Layout:
    config, weights = checkpoint.config, checkpoint.weights
    spec = describe(config.text_config, qkv_bias=True, axes=sectioned_axes(config.text_config))
    head = output_head(weights, config.tie_word_embeddings or getattr(config.text_config, "tie_word_embeddings", False))
    return Layout(spec, weights.under("model.language_model.", "model."), head)


FAMILY = Family(
    name="Qwen2.5-VL",
    model_types=("qwen2_5_vl",),
    checked_against=RANDOM_WEIGHTS,
    layout=layout,
    encoders={"image": Qwen25VlVision},
)
