"""An ONNX file's layers as PyTorch functions, by the names of the modules from which they were exported."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Function = Callable[[Tensor], Tensor]


def read_layers(
    path: Path, device: str, is_heavy: Callable[[str], object], heavy_dtype: torch.dtype
) -> tuple[dict[str, Function], dict[str, Tensor]]:
    """The layers that have weights, such as `encoder/F0_proj`, and every stored tensor by its own name.

    A convolution whose name `is_heavy` runs in `heavy_dtype`, on [batch, channels, 1, length] in channels-last order.
    """
    import onnx

    graph = onnx.load(path).graph
    tensors = {own.name: torch.tensor(onnx.numpy_helper.to_array(own), device=device) for own in graph.initializer}
    consumers = {name: node for node in graph.node for name in node.input}
    layers: dict[str, Function] = {}
    for node in graph.node:
        stored = [tensors[name] for name in node.input[1:] if name in tensors]
        if not stored:
            continue
        name = node.name.strip("/").rpartition("/")[0]
        attributes = {own.name: onnx.helper.get_attribute_value(own) for own in node.attribute}
        match node.op_type:
            case "Conv" if is_heavy(name):
                layers[name] = _channels_last_convolution(attributes, *(own.to(heavy_dtype) for own in stored))
            case "Conv" | "ConvTranspose":
                layers[name] = _convolution(node.op_type, attributes, *stored)
            case "Gemm":
                layers[name] = partial(F.linear, weight=stored[0], bias=stored[1])
            case "MatMul":  # a linear layer on a sequence, whose bias is added by the next node
                [bias] = [tensors[own] for own in consumers[node.output[0]].input if own in tensors]
                layers[name] = partial(F.linear, weight=stored[0].T, bias=bias)
            case "LayerNormalization":
                shape = stored[0].shape
                eps = attributes["epsilon"]
                layers[name] = partial(F.layer_norm, normalized_shape=shape, weight=stored[0], bias=stored[1], eps=eps)
            case "LSTM":
                layers[name] = BidirectionalLstm(*stored[:3])
    return layers, tensors


def _convolution(op: str, attributes: Mapping[str, Any], weight: Tensor, bias: Tensor | None = None) -> Function:
    options = {
        "stride": attributes["strides"],
        "padding": attributes["pads"][0],
        "dilation": attributes["dilations"],
        "groups": attributes["group"],
    }
    if op == "Conv":
        return partial(F.conv1d, weight=weight, bias=bias, **options)
    extra = attributes.get("output_padding", 0)
    return partial(F.conv_transpose1d, weight=weight, bias=bias, output_padding=extra, **options)


def _channels_last_convolution(attributes: Mapping[str, Any], weight: Tensor, bias: Tensor) -> Function:
    """PyTorch has that order only for 2-D convolutions. Without it, each call reorders its input and its output."""
    weight = weight[:, :, None].contiguous(memory_format=torch.channels_last)
    options = {
        "stride": (1, *attributes["strides"]),
        "padding": (0, attributes["pads"][0]),
        "dilation": (1, *attributes["dilations"]),
        "groups": attributes["group"],
    }
    return lambda x: F.conv2d(x.to(weight.dtype), weight, bias, **options).to(x.dtype)


class BidirectionalLstm:
    """From [length, features] to [length, 2 * hidden]."""

    def __init__(self, inputs: Tensor, recurrent: Tensor, biases: Tensor) -> None:
        """Each tensor is [direction, gates * hidden, ...]."""
        input_biases, recurrent_biases = biases.chunk(2, 1)
        stored = {"weight_ih": inputs, "weight_hh": recurrent, "bias_ih": input_biases, "bias_hh": recurrent_biases}
        for name, tensor in stored.items():
            input, output, forget, cell = tensor.chunk(4, 1)
            stored[name] = torch.cat([input, forget, cell, output], 1)  # PyTorch's order of the gates
        self.recurrent_weight = stored["weight_hh"]
        self._input_weight = stored["weight_ih"].flatten(0, 1)
        self._bias = (stored["bias_ih"] + stored["bias_hh"]).flatten()
        self._lstm = nn.LSTM(inputs.shape[2], recurrent.shape[2], bidirectional=True, device=inputs.device).eval()
        suffixes = ("_l0", "_l0_reverse")
        self._lstm.load_state_dict({name + end: own for name in stored for end, own in zip(suffixes, stored[name])})

    def __call__(self, x: Tensor) -> Tensor:
        return self._lstm(x)[0]

    def gate_inputs(self, x: Tensor) -> Tensor:
        """[length, directions, gates * hidden]."""
        return F.linear(x, self._input_weight, self._bias).unflatten(1, (2, -1))
