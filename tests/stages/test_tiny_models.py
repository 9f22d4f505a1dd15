"""The engine against transformers on tiny random checkpoints, on one rank and several."""

import functools
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from omnistage.stages.chunks import RawPrompt
from support.harness import run_all
from support.media import CAT, COFFEE
from support.models import Question, backbone, checkpoint, context, encode, photo, processed, relative_error, tokens

ROWS = {"output_logits": "all", "output_last_hidden_state": "all"}
PORTS = ["text", "prompt_ids", "logits", "last_hidden_state"]
GREEDY = {"max_tokens": 20, "temperature": 0, "ignore_eos": True}
PICTURE_QUESTIONS = [
    Question("Compare these two.", pictures=(photo(CAT, (170, 120)), photo(COFFEE, (60, 200)))),
    Question("And with none?"),
    Question("", pictures=(photo(COFFEE, (112, 112)),), history=(("user", "Hi"), ("assistant", "Hello"))),
]
seeing_families = pytest.mark.parametrize(
    "name", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "internvl", "glm4v", "glm_ocr"]
)
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def logits_of(model, hidden):
    logits = getattr(model, "language_model", model).lm_head(hidden)
    cap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
    return cap * torch.tanh(logits / cap) if cap else logits


@torch.inference_mode()
def reference(model, inputs):
    out = model.generate(
        **inputs, max_new_tokens=20, do_sample=False, output_hidden_states=True, return_dict_in_generate=True
    )
    hidden = torch.cat([step[-1][0] for step in out.hidden_states])
    return out.sequences[0].tolist(), hidden, logits_of(model, hidden)


@functools.cache
def picture_references(name="qwen2_5_vl"):
    folder, model = checkpoint(name)
    return [reference(model, processed(folder, model, question)) for question in PICTURE_QUESTIONS]


def check(runner, inputs, references):
    results = run_all(runner, [(each | {"sampling": GREEDY, "request": ROWS}, PORTS) for each in inputs])
    for result, (sequence, hidden, logits) in zip(results, references, strict=True):
        generated = tokens(result)
        assert result["prompt_ids"][0].ids.tolist() + generated == sequence
        assert relative_error(np.concatenate(result["last_hidden_state"]), hidden) < 1e-4
        assert relative_error(np.concatenate(result["logits"]), logits) < 1e-4
    assert runner.metrics()["kv_blocks_used"] == 0


@pytest.mark.parametrize(
    ("name", "ranks"), [("llama", 1), ("llama", 2), ("llama", 4), ("qwen2", 4), ("qwen3", 1), ("qwen3", 4)]
)
def test_text_models(name, ranks):
    folder, model = checkpoint(name)
    prompts = [np.random.default_rng(length).integers(500, size=length).tolist() for length in (1, 16, 75)]
    references = [reference(model, {"input_ids": torch.tensor([ids])}) for ids in prompts]
    runner = backbone(context(folder, max_step_tokens=32, max_logits_len=7), ranks)
    check(runner, [{"prompt": RawPrompt(ids)} for ids in prompts], references)


@seeing_families
@pytest.mark.parametrize(("device", "ranks"), [("cpu", 1), ("cpu", 2), pytest.param("cuda", 1, marks=pytest.mark.gpu)])
def test_a_mixed_batch_with_pictures_of_two_sizes_under_chunked_prefill(name, device, ranks):
    own = context(checkpoint(name)[0], device, max_step_tokens=29)
    check(backbone(own, ranks), encode(own, PICTURE_QUESTIONS), picture_references(name))


def test_experts_stored_transposed_as_qwen3_vl_moe_is_published(tmp_path):
    folder, model = checkpoint("qwen3_vl_moe")
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    tensors = {name: (t.mT if ".experts." in name else t).contiguous() for name, t in model.state_dict().items()}
    save_file(tensors, tmp_path / "model.safetensors")
    own = context(tmp_path)
    check(backbone(own, 2), encode(own, PICTURE_QUESTIONS), picture_references("qwen3_vl_moe"))


def test_qwen2_5_vl_on_four_ranks():
    own = context(checkpoint("qwen2_5_vl")[0])
    check(backbone(own, 4), encode(own, PICTURE_QUESTIONS), picture_references())


@seeing_families
def test_another_picture_or_a_wrong_position_would_be_noticed(name):
    own, question = context(checkpoint(name)[0]), PICTURE_QUESTIONS[0]
    swapped = replace(question, pictures=(photo(COFFEE, (170, 120)), question.pictures[1]))
    other_picture, misplaced = encode(own, [swapped, question])
    misplaced["image"][0][0].positions[1 if name != "internvl" else 0, 2] += 1
    for inputs in (other_picture, misplaced):
        with pytest.raises(AssertionError):
            check(backbone(own), [inputs], picture_references(name)[:1])


@devices
@pytest.mark.parametrize("overlap", [False, True])
def test_qwen2_5_vl_under_chunked_prefill_and_preemption(device, overlap):
    own = context(checkpoint("qwen2_5_vl")[0], device, max_step_tokens=13, kv_cache_gb=9.5 * 16 * 512 / 2**30)
    runner = backbone(own)
    runner.engine._overlap = overlap
    check(runner, encode(own, PICTURE_QUESTIONS) * 2, picture_references() * 2)
    assert runner.metrics()["preemptions_total"]
