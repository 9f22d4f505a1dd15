"""Checks a model's GPU path against the PyTorch definitions, on the same weights."""

import gc
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from omnistage.stages.checkpoint import Checkpoint
from omnistage.stages.families import family_of
from omnistage.stages.families.qwen3_tts.published import MODEL_TYPE as TTS_TYPE
from omnistage.stages.families.qwen3_tts.talker import layout as tts_layout
from omnistage.stages.kernels import DEFINITIONS, Kernels
from omnistage.stages.llm.model import Model
from omnistage.stages.llm.scheduler import Sequence
from omnistage.stages.llm.transfers import upload
from omnistage.stages.runner import StageContext
from omnistage.stages.weights.matrix import PlainMatrix
from omnistage.stages.weights.rounding import rounded

_PROMPTS = (1100, 300, 40)  # tokens; then each is fed some more, one a step
_DECODES = 16
_MOST_EXPERTS = 256


class Agreement(NamedTuple):
    """Relative errors of the logits against float32."""

    ours: float
    pytorch: float

    @property
    def holds(self) -> bool:
        return self.ours <= 2 * self.pytorch


def measure_agreement(context: StageContext) -> Agreement:
    context = replace(context, max_batch=len(_PROMPTS), config={**context.config, "max_model_len": 2 * max(_PROMPTS)})
    exact = _logits(replace(context, dtype="float32"), DEFINITIONS)
    plain = replace(DEFINITIONS, linear=_linear_in_fp8) if context.config.get("quantization") == "fp8" else DEFINITIONS
    found = (_logits(replace(context, dtype="bfloat16"), kernels) for kernels in (None, plain))
    agreement = Agreement(*(float((logits - exact).norm() / exact.norm()) for logits in found))
    gc.collect()
    torch.cuda.empty_cache()
    return agreement


def _linear_in_fp8(weight: Tensor, bias: Tensor | None = None) -> Callable[[Tensor], Tensor]:
    """The prompts' rows are rounded too, as they are for a GPU's FP8 product. A router's are not."""

    def product(x: Tensor) -> Tensor:
        in_fp8 = len(x) > len(_PROMPTS) and len(weight) > _MOST_EXPERTS
        return F.linear(rounded(PlainMatrix(x), "fp8").widened() if in_fp8 else x, weight, bias)

    return product


@torch.inference_mode()
def _logits(context: StageContext, kernels: Kernels | None) -> Tensor:
    """Prefills and decodes fixed tokens, so that every precision sees the same input."""
    checkpoint = Checkpoint(context)
    layout = tts_layout if checkpoint.model_type == TTS_TYPE else family_of(checkpoint.model_type).layout
    model = Model(layout(checkpoint), context, kernels)
    scheduler, random = model.new_scheduler(sum(_PROMPTS)), np.random.default_rng(0)
    sequences = [Sequence(np.sort(random.integers(length, size=(3, length)))) for length in _PROMPTS]
    for sequence in sequences:
        scheduler.add(sequence)
    rows = []
    for _ in range(1 + _DECODES):
        spans = scheduler.schedule(sequences)
        ends = np.cumsum([stop - start for _, start, stop in spans])
        ids = upload(random.integers(model.spec.vocabulary, size=ends[-1]), model.device)
        model.forward(spans, model.embed(ids), ids=ids)
        scheduler.advance(spans)
        rows.append(model.logits((ends - 1).tolist()).float().cpu())
        for sequence in sequences:
            sequence.length += 1
    return torch.cat(rows)
