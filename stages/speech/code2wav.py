"""Qwen3-Omni's vocoder as a stream. Each layer carries its last inputs, so no context is computed twice.

Tensors are [streams, time, channels]. Each transposed convolution lacks its very first block of
samples. Those are computed all the same and zeroed, so that new and old streams share a batch.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from omnistage.stages.checkpoint import Weights
from omnistage.stages.errors import ConfigError
from omnistage.stages.kernels import Kernels


class _Memory:
    """Hands out each layer's part of a stream's state, which is one flat row."""

    def __init__(self) -> None:
        self.size = 0

    def take(self, steps: int, channels: int) -> slice:
        start, self.size = self.size, self.size + steps * channels
        return slice(start, self.size)


def _after_history(x: Tensor, state: Tensor, part: slice) -> Tensor:
    history = state[:, part].unflatten(1, (-1, x.shape[2]))
    joined = torch.cat([history, x], 1)
    history.copy_(joined[:, x.shape[1] :])
    return joined


class _Convolution:
    def __init__(self, weight: Tensor, bias: Tensor, memory: _Memory, dilation: int = 1, groups: int = 1) -> None:
        self._weight = weight[:, :, None].contiguous(memory_format=torch.channels_last)
        self._bias, self._dilation, self._groups = bias, dilation, groups
        self._history = memory.take((weight.shape[2] - 1) * dilation, weight.shape[1] * groups)

    @classmethod
    def causal(
        cls, weights: Weights, shape: tuple[int, int, int], memory: _Memory, dilation: int = 1, groups: int = 1
    ) -> "_Convolution":
        return cls(weights.read("conv.weight", shape), weights.read("conv.bias", shape[:1]), memory, dilation, groups)

    @classmethod
    def transposed(
        cls, weights: Weights, wide: int, narrow: int, rate: int, taps: int, memory: _Memory
    ) -> "_Convolution":
        """As a plain convolution whose output channels are `rate` samples side by side."""
        weight = weights.read("conv.weight", (wide, narrow, taps * rate)).view(wide, narrow, taps, rate)
        weight = weight.flip(2).permute(3, 1, 0, 2).reshape(rate * narrow, wide, taps)
        return cls(weight, weights.read("conv.bias", (narrow,)).repeat(rate), memory)

    def __call__(self, x: Tensor, state: Tensor) -> Tensor:
        if self._weight.shape[3] == 1:
            return F.linear(x, self._weight.flatten(1), self._bias)
        x = _after_history(x, state, self._history)[:, None].permute(0, 3, 1, 2)
        out = F.conv2d(x, self._weight, self._bias, dilation=(1, self._dilation), groups=self._groups)
        return out[:, :, 0].transpose(1, 2)


class _Snake:
    def __init__(self, weights: Weights, channels: int, kernels: Kernels) -> None:
        self._frequency = weights.read("alpha", (channels,)).float().exp()
        self._gain = 1 / (weights.read("beta", (channels,)).float().exp() + 1e-9)
        self._kernels = kernels

    def __call__(self, x: Tensor, silent: Tensor) -> Tensor:
        return self._kernels.snake(x, self._frequency, self._gain, silent)


class _TransformerLayer:
    def __init__(self, config: Any, weights: Weights, memory: _Memory, kernels: Kernels) -> None:
        hidden, inner, self._heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
        self._dim, self._eps, self._kernels = hidden // self._heads, config.rms_norm_eps, kernels
        kv = config.num_key_value_heads * self._dim
        widths = {"q": hidden, "k": kv, "v": kv}
        self._qkv = torch.cat([weights.read(f"self_attn.{n}_proj.weight", (w, hidden)) for n, w in widths.items()])
        self._out = weights.read("self_attn.o_proj.weight", (hidden, hidden))
        self._gate_up = torch.cat([weights.read(f"mlp.{n}_proj.weight", (inner, hidden)) for n in ("gate", "up")])
        self._down = weights.read("mlp.down_proj.weight", (hidden, inner))
        self._norms = [weights.read(f"{name}_layernorm.weight", (hidden,)) for name in ("input", "post_attention")]
        self._scales = [weights.read(f"{name}_layer_scale.scale", (hidden,)) for name in ("self_attn", "mlp")]
        self._history = memory.take(config.sliding_window - 1, 2 * kv)
        self._kv_heads = config.num_key_value_heads

    def __call__(self, x: Tensor, state: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
        """`x` is [streams * time, hidden]."""
        heads = F.linear(self._norm(x, 0), self._qkv).view(len(state), -1, self._heads + 2 * self._kv_heads, self._dim)
        turning = heads[:, :, : -self._kv_heads]
        torch.addcmul(turning * cos, turning.roll(self._dim // 2, -1), sin, out=turning)
        recent = _after_history(heads[:, :, self._heads :].flatten(2), state, self._history)
        keys, values = recent.unflatten(2, (2, -1, self._dim)).permute(2, 0, 3, 1, 4)
        queries = heads[:, :, : self._heads].transpose(1, 2)
        seen = F.scaled_dot_product_attention(queries, keys, values, mask, enable_gqa=self._heads != self._kv_heads)
        x = x.addcmul(F.linear(seen.transpose(1, 2).reshape(x.shape), self._out), self._scales[0])
        inner = self._kernels.gated_silu(F.linear(self._norm(x, 1), self._gate_up))
        return x.addcmul(F.linear(inner, self._down), self._scales[1])

    def _norm(self, x: Tensor, which: int) -> Tensor:
        return self._kernels.add_norm(x, None, self._norms[which], self._eps)[0]


class _Upsampler:
    """A transposed convolution and a ConvNeXt block."""

    def __init__(self, weights: Weights, width: int, rate: int, memory: _Memory) -> None:
        self._stretch = _Convolution.transposed(weights.under("0."), width, width, rate, 1, memory)
        block = weights.under("1.")
        self._depthwise = _Convolution.causal(block.under("dwconv."), (width, 1, 7), memory, groups=width)
        self._norm = block.read("norm.weight", (width,)), block.read("norm.bias", (width,))
        self._up = block.read("pwconv1.weight", (4 * width, width)), block.read("pwconv1.bias", (4 * width,))
        self._down = block.read("pwconv2.weight", (width, 4 * width)), block.read("pwconv2.bias", (width,))
        self._gamma = block.read("gamma", (width,))

    def __call__(self, x: Tensor, state: Tensor) -> Tensor:
        x = self._stretch(x, state).reshape(len(x), -1, x.shape[2])
        normed = F.layer_norm(self._depthwise(x, state), x.shape[2:], *self._norm, eps=1e-6)
        return x.addcmul(F.linear(F.gelu(F.linear(normed, *self._up)), *self._down), self._gamma)


class _Block:
    def __init__(self, weights: Weights, wide: int, rate: int, memory: _Memory, kernels: Kernels) -> None:
        self.rate, self._width = rate, wide // 2
        self._snake = _Snake(weights.under("0."), wide, kernels)
        self._stretch = _Convolution.transposed(weights.under("1."), wide, self._width, rate, 2, memory)
        self._units = []
        for index, dilation in enumerate((1, 3, 9), 2):
            unit, square = weights.under(f"{index}."), (self._width, self._width)
            self._units.append(
                (
                    _Snake(unit.under("act1."), self._width, kernels),
                    _Convolution.causal(unit.under("conv1."), (*square, 7), memory, dilation),
                    _Snake(unit.under("act2."), self._width, kernels),
                    _Convolution.causal(unit.under("conv2."), (*square, 1), memory),
                )
            )

    def __call__(self, x: Tensor, state: Tensor, silent: Tensor) -> Tensor:
        x = self._stretch(self._snake(x, torch.zeros_like(silent)), state).reshape(len(x), -1, self._width)
        for first_snake, wide, second_snake, pointwise in self._units:
            x = x + pointwise(second_snake(wide(first_snake(x, silent), state), silent), state)
        return x


class Code2Wav:
    def __init__(self, config: Any, weights: Weights, kernels: Kernels) -> None:
        if config.attention_bias or config.rope_parameters["rope_type"] != "default":
            raise ConfigError("a code2wav with attention_bias or scaled RoPE is not supported")
        hidden, wide, memory = config.hidden_size, config.decoder_dim, _Memory()
        self.groups, self._window, self._eps = config.num_quantizers, config.sliding_window, config.rms_norm_eps
        self._kernels, device = kernels, weights.device
        self._embedding = weights.read("code_embedding.weight", (config.codebook_size * self.groups, hidden))
        self._offsets = torch.arange(self.groups, device=device) * config.codebook_size
        dim = hidden // config.num_attention_heads
        half = 1.0 / config.rope_parameters["rope_theta"] ** (torch.arange(0, dim, 2, device=device) / dim)
        self._frequencies = torch.cat([-half, half])  # the sign makes the sine rotate a rolled head
        layers = (weights.under(f"pre_transformer.layers.{i}.") for i in range(config.num_hidden_layers))
        self._layers = [_TransformerLayer(config, layer, memory, kernels) for layer in layers]
        self._norm = weights.read("pre_transformer.norm.weight", (hidden,))
        ratios, rates = config.upsampling_ratios, config.upsample_rates
        self._upsamplers = [
            _Upsampler(weights.under(f"upsample.{i}."), hidden, r, memory) for i, r in enumerate(ratios)
        ]
        self._first = _Convolution.causal(weights.under("decoder.0."), (wide, hidden, 7), memory)
        self._blocks = [
            _Block(weights.under(f"decoder.{i + 1}.block."), wide >> i, rate, memory, kernels)
            for i, rate in enumerate(rates)
        ]
        narrow = wide >> len(rates)
        self._last_snake = _Snake(weights.under(f"decoder.{len(rates) + 1}."), narrow, kernels)
        self._last = _Convolution.causal(weights.under(f"decoder.{len(rates) + 2}."), (1, narrow, 7), memory)
        self.state_size = memory.size
        self.frame_samples = math.prod([*ratios, *rates])
        self.missing_samples = sum(math.prod(rates[index:]) for index in range(len(rates)))

    def decode(self, codes: Tensor, starts: Tensor, state: Tensor) -> Tensor:
        """Samples for codes [streams, frames, groups] that follow `starts` frames. Updates `state`.

        A stream's first `missing_samples` are not sound, and the caller drops them.
        """
        streams, frames, _ = codes.shape
        x = F.embedding(codes + self._offsets, self._embedding).mean(2).flatten(0, 1)
        key = starts[:, None] + torch.arange(1 - self._window, frames, device=x.device)
        query = key[:, -frames:, None]
        hidden_keys = (key[:, None] < 0) | (key[:, None] > query) | (key[:, None] <= query - self._window)
        mask = x.new_zeros(hidden_keys.shape).masked_fill_(hidden_keys, -torch.inf)[:, None]
        angles = (query * self._frequencies)[:, :, None]
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer in self._layers:
            x = layer(x, state, cos, sin, mask)
        x = self._kernels.add_norm(x, None, self._norm, self._eps)[0].view(streams, frames, -1)
        for upsampler in self._upsamplers:
            x = upsampler(x, state)
        x, missing = self._first(x, state), 0
        for block in self._blocks:
            missing = (missing + 1) * block.rate
            silent = missing - starts * (x.shape[1] // frames * block.rate)
            x = block(x, state, silent)
        return self._last(self._last_snake(x, silent), state)[:, :, 0].float().clamp(-1, 1)
