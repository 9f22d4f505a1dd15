"""Each Triton kernel against its definition: interpreted on a CPU, and compiled where there is a GPU."""

import numpy as np
import pytest
import torch

from omnistage.stages.kernels import CPU, DEFINITIONS, TRITON, cached_prefix
from omnistage.stages.kernels.attention import BLOCK_SIZE
from omnistage.stages.kernels.experts import Routing
from omnistage.stages.kernels.recurrent import RecurrentMetadata
from omnistage.stages.llm.engine.input_batch import GraphShape, InputBatch
from omnistage.stages.llm.engine.scheduler import Prefill, SchedulerOutput
from omnistage.stages.llm.engine.slot_table import SlotTable
from support.models import relative_error
from support.slots import Decoding, table_of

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
        lambda k, t: torch.cat(k.add_rms_norm(x.to(t), residual.to(t) if adds else None, weight.to(t), 1e-6)), dtype
    )


@dtypes
@pytest.mark.parametrize("activation", ["silu", "gelu_pytorch_tanh", "relu2"])
def test_activate(dtype, activation):
    x = random(2, 2 * 1030)
    assert_agrees(lambda k, t: k.activate(x.to(t), activation), dtype)


@dtypes
def test_snake_after_its_history(dtype):
    x, frequency, gain, state = random(3, 50, 24), random(24).exp(), random(24).exp(), random(3, 400)
    silent = torch.tensor([7, -5, 60], device=DEVICE)
    assert_agrees(lambda k, t: k.snake(x.to(t), frequency, gain, silent, state.to(t)[:, 8:152].view(3, 6, 24)), dtype)


@dtypes
def test_snake(dtype):
    x, frequency, gain = random(3, 50, 24), random(24), random(24)
    assert_agrees(lambda k, t: k.snake(x.to(t), frequency, gain, torch.tensor([7, -5, 60], device=DEVICE)), dtype)


