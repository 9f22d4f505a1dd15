"""Per-request seeded sampling over a batch of logits."""

import hashlib
import math
import secrets
import struct
from array import array
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from omnistage.stages.kernels import Kernels
from omnistage.stages.llm.masks import Constraint, mask_table
from omnistage.stages.llm.transfers import upload

_NO_TOP_K = 2**24
_BARRED = -1e30  # finite, so that a grammar which allows nothing else may still end


def uniforms(seed: int, step: int, count: int = 1) -> list[float]:
    """Numbers in [0, 1) that depend on nothing else, so a recomputed or retried step draws the same."""
    noise = hashlib.shake_128(f"{seed}/{step}".encode()).digest(4 * count)
    return [(number >> 8) / 2**24 for number in struct.unpack(f"<{count}I", noise)]


def pick_seed(seed: int | None) -> int:
    return secrets.randbits(63) if seed is None else seed


class _Amounts:
    """A number for each of some tokens, as arrays that a step can join without a loop over the tokens."""

    def __init__(self, by_token: Mapping[int, float]) -> None:
        self.tokens, self.amounts = array("i", by_token), array("f", by_token.values())
        self._places = dict(zip(by_token, range(len(by_token))))

    def __setitem__(self, token: int, amount: float) -> None:
        if (place := self._places.setdefault(token, len(self.tokens))) < len(self.tokens):
            self.amounts[place] = amount
        else:
            self.tokens.append(token)
            self.amounts.append(amount)


@dataclass
class Policy:
    """How one sequence picks its tokens."""

    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    seed: int = 0
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float = 1
    bias: Mapping[int, float] = field(default_factory=dict)
    constraint: Constraint | None = None
    seen: set[int] = field(default_factory=set)  # what the repetition penalty applies to
    counts: Counter[int] = field(default_factory=Counter)
    steps: int = 0
    min_p: float = 0  # of the best token's probability, after the temperature and before top-k and top-p
    min_tokens: int = 0  # until it has this many, the `end_tokens` are barred
    end_tokens: Collection[int] = ()

    def accept(self, token: int) -> None:
        self.steps += 1
        if self.repetition_penalty != 1:
            self.seen.add(token)
            self.repeats[token] = self.repetition_penalty
        if self.presence_penalty or self.frequency_penalty:
            self.counts[token] = self.counts.get(token, 0) + 1
            self._penalties[token] = self._penalty(token)
        if self.constraint:
            self.constraint.accept(token)

    def after(self, tokens: Sequence[int]) -> "Policy":
        """As it would be if it had accepted these."""
        seen = self.seen.union(tokens) if self.repetition_penalty != 1 else self.seen
        return replace(self, seen=seen, counts=self.counts + Counter(tokens), steps=self.steps + len(tokens))

    def settings(self, uniform: float) -> tuple[float, float, float, float]:
        return self.temperature, self.top_k if self.top_k > 0 else _NO_TOP_K, self.top_p, uniform

    @property
    def adjusts(self) -> bool:
        penalised = self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1
        return bool(penalised or self.bias or self.constraint or self.steps < self.min_tokens)

    def offsets(self) -> list[_Amounts]:
        """What is added to the logits. A token may be in several."""
        found = [self._bias] if self.bias else []
        if self.steps < self.min_tokens:
            found.append(self._barred)
        if self.presence_penalty or self.frequency_penalty:
            found.append(self._penalties)
        return found

    @cached_property
    def repeats(self) -> _Amounts:
        return _Amounts(dict.fromkeys(self.seen, self.repetition_penalty))

    @cached_property
    def _bias(self) -> _Amounts:
        return _Amounts(self.bias)

    @cached_property
    def _barred(self) -> _Amounts:
        return _Amounts(dict.fromkeys(self.end_tokens, _BARRED))

    @cached_property
    def _penalties(self) -> _Amounts:
        return _Amounts({token: self._penalty(token) for token in self.counts})

    def _penalty(self, token: int) -> float:
        return -self.presence_penalty - self.frequency_penalty * self.counts[token]


def sample(logits: Tensor, policies: Sequence[Policy], kernels: Kernels) -> Tensor:
    """One token a row, left on the device. `logits` is not changed."""
    logits = _adjusted(logits, policies, kernels)
    drawing = [policy for policy in policies if policy.temperature]
    if not drawing:
        return logits.argmax(-1)
    if any(policy.min_p for policy in drawing):
        logits = _above_min_p(logits, policies)
    settings = [policy.settings(uniforms(policy.seed, policy.steps)[0]) for policy in policies]
    cuts = any(policy.top_k > 0 or policy.top_p < 1 for policy in drawing)
    ranked = max(policy.top_k if policy.top_k > 0 else _NO_TOP_K for policy in drawing) if cuts else 0
    return kernels.draw(logits, upload(settings, logits.device, torch.float32), ranked)


def _above_min_p(logits: Tensor, policies: Sequence[Policy]) -> Tensor:
    reach = [p.temperature * math.log(p.min_p) if p.min_p else -math.inf for p in policies]
    floors = logits.amax(-1, keepdim=True) + upload(reach, logits.device, torch.float32)[:, None]
    return logits.masked_fill(logits < floors, -torch.inf)


def _adjusted(logits: Tensor, policies: Sequence[Policy], kernels: Kernels) -> Tensor:
    if not any(policy.adjusts for policy in policies):
        return logits
    bounds, parts, count = array("i", [0]), list[_Amounts](), 0
    for policy in policies:
        for run in [policy.repeats] if policy.repetition_penalty != 1 else (), policy.offsets():
            for own in run:
                parts.append(own)
                count += len(own.tokens)
            bounds.append(count)
    table = bytearray().join([bounds, *[own.tokens for own in parts], *[own.amounts for own in parts]])
    on_device = upload(np.frombuffer(table, np.int32), logits.device, torch.int32)
    return kernels.adjust(logits, on_device, mask_table([policy.constraint for policy in policies], logits.device))
