"""Run in build/quantisers, as `by_pinned_writer.py FORMAT FROM TO`. TO also gets the writer's own reading of it.

GPTQModel pins another protobuf than Ray's, and today's compressed-tensors no longer writes `g_idx`.
"""

import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

GROUP = 64
format, folder, out = sys.argv[1:]


def by_gptqmodel():
    """Real GPTQ, in the order of its activations, with zero points."""
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    options = {"desc_act": True, "sym": False, "offload_to_disk": False, "pack_impl": "original", "device": "cpu"}
    model = GPTQModel.load(folder, QuantizeConfig(bits=4, group_size=GROUP, format=format, **options))
    model.quantize((Path(__file__).parents[3] / "LICENSE").read_text().split("\n\n"), backend=BACKEND.TORCH)
    model.save(out)
    modules = GPTQModel.load(out, backend=BACKEND.TORCH, device="cpu", dtype=torch.float16).model.named_modules()
    widened = {}
    for name, module in modules:
        if hasattr(module, "qweight"):
            module.scales = module.scales.float()
            widened[f"{name}.weight"] = module.dequantize_weight().T
    return widened


def by_compressed_tensors():
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    weights = {"num_bits": 4, "strategy": "group", "group_size": GROUP, "actorder": "group"}
    config = QuantizationConfig(config_groups={"all": {"targets": ["Linear"], "weights": weights}}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    modules = {name: module for name, module in model.named_modules() if hasattr(module, "weight_g_idx")}
    for module in modules.values():
        order = torch.randperm(module.in_features, generator=torch.Generator().manual_seed(0))
        groups, scheme = module.weight[:, order].unflatten(1, (-1, GROUP)), module.quantization_scheme.weights
        module.weight_scale.data, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme)
        module.weight_g_idx.data = (order.argsort() // GROUP).int()
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(out)
    compressor.update_config(out)
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(out)
    compressor.decompress_model(model)
    return {f"{name}.weight": module.weight for name, module in modules.items()}


with torch.no_grad():
    widened = by_compressed_tensors() if format == "pack-quantized" else by_gptqmodel()
save_file({name: weight.float().contiguous() for name, weight in widened.items()}, Path(out, "widened"))
