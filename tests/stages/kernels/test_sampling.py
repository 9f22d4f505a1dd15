"""The draw: which tokens it keeps, how often it picks each, and the kernel against the definition."""

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from omnistage.stages.kernels import sampling
from omnistage.stages.kernels.sampling import draw, draw_triton, kept_weights

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
NO_TOP_K = 2**24


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def settings_of(rows, temperature, top_k, top_p):
    return torch.tensor([(temperature, top_k, top_p, (index + 0.5) / rows) for index in range(rows)])


def warped(logits, temperature, top_k, top_p):
    for warper in (TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k), TopPLogitsWarper(top_p)):
        logits = warper(None, logits)
    return logits.softmax(-1)[0]


def assert_fits(tokens, expected):
    shares, count = tokens.bincount(minlength=len(expected)) / len(tokens), len(tokens)
    assert ((shares - expected).abs() <= 5 * (expected * (1 - expected) / count).sqrt() + (expected > 0) / count).all()


def test_ranking_only_the_top_draws_what_a_full_sort_does():
    logits = (torch.randn(3000, 400) * 3).round()  # many ties, also past the last that is ranked
    temperature, top_p, seed = torch.rand(3, 3000)
    settings = torch.stack([temperature * 2, torch.randint(1, 21, (3000,)), (top_p * 1.3).clamp_max(1), seed], 1)
    assert draw(logits, settings, 20).tolist() == draw(logits, settings).tolist()


@pytest.mark.parametrize("options", [(1.0, 50, 1.0), (0.6, 7, 1.0), (1.3, 20, 0.7)])
def test_draw_has_the_distribution_that_transformers_samples_from(options):
    logits, settings = torch.randn(1, 50) * 2, settings_of(40_000, *options)
    weights, expected = kept_weights(logits, *settings[:1, :3].split(1, -1), None)[0], warped(logits, *options)
    assert (weights / weights.sum() - expected).abs().max() <= 1e-6
    assert_fits(draw(logits.expand(len(settings), -1), settings), expected)


def test_rounding_in_the_logits_does_not_change_a_seeded_draw():
    logits, settings = torch.linspace(2, -2, 50_000).expand(100, -1), settings_of(100, 1.5, NO_TOP_K, 1)
    drawn = draw(logits, settings, 0).tolist()
    assert len(set(drawn)) > 90
    assert draw(logits + torch.linspace(-1e-4, 1e-4, 50_000), settings, 0).tolist() == drawn


@pytest.mark.parametrize(("block", "ranked"), [(128, None), (64, None), (64, 5)])
def test_the_kernel_picks_the_same_tokens(monkeypatch, block, ranked):
    pytest.importorskip("triton")
    monkeypatch.setattr(sampling, "_BLOCK", block)
    rows = [(0.7, k, p) for k in (1, 5, ranked or NO_TOP_K) for p in (0, 0.6, 1)] + [(0, 5, 0.6)]
    settings = torch.cat([torch.tensor(rows), torch.rand(len(rows), 1)], 1).to(DEVICE)
    logits = (torch.randn(len(rows), 100, device=DEVICE) * 2).round()
    logits[:, ::7] = -torch.inf
    assert draw_triton(logits, settings, ranked).tolist() == draw(logits, settings).tolist()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("top_k", "top_p", "ranked"), [(20, 0.8, 20), (NO_TOP_K, 1, 0), (NO_TOP_K, 0.9, None)])
def test_the_kernel_picks_the_same_tokens_from_a_real_vocabulary(dtype, top_k, top_p, ranked):
    logits = (torch.randn(256, 152_064, device=DEVICE) * 3).to(dtype)
    settings = settings_of(256, 0.7, top_k, top_p).to(DEVICE)
    assert draw_triton(logits, settings, ranked).tolist() == draw(logits, settings).tolist()


@pytest.mark.gpu
def test_the_kernels_draws_fit_the_exact_distribution():
    logits, settings = torch.randn(1, 152_064, device=DEVICE) * 3, settings_of(20_000, 0.7, 20, 0.8).to(DEVICE)
    tokens = torch.cat([draw_triton(logits.expand(1000, -1), part, 20) for part in settings.split(1000)])
    assert_fits(tokens, warped(logits, 0.7, 20, 0.8))