@dtypes
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "normed"), [(9, 3, 24, ""), (4, 1, 32, "qk"), (4, 2, 512, "qkv"), (3, 0, 32, "q")]
)
def test_rope_and_cache(dtype, heads, kv_heads, dim, normed):
    qkv, angles, gains = random(5, (heads + 2 * kv_heads) * dim), random(5, dim // 2), random(len(normed[:2]), dim)
    before = random(2, 12, kv_heads or 1, dim)
    slots = torch.tensor([7, 0, 3, 11, 4], dtype=torch.int32, device=DEVICE) if kv_heads else None

    def compute(kernels, dtype):
        cache, gain = before.to(dtype, copy=True), gains.to(dtype) if normed else None
        rotation = angles.cos(), angles.sin()
        queries = kernels.rope_and_cache(qkv.to(dtype), *rotation, gain, 1e-6, cache, slots, "v" in normed)
        return torch.cat([queries.flatten(), cache.flatten()])

    assert_agrees(compute, dtype)


def paged(runs, frame, splits):
    free = (torch.randperm(39) + 1).tolist()
    sequences = [Decoding(blocks=[free.pop() for _ in range(-(-stop // BLOCK_SIZE))]) for _, stop in runs]
    table = table_of(sequences)
    batch = InputBatch.pack(SchedulerOutput([], [Prefill(own, *run) for own, run in zip(sequences, runs)]), 8, frame)
    data = batch.upload(DEVICE)
    inputs = DEFINITIONS.prepare_inputs(table.tensors, batch.tokens(data))
    attention = batch.attention(data, inputs, table.flat_block_table, 1)
    attention.splits = splits
    return attention


def check_attention(dtype, attention, heads, kv_heads, dim, scale=None):
    queries, cache = random(len(attention.slot_mapping), heads, dim), random(2, 40 * BLOCK_SIZE, kv_heads, dim)
    assert_agrees(
        lambda k, t: k.paged_attention(queries.to(t), cache.to(t), attention, scale)[: sum(attention.query_lens)], dtype
    )


@dtypes
@pytest.mark.parametrize(
    ("runs", "frame", "splits"),
    [
        ([(0, 1), (99, 100), (20, 90), (0, 3), (15, 16)], None, 3),
        ([(70, 71), (16, 17)], None, 1),
        ([(40, 41), (30, 35)], GraphShape(8, 8), 2),
        ([(40, 41), (7, 8), (9, 10), (30, 100), (0, 3)], GraphShape(80, 2, 6), 2),
        ([(40, 41), (30, 50)], GraphShape(32, 4, 3), 2),
    ],
)
def test_paged_attention(dtype, runs, frame, splits):
    check_attention(dtype, paged(runs, frame, splits), 6, 2, 24)


@pytest.mark.parametrize(
    ("dtype", "dim"),
    [(torch.float32, 24), *(pytest.param(torch.bfloat16, dim, marks=pytest.mark.gpu) for dim in (128, 256, 512))]
    + [(torch.float32, 512)] * (not GPU),  # a GPU takes minutes to compile that in float32
)
@pytest.mark.parametrize(("last", "frame"), [((20, 90), None), ((50, 57), GraphShape(12, 12))])
def test_paged_attention_in_a_window_and_both_ways(dtype, dim, last, frame):
    attention = paged([(99, 100), (3, 4), last], frame, 2)
    ahead, end = torch.zeros_like(attention.seq_lens), sum(attention.query_lens) - 1
    ahead[3:end] = torch.arange(end - 3).flip(0)
    check_attention(dtype, attention.ranged(37, ahead), 2, 1, dim, scale=0.1)


def test_long_prefills_attend_to_their_earliest_keys_in_slabs(monkeypatch):
    """With small slabs, and the definition in cuDNN's place."""

    def attend(queries, keys, values, scale):
        slab_sizes.append(len(keys))
        keys, values = (part.repeat_interleave(3, 1) for part in (keys, values))
        scores = torch.einsum("qhd,khd->hqk", queries, keys) * scale
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).contiguous(), scores.logsumexp(-1)

    slab_sizes = []
    for name, value in {"_SLAB_KEYS": (64, 32), "_QUERY_STEP": 16, "_LEAST_SCORES": 0}.items():
        monkeypatch.setattr(cached_prefix, name, value)
    monkeypatch.setattr(cached_prefix, "cudnn_attention", attend)
    monkeypatch.setattr("omnistage.stages.kernels.attention.takes_cudnn", lambda queries, cache: True)
    check_attention(torch.float32, paged([(99, 100), (170, 240), (0, 20), (70, 73), (32, 48)], None, 2), 6, 2, 24)
    assert sorted(slab_sizes) == [32, 32, 64, 64]


@pytest.mark.gpu
def test_long_prefills_agree_at_real_size():
    runs = [(499, 500), (10300, 12400), (0, 700), (8192, 9216)]
    free = (torch.randperm(2300) + 1).tolist()
    sequences = [Decoding(blocks=[free.pop() for _ in range(-(-stop // BLOCK_SIZE))]) for _, stop in runs]
    table = SlotTable(len(runs), 8, 1600, 1, DEVICE)
    table.tensors.block_table[1:] = torch.tensor([own.blocks + [0] * (1600 - len(own.blocks)) for own in sequences])
    for slot, sequence in enumerate(sequences, 1):
        sequence.slot = slot
    batch = InputBatch.pack(SchedulerOutput([], [Prefill(own, *run) for own, run in zip(sequences, runs)]), 8)
    data = batch.upload(DEVICE)
    inputs = DEFINITIONS.prepare_inputs(table.tensors, batch.tokens(data))
    attention = batch.attention(data, inputs, table.flat_block_table, 4)
    assert len(attention.slabs) == 3
    queries, cache = random(batch.num_tokens, 28, 128, scale=2), random(2, 2301 * BLOCK_SIZE, 4, 128)
    assert_agrees(lambda k, t: k.paged_attention(queries.to(t), cache.to(t), attention)[1:2101], torch.bfloat16)
    assert_agrees(lambda k, t: k.paged_attention(queries.to(t), cache.to(t), attention)[2101:], torch.bfloat16)


@dtypes
def test_paged_attention_over_an_fp8_cache(dtype):
    attention = paged([(99, 100), (20, 90)], None, 2)
    queries, cache = (
        random(len(attention.slot_mapping), 4, 128),
        random(2, 40 * BLOCK_SIZE, 2, 128).to(torch.float8_e4m3fn),
    )
    assert_agrees(lambda k, t: k.paged_attention(queries.to(t), cache, attention), dtype)


@pytest.mark.gpu  # the interpreter rounds to FP8 in a way of its own
def test_an_fp8_cache_takes_the_nearest_value_however_large():
    qkv, angles, slots = random(5, 4 * 32, scale=200), random(5, 16), torch.arange(5, device=DEVICE).int()
    ours, theirs = (torch.zeros(2, 5, 1, 32, device=DEVICE).to(torch.float8_e4m3fn) for _ in range(2))
    for kernels, cache in ((TRITON, ours), (DEFINITIONS, theirs)):
        kernels.rope_and_cache(qkv, angles.cos(), angles.sin(), None, 1e-6, cache, slots)
    assert torch.equal(ours.float(), theirs.float()) and ours.float().max() == 448


@pytest.mark.skipif(GPU, reason="the attention are laid out on the GPU")
@pytest.mark.parametrize("window", [None, 9])
def test_a_cpu_pads_short_decodes_together_and_reads_no_unwritten_slot(window):
    attention = paged([(0, 1), (512, 513), (10, 16), (15, 16), (33, 34)], None, 1)
    attention = attention.ranged(window) if window else attention
    queries, cache = random(len(attention.slot_mapping), 6, 24), torch.full((2, 40 * BLOCK_SIZE, 2, 24), torch.nan)
    for _, slots, _ in attention.views:
        cache[:, slots] = random(2, len(slots), 2, 24)
    assert attention.padded.tokens.tolist() == ([0, 1, 8, 9] if window else [0, 8, 9])
    assert (
        relative_error(
            CPU.paged_attention(queries, cache, attention, 0.1),
            DEFINITIONS.paged_attention(queries, cache, attention, 0.1),
        )
        < 1e-6
    )


def runs_with_states():
    """A new sequence, one that goes on in its slot, one that leaves a saved state, a short new one, and padding."""
    fields = [[0, 70, 71, 106, 0], [70, 1, 35, 2, 0], [0, 2, 3, 0, 0], [1, 2, 4, 5, 0]]
    return 108, RecurrentMetadata(*(torch.tensor(field, dtype=torch.int32, device=DEVICE) for field in fields))


@dtypes
def test_causal_conv1d(dtype):
    (tokens, runs), channels = runs_with_states(), 72
    x, weight, bias, before = random(tokens, 80), random(4, channels), random(channels), random(6, 3, channels)

    def compute(kernels, dtype):
        histories = before.to(dtype, copy=True)
        out = kernels.causal_conv1d(x.to(dtype)[:, 8:], weight.to(dtype), bias.to(dtype), histories, runs)
        return torch.cat([out.flatten(), histories.flatten()])

    assert_agrees(compute, dtype)


@pytest.mark.parametrize(
    ("dtype", "heads", "groups", "dim", "size"),
    [(torch.float32, 4, 2, 40, 12), pytest.param(torch.bfloat16, 64, 8, 64, 128, marks=pytest.mark.gpu)],
)
def test_selective_scan(dtype, heads, groups, dim, size):
    tokens, runs = runs_with_states()
    xbc, others = random(tokens, heads * dim + 2 * groups * size), random(tokens, heads * dim + heads)
    constants = torch.stack([random(heads) - 2, -random(heads).exp(), random(heads)])
    before = random(6, heads, dim, size)

    def compute(kernels, dtype):
        states, (gate, steps) = before.clone(), others.to(dtype).split([heads * dim, heads], 1)
        out = kernels.selective_scan(xbc.to(dtype), gate, steps, constants, states, runs)
        return torch.cat([out.flatten(), states.flatten()])

    assert_agrees(compute, dtype)


# Qwen3.5-9B's and 27B's heads, key heads and their sizes.
REAL_DELTA_NETS = [(32, 16, 128, 128), (48, 16, 128, 128)]


def check_gated_delta_rule(dtype, counts, heads, key_heads, dim, size, repeats=False):
    """The runs take turns to be new, to go on in their slot, and to leave a saved state. The last is padding."""
    slots, firsts = np.arange(1, len(counts) + 1), np.cumsum([0, *counts[:-1]])
    sources = np.choose(slots % 3, [slots + len(counts), 0, slots])
    runs = RecurrentMetadata(
        *(torch.tensor([*own, 0], device=DEVICE).int() for own in (firsts, counts, sources, slots))
    )
    qkv, rates = random(sum(counts), 2 * key_heads * size + heads * dim), random(sum(counts), 2 * heads)
    constants = torch.stack([random(heads) - 2, -torch.linspace(-6, 2, heads, device=DEVICE).exp()])
    if repeats:
        qkv[:, : -heads * dim], rates[:, :heads] = qkv[0, : -heads * dim].clone(), 6
    before = random(2 * len(counts) + 1, heads, dim, size)
    before[0] = torch.nan  # the scratch slot is never read

    def compute(kernels, dtype):
        states = before.clone()
        return kernels.gated_delta_rule(qkv.to(dtype), rates.to(dtype), constants, states, runs), states[1:]

    (exact, exact_states), (found, states) = compute(DEFINITIONS, torch.float32), compute(TRITON, dtype)
    limit = 1e-5 if dtype == torch.float32 else 2 * relative_error(compute(DEFINITIONS, dtype)[0], exact)
    assert relative_error(found, exact) <= limit and relative_error(states, exact_states) <= limit
    assert torch.equal(states[len(counts) :], before[len(counts) + 1 :]), "a saved state stays as it is"


@dtypes
@pytest.mark.parametrize("counts", [[1], [1, 1, 1, 70, 2, 1, 1, 1, 1, 33, 1, 32]])
def test_gated_delta_rule(dtype, counts):
    check_gated_delta_rule(dtype, counts, 4, 2, 24, 12)


@dtypes
def test_gated_delta_rule_where_every_token_has_the_same_key(dtype):
    check_gated_delta_rule(dtype, [64, 1], 2, 1, 40, 16, repeats=True)


@pytest.mark.parametrize("shape", REAL_DELTA_NETS)
@pytest.mark.parametrize("counts", [[1], [1] * 256, [4096], [1] * 20 + [300, 2, 1100, 64] * 3])
@pytest.mark.gpu
def test_gated_delta_rule_at_real_size(counts, shape):
    check_gated_delta_rule(torch.bfloat16, counts, *shape)


@pytest.mark.parametrize(
    ("dtype", "heads", "dim"), [(torch.float32, 9, 24), pytest.param(torch.bfloat16, 48, 128, marks=pytest.mark.gpu)]
)
def test_gated_norm(dtype, heads, dim):
    x, gate, weight = random(3, heads * dim), random(3, 16 + heads * dim), random(dim)
    assert_agrees(lambda k, t: k.gated_rms_norm(x.to(t), gate.to(t)[:, 16:], weight, 1e-6), dtype)


@dtypes
@pytest.mark.parametrize(("outputs", "dilation"), [(40, 3), (1, 1)])
def test_convolve(dtype, outputs, dilation):
    x, weight, bias = random(2, 45, 36), random(outputs, 3, 36), random(outputs)
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert_agrees(lambda k, t: k.convolve(x.to(t), weight.to(t), bias.to(t), dilation), dtype)


@dtypes
@pytest.mark.parametrize("taps", [1, 3])
def test_convolve_with_a_snake_and_a_residual(dtype, taps):
    x, weight, bias = random(2, 45, 36), random(40, taps, 36, scale=0.1), random(40)
    snake, residual = (random(40), random(40)), random(2, 46 - taps, 40)
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert_agrees(lambda k, t: k.convolve(x.to(t), weight.to(t), bias.to(t), 1, snake, residual.to(t)), dtype)


@dtypes
@pytest.mark.parametrize(("rows", "has_bias"), [(1, False), (1, True), (3, False)])
def test_a_linear_layer_with_its_norm_activation_or_residual(dtype, rows, has_bias):
    x, weight, bias, gain, residual = random(rows, 72), random(50, 72), random(50), random(72), random(rows, 50)

    def linear(kernels, t):
        return kernels.linear(weight.to(t), bias.to(t) if has_bias else None)

    assert_agrees(lambda k, t: k.norm_linear(x.to(t), linear(k, t), gain.to(t), 1e-6), dtype)
    assert_agrees(lambda k, t: k.norm_linear(x.to(t), linear(k, t), gain.to(t), 1e-6, gated=True), dtype)
    assert_agrees(lambda k, t: k.add_linear(x.to(t), linear(k, t), residual.to(t, copy=True)), dtype)


@dtypes
def test_attention_within_a_frame_reads_no_code_that_is_not_written_yet(dtype):
    qkv, norms, angles = random(5, 3, (6 + 2 * 2) * 24), random(2, 24), random(5, 12)

    def attend(kernels, t):
        cache = torch.full((2, 4, 5, 2, 24), torch.nan, dtype=t, device=DEVICE)
        outputs = [
            kernels.attend_frame(own.to(t), cache, norms.to(t), angles[at].cos(), angles[at].sin(), 1e-6, at)
            for at, own in enumerate(qkv)
        ]
        return torch.cat(outputs)

    assert_agrees(attend, dtype)


@pytest.mark.parametrize("length", [1, 7, 9])
def test_a_bidirectional_lstm_over_a_padded_sequence(length):
    inputs, weight = random(9, 2, 4 * 6), random(2, 4 * 6, 6)
    assert_agrees(lambda k, t: k.bidirectional_lstm(inputs, weight, torch.tensor(length, device=DEVICE)), torch.float32)


@pytest.mark.parametrize("length", [5, 150, 200])
def test_an_instance_norm_and_snake_over_a_padded_sequence(length):
    x, scale, shift, alpha = random(200, 20) + 5, random(20), random(20), random(20).exp()
    assert_agrees(lambda k, t: k.norm_snake(x, scale, shift, alpha, torch.tensor(length, device=DEVICE)), torch.float32)


def check_experts(dtype, tokens, experts, hidden, inner, routing, activation="silu", token_mask=None):
    x, scores, down = random(tokens, hidden), random(tokens, experts), random(experts, hidden, inner, scale=0.1)
    up = random(experts, inner if activation == "relu2" else 2 * inner, hidden, scale=hidden**-0.5)
    assert_agrees(
        lambda k, t: k.fused_moe(x.to(t), scores.to(t), up.to(t), down.to(t), routing, activation, token_mask), dtype
    )


@dtypes
@pytest.mark.parametrize(("tokens", "renormalise"), [(1, True), (45, False)])
def test_experts(dtype, tokens, renormalise):
    check_experts(dtype, tokens, 5, 40, 36, Routing(2, renormalise))


@dtypes
@pytest.mark.parametrize(("sigmoid", "activation"), [(True, "relu2"), (False, "gelu_pytorch_tanh")])
def test_experts_with_a_bias_gains_and_tokens_that_sit_out(dtype, sigmoid, activation):
    routing = Routing(2, True, sigmoid, bias=random(5) - 2, expert_scales=random(5), min_weight_sum=0.4)
    check_experts(dtype, 9, 5, 40, 36, routing, activation, token_mask=torch.arange(9, device=DEVICE) % 3 > 0)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 64, 200, 600, 1500])
@pytest.mark.parametrize(("top_k", "hidden", "inner"), [(8, 2048, 768), (6, 1024, 384)])
def test_experts_at_the_size_of_qwen3_omni(tokens, top_k, hidden, inner):
    check_experts(torch.bfloat16, tokens, 128, hidden, inner, Routing(top_k, True))
