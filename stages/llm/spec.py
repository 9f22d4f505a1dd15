"""The description of a decoder, read from a transformers text config."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from omnistage.stages.errors import ConfigError


@dataclass(frozen=True)
class ExpertSpec:
    count: int
    top_k: int
    inner: int
    renormalise: bool
    shared_inner: int
    layers: frozenset[int]


@dataclass(frozen=True, kw_only=True)
class DecoderSpec:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    inner: int
    vocabulary: int
    max_positions: int
    eps: float
    frequencies: tuple[float, ...]
    axes: tuple[int, ...]  # which of the three positions turns each frequency
    rope_gain: float
    qkv_bias: bool
    out_bias: bool
    qk_norm: bool
    experts: ExpertSpec | None
    adjacent_pairs: bool = False  # RoPE turns neighbouring dimensions together, not the two halves of a head
    output_norms: bool = False  # attention and MLP outputs are normed before they join the residual stream


def describe(
    config: Any,
    *,
    qkv_bias: bool = False,
    qk_norm: bool = False,
    axes: Sequence[int] | None = None,
    adjacent_pairs: bool = False,
) -> DecoderSpec:
    """Llama, with what a family adds to it. Whatever else the config asks for is refused."""
    if (activation := getattr(config, "hidden_act", "silu")) != "silu":
        raise ConfigError(f"hidden_act is {activation!r}; only 'silu' is supported")
    for option in ("use_sliding_window", "mlp_bias"):
        if getattr(config, option, False):
            raise ConfigError(f"{option} is set, which is not supported")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    frequencies, rope_gain = _rope(config, int(head_dim * config.rope_parameters.get("partial_rotary_factor", 1)))
    if 2 * len(frequencies) != head_dim and not adjacent_pairs:
        raise ConfigError("partial_rotary_factor is set, which this family does not support")
    still = [0] * (head_dim // 2 - len(frequencies))  # the pairs that RoPE leaves alone
    bias = bool(getattr(config, "attention_bias", False))
    return DecoderSpec(
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        inner=config.intermediate_size,
        vocabulary=config.vocab_size,
        max_positions=config.max_position_embeddings,
        eps=config.rms_norm_eps,
        frequencies=(*frequencies.tolist(), *still),
        axes=(*(axes or [0] * len(frequencies)), *still),
        rope_gain=rope_gain,
        qkv_bias=qkv_bias or bias,
        out_bias=bias and not qkv_bias,
        qk_norm=qk_norm,
        experts=_experts(config),
        adjacent_pairs=adjacent_pairs,
    )


def sectioned_axes(config: Any) -> list[int]:
    """Time turns the fastest frequencies, then height, then width."""
    return [index % 3 for index, count in enumerate(config.rope_parameters["mrope_section"]) for _ in range(count)]


def interleaved_axes(config: Any) -> list[int]:
    """The axes take turns until height and width have had their share."""
    sections = config.rope_parameters["mrope_section"]
    return [index % 3 if index < 3 * sections[index % 3] else 0 for index in range(sum(sections))]


def _rope(config: Any, head_dim: int) -> tuple[torch.Tensor, float]:
    kind = config.rope_parameters.get("rope_type", "default")
    if kind in ("default", "mrope"):
        return 1.0 / config.rope_parameters["rope_theta"] ** (torch.arange(0, head_dim, 2) / head_dim), 1.0
    if kind not in ("linear", "llama3", "yarn"):
        raise ConfigError(f"rope_type is {kind!r}, expected 'default', 'linear', 'llama3' or 'yarn'")
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    return ROPE_INIT_FUNCTIONS[kind](config)


def _experts(config: Any) -> ExpertSpec | None:
    if not (count := getattr(config, "num_experts", 0)):
        return None
    period, dense = getattr(config, "decoder_sparse_step", 1), getattr(config, "mlp_only_layers", None) or ()
    return ExpertSpec(
        count=count,
        top_k=config.num_experts_per_tok,
        inner=config.moe_intermediate_size,
        renormalise=getattr(config, "norm_topk_prob", True),
        shared_inner=getattr(config, "shared_expert_intermediate_size", 0),
        layers=frozenset(i for i in range(config.num_hidden_layers) if (i + 1) % period == 0 and i not in dense),
    )
