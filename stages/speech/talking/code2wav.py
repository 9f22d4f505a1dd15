"""Qwen3's vocoders as streams. Each layer carries its last inputs, so no context is computed twice.

Tensors are [streams, time, channels]. In Qwen3-Omni each transposed convolution lacks its very first block of
samples. Those are computed all the same and zeroed, so that new and old streams share a batch.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from omnistage.stages.errors import ConfigError
from omnistage.stages.kernels import Kernels
from omnistage.stages.kernels.convolution import Snake
from omnistage.stages.weights.reader import Weights

CHUNK_FRAMES = (1, 2, 4, 8, 16)
STEP_FRAMES = 128  # a larger step is no faster, and delays a first chunk that comes meanwhile

Activate = Callable[..., Tensor]  # of an input, and perhaps its `history`


class LayerBuilder:
    """Builds the layers, giving each its part of a stream's state, which is one flat row."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self.state_size = 0

    def history(self, steps: int, channels: int) -> slice:
        start = self.state_size
        self.state_size = self.state_size + steps * channels
        return slice(start, self.state_size)

    def causal(self, weights: Weights, shape: tuple[int, int, int], dilation: int = 1) -> "_Convolution":
        weight = weights.read("conv.weight", shape).transpose(1, 2)
        return _Convolution(weight, weights.read("conv.bias", shape[:1]), dilation, self)

    def transposed(self, weights: Weights, wide: int, narrow: int, rate: int, taps: int) -> "_Convolution":
        """As a plain convolution whose output channels are `rate` samples side by side."""
        weight = weights.read("conv.weight", (wide, narrow, taps * rate)).view(wide, narrow, taps, rate)
        weight = weight.flip(2).permute(3, 1, 2, 0).reshape(rate * narrow, taps, wide)
        return _Convolution(weight, weights.read("conv.bias", (narrow,)).repeat(rate), 1, self)

    def snake(self, weights: Weights, channels: int) -> Callable[[Tensor], Activate]:
        """The result takes each stream's count of silent steps, and returns the activation."""
        frequency, gain = _read_snake(weights, channels)
        return lambda silent: partial(self.kernels.snake, frequency=frequency, gain=gain, silent=silent)


def _read_snake(weights: Weights, channels: int) -> Snake:
    frequency = weights.read("alpha", (channels,)).float().exp()
    gain = 1 / (weights.read("beta", (channels,)).float().exp() + 1e-9)
    return frequency, gain


def _after_history(x: Tensor, state: Tensor, part: slice, activate: Activate | None = None) -> Tensor:
    """Prepends the stream's history. The activation's kernel does that too, which is quicker than a `cat`."""
    history = state[:, part].unflatten(1, (-1, x.shape[2]))
    joined = activate(x, history=history) if activate else torch.cat([history, x], 1)
    history.copy_(joined[:, x.shape[1] :])
    return joined


