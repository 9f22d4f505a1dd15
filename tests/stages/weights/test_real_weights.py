"""SmolLM2-135M, as each format's own writer saves it, and what rounding it on load costs."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from omnistage.stages.kernels import CPU
from omnistage.stages.loading.hub import fetch_checkpoint
from omnistage.stages.request.chunks import RawPrompt
from omnistage.stages.weights.matrix import PlainMatrix
from omnistage.stages.weights.online import quantise
from support.callers import python_of, run_caller
from support.harness import run_one
from support.models import backbone, context, relative_error
from support.packers import gptq_layer, modelopt_quantization

pytestmark = pytest.mark.extended
TEXT, GROUP = (Path(__file__).parents[3] / "LICENSE").read_text(), 64


@pytest.fixture(scope="module")
def folder():
    return fetch_checkpoint("HuggingFaceTB/SmolLM2-135M")


def ids_of(folder, count):
    return transformers.AutoTokenizer.from_pretrained(folder).encode(" ".join(TEXT.split()))[:count]


def logits(folder, ids, ranks=1, **config):
    inputs = {"prompt": RawPrompt(ids), "sampling": {"max_tokens": 1}, "request": {"output_logits": "all"}}
    runner = backbone(context(folder, max_model_len=len(ids) + 1, **config), ranks)
    return torch.from_numpy(np.concatenate(run_one(runner, inputs, ["logits"])["logits"]))


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def by_compressed_tensors(folder, out, preset):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    model, scheme = load(folder), preset_name_to_scheme(preset, ["Linear"])
    if scheme.weights.group_size:
        scheme.weights.group_size = GROUP
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"]))
    for module in filter(lambda module: hasattr(module, "weight_scale"), model.modules()):
        groups = module.weight.view(*module.weight_scale.shape, -1)
        module.weight_scale.data, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.data = zero
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(out)
    compressor.update_config(out)
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(out)
    compressor.decompress_model(model)
    widened = load(folder)
    widened.load_state_dict({name: model.state_dict()[name] for name in widened.state_dict()})
    return out, widened


def by_auto_round(folder, out, format):
    from auto_round import AutoRound
    from auto_round.export.formats.awq.utils import dequantize_gemm

    options = {"group_size": GROUP, "sym": format == "auto_gptq", "iters": 0, "disable_opt_rtn": True}
    AutoRound(str(folder), scheme="W4A16", device_map="cpu", **options).quantize_and_save(str(out), format=format)
    [config] = out.rglob("config.json")
    widened, stored = load(folder), {}
    for path in config.parent.glob("*.safetensors"):
        stored |= load_file(path)
    for name, module in widened.model.layers.named_modules(prefix="model.layers"):
        if isinstance(module, torch.nn.Linear):
            own = {part: stored[f"{name}.{part}"] for part in ("qweight", "qzeros", "scales")}
            if format == "auto_gptq":
                module.weight.data = gptq_layer(own, GROUP)(torch.eye(module.in_features)).T
            else:
                module.weight.data = dequantize_gemm(own["qweight"], own["qzeros"], own["scales"].float(), 4, GROUP).T
    return config.parent, widened


def by_modelopt(folder, out, format):
    quantization = modelopt_quantization()
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model, widened, ids = load(folder).bfloat16(), load(folder), torch.tensor([ids_of(folder, 24)])
    export_hf_checkpoint(quantization.quantize(model, getattr(quantization, format), lambda m: m(ids)), export_dir=out)
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(out)
    stored = load_file(out / "model.safetensors")
    for name, module in widened.model.layers.named_modules(prefix="model.layers"):
        if isinstance(module, torch.nn.Linear) and format.startswith("NVFP4"):
            scales = {"scale": stored[f"{name}.weight_scale"], "double_scale": stored[f"{name}.weight_scale_2"]}
            packed = NVFP4QTensor(module.weight.shape, torch.float32, stored[f"{name}.weight"])
            module.weight.data = packed.dequantize(block_sizes={-1: 16}, **scales)
        elif isinstance(module, torch.nn.Linear):
            module.weight.data = stored[f"{name}.weight"].float() * stored[f"{name}.weight_scale"]
    return out, widened


@pytest.mark.parametrize(
    ("writer", "format"),
    [
        (by_modelopt, "FP8_DEFAULT_CFG"),
        (by_modelopt, "NVFP4_DEFAULT_CFG"),
        (by_compressed_tensors, "FP8_DYNAMIC"),
        (by_compressed_tensors, "W4A16_ASYM"),
        (by_auto_round, "auto_gptq"),
        (by_auto_round, "auto_awq"),
    ],
)
@torch.no_grad()
def test_a_writers_checkpoint_gives_the_logits_of_the_same_widened(folder, tmp_path, writer, format):
    (out, widened), ids = writer(folder, tmp_path, format), ids_of(folder, 24)
    assert (out / "model.safetensors").stat().st_size < 0.9 * (folder / "model.safetensors").stat().st_size
    assert relative_error(logits(out, ids), widened(torch.tensor([ids])).logits[0]) < 1e-4


def test_the_perplexity_that_each_option_costs(folder, monkeypatch):
    ids = ids_of(folder, 1024)

    def perplexity(**config):
        found = float(
            torch.nn.functional.cross_entropy(logits(folder, ids, **config)[:-1], torch.tensor(ids[1:])).exp()
        )
        print(f"{config}: {found:.2f}")
        return found

    plain = perplexity()
    assert perplexity(quantization="fp8") < 1.05 * plain and perplexity(kv_cache_dtype="fp8") < 1.05 * plain
    assert plain < perplexity(quantization="int4") < 2 * plain

    def in_fp8(weight, bias=None):
        """As a GPU prefills, but with the head's rows rounded too."""
        return lambda x: torch.nn.functional.linear(quantise(PlainMatrix(x), "fp8").dequantised(), weight, bias)

    monkeypatch.setattr("omnistage.stages.llm.model.kernels_for", lambda _: replace(CPU, linear=in_fp8))
    assert perplexity(quantization="fp8") < 1.1 * plain


@pytest.mark.parametrize("format", ["gptq", "gptq_v2", "pack-quantized"])
@torch.no_grad()
def test_a_checkpoint_in_activation_order_gives_the_logits_of_its_writers_reading(folder, tmp_path, format):
    """Of the first two layers, since GPTQ itself is slow on a CPU."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16, num_hidden_layers=2)
    model.save_pretrained(cut := tmp_path / "cut")
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(cut)
    script, out = Path(__file__).with_name("by_pinned_writer.py"), tmp_path / "out"
    settings = {"HF_HUB_OFFLINE": "1", "GPTQMODEL_CPU_WORKERS": "2", "TORCHDYNAMO_DISABLE": "1"}
    run_caller(python_of("quantisers"), script, format, cut, out, folder=tmp_path, **settings)
    declared = json.loads((out / "config.json").read_text())["quantization_config"]
    orders = [order for name, order in load_file(out / "model.safetensors").items() if name.endswith("g_idx")]
    assert declared["format"] == format and len(orders) == 14 and all((order.diff() < 0).any() for order in orders)
    assert not model.float().load_state_dict(load_file(out / "widened"), strict=False).unexpected_keys
    ids = ids_of(folder, 24)
    expected = model(torch.tensor([ids])).logits[0]
    for ranks in (1, 2):
        assert relative_error(logits(out, ids, ranks), expected) < 1e-4
