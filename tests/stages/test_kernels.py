"""Each Triton kernel against its definition: interpreted on a CPU, and compiled where there is a GPU."""

import numpy as np
import pytest
import torch

from omnistage.stages.kernels import DEFINITIONS, TRITON
from omnistage.stages.kernels.attention import PAGE
from omnistage.stages.llm.batch import Batch
from omnistage.stages.llm.scheduler import Sequence, Span
from support.models import relative_error

pytest.importorskip("triton")
GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
dtypes = pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random(*shape, scale=1.0):
    """Exact in bfloat16, so that every precision starts from the same numbers."""
    return (torch.randn(shape, device=DEVICE) * scale).bfloat16().float()


def assert_agrees(compute, dtype):
    """In bfloat16 a kernel may err twice as much as PyTorch does."""
    exact = compute(DEFINITIONS, torch.float32)
    limit = 1e-5 if dtype == torch.float32 else 2 * relative_error(compute(DEFINITIONS, dtype), exact)
    assert relative_error(compute(TRITON, dtype), exact) <= limit


@dtypes
@pytest.mark.parametrize("adds", [False, True])
def test_add_norm(dtype, adds):
    x, residual, weight = random(3, 72), random(3, 72), random(72)
    assert_agrees(
        lambda k, t: torch.cat(k.add_norm(x.to(t), residual.to(t) if adds else None, weight.to(t), 1e-6)), dtype
    )


@dtypes
def test_gated_silu(dtype):
    x = random(2, 2 * 1030)
    assert_agrees(lambda k, t: k.gated_silu(x.to(t)), dtype)


@dtypes
def test_snake(dtype):
    x, frequency, gain = random(3, 50, 24), random(24), random(24)
    assert_agrees(lambda k, t: k.snake(x.to(t), frequency, gain, torch.tensor([7, -5, 60], device=DEVICE)), dtype)


@dtypes
@pytest.mark.parametrize(("heads", "kv_heads", "dim", "normed"), [(9, 3, 24, False), (4, 1, 32, True)])
def test_rotate_and_store(dtype, heads, kv_heads, dim, normed):
    qkv, angles, gains = random(5, (heads + 2 * kv_heads) * dim), random(5, dim // 2), random(2, dim)
    before, slots = random(2, 12, kv_heads, dim), torch.tensor([7, 0, 3, 11, 4], dtype=torch.int32, device=DEVICE)

    def compute(kernels, dtype):
        cache, gain = before.to(dtype, copy=True), gains.to(dtype) if normed else None
        queries = kernels.rotate_and_store(qkv.to(dtype), angles.cos(), angles.sin(), gain, 1e-6, cache, slots)
        return torch.cat([queries.flatten(), cache.flatten()])

    assert_agrees(compute, dtype)


@dtypes
@pytest.mark.parametrize(
    ("runs", "graph_rows", "splits"),
    [
        ([(0, 1), (99, 100), (20, 90), (0, 3), (15, 16)], None, 3),
        ([(70, 71), (16, 17)], None, 1),
        ([(40, 41), (30, 35)], 8, 2),
    ],
)
def test_paged_attention(dtype, runs, graph_rows, splits):
    heads, kv_heads, dim = 6, 2, 24
    blocks, spans = (torch.randperm(39) + 1).tolist(), []
    for start, stop in runs:
        sequence = Sequence(np.zeros((3, 10)))
        sequence.blocks = [blocks.pop() for _ in range(-(-stop // PAGE))]
        spans.append(Span(sequence, start, stop))
    batch = Batch.pack(spans, graph_rows)
    _, pages = batch.unpack(batch.upload(DEVICE), kv_heads)
    pages.splits = splits
    queries, cache = random(batch.rows, heads, dim), random(2, 40 * PAGE, kv_heads, dim)
    assert_agrees(lambda k, t: k.attend(queries.to(t), cache.to(t), pages)[: sum(batch.runs)], dtype)


@dtypes
@pytest.mark.parametrize(("outputs", "dilation"), [(40, 3), (1, 1)])
def test_convolve(dtype, outputs, dilation):
    x, weight, bias = random(2, 45, 36), random(outputs, 3, 36), random(outputs)
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert_agrees(lambda k, t: k.convolve(x.to(t), weight.to(t), bias.to(t), dilation), dtype)


def check_experts(dtype, tokens, experts, top_k, hidden, inner, renormalise):
    x, scores = random(tokens, hidden), random(tokens, experts)
    gate_up, down = random(experts, 2 * inner, hidden, scale=hidden**-0.5), random(experts, hidden, inner, scale=0.1)
    assert_agrees(
        lambda k, t: k.mix_experts(x.to(t), scores.to(t), gate_up.to(t), down.to(t), top_k, renormalise), dtype
    )


@dtypes
@pytest.mark.parametrize(("tokens", "renormalise"), [(1, True), (45, False)])
def test_experts(dtype, tokens, renormalise):
    check_experts(dtype, tokens, 5, 2, 40, 36, renormalise)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 64, 1000])
@pytest.mark.parametrize(("top_k", "hidden", "inner"), [(8, 2048, 768), (6, 1024, 384)])
def test_experts_at_the_size_of_qwen3_omni(tokens, top_k, hidden, inner):
    check_experts(torch.bfloat16, tokens, 128, top_k, hidden, inner, True)


def test_draw_picks_the_same_tokens():
    rows = [(t, k, p, u) for t in (0, 0.7) for k in (1, 5, 2**24) for p in (0, 0.6, 1) for u in (0.03, 0.81)]
    logits, settings = random(len(rows), 100, scale=2), torch.tensor(rows, device=DEVICE)
    logits[:, ::7] = -torch.inf
    assert TRITON.draw(logits, settings).tolist() == DEFINITIONS.draw(logits, settings).tolist()


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(1.0, 50, 1.0), (0.6, 7, 1.0), (1.3, 20, 0.7)])
def test_draw_has_the_distribution_that_transformers_samples_from(temperature, top_k, top_p):
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    logits = scores = torch.randn(1, 50) * 2
    for warper in (TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k), TopPLogitsWarper(top_p)):
        scores = warper(None, scores)
    settings = torch.tensor([(temperature, top_k, top_p, (index + 0.5) / 4000) for index in range(4000)])
    shares = DEFINITIONS.draw(logits.expand(4000, -1), settings).bincount(minlength=50) / 4000
    assert (shares - scores.softmax(-1)[0]).abs().max() <= 1 / 4000 + 1e-6
