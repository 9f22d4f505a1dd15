"""Several tokens from one step, against the same request taking them one by one."""

import random

import numpy as np
import pytest
import torch

from omnistage.stages.llm.engine import Engine
from omnistage.stages.llm.outputs import Logprobs
from omnistage.stages.llm.request import Request, Want
from omnistage.stages.llm.sampler import Policy
from omnistage.stages.prompts.assembly import assemble
from omnistage.stages.runners.backbone import Backbone
from support.models import checkpoint, context, relative_error

DEVICE, COUNT = "cuda" if torch.cuda.is_available() else "cpu", 40


def new_engine(name, overlap=False):
    return Engine(Backbone(context(checkpoint(name)[0], DEVICE, max_step_tokens=48)).model, overlap=overlap)


def generate(engine, prompts, drafters=(), count=COUNT):
    """Each prompt's request, and its updates."""
    results = []
    for index, ids in enumerate(prompts):
        policy = Policy(0.8 * index, seed=index, frequency_penalty=0.5, repetition_penalty=1.2, seen=set(ids))
        wants = [Want(kind, len(ids) - 1) for kind in ("logprobs", "hidden", "embeds")]
        request = Request(assemble(ids, []), policy, count, wants, (updates := []).append)
        request.drafter = drafters[index] if drafters else None
        engine.add(request)
        results.append((request, updates))
    while engine.step([request for request, _ in results]):
        for request, updates in results:
            if updates and updates[-1].last:
                engine.remove(request)
    return results


def guesser(truth, rng):
    """Right four times in five, and ready to go on past the end."""
    return lambda ids: [token if rng.random() < 0.8 else 7 for token in (truth + [3] * 9)[len(ids) :][:5]]


def rows(updates, kind):
    found = [own for update in updates for name, own in update.rows if name == kind]
    return torch.cat([torch.from_numpy(own.chosen) if isinstance(own, Logprobs) else own for own in found])


def some_prompts():
    return [np.random.default_rng(length).integers(500, size=length).tolist() for length in (30, 47, 5)]


@pytest.mark.parametrize(
    ("name", "overlap", "blocks"),
    [("qwen3", False, 99), ("qwen3", True, 8), ("phi4", True, 99), ("nemotron", True, 99)],
)
def test_drafts_change_no_token_and_no_row(name, overlap, blocks):
    plain, engine, rng = generate(new_engine(name), some_prompts()), new_engine(name, overlap), random.Random(0)
    pool = engine.scheduler.pool
    pool.acquire([], pool.free - blocks)
    drafted = generate(engine, some_prompts(), [guesser(plain[0][0].ids, rng), guesser(plain[1][0].ids, rng), None])
    for (request, updates), (expected, expected_updates) in zip(drafted, plain):
        assert [token for update in updates for token in update.tokens] == expected.ids[-COUNT:]
        assert request.ids == request.identities == expected.ids and updates[-1].last
        for kind in ("logprobs", "hidden", "embeds"):
            assert relative_error(rows(updates, kind), rows(expected_updates, kind)) < 1e-4
    counts = {len(update.tokens) for _, updates in drafted for update in updates} - {0}
    assert counts == {1} if name == "nemotron" else counts >= {1, 2, 6}
    assert pool.free == blocks and bool(engine.scheduler.preemptions) == (blocks == 8)


def test_the_prefix_cache_keeps_what_was_committed_and_no_wrong_guess():
    prompts, engine = some_prompts()[:1], new_engine("qwen3")
    [(plain, _)] = generate(new_engine("qwen3"), prompts)
    generate(engine, prompts, [guesser(plain.ids, random.Random(1))])
    [(hit, updates)], [(_, expected)] = (generate(own, [plain.ids], count=3) for own in (engine, new_engine("qwen3")))
    assert hit.cached == 64 and relative_error(rows(updates, "hidden"), rows(expected, "hidden")) < 1e-4
