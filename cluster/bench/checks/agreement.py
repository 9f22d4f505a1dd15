"""Checks a model's GPU path against the PyTorch definitions, on the same weights."""

import gc
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from omnistage.cluster.bench.checks.outcome import relative_error
from omnistage.stages.families import family_of
from omnistage.stages.families.qwen3_tts.published import MODEL_TYPE as TTS_TYPE
from omnistage.stages.families.qwen3_tts.talker import layout as tts_layout
from omnistage.stages.host.runner import StageContext
from omnistage.stages.kernels import DEFINITIONS, Kernels, kernels_for
from omnistage.stages.llm.engine.llm_engine import LlmEngine
from omnistage.stages.llm.engine.model_runner import ModelRunner
from omnistage.stages.llm.engine.request import OutputRange, Prompt, Request, RequestOutput
from omnistage.stages.llm.model import Model
from omnistage.stages.loading.checkpoint import Checkpoint
from omnistage.stages.request.options import SamplingParams
from omnistage.stages.weights.matrix import PlainMatrix
from omnistage.stages.weights.online import quantise

_PROMPTS = (1100, 300, 40)  # tokens; then each is fed some more, one a step
_DECODES = 12
_LONE_DECODES = 4  # a single row has kernels of its own
_ROWS_LEFT_UNROUNDED = 32  # the longest step whose activations are not quantised to FP8


class Agreement(NamedTuple):
    """Relative errors of the logits against float32."""

    ours: float
    pytorch: float
    fp8_product: float = 0  # see `fp8_product_error`

    @property
    def holds(self) -> bool:
        return self.ours <= 2 * self.pytorch and self.fp8_product <= 0.5


def measure_agreement(context: StageContext) -> Agreement:
    """Activations quantised to FP8 would drown any other error in the logits, so their product is checked alone."""
    exact = fixed_logits(context, "float32", DEFINITIONS)
    plain = fixed_logits(context, "bfloat16", DEFINITIONS)
    ours = fixed_logits(context, "bfloat16", None)
    rounds_rows = context.config.get("quantization") == "fp8" and context.device == "cuda"
    product = fp8_product_error(4096, 4096, torch.device(context.device)) if rounds_rows else 0
    return Agreement(relative_error(ours, exact), relative_error(plain, exact), product)


def fixed_logits(context: StageContext, dtype: str, kernels: Kernels | None) -> Tensor:
    """[rows, vocabulary], of the same tokens in every call. With no `kernels`, it takes those that serve."""
    config = {**context.config, "max_model_len": 2 * max(_PROMPTS)}
    if kernels:
        config["max_step_tokens"] = 64  # a step of that size is run to be measured
    step_tokens = _ROWS_LEFT_UNROUNDED if config.get("quantization") == "fp8" else sum(_PROMPTS)
    found = _logits(replace(context, dtype=dtype, max_batch=len(_PROMPTS), config=config), kernels, step_tokens)
    gc.collect()
    torch.cuda.empty_cache()
    return found


def fp8_product_error(outputs: int, inputs: int, device: torch.device) -> float:
    """How far a long step's product is from the exact one of its rows rounded to FP8, over what that rounding costs.

    It is 0 on a GPU that rounds no rows.
    """
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        return 0
    generator = torch.Generator(device).manual_seed(0)

    def unevenly(count: int) -> Tensor:
        """Rows of different sizes, so that each needs its own scale."""
        sizes = torch.rand(count, 1, generator=generator, device=device) + 0.1
        return (torch.randn(count, inputs, generator=generator, device=device) * sizes).bfloat16()

    x = unevenly(700)
    matrix = quantise(PlainMatrix(unevenly(outputs).float()), "fp8")
    weight = matrix.dequantised()
    exact = F.linear(quantise(PlainMatrix(x.float()), "fp8").dequantised(), weight)
    return relative_error(matrix.product(kernels_for(device))(x), exact) / relative_error(
        F.linear(x.float(), weight), exact
    )


@torch.inference_mode()
def _logits(context: StageContext, kernels: Kernels | None, step_tokens: int) -> Tensor:
    """Prefills and decodes fixed tokens, so that every precision sees the same input."""
    checkpoint = Checkpoint(context)
    layout = tts_layout if checkpoint.model_type == TTS_TYPE else family_of(checkpoint.model_type).layout
    engine = LlmEngine(ModelRunner(Model(layout(checkpoint), context, kernels), context))
    engine.scheduler.max_step_tokens = step_tokens
    vocab_size = engine.runner.model.config.vocab_size
    random = np.random.default_rng(0)
    logits: list[list[Tensor]] = [[] for _ in _PROMPTS]
    requests = []
    for length, own in zip(_PROMPTS, logits):
        ids = random.integers(vocab_size, size=length).tolist()
        prompt = Prompt(ids, np.sort(random.integers(length, size=(3, length))), ids)
        params = SamplingParams(max_tokens=1 + _DECODES + _LONE_DECODES * (length == _PROMPTS[-1]))
        requests.append(Request(prompt, params, [OutputRange("logits", length - 1)], partial(_keep_logits, own)))
        engine.add(requests[-1])
    while engine.step(requests):
        token_id = int(random.integers(vocab_size))
        engine.runner.slots.tensors.next_tokens.fill_(token_id)  # in place of those it sampled
    return torch.cat([row for own in logits for row in own])


def _keep_logits(kept: list[Tensor], output: RequestOutput) -> None:
    kept += [logits for _, logits in output.outputs]
