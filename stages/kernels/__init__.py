"""Triton kernels, each beside the PyTorch function that defines it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from omnistage.stages.kernels import (
    activation,
    attention,
    convolution,
    delta_net,
    experts,
    frame_attention,
    fused_linear,
    instance_norm,
    linear,
    logits_processing,
    lstm,
    mamba,
    norm,
    packed,
    packed_attention,
    recurrent,
    rope,
    sampling,
    slots,
    snake,
)


@dataclass(frozen=True)
class Kernels:
    linear: Callable[..., Callable[[Tensor], Tensor]]  # from a weight, and perhaps a bias
    norm_linear: Callable[..., Tensor]
    add_linear: Callable[..., Tensor]
    attend_frame: Callable[..., Tensor]
    add_rms_norm: Callable[..., tuple[Tensor, Tensor]]
    rope_and_cache: Callable[..., Tensor]
    paged_attention: Callable[..., Tensor]
    activate: Callable[..., Tensor]
    fused_moe: Callable[..., Tensor]
    causal_conv1d: Callable[..., Tensor]
    selective_scan: Callable[..., Tensor]
    gated_delta_rule: Callable[..., Tensor]
    gated_rms_norm: Callable[..., Tensor]
    prepare_inputs: Callable[..., slots.ModelInputs]
    process_logits: Callable[..., Tensor]
    sample: Callable[..., Tensor]
    advance_slots: Callable[..., Tensor]
    snake: Callable[..., Tensor]
    convolve: Callable[..., Tensor]
    norm_snake: Callable[..., Tensor]
    bidirectional_lstm: Callable[..., Tensor]
    attend_packed: Callable[..., Tensor]
    pack: Callable[..., packed.Packed] | None = None  # without it, a quantised matrix is dequantised as it loads

    def gated_silu(self, gate_and_up: Tensor) -> Tensor:
        return self.activate(gate_and_up, "silu")


DEFINITIONS = Kernels(
    linear=linear.linear,
    norm_linear=fused_linear.norm_linear,
    add_linear=fused_linear.add_linear,
    attend_frame=frame_attention.attend_frame,
    add_rms_norm=norm.add_rms_norm,
    rope_and_cache=rope.rope_and_cache,
    paged_attention=attention.paged_attention,
    activate=activation.activate,
    fused_moe=experts.fused_moe,
    causal_conv1d=recurrent.causal_conv1d,
    selective_scan=mamba.selective_scan,
    gated_delta_rule=delta_net.gated_delta_rule,
    gated_rms_norm=norm.gated_rms_norm,
    prepare_inputs=slots.prepare_inputs,
    process_logits=logits_processing.process_logits,
    sample=sampling.sample,
    advance_slots=slots.advance_slots,
    snake=snake.snake,
    convolve=convolution.convolve,
    norm_snake=instance_norm.norm_snake,
    bidirectional_lstm=lstm.bidirectional_lstm,
    attend_packed=packed_attention.attend_packed,
)
TRITON = Kernels(
    linear=linear.linear_triton,
    norm_linear=fused_linear.norm_linear_triton,
    add_linear=fused_linear.add_linear_triton,
    attend_frame=frame_attention.attend_frame_triton,
    add_rms_norm=norm.add_rms_norm_triton,
    rope_and_cache=rope.rope_and_cache_triton,
    paged_attention=attention.paged_attention_triton,
    activate=activation.activate_triton,
    fused_moe=experts.fused_moe_triton,
    causal_conv1d=recurrent.causal_conv1d_triton,
    selective_scan=mamba.selective_scan_triton,
    gated_delta_rule=delta_net.gated_delta_rule_triton,
    gated_rms_norm=norm.gated_rms_norm_triton,
    prepare_inputs=slots.prepare_inputs_triton,
    process_logits=logits_processing.process_logits_triton,
    sample=sampling.sample_triton,
    advance_slots=slots.advance_slots_triton,
    snake=snake.snake_triton,
    convolve=convolution.convolve_triton,
    norm_snake=instance_norm.norm_snake_triton,
    bidirectional_lstm=lstm.bidirectional_lstm_triton,
    attend_packed=packed_attention.attend_packed_flash,
    pack=packed.pack,
)
CPU = replace(DEFINITIONS, paged_attention=attention.paged_attention_padded)


def kernels_for(device: torch.device) -> Kernels:
    return TRITON if device.type == "cuda" else CPU