class _Convolution:
    def __init__(self, weight: Tensor, bias: Tensor, dilation: int, builder: LayerBuilder) -> None:
        self._weight = weight.contiguous()
        self._bias = bias
        self._dilation = dilation
        self._kernels = builder.kernels
        self._history = builder.history((weight.shape[1] - 1) * dilation, weight.shape[2])

    def __call__(
        self,
        x: Tensor,
        state: Tensor,
        activate: Activate | None = None,
        snake: Snake | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """`activate` comes before it. `snake` and `residual` come after, in the same kernel."""
        if self._weight.shape[1] > 1:
            x = _after_history(x, state, self._history, activate)
        return self._kernels.convolve(x, self._weight, self._bias, self._dilation, snake, residual)


def _head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


class _TransformerLayer:
    def __init__(self, config: Any, weights: Weights, builder: LayerBuilder) -> None:
        hidden_size = config.hidden_size
        intermediate_size = config.intermediate_size
        self._num_heads = config.num_attention_heads
        self._head_dim = _head_dim(config)
        self._eps = config.rms_norm_eps
        self._kernels = builder.kernels
        kv = config.num_key_value_heads * self._head_dim
        widths = {"q": self._num_heads * self._head_dim, "k": kv, "v": kv}
        self._qkv = torch.cat([weights.read(f"self_attn.{n}_proj.weight", (w, hidden_size)) for n, w in widths.items()])
        self._out = weights.read("self_attn.o_proj.weight", (hidden_size, widths["q"]))
        self._gate_up = torch.cat(
            [weights.read(f"mlp.{n}_proj.weight", (intermediate_size, hidden_size)) for n in ("gate", "up")]
        )
        self._down = weights.read("mlp.down_proj.weight", (hidden_size, intermediate_size))
        self._input_norm = weights.read("input_layernorm.weight", (hidden_size,))
        self._mlp_norm = weights.read("post_attention_layernorm.weight", (hidden_size,))
        self._attention_scale = weights.read("self_attn_layer_scale.scale", (hidden_size,))
        self._mlp_scale = weights.read("mlp_layer_scale.scale", (hidden_size,))
        self._history = builder.history(config.sliding_window - 1, 2 * kv)
        self._num_kv_heads = config.num_key_value_heads

    def __call__(self, x: Tensor, state: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
        """`x` is [streams * time, hidden]."""
        heads = F.linear(self._norm(x, self._input_norm), self._qkv).view(
            state.shape[0], -1, self._num_heads + 2 * self._num_kv_heads, self._head_dim
        )
        to_rotate = heads[:, :, : -self._num_kv_heads]
        torch.addcmul(to_rotate * cos, to_rotate.roll(self._head_dim // 2, -1), sin, out=to_rotate)
        recent = _after_history(heads[:, :, self._num_heads :].flatten(2), state, self._history)
        keys, values = recent.unflatten(2, (2, -1, self._head_dim)).permute(2, 0, 3, 1, 4)
        queries = heads[:, :, : self._num_heads].transpose(1, 2)
        output = F.scaled_dot_product_attention(
            queries, keys, values, mask, enable_gqa=self._num_heads != self._num_kv_heads
        )
        x = x.addcmul(F.linear(output.transpose(1, 2).flatten(2).flatten(0, 1), self._out), self._attention_scale)
        activated = self._kernels.gated_silu(F.linear(self._norm(x, self._mlp_norm), self._gate_up))
        return x.addcmul(F.linear(activated, self._down), self._mlp_scale)

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._kernels.add_rms_norm(x, None, weight, self._eps)[0]


class _Upsampler:
    """A transposed convolution and a ConvNeXt block."""

    def __init__(self, weights: Weights, width: int, rate: int, builder: LayerBuilder) -> None:
        self._upsample = builder.transposed(weights.under("0."), width, width, rate, 1)
        block = weights.under("1.")
        self._depthwise = block.read("dwconv.conv.weight", (width, 1, 7)), block.read("dwconv.conv.bias", (width,))
        self._history = builder.history(6, width)
        self._norm = block.read("norm.weight", (width,)), block.read("norm.bias", (width,))
        self._up = block.read("pwconv1.weight", (4 * width, width)), block.read("pwconv1.bias", (4 * width,))
        self._down = block.read("pwconv2.weight", (width, 4 * width)), block.read("pwconv2.bias", (width,))
        self._gamma = block.read("gamma", (width,))

    def __call__(self, x: Tensor, state: Tensor) -> Tensor:
        x = self._upsample(x, state).reshape(x.shape[0], -1, x.shape[2])
        recent = _after_history(x, state, self._history).transpose(1, 2).contiguous()
        mixed = F.conv1d(recent, *self._depthwise, groups=x.shape[2]).transpose(1, 2)
        normed = F.layer_norm(mixed, x.shape[2:], *self._norm, eps=1e-6)
        return x.addcmul(F.linear(F.gelu(F.linear(normed, *self._up)), *self._down), self._gamma)


class _Block:
    def __init__(self, weights: Weights, wide: int, rate: int, builder: LayerBuilder) -> None:
        self.rate = rate
        self._width = wide // 2
        self._snake = builder.snake(weights.under("0."), wide)
        self._upsample = builder.transposed(weights.under("1."), wide, self._width, rate, 2)
        self._units = []
        for index, dilation in enumerate((1, 3, 9), 2):
            unit = weights.under(f"{index}.")
            square = (self._width, self._width)
            self._units.append(
                (
                    builder.snake(unit.under("act1."), self._width),
                    builder.causal(unit.under("conv1."), (*square, 7), dilation),
                    _read_snake(unit.under("act2."), self._width),
                    builder.causal(unit.under("conv2."), (*square, 1)),
                )
            )

    def __call__(self, x: Tensor, state: Tensor, silent: Tensor) -> Tensor:
        x = self._upsample(x, state, self._snake(torch.zeros_like(silent))).reshape(x.shape[0], -1, self._width)
        for first_snake, wide, second_snake, pointwise in self._units:
            # The second snake zeroes no silent steps: no later step reads them through the pointwise convolution.
            x = pointwise(wide(x, state, first_snake(silent), second_snake), state, residual=x)
        return x


class Code2Wav:
    """Qwen3-Omni's. Another may differ in what stands on each side of the transformer."""

    missing_blocks = 1  # at the start of each transposed convolution

    def __init__(self, config: Any, weights: Weights, kernels: Kernels) -> None:
        if config.attention_bias or config.rope_parameters["rope_type"] != "default":
            raise ConfigError("a code2wav with attention_bias or scaled RoPE is not supported")
        hidden_size = config.hidden_size
        wide = config.decoder_dim
        builder = LayerBuilder(kernels)
        self.groups = config.num_quantizers
        self._window = config.sliding_window
        self._eps = config.rms_norm_eps
        self._kernels = kernels
        device = weights.device
        latent = self._read_ends(config, weights, builder)
        self._offsets = torch.arange(self.groups, device=device) * config.codebook_size
        dim = _head_dim(config)
        half = 1.0 / config.rope_parameters["rope_theta"] ** (torch.arange(0, dim, 2, device=device) / dim)
        self._frequencies = torch.cat([-half, half])  # the sign makes the sine rotate a rolled head
        layers = (weights.under(f"pre_transformer.layers.{i}.") for i in range(config.num_hidden_layers))
        self._layers = [_TransformerLayer(config, layer, builder) for layer in layers]
        self._norm = weights.read("pre_transformer.norm.weight", (hidden_size,))
        ratios = config.upsampling_ratios
        rates = config.upsample_rates
        self._upsamplers = [
            _Upsampler(weights.under(f"upsample.{i}."), latent, r, builder) for i, r in enumerate(ratios)
        ]
        self._first = builder.causal(weights.under("decoder.0."), (wide, latent, 7))
        self._blocks = [
            _Block(weights.under(f"decoder.{i + 1}.block."), wide >> i, rate, builder) for i, rate in enumerate(rates)
        ]
        narrow = wide >> len(rates)
        self._last_snake = builder.snake(weights.under(f"decoder.{len(rates) + 1}."), narrow)
        self._last = builder.causal(weights.under(f"decoder.{len(rates) + 2}."), (1, narrow, 7))
        self.state_size = builder.state_size
        self.frame_samples = math.prod([*ratios, *rates])
        self.missing_samples = self.missing_blocks * sum(math.prod(rates[index:]) for index in range(len(rates)))

    def _read_ends(self, config: Any, weights: Weights, builder: LayerBuilder) -> int:
        """Reads what `_before_transformer` and `_after_transformer` need, and gives the width that leaves."""
        shape = config.codebook_size * self.groups, config.hidden_size
        self._embedding = weights.read("code_embedding.weight", shape)
        return config.hidden_size

    def _before_transformer(self, embeds: Tensor, state: Tensor) -> Tensor:
        return embeds.mean(2)

    def _after_transformer(self, x: Tensor) -> Tensor:
        return x

    def decode(self, codes: Tensor, starts: Tensor, state: Tensor) -> Tensor:
        """Samples for codes [streams, frames, groups] that follow `starts` frames. Updates `state`.

        A stream's first `missing_samples` are not audio, and the caller drops them.
        """
        streams, frames, _ = codes.shape
        x = self._before_transformer(F.embedding(codes + self._offsets, self._embedding), state).flatten(0, 1)
        key = starts[:, None] + torch.arange(1 - self._window, frames, device=x.device)
        query = key[:, -frames:, None]
        masked_keys = (key[:, None] < 0) | (key[:, None] > query) | (key[:, None] <= query - self._window)
        mask = x.new_zeros(masked_keys.shape).masked_fill_(masked_keys, -torch.inf)[:, None]
        angles = (query * self._frequencies)[:, :, None]
        cos = angles.cos().to(x.dtype)
        sin = angles.sin().to(x.dtype)
        for layer in self._layers:
            x = layer(x, state, cos, sin, mask)
        x = self._after_transformer(self._kernels.add_rms_norm(x, None, self._norm, self._eps)[0]).view(
            streams, frames, -1
        )
        for upsampler in self._upsamplers:
            x = upsampler(x, state)
        x = self._first(x, state)
        missing = 0
        for block in self._blocks:
            missing = (missing + self.missing_blocks) * block.rate
            silent = missing - starts * (x.shape[1] // frames * block.rate)
            x = block(x, state, silent)
        return self._last(x, state, self._last_snake(silent))[:, :, 0].float().clamp(-1, 1)
