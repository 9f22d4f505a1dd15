"""The decoders that are not built like Llama, against one whole pass of transformers over each sequence."""

import json
import random
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from omnistage.cluster.bench.checks import agreement
from omnistage.cluster.bench.checks.outcome import relative_error
from omnistage.stages.errors import ConfigError
from omnistage.stages.kernels import DEFINITIONS
from omnistage.stages.kernels.attention import BLOCK_SIZE
from omnistage.stages.loading.checkpoint import Weights
from omnistage.stages.request.chunks import RawPrompt
from omnistage.stages.runners.backbone import Backbone
from support.decoders import ask, check, words
from support.harness import run_all
from support.media import CAT, COFFEE
from support.models import (
    Question,
    backbone,
    checkpoint,
    context,
    noise,
    photo,
    processed,
)

NAMES = ["ernie", "phi4", "gemma4", "gemma4_moe", "gemma4_unified", "nemotron", "qwen3_5_moe"]
families = pytest.mark.parametrize("name", NAMES)


def cramped(name, blocks, **config):
    folder = checkpoint(name)[0]
    block_gb = Backbone(context(folder)).model.decoder.new_cache(BLOCK_SIZE).nbytes / 2**30
    return Backbone(context(folder, kv_cache_gb=(blocks + 1.5) * block_gb, **config))


@families
@pytest.mark.parametrize(
    ("device", "ranks"),
    [("cpu", 1), pytest.param("cpu", 2, marks=pytest.mark.extended), pytest.param("cuda", 1, marks=pytest.mark.gpu)],
)
def test_text_in_a_mixed_batch_under_chunked_prefill(name, device, ranks):
    """The longest prompt passes Gemma's window and Phi's short context, and the next grows past that context."""
    runner = backbone(context(checkpoint(name)[0], device, max_step_tokens=29, max_logits_len=7), ranks)
    check(runner, name, [words(length, length) for length in (75, 1, 60, 16)], "all")


@families
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.extended) for seed in (1, 2))])
def test_preemption_prefix_hits_and_reused_state_slots_change_nothing(name, seed):
    rng = random.Random(seed)
    runner = cramped(name, 8, max_batch=4, max_step_tokens=rng.randint(9, 50))
    runner.engine.steps.depth = 1 + (seed % 2 == 0)
    prompts = [words(shared) + words(rng.randint(1, 4), index) for index, shared in enumerate((44, 60, 9, 44, 33, 60))]
    assert any(check(runner, name, prompts, count=22))
    assert runner.metrics()["preemptions_total"]


def test_a_prefix_is_shared_only_between_sequences_with_the_same_rope():
    runner = Backbone(context(checkpoint("phi4")[0]))
    hits = [check(runner, "phi4", [words(length)], count=2) for length in (50, 90, 40, 70)]
    assert hits == [[0], [0], [32], [64]]


@pytest.mark.parametrize("name", ["nemotron", "qwen3_5"])
def test_a_prefix_hit_ends_where_a_state_was_saved(name):
    runner, shared = Backbone(context(checkpoint(name)[0])), words(40)
    first, second, third = (shared + words(30, seed) for seed in (1, 2, 3))
    hits = [check(runner, name, [ids], count=2) for ids in (first, first + words(9), second, third)]
    assert hits == [[0], [64], [0], [32]]
    assert check(runner, name, [third, first, third, second]) == [64] * 4


def test_a_prefix_is_shared_only_between_sequences_with_the_same_lora():
    runner, history = Backbone(context(checkpoint("phi4")[0])), (("system", "Be brief. " * 10),)
    media = [{}, {"sounds": (noise(0.3),)}, {"pictures": (photo(CAT, (100, 100)),)}]
    first, again = ([ask(runner, "phi4", Question(text, history=history, **own)) for own in media] for text in "AB")
    assert first == [0, 0, 0] and min(again) >= 64


