"""Each attention back end against eager: alone, in every family's towers, and at real size on a GPU."""

import time
from dataclasses import replace
from statistics import median

import numpy as np
import pytest
import torch

from omnistage.cluster.bench.stand_in import write_stand_in
from omnistage.configs import SHAPES
from omnistage.stages.encoders.attention import BACKENDS, choose_backend, obstacles
from omnistage.stages.errors import ConfigError
from omnistage.stages.families import family_of
from omnistage.stages.graph.catalog import look_up
from omnistage.stages.kernels import packed_attention
from omnistage.stages.kernels.language import power_of_two
from omnistage.stages.loading.checkpoint import Checkpoint
from omnistage.stages.runners.encoders import create_encoder
from support.harness import run_one
from support.media import CAT, COFFEE
from support.models import SEEING, Question, backbone, checkpoint, context, encode, noise, photo, relative_error

pytest.importorskip("triton")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PICTURES = photo(CAT, (170, 120)), photo(COFFEE, (60, 200))


def encoders_of(name):
    facts = look_up(str(checkpoint(name)[0]), {})
    return [(kind, family_of(facts.model_type).encoders[kind]) for kind in sorted(facts.modalities)]


def usable(dtype, masked=False):
    return [name for name in BACKENDS if name != "eager" and name not in obstacles(DEVICE, dtype, masked)]


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("dim", "lengths"),
    [(80, [64, 64, 16, 1]), (72, [140, 3, 0, 0]), (64, [33, 33]), (12, [5, 40]), (128, [70]), (24, [130, 9])],
)
def test_packed_sequences_of_any_length_and_head_size(dtype, dim, lengths):
    torch.manual_seed(0)
    bounds, used = torch.tensor([0, *np.cumsum(lengths)], dtype=torch.int32, device=DEVICE), sum(lengths)
    fused = torch.randn(used + 3, 3, 2, dim, device=DEVICE).bfloat16().float()
    fused[used:] = torch.nan  # as a CUDA graph's padding may be

    def attend(name, dtype):
        return BACKENDS[name](*fused.to(dtype).unbind(1), bounds, max(lengths) + 7)[:used]

    exact = attend("eager", torch.float32)
    limit = 1e-5 if dtype == torch.float32 else 2 * relative_error(attend("eager", dtype), exact)
    for name in usable(dtype):
        assert relative_error(attend(name, dtype), exact) < limit, name


