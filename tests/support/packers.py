"""Each format's own packer, on one matrix: its stored tensors by suffix, and its own reading of them in float32."""

from types import SimpleNamespace
from unittest import mock

import torch
import transformers

GROUP = 32


def fp8_blocks(weight):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config(weight_block_size=(32, 32)))
    stored = Fp8Quantize(quantizer).convert({"w": weight})
    widened = Fp8Dequantize(quantizer)._dequantize_one(stored["w"], stored["w_scale_inv"], torch.float32)
    return {"weight": stored["w"], "weight_scale_inv": stored["w_scale_inv"]}, widened


def fp8_by_tensor(weight):
    """As ModelOpt lays it out."""
    scale = weight.abs().max() / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.1)}, codes.float() * scale


def modelopt_quantization():
    """ModelOpt decorates a function with `torch.jit.script`, which PyTorch 2.16 lacks. It then runs uncompiled."""
    with mock.patch("torch.jit.script", lambda function: function, create=True):
        import modelopt.torch.quantization

    return modelopt.torch.quantization


def modelopt_nvfp4(weight):
    packed, scale, gain = modelopt_quantization().qtensor.NVFP4QTensor.quantize(weight, 16)
    stored = {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": gain}
    widened = packed.dequantize(torch.float32, scale=scale, double_scale=gain, block_sizes={-1: 16})
    return stored | {"input_scale": torch.tensor(0.1)}, widened


def compressed(**arguments):
    """Its config, and its packer."""
    kind = "pack-quantized" if arguments["num_bits"] == 4 else "float-quantized"

    def packer(weight):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
        from compressed_tensors.quantization.utils import calculate_qparams

        scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**arguments))
        sizes = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "group": (1, GROUP), "block": (32, 32)}
        height, width = sizes[arguments["strategy"]]
        blocks = weight.view(-1, height, weight.shape[1] // width, width)
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights)
        if arguments["strategy"] == "tensor":
            scale, zero = scale[0], zero[0]
        compressor = BaseCompressor.get_value_from_registry(kind)
        stored = compressor.compress({"weight": weight, "weight_scale": scale, "weight_zero_point": zero}, scheme)
        return stored, compressor.decompress(stored, scheme)["weight"]

    groups = {"group_0": {"targets": ["Linear"], "weights": arguments}}
    return {"quant_method": "compressed-tensors", "format": kind, "config_groups": groups}, packer


def _steps(weight):
    linear = torch.nn.Linear(*reversed(weight.shape), bias=False)
    linear.weight.data, groups = weight, weight.unflatten(1, (-1, GROUP))
    scales = ((groups.amax(-1) - groups.amin(-1)) / 15).half().float()
    return linear, scales, (-groups.amin(-1) / scales).round().clamp(1, 15)


def awq(weight):
    from auto_round.export.formats.awq.utils import WQLinear_GEMM, dequantize_gemm

    linear, scales, zeros = _steps(weight)
    layer = WQLinear_GEMM.from_linear(linear, 4, GROUP, scales=scales.T, zeros=zeros.T, device="cpu")
    return layer.state_dict(), dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, GROUP).T


def gptq_layer(stored, group):
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    layer = QuantLinear(4, group, 8 * len(stored["qweight"]), stored["qweight"].shape[1], bias=False)
    layer.qweight, layer.qzeros, layer.scales = stored["qweight"], stored["qzeros"], stored["scales"].float()
    return layer


def gptq(weight, scattered=False):
    """Matrices that take the same input scatter it alike, as they do when it is ordered by its activations."""
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    outputs, inputs = weight.shape
    order = torch.randperm(inputs, generator=torch.Generator().manual_seed(0)) if scattered else torch.arange(inputs)
    linear, scales, zeros = _steps(weight[:, order.argsort()])
    layer, again = (QuantLinear(4, GROUP, inputs, outputs, bias=True) for _ in range(2))
    layer.pack(linear, scales, zeros, device="cpu")
    widened = gptq_layer(layer.state_dict(), GROUP)(torch.eye(inputs)).T
    # This packer groups inputs only in order. So it packs the codes again, scattered, with steps of one.
    linear.weight.data = (widened / scales.repeat_interleave(GROUP, 1) + zeros.repeat_interleave(GROUP, 1))[:, order]
    again.pack(linear, torch.ones_like(scales), 0, device="cpu")
    return layer.state_dict() | {"qweight": again.qweight, "g_idx": (order // GROUP).int()}, widened[:, order]


_INT4, _FP8 = {"num_bits": 4, "type": "int"}, {"num_bits": 8, "type": "float"}
PACKERS = {
    "fp8": ({"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [32, 32]}, fp8_blocks),
    "modelopt": ({"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}, fp8_by_tensor),
    "modelopt nvfp4": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, modelopt_nvfp4),
    "compressed fp8 tensor": compressed(**_FP8, strategy="tensor"),
    "compressed fp8 channel": compressed(**_FP8, strategy="channel"),
    "compressed fp8 block": compressed(**_FP8, strategy="block", block_structure=[32, 32]),
    "compressed w4a16": compressed(**_INT4, strategy="group", group_size=GROUP),
    "compressed w4a16 zeros": compressed(**_INT4, strategy="group", group_size=GROUP, symmetric=False),
    "compressed w4a16 channel": compressed(**_INT4, strategy="channel"),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"}, awq),
    "gptq": ({"quant_method": "gptq", "bits": 4, "group_size": GROUP}, gptq),
    "gptq g_idx": ({"quant_method": "gptq", "bits": 4, "group_size": GROUP}, lambda weight: gptq(weight, True)),
}