@pytest.mark.parametrize("name", ["gemma4_moe", "gemma4_unified"])
def test_a_picture_that_attends_both_ways_survives_small_chunks_and_a_prefix_hit_inside_it(name):
    runner, picture = Backbone(context(checkpoint(name)[0], max_step_tokens=7)), photo(CAT, (120, 120))
    assert ask(runner, name, Question("What?", (picture,))) == 0
    assert ask(runner, name, Question("What?", (photo(COFFEE, (120, 120)),))) == 0
    ids = processed(*checkpoint(name), Question("Who?", (picture,)))["input_ids"][0]
    hit = ask(runner, name, Question("Who?", (picture,)))
    assert ids[hit - 1] == ids[hit] == checkpoint(name)[1].config.image_token_id


def test_phi4s_sliding_window(monkeypatch):
    folder, model = checkpoint("phi4")
    monkeypatch.setattr(model.config, "sliding_window", 11)
    check(Backbone(replace(context(folder), hf_overrides={"sliding_window": 11})), "phi4", [words(30)])


def test_gemma_embeds_a_placeholder_with_no_medium_as_padding():
    folder, model = checkpoint("gemma4")
    check(Backbone(context(folder)), "gemma4", [[*words(5), model.config.audio_token_id, 7]], count=1)


@pytest.mark.parametrize("name", ["ernie", "nemotron"])
def test_tensors_under_the_names_of_todays_modules(name, tmp_path):
    folder, model = checkpoint(name)
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    assert any(".experts.0." in key for key in load_file(folder / "model.safetensors")), "saved as published"
    save_file({key: tensor.clone() for key, tensor in model.state_dict().items()}, tmp_path / "model.safetensors")
    check(backbone(context(tmp_path), 2), name, [words(20)], count=2)


@pytest.mark.extended
@families
def test_dummy_weights(name):
    runner = Backbone(replace(context(checkpoint(name)[0]), load_format="dummy"))
    request = {"prompt": RawPrompt(words(20)), "sampling": {"max_tokens": 2}, "request": {"output_logits": "all"}}
    [result] = run_all(runner, [(request, ["text", "logits"])])
    assert np.concatenate(result["logits"]).std() > 0


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("ernie", "use_bias", True),
        ("gemma4", "use_bidirectional_attention", "all"),
        ("gemma4_unified", "hidden_activation", "relu"),
        ("nemotron", "moe_latent_size", 16),
        ("nemotron", "time_step_limit", [0.0, 1.0]),
        ("nemotron", "mamba_hidden_act", "gelu"),
        ("qwen3_5", "output_gate_type", "sigmoid"),
        ("qwen3_5", "layer_types", ["linear_attention"] * 3),
        ("qwen3_5", "layer_types", ["linear_attention", "full_attention", "sliding_attention"]),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(name, option, value):
    with pytest.raises(ConfigError, match=option):
        Backbone(replace(context(checkpoint(name)[0]), hf_overrides={"text_config": {option: value}}))


@pytest.mark.parametrize("fault", ["use_dora", "lm_head", "no [*].safetensors"])
def test_a_lora_that_would_be_applied_only_in_part_is_refused(fault, tmp_path):
    shutil.copytree(checkpoint("phi4")[0], tmp_path, dirs_exist_ok=True)
    config, tensors = (tmp_path / "speech-lora" / name for name in ("adapter_config.json", "adapter_model.safetensors"))
    if fault == "use_dora":
        config.write_text(json.dumps(json.loads(config.read_text()) | {fault: True}))
    elif fault == "lm_head":
        save_file(load_file(tensors) | {"lm_head.lora_A.weight": torch.ones(1)}, tensors.with_stem("more"))
    else:
        tensors.unlink()
    with pytest.raises(ConfigError, match=fault):
        Backbone(context(tmp_path))


