"""Triton kernels, each beside the PyTorch function that defines it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from omnistage.stages.kernels import (
    activation,
    attention,
    convolution,
    experts,
    norm,
    packed_attention,
    rope,
    sampling,
    snake,
)


@dataclass(frozen=True)
class Kernels:
    add_norm: Callable[..., tuple[Tensor, Tensor]]
    rotate_and_store: Callable[..., Tensor]
    attend: Callable[..., Tensor]
    gated_silu: Callable[..., Tensor]
    mix_experts: Callable[..., Tensor]
    draw: Callable[..., Tensor]
    snake: Callable[..., Tensor]
    convolve: Callable[..., Tensor]
    attend_packed: Callable[..., Tensor]


DEFINITIONS = Kernels(
    norm.add_norm,
    rope.rotate_and_store,
    attention.attend,
    activation.gated_silu,
    experts.mix_experts,
    sampling.draw,
    snake.snake,
    convolution.convolve,
    packed_attention.attend_packed,
)
TRITON = Kernels(
    norm.add_norm_triton,
    rope.rotate_and_store_triton,
    attention.attend_triton,
    activation.gated_silu_triton,
    experts.mix_experts_triton,
    sampling.draw_triton,
    snake.snake_triton,
    convolution.convolve_triton,
    packed_attention.attend_packed_flash,
)


def kernels_for(device: torch.device) -> Kernels:
    return TRITON if device.type == "cuda" else DEFINITIONS
