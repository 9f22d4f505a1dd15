"""Tiny Qwen3-Omni with its five stages in two actors."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
import torch

from omnistage.cluster import Pipeline
from omnistage.stages import StageError
from support.models import checkpoint, png, relative_error, wav
from support.omni import GREEDY, QUESTIONS, expected
from support.server import eventually

pytestmark = pytest.mark.extended
SHARED = ["vision", "thinker", "talker", "code2wav"]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def pipeline(request, tmp_path_factory):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    small = {"kv_cache_gb": 0.05}
    keys = {"device": request.param, "shared_actors": [SHARED], "stages": {"thinker": small, "talker": small}}
    file = tmp_path_factory.mktemp("shared") / "deployment.json"
    file.write_text(json.dumps({"model": str(checkpoint("qwen3_omni")[0]), **keys}))
    with Pipeline(file, dtype="float32") as running:
        yield running


def links_of(pipeline):
    links = pipeline._client.dispatcher.links
    return {stage: found[0] for stage in (*SHARED, "audio") if (found := links.of(stage))}


def ask(pipeline, number):
    question = QUESTIONS[number]
    media = {"images": list(map(png, question.pictures)), "audio": list(map(wav, question.sounds)), "detail": "high"}
    return pipeline.generate(question.text, speak=True, voice="Ethan", **media, **GREEDY)


def test_replies_that_run_side_by_side_are_transformers_and_only_the_other_actors_rows_are_fetched(pipeline):
    def spy(actor):
        from omnistage.cluster.worker import tensors

        opened, actor.fetched = tensors.opened, set()

        def noting(message):
            if tensors._refs_in(getattr(message, "value", None)):
                actor.fetched.add(message.stream)
            return opened(message)

        tensors.opened = noting

    links, numbers = links_of(pipeline), [0, 3] * 4
    assert len({links[stage].replica for stage in SHARED}) == 1 and links["audio"].replica != links["vision"].replica
    ray.get(links["thinker"].actor.__ray_call__.remote(spy))
    with ThreadPoolExecutor(len(numbers)) as pool:
        replies = list(pool.map(lambda number: ask(pipeline, number), numbers))
    for number, reply in zip(numbers, replies):
        tokens, _, waveform = expected("qwen3_omni", number)
        assert reply.token_ids == tokens and relative_error(reply.audio, waveform) < 1e-3
    assert ray.get(links["thinker"].actor.__ray_call__.remote(lambda actor: actor.fetched)) == {"audio"}


def test_each_stage_has_metrics_of_its_own(pipeline):
    actor = links_of(pipeline)["thinker"].actor
    names = {stage: {family.name for family in ray.get(actor.metrics.remote(stage))} for stage in SHARED}
    assert "omnistage_generated_tokens" in names["thinker"] - names["talker"]
    assert "omnistage_encoder_cache_bytes" in names["vision"] - names["thinker"]


def test_its_stages_die_together_and_are_replaced_together(pipeline):
    before = links_of(pipeline)
    stream = pipeline.stream("Go on.", speak=True, max_tokens=1900, ignore_eos=True, min_audio_length=1900)
    next(stream)
    ray.kill(before["talker"].actor)
    with pytest.raises(StageError, match="died"):
        list(stream)
    eventually(lambda: len({*links_of(pipeline).values()} - {*before.values()}) == len(SHARED), 240)
    assert links_of(pipeline)["audio"] is before["audio"]
    assert ask(pipeline, 0).token_ids == expected("qwen3_omni", 0)[0]