LAYERS = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
LONG_ROPE |= {"short_factor": [1.0] * 48, "long_factor": np.geomspace(1, 40, 48).tolist()}
REAL_WIDTHS = {
    "ernie": {"model_type": "ernie4_5_vl_moe", "text_config": {"num_hidden_layers": 3}},
    "phi4": {
        "model_type": "phi4_multimodal", "num_hidden_layers": 3, "num_attention_heads": 24,
        "rope_parameters": LONG_ROPE, "original_max_position_embeddings": 1024,
    },
    "gemma4": {
        "model_type": "gemma4",
        "text_config": LAYERS | {
            "num_kv_shared_layers": 2, "final_logit_softcapping": 30.0,
            "enable_moe_block": True, "num_experts": 32, "top_k_experts": 8, "moe_intermediate_size": 704,
        },
    },
    "gemma4_unified": {
        "model_type": "gemma4_unified",
        "text_config": LAYERS | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    },
    "nemotron": {
        "model_type": "nemotron_h_omni",
        "text_config": {
            "hybrid_override_pattern": "ME*M-", "hidden_size": 2688, "mamba_num_heads": 64, "num_key_value_heads": 2,
            "n_routed_experts": 32, "num_experts_per_tok": 6, "moe_intermediate_size": 1856,
            "moe_shared_expert_intermediate_size": 3712, "intermediate_size": 1856, "routed_scaling_factor": 2.5,
        },
    },
    "qwen3_5": {"model_type": "qwen3_5", "text_config": {"num_hidden_layers": 4}},
    "qwen3_5_moe": {"model_type": "qwen3_5_moe", "text_config": {"num_hidden_layers": 4, "num_experts": 32}},
}  # fmt: skip


def tamed(weights, name, shape, invent=Weights._invent):
    """Gemma does not scale its attention scores, so with gains of one any rounding would change everything."""
    tensor = invent(weights, name, shape)
    if name.endswith("k_norm.weight"):
        return tensor / 16
    return tensor + 1 if name.endswith(("scale", "scalar")) else tensor


def with_near_ties_reversed(x, router_logits, gate_up, down, routing, *others):
    """The definition, but a token's last expert gives way to the next one where bfloat16 cannot tell them apart."""
    scores, experts = (router_logits.sigmoid() + routing.bias).topk(routing.top_k + 1)
    tied = (scores[:, -2] - scores[:, -1] < torch.finfo(torch.bfloat16).eps / 2).nonzero()[:, 0]
    router_logits = router_logits.index_put((tied, experts[tied, -2]), router_logits.new_tensor(-torch.inf))
    return DEFINITIONS.fused_moe(x, router_logits, gate_up, down, routing, *others)


def error_from_the_nearer(other_exact, found, exact):
    is_nearer = (found - other_exact).norm(dim=1, keepdim=True) < (found - exact).norm(dim=1, keepdim=True)
    return relative_error(found, torch.where(is_nearer, other_exact, exact))


@pytest.mark.gpu
@pytest.mark.parametrize("name", REAL_WIDTHS)
def test_bfloat16_kernels_and_graphs_agree_with_the_definitions_at_real_width(name, tmp_path, monkeypatch):
    monkeypatch.setattr(Weights, "_invent", tamed)
    (tmp_path / "config.json").write_text(json.dumps(REAL_WIDTHS[name]))
    (tmp_path / "tokenizer.json").touch()
    own = replace(context(tmp_path, "cuda"), load_format="dummy")
    if name == "nemotron":  # its last expert weighs as much as its first, so a tie has two answers that are far apart
        kernels = replace(DEFINITIONS, fused_moe=with_near_ties_reversed)
        other_exact = agreement.fixed_logits(own, "float32", kernels)
        monkeypatch.setattr(agreement, "relative_error", partial(error_from_the_nearer, other_exact))
    errors = agreement.measure_agreement(own)
    print(name, errors)
    assert errors.holds and errors.pytorch < 0.25  # past that, anything would agree
