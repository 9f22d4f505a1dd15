"""GLM-4.1V and GLM-OCR: four norms a layer, and M-RoPE on adjacent pairs."""

from dataclasses import replace
from typing import Any

from omnistage.stages.checkpoint import Checkpoint, Weights
from omnistage.stages.families.family import RANDOM_WEIGHTS, Family, output_head
from omnistage.stages.families.qwen_vision import QwenVision
from omnistage.stages.llm.model import Layout
from omnistage.stages.llm.spec import describe, sectioned_axes

_TOWERS = {"glm4v": "Glm4vVisionModel", "glm_ocr": "GlmOcrVisionModel"}


class GlmVision(QwenVision):
    processor_name, frames_counted = "Glm4vImageProcessor", 2

    def parts(self, checkpoint: Checkpoint) -> tuple[Any, Any, Weights]:
        tower = getattr(checkpoint.modeling, _TOWERS[checkpoint.model_type])
        return checkpoint.config, tower, checkpoint.weights.under("model.visual.")


def layout(checkpoint: Checkpoint) -> Layout:
    config, weights = checkpoint.config, checkpoint.weights
    spec = describe(config.text_config, axes=sectioned_axes(config.text_config), adjacent_pairs=True)
    # transformers fixes the biases by model, whatever the config says.
    spec = replace(spec, qkv_bias=checkpoint.model_type == "glm4v", out_bias=False, output_norms=True)
    return Layout(spec, weights.under("model.language_model."), output_head(weights, config))


FAMILY = Family(
    name="GLM-4.1V, GLM-OCR",
    model_types=tuple(_TOWERS),
    checked_against=RANDOM_WEIGHTS,
    layout=layout,
    encoders={"image": GlmVision},
)