def test_a_back_end_that_cannot_run_is_refused_with_those_that_can(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    known = "'auto', 'eager', 'matmul', 'sdpa'"
    for name in ("flash", "triton"):
        with pytest.raises(ConfigError, match=f"is '{name}', which needs .* one of {known}$"):
            create_encoder(Checkpoint(context(checkpoint("qwen2_5_vl")[0], mm_encoder_attn_backend=name)), "image")
    with pytest.raises(ConfigError, match="this family's encoder needs one; expected one of 'auto', 'eager', 'sdpa'"):
        choose_backend("triton", torch.device("cuda"), torch.bfloat16, masked=True)


def encoded_with(name, kind, backend, dtype):
    """The backbone's inputs from one encoder's media, and their rows."""
    own = context(checkpoint(name)[0], DEVICE.type, dtype, max_batch=2, mm_encoder_attn_backend=backend)
    question = Question("Compare them.", PICTURES) if kind == "image" else Question("", (), (noise(1.3), noise(0.5, 1)))
    [inputs] = encode(own, [question])
    return inputs, torch.cat([piece.embeds for pieces in inputs[kind] for piece in pieces])


@pytest.mark.parametrize(
    "name", [name if name == "qwen2_5_vl" else pytest.param(name, marks=pytest.mark.extended) for name in SEEING]
)
def test_every_family_under_every_back_end(name, monkeypatch):
    if DEVICE.type == "cpu":  # the interpreter's time goes by the number of blocks
        monkeypatch.setattr(
            packed_attention, "_tiling", lambda longest, *_: (min(512, power_of_two(longest + 16)),) * 2 + (4, 1)
        )
    for kind, encoder in encoders_of(name):
        _, exact = encoded_with(name, kind, "eager", "float32")
        for backend in usable(torch.float32, encoder.masks_attention):
            calls, attend = [], BACKENDS[backend]
            monkeypatch.setitem(BACKENDS, backend, lambda *given, f=attend, calls=calls: calls.append(1) or f(*given))
            assert relative_error(encoded_with(name, kind, backend, "float32")[1], exact) < 1e-4, (kind, backend)
            assert calls or encoder.masks_attention or name == "gemma4_unified"  # which has no tower


@pytest.mark.gpu
@pytest.mark.parametrize("name", SEEING)
def test_every_family_under_every_back_end_in_bfloat16_with_cuda_graphs(name):
    """A back end may err twice as much as eager does in bfloat16, in the tower's rows and in the reply's logits."""
    runner = backbone(context(checkpoint(name)[0], DEVICE.type, "bfloat16", 2, max_step_tokens=32, kv_cache_gb=0.01))
    assert runner.model_runner.graphs

    def logits(inputs):
        request = {"output_logits": "all", "forced_text": "The same in each."}
        return np.concatenate(run_one(runner, inputs | {"request": request}, ["text", "logits"])["logits"])

    for kind, encoder in encoders_of(name):
        inputs, exact = encoded_with(name, kind, "eager", "float32")
        inputs[kind] = [[replace(p, embeds=p.embeds.bfloat16()) for p in pieces] for pieces in inputs[kind]]
        expected, errors = logits(inputs), {}
        for backend in ("eager", *usable(torch.bfloat16, encoder.masks_attention)):
            inputs, rows = encoded_with(name, kind, backend, "bfloat16")
            by_row = np.linalg.norm(logits(inputs) - expected, axis=1) / np.linalg.norm(expected, axis=1)
            errors[backend] = relative_error(rows, exact), np.median(by_row)  # rounding may flip a row's expert
        print(f"\n{name} {kind}:", ", ".join(f"{key} {rows:.4f}/{reply:.4f}" for key, (rows, reply) in errors.items()))
        assert (np.array(list(errors.values())) <= 2 * np.array(errors["eager"])).all()


@pytest.mark.gpu
@torch.inference_mode()
def test_the_real_size_tower_under_every_back_end(tmp_path):
    """Also prints the times from which `auto` was chosen."""
    write_stand_in(tmp_path, SHAPES / "qwen2.5-vl-7b.json")
    batches = {
        "896x896": [photo(CAT, (896, 896))],
        "mixed": [photo(CAT), photo(COFFEE)],
        "1792x1792": [photo(COFFEE, (1792, 1792))],
    }
    rows, on_a_gpu = {}, [name for name in BACKENDS if name != "matmul"]
    for backend, dtype in [("eager", "float32"), *((name, "bfloat16") for name in on_a_gpu)]:
        own = context(tmp_path, "cuda", dtype, max_batch=1, mm_encoder_attn_backend=backend)
        encoder, times = create_encoder(Checkpoint(replace(own, load_format="dummy")), "image"), {}
        for label, pictures in batches.items():
            items = [encoder.preprocess_image(picture, False) for picture in pictures]
            for _ in range(2 if backend == "eager" else 8):
                torch.cuda.synchronize()
                began = time.perf_counter()
                found = encoder.infer(items)
                torch.cuda.synchronize()
                times.setdefault(label, []).append(1000 * (time.perf_counter() - began))
            rows[backend, dtype, label] = found.cpu()
        print(f"\n{backend} {dtype} ms:", {label: round(median(own[1:]), 2) for label, own in times.items()})
    for label in batches:
        errors = {n: relative_error(rows[n, "bfloat16", label], rows["eager", "float32", label]) for n in on_a_gpu}
        print(label, errors)
        assert max(errors.values()) <= 2 * errors["eager"]
