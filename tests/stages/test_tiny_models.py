"""The engine against transformers on tiny random checkpoints, on one rank and several."""

import functools

import numpy as np
import pytest
import torch

from omnistage.stages.chunks import RawPrompt
from support.harness import run_all
from support.media import CAT, COFFEE
from support.models import Question, backbone, checkpoint, context, encode, photo, qwen_inputs, relative_error, tokens

ROWS = {"output_logits": "all", "output_last_hidden_state": "all"}
PORTS = ["text", "prompt_ids", "logits", "last_hidden_state"]
GREEDY = {"max_tokens": 20, "temperature": 0, "ignore_eos": True}
PICTURE_QUESTIONS = [
    Question("Compare these two.", pictures=(photo(CAT, (170, 120)), photo(COFFEE, (60, 200)))),
    Question("And with none?"),
    Question("", pictures=(photo(COFFEE, (112, 112)),), history=(("user", "Hi"), ("assistant", "Hello"))),
]
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@torch.inference_mode()
def reference(model, inputs):
    out = model.generate(
        **inputs, max_new_tokens=20, do_sample=False, output_hidden_states=True, return_dict_in_generate=True
    )
    hidden = torch.cat([step[-1][0] for step in out.hidden_states])
    return out.sequences[0].tolist(), hidden, model.lm_head(hidden)


@functools.cache
def picture_references():
    folder, model = checkpoint("qwen2_5_vl")
    return [reference(model, qwen_inputs(folder, model, question)) for question in PICTURE_QUESTIONS]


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


@pytest.mark.parametrize("ranks", [1, 4])
def test_qwen2_5_vl_with_pictures_of_two_sizes(ranks):
    own = context(checkpoint("qwen2_5_vl")[0])
    check(backbone(own, ranks), encode(own, PICTURE_QUESTIONS), picture_references())


@devices
@pytest.mark.parametrize("overlap", [False, True])
def test_qwen2_5_vl_under_chunked_prefill_and_preemption(device, overlap):
    own = context(checkpoint("qwen2_5_vl")[0], device, max_step_tokens=13, kv_cache_gb=9.5 * 16 * 512 / 2**30)
    runner = backbone(own)
    runner.engine._overlap = overlap
    check(runner, encode(own, PICTURE_QUESTIONS) * 2, picture_references() * 2)
    assert runner.metrics()["preemptions_total"]


def test_a_wrong_position_would_be_noticed():
    own = context(checkpoint("qwen2_5_vl")[0])
    inputs = encode(own, PICTURE_QUESTIONS[:1])
    positions = inputs[0]["image"][0][0].positions
    positions[[1, 2]] = positions[[2, 1]]
    with pytest.raises(AssertionError):
        check(backbone(own), inputs, picture_references()[:1])
