"""Steps that are launched before the last ones are read, and requests that share too few slots."""

import random
from dataclasses import replace
from unittest import mock

import pytest
import torch

from omnistage.stages.kernels import DEFINITIONS
from omnistage.stages.llm import model as model_module
from omnistage.stages.llm.engine import llm_engine, step_graphs
from omnistage.stages.llm.engine.request import OutputRange, Request
from omnistage.stages.prompts.assembly import assemble
from omnistage.stages.request.chunks import RawPrompt
from omnistage.stages.request.options import SamplingParams
from omnistage.stages.runners.backbone import Backbone
from support.frames import Rerun, attend_framed
from support.harness import run_all
from support.models import checkpoint, context, relative_error, text, tokens

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def begin(engine, index, max_tokens=20):
    rng, reports = random.Random(index), []
    ids = [rng.randrange(500) for _ in range(rng.randint(1, 40))]
    penalties = {"frequency_penalty": 0.5, "repetition_penalty": 1.3} if index % 2 else {}
    params = SamplingParams(temperature=index % 3, top_k=9, seed=index, max_tokens=max_tokens, **penalties)
    request = Request(assemble(ids, []), params, [OutputRange("hidden", len(ids) - 1)], reports.append)
    engine.add(request)
    return request, reports


def hidden(reports):
    return torch.cat([value for report in reports for _, value in report.outputs])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "depth"), [("qwen3", 2), ("qwen3", 4), ("qwen3_5", 3)])
def test_pauses_stolen_slots_and_preemption_change_no_reply_however_many_steps_are_in_flight(name, depth, device):
    folder, rng = checkpoint(name)[0], random.Random(depth)
    plain = Backbone(context(folder)).engine
    expected = [begin(plain, index) for index in range(7)]
    while plain.step([request for request, _ in expected]):
        pass
    engine = Backbone(context(folder, device, max_batch=3, max_step_tokens=24, kv_cache_gb=0.01)).engine
    engine.steps.depth, pool, stolen = depth, engine.scheduler.pool, 0
    engine.steps._has_ended = lambda pending: False  # so the queue is always full, however quick the GPU is
    pool.acquire([], pool.free - 12)
    found = [begin(engine, index) for index in range(7)]
    while running := [request for request, _ in found if not request.closed]:
        active = rng.sample(running, min(3, len(running)))
        for _ in range(rng.randint(1, 5)):
            engine.step(active)
        stolen += any(request.blocks and not request.slot for request in running)
        for request, reports in found:
            if reports and reports[-1].last:
                engine.remove(request)
    for (request, reports), (other, other_reports) in zip(found, expected):
        assert request.token_ids == other.token_ids
        assert relative_error(hidden(reports), hidden(other_reports)) < 1e-4
    assert stolen and engine.scheduler.preemptions and pool.free == 12


@pytest.mark.parametrize("device", DEVICES)
def test_a_decode_step_is_one_replay_and_the_host_writes_only_a_new_block(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(step_graphs, "Graphs", Rerun)
        monkeypatch.setattr(model_module, "kernels_for", lambda _: replace(DEFINITIONS, paged_attention=attend_framed))
    engine = Backbone(context(checkpoint("qwen3")[0], device, kv_cache_gb=0.01)).engine
    runner, requests = engine.runner, [begin(engine, index, 40)[0] for index in (1, 2, 3)]
    if device == "cpu":
        runner.capture()
    for _ in range(2):
        engine.step(requests)
    blocks = sum(len(request.blocks) for request in requests)
    runner.graphs.forward = runner.graphs.sample = None
    with (
        mock.patch.object(runner.graphs._decoding, "replay", wraps=runner.graphs._decoding.replay) as replay,
        mock.patch.object(runner.slots, "apply", wraps=runner.slots.apply) as apply,
        mock.patch("omnistage.stages.llm.engine.input_batch.InputBatch.on_host") as upload,
    ):
        for _ in range(32):
            engine.step(requests)
    assert replay.call_count == 32 and not upload.called
    written = sum(len(call.args[0]) // 8 for call in apply.call_args_list)
    assert written == sum(len(request.blocks) for request in requests) - blocks == 6


def test_under_load_tokens_are_joined_but_the_first_and_the_end_never_wait(monkeypatch):
    runner = Backbone(context(checkpoint("qwen3")[0], max_batch=40))
    options = {"sampling": {"max_tokens": 24, "temperature": 0, "ignore_eos": True}, "request": {"logprobs": 2}}
    requests = [({"prompt": RawPrompt([5, 6, at])} | options, ["text"]) for at in range(38)]
    alone = run_all(runner, requests[:3])
    stop = next(chunk.text for chunk in alone[1]["text"][8:] if chunk.text.strip().isalpha())
    for (inputs, _), ending in zip(requests, [{"stop_token_ids": [tokens(alone[0])[9]]}, {"stop": [stop]}]):
        inputs["sampling"] = inputs["sampling"] | ending
    alone = run_all(runner, requests[:3])
    monkeypatch.setattr(llm_engine, "_REPORTS_PER_S", 1e-3)
    monkeypatch.setattr(llm_engine, "_BUSY_STREAMS", 2)
    for found, expected in zip(run_all(runner, requests), alone):
        chunks, lone_chunks = found["text"], expected["text"]
        assert (text(found), tokens(found)) == (text(expected), tokens(expected))
        assert [own.data for chunk in chunks for own in chunk.logprobs] == [c.logprobs[0].data for c in lone_chunks]
        assert chunks[-1].finish_reason == lone_chunks[-1].finish_reason
        assert chunks[-1].usage.completion_tokens == len(lone_chunks)
        assert len(chunks[0].token_ids) == 1 and len(chunks) < len(lone_chunks)
