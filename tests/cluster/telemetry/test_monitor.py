import asyncio
from unittest import mock

import ray

from omnistage.cluster.telemetry.monitor import Monitor


def test_a_cancelled_scrape_is_not_taken_for_a_replicas_death():
    monitor, actor = Monitor.__ray_actor_class__("test", ["talker"], "text", {}), mock.Mock()
    actor.retiring.remote = mock.AsyncMock(side_effect=[ray.exceptions.TaskCancelledError(), None])
    asyncio.run(monitor._await_end("talker:1", actor))
    [line] = asyncio.run(monitor.take_lines())
    assert "talker:1 is stopping" in line
