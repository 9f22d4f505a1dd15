"""Text-only checkpoints: Llama, Qwen2 and Qwen3."""

from omnistage.stages.checkpoint import Checkpoint
from omnistage.stages.families.family import Family, output_head
from omnistage.stages.llm.model import Layout
from omnistage.stages.llm.spec import describe


def layout(checkpoint: Checkpoint) -> Layout:
    config, weights = checkpoint.config, checkpoint.weights
    spec = describe(config, qkv_bias=config.model_type == "qwen2", qk_norm=config.model_type == "qwen3")
    return Layout(spec, weights.under("model."), output_head(weights, config.tie_word_embeddings))


FAMILY = Family(
    name="Llama, Qwen2, Qwen3",
    model_types=("llama", "qwen2", "qwen3"),
    checked_against="transformers: Llama on real weights (SmolLM2), Qwen2 and Qwen3 on tiny random checkpoints only",
    layout=layout,
)
