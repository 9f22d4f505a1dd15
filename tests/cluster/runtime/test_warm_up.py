import asyncio
from unittest import mock

import httpx

from omnistage.cluster.plan.blueprint import draw_up
from omnistage.cluster.requests.dispatcher import Service
from omnistage.cluster.runtime.warm_up import warm_up
from omnistage.stages.messages import Finished
from omnistage.stages.options import Limits
from support.forecaster import forecasting
from support.hosted import LocalLinks
from support.models import checkpoint


def test_every_stage_of_an_omni_model_finishes_a_request(events, caplog):
    blueprint = draw_up(checkpoint("qwen3_omni")[0])
    runners = {name: stage.entry.factory(stage.context) for name, stage in blueprint.stages.items()}

    async def run():
        with mock.patch("omnistage.cluster.requests.dispatcher.Links", lambda namespace: LocalLinks(runners)):
            await warm_up(Service("test", blueprint.graph, Limits(), "test"))

    asyncio.run(run())
    endings = {(stage, news.ending) for stage, news in events() if isinstance(news, Finished)}
    assert endings == {(stage, "done") for stage in ("vision", "audio", "thinker", "talker", "code2wav")}
    assert "not warmed up" not in caplog.text


def test_health_waits_for_the_warm_up():
    with forecasting() as (hosted, _):
        hosted.dispatcher.warming_up = True
        answer = httpx.get(f"{hosted.url}/health")
        assert (answer.status_code, answer.json()["reasons"]["thinker"]) == (503, "it is warming up")
