"""Inputs for every kernel, in the shapes and formats of the listed families, which reach each of its tilings."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from omnistage.stages.kernels import DEFINITIONS, Kernels
from omnistage.stages.kernels.attention import BLOCK_SIZE, TILE, AttentionMetadata
from omnistage.stages.kernels.experts import Routing
from omnistage.stages.kernels.few_rows import linear_for_drafts
from omnistage.stages.kernels.language import compute_capability
from omnistage.stages.kernels.logits_processing import SampleRows, bitmask_bytes
from omnistage.stages.kernels.packed_attention import attend_packed_triton
from omnistage.stages.kernels.recurrent import RecurrentMetadata
from omnistage.stages.kernels.slots import ScheduledTokens, SlotTables
from omnistage.stages.llm.engine.slot_table import SlotTable
from omnistage.stages.weights.matrix import Matrix, PlainMatrix, QuantisedMatrix

# Query heads, KV heads and their width: SmolVLM, Qwen2.5-VL, Qwen3-Omni, Qwen3.5, and Gemma 4's global layers.
_HEADS = (9, 3, 64), (28, 4, 128), (32, 4, 128), (16, 4, 256), (16, 2, 512)
_ENCODER_HEAD_WIDTHS = 64, 72, 80, 128
# A quantised kind, and the inputs that share a scale. 0 is a scale for each output.
_FORMATS = ("fp8", 128), ("fp8", 0), ("int4", 32), ("int4", 64), ("int4", 128), ("int4", 0), ("nvfp4", 16)
_EXPERTS = 8


class Case(NamedTuple):
    kernel: str  # its field in `Kernels`
    shape: str
    compute: Callable[[Kernels, torch.dtype], Tensor]
    exact: bool = False  # it gives integers, or picks among floats

    def __str__(self) -> str:
        return f"{self.kernel} ({self.shape})"


def kernel_cases(device: torch.device) -> Iterator[Case]:
    inputs = _Inputs(device)
    for group in (_elementwise, _attention, _products, _experts, _recurrent, _predictor, _vocoder, _sampling):
        yield from group(inputs)


class _Inputs:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._generator = torch.Generator(device).manual_seed(0)

    def floats(self, *shape: int, scale: float = 1) -> Tensor:
        """Exact in bfloat16, so that every precision starts from the same numbers."""
        return (torch.randn(shape, generator=self._generator, device=self.device) * scale).bfloat16().float()

    def ints(self, *values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def matrix(self, shape: tuple[int, ...], kind: str | None, group: int = 0) -> Matrix:
        """Its products with `floats` are of about their size."""
        *leading, inputs = shape
        if kind is None:
            return PlainMatrix(self.floats(*shape, scale=inputs**-0.5))
        below = partial(torch.randint, generator=self._generator, device=self.device, dtype=torch.uint8)
        groups = torch.arange(inputs) // (group or inputs)
        grid = *leading, int(groups[-1]) + 1
        scales = (8 + below(8, grid).float()) / 2**10  # four significant bits, which every format holds
        if kind == "fp8":
            codes = below(80, shape) + 128 * below(2, shape)  # up to 8, of either sign
            return QuantisedMatrix(codes, scales, None, groups, torch.float32)
        if kind == "int4":
            return QuantisedMatrix(below(16, shape), scales, below(16, grid), groups, torch.float32)
        gains = scales.new_full((*leading, 1), 2**-6)
        return QuantisedMatrix(below(16, shape), scales * 2**6, None, groups, torch.float32, gains)


def _call(kernel: str, shape: str, *arguments: Any, narrow: int = 1) -> Case:
    """The first `narrow` arguments are activations or weights, and take the dtype. Each run gets its own copies."""

    def compute(kernels: Kernels, dtype: torch.dtype) -> Tensor:
        own = [value.clone() if isinstance(value, Tensor) else value for value in arguments]
        result = getattr(kernels, kernel)(*(value.to(dtype) for value in own[:narrow]), *own[narrow:])
        return torch.cat(result) if isinstance(result, tuple) else result

    return Case(kernel, shape, compute)


def _elementwise(inputs: _Inputs) -> Iterator[Case]:
    floats = inputs.floats
    yield _call("add_rms_norm", "3584 wide", floats(5, 3584), floats(5, 3584), floats(3584), 1e-6, narrow=3)
    yield _call("gated_rms_norm", "32 heads of 128", floats(5, 4096), floats(5, 4096), floats(128), 1e-6, narrow=2)
    for activation in ("silu", "gelu_pytorch_tanh", "relu2"):
        yield _call("activate", activation, floats(5, 2 * 18944), activation)


def _attention(inputs: _Inputs) -> Iterator[Case]:
    """Two decodes and a prefill's second chunk, whose blocks lie end to end."""
    spans = (200, 201), (17, 18), (40, 190)
    blocks = 13  # of each sequence
    ends = [index + 1 for start, stop in spans for index in range(start, stop)]
    tables = [blocks * sequence for sequence, (start, stop) in enumerate(spans) for _ in range(start, stop)]
    slots = inputs.ints(*(table * BLOCK_SIZE + end - 1 for table, end in zip(tables, ends)))
    tiles = [field for first in range(2, len(ends), TILE) for field in (first, min(TILE, len(ends) - first))]
    causal = AttentionMetadata(
        slots, inputs.ints(*ends), inputs.ints(*tables), inputs.ints(*range(3 * blocks)),
        [stop - start for start, stop in spans], 2, inputs.ints(*tiles), splits=2,
    )  # fmt: skip
    has_fp8 = (compute_capability(inputs.device) or (8, 9)) >= (8, 9)
    for (heads, kv_heads, dim), in_fp8 in itertools.product(_HEADS, (False, True) if has_fp8 else (False,)):
        shape = f"{heads} heads on {kv_heads} of {dim}{', FP8 cache' * in_fp8}"
        cache = inputs.floats(2, 3 * blocks * BLOCK_SIZE, kv_heads, dim)
        cache = cache.to(torch.float8_e4m3fn) if in_fp8 else cache
        queries = inputs.floats(len(ends), heads, dim)
        yield _call("paged_attention", shape, queries, cache, causal, narrow=2 - in_fp8)
        if dim == 256:
            yield _call("paged_attention", f"{shape}, window", queries, cache, causal.ranged(37), narrow=2 - in_fp8)
        qkv = inputs.floats(len(ends), (heads + 2 * kv_heads) * dim)
        yield Case("rope_and_cache", shape, partial(_rope, qkv, inputs.floats(len(ends), dim // 2), cache, slots))
    for dim, lengths in itertools.product(_ENCODER_HEAD_WIDTHS, ((64, 48), (300, 200))):
        parts = [inputs.floats(sum(lengths), 4, dim) for _ in "qkv"]
        attend = partial(_attend_packed, parts, inputs.ints(0, *itertools.accumulate(lengths)), max(lengths))
        yield Case("attend_packed", f"heads of {dim}, {max(lengths)} patches", attend)


def _rope(qkv: Tensor, angles: Tensor, cache: Tensor, slots: Tensor, kernels: Kernels, dtype: torch.dtype) -> Tensor:
    own = cache.clone() if cache.element_size() == 1 else cache.to(dtype, copy=True)
    queries = kernels.rope_and_cache(qkv.to(dtype), angles.cos(), angles.sin(), None, 1e-6, own, slots)
    return torch.cat([queries.flatten().float(), own.flatten().float()])


def _attend_packed(parts: list[Tensor], bounds: Tensor, longest: int, kernels: Kernels, dtype: torch.dtype) -> Tensor:
    attend = attend_packed_triton if kernels.pack else DEFINITIONS.attend_packed  # the encoders' back end `triton`
    queries, keys, values = (part.to(dtype) for part in parts)
    return attend(queries, keys, values, bounds, longest)


def _operand(matrix: Matrix, kernels: Kernels, dtype: torch.dtype) -> Any:
    operand = matrix.operand(kernels)
    return operand.to(dtype) if isinstance(operand, Tensor) else operand


def _products(inputs: _Inputs) -> Iterator[Case]:
    def multiply(matrix: Matrix, x: Tensor, kernels: Kernels, dtype: torch.dtype) -> Tensor:
        linear = linear_for_drafts if kernels.pack else kernels.linear  # which also covers the plain one
        return linear(_operand(matrix, kernels, dtype))(x.to(dtype))

    plain = inputs.matrix((4608, 3584), None)
    for rows in (1, 4):
        yield Case("linear", f"16 bits, {rows} rows", partial(multiply, plain, inputs.floats(rows, 3584)))
    for kind, group in _FORMATS:
        # Past 32 rows such a matrix rounds them to FP8, which `fp8_product_error` checks.
        rounds_rows = kind == "fp8" and not group
        for shape, counts in ((1024, 2048), (1, 16, 32, 64, 200, 300)), ((16384, 2048), (64,)):
            matrix = inputs.matrix(shape, kind, group)
            for rows in (rows for rows in counts if rows <= 32 or not rounds_rows):
                name = f"{kind} in groups of {group or 'all'}, {shape[0]} outputs, {rows} rows"
                yield Case("linear", name, partial(multiply, matrix, inputs.floats(rows, shape[1])))


def _experts(inputs: _Inputs) -> Iterator[Case]:
    def mix(matrices: list[Matrix], x: Tensor, logits: Tensor, kernels: Kernels, dtype: torch.dtype) -> Tensor:
        operands = (_operand(matrix, kernels, dtype) for matrix in matrices)
        return kernels.fused_moe(x.to(dtype), logits, *operands, Routing(4, True))

    for kind, group in ((None, 0), *_FORMATS):
        matrices = [inputs.matrix((_EXPERTS, *shape), kind, group) for shape in ((1536, 1024), (1024, 768))]
        for tokens in (1, 20, 300) if kind else (1, 20, 60, 300):
            name = f"{kind} in groups of {group or 'all'}" if kind else "16 bits"
            compute = partial(mix, matrices, inputs.floats(tokens, 1024), inputs.floats(tokens, _EXPERTS))
            yield Case("fused_moe", f"{name}, {tokens} tokens", compute)


def _recurrent(inputs: _Inputs) -> Iterator[Case]:
    """A new sequence, a decode, and one that goes on from a saved state."""
    floats = inputs.floats
    tokens = 106
    runs = RecurrentMetadata(inputs.ints(0, 70, 71), inputs.ints(70, 1, 35), inputs.ints(0, 2, 3), inputs.ints(1, 2, 4))
    convolved = floats(tokens, 8192), floats(4, 8192), floats(8192), floats(5, 3, 8192)
    yield _call("causal_conv1d", "8192 channels", *convolved, runs, narrow=4)
    rates = torch.stack([floats(32) - 2, -floats(32).exp()])
    delta = floats(tokens, 8192), floats(tokens, 64), rates, floats(5, 32, 128, 128)
    yield _call("gated_delta_rule", "32 heads on 16 of 128", *delta, runs, narrow=2)
    constants = torch.stack([floats(64) - 2, -floats(64).exp(), floats(64)])
    scanned = floats(tokens, 6144), floats(tokens, 4096), floats(tokens, 64), constants, floats(5, 64, 64, 128)
    yield _call("selective_scan", "64 heads of 64", *scanned, runs, narrow=3)


def _predictor(inputs: _Inputs) -> Iterator[Case]:
    def normed(operands: list[Tensor], gated: bool, kernels: Kernels, dtype: torch.dtype) -> Tensor:
        x, weight, norm_weight = (operand.to(dtype) for operand in operands)
        return kernels.norm_linear(x, kernels.linear(weight), norm_weight, 1e-6, gated)

    def added(operands: list[Tensor], kernels: Kernels, dtype: torch.dtype) -> Tensor:
        x, weight, residual = (operand.to(dtype, copy=True) for operand in operands)
        return kernels.add_linear(x, kernels.linear(weight), residual)

    floats = inputs.floats
    for rows in (1, 4):
        for gated in (False, True):
            operands = [floats(rows, 1024), floats(6144, 1024, scale=0.03), floats(1024)]
            yield Case("norm_linear", f"{rows} rows{', gated' * gated}", partial(normed, operands, gated))
        operands = [floats(rows, 3072), floats(1024, 3072, scale=0.02), floats(rows, 1024)]
        yield Case("add_linear", f"{rows} rows", partial(added, operands))
    angles = floats(64)
    attended = floats(3, 4096), floats(2, 4, 16, 8, 128), floats(2, 128), angles.cos(), angles.sin()
    yield _call("attend_frame", "16 heads on 8 of 128", *attended, 1e-6, 11, narrow=3)


def _vocoder(inputs: _Inputs) -> Iterator[Case]:
    def add_to_itself(operands: tuple[Tensor, ...], kernels: Kernels, dtype: torch.dtype) -> Tensor:
        x, weight, bias = (operand.to(dtype) for operand in operands)
        return kernels.convolve(x, weight, bias, 1, residual=x)

    floats = inputs.floats
    yield _call("snake", "192 channels", floats(2, 50, 192), floats(192), floats(192), inputs.ints(7, 0).long())
    length = inputs.ints(50)[0].long()
    normed = floats(6000, 128), floats(128), floats(128), floats(128).exp()
    yield _call("norm_snake", "128 channels", *normed, 100 * length, narrow=4)
    recurrence = floats(64, 2, 1024), floats(2, 1024, 256, scale=0.05)
    yield _call("bidirectional_lstm", "256 units", *recurrence, length, narrow=2)
    for steps, channels in (40, 768), (40, 96), (6000, 192), (11000, 96):
        operands = floats(1, steps, channels), floats(channels, 7, channels, scale=0.02), floats(channels)
        yield _call("convolve", f"{channels} channels, {steps} steps", *operands, 3, narrow=3)
        snake = floats(channels), floats(channels)
        yield _call("convolve", f"{channels} channels, {steps} steps, snake", *operands, 1, snake, narrow=3)
        operands = floats(1, steps, channels), floats(channels, 1, channels, scale=0.05), floats(channels)
        yield Case("convolve", f"{channels} channels, {steps} steps, residual", partial(add_to_itself, operands))


def _sampling(inputs: _Inputs) -> Iterator[Case]:
    """Three slots that decode, with an LLM's vocabulary and with a talker's."""
    slots = inputs.ints(1, 2, 3)
    zeros = inputs.ints(0, 0, 0)

    def tables_of(vocab_size: int) -> SlotTables:
        tables = SlotTable(3, vocab_size, 4, 1, inputs.device).tensors
        tables.num_computed[1:] = inputs.ints(5, 17, 40)
        tables.next_tokens[1:, 0] = inputs.ints(7, 8, 9)
        tables.block_table[1:] = inputs.ints(*range(1, 13)).view(3, 4)
        tables.token_counts.zero_()[:, ::3] = 2
        for name, value in {"temperature": 0.5, "top_k": 20, "top_p": 1, "repetition_penalty": 2, "seed": 11}.items():
            getattr(tables.params, name).fill_(value)
        return tables

    def prepare(kernels: Kernels, dtype: torch.dtype) -> Tensor:
        tokens = ScheduledTokens(slots, ~zeros, zeros, zeros.float().expand(3, -1).contiguous())
        return torch.cat([field.flatten().float() for field in kernels.prepare_inputs(tables_of(64), tokens)])

    def advance(kernels: Kernels, dtype: torch.dtype) -> Tensor:
        tables = tables_of(64)
        accepted = kernels.advance_slots(tables, slots, zeros, slots[:, None].clone())
        return torch.cat([accepted.flatten(), tables.num_computed, tables.token_counts[1:].flatten().int()])

    def process(logits: Tensor, kernels: Kernels, dtype: torch.dtype) -> Tensor:
        allowed = torch.full((1, bitmask_bytes(logits.shape[1])), 0b0111_0101, dtype=torch.uint8, device=inputs.device)
        rows = SampleRows(slots, zeros, zeros, zeros)
        return kernels.process_logits(logits.to(dtype), tables_of(logits.shape[1]), rows, allowed).float()

    def sample(logits: Tensor, kernels: Kernels, dtype: torch.dtype) -> Tensor:
        return kernels.sample(logits, tables_of(logits.shape[1]).params, slots, slots)

    yield Case("prepare_inputs", "3 slots", prepare, exact=True)
    yield Case("advance_slots", "3 slots", advance, exact=True)
    for vocab_size in (152_064, 3072):
        logits = inputs.floats(3, vocab_size)
        yield Case("process_logits", f"{vocab_size} tokens", partial(process, logits), exact=True)
        yield Case("sample", f"{vocab_size} tokens", partial(sample, logits), exact=True)
