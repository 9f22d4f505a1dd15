"""`bench cascade`. No time is checked."""

import json

import pytest
import yaml

from omnistage.cluster.bench import cascade
from omnistage.cluster.bench.client import Trace
from omnistage.cluster.bench.target import SpokenLoad
from omnistage.cluster.cli.bench import bench
from omnistage.configs import DEPLOYMENTS
from support.voices import kokoro_folder, smart_turn_file


def calls(count, waits, second_chunk_after=0.5):
    """Each answer is two chunks of one second."""
    traces = [Trace(end=wait + 1, audio=[(wait, 1), (wait + second_chunk_after, 1)]) for wait in waits]
    return SpokenLoad(count, traces, 10)


@pytest.mark.parametrize(
    ("last", "most"),
    [
        (calls(16, [0.4] * 99 + [3]), 16),
        (calls(16, [0.1] * 90 + [0.6] * 10), 4),
        (calls(16, [0.1] * 100, second_chunk_after=1.2), 4),
    ],
)
def test_calls_count_while_95_in_100_answers_are_quick_and_none_stalls(last, most):
    loads = [calls(1, [0.1, 0.2, 0.3]), calls(4, [0.2] * 8), last]
    assert cascade.figures_of(loads) == {"cascade_turn_ms": pytest.approx(200), "cascade_calls": most}


def test_no_call_counts_if_one_alone_is_too_slow():
    assert cascade.figures_of([calls(1, [2, 2])])["cascade_calls"] == 0


@pytest.mark.extended
def test_the_shipped_cascade_answers_live_calls_aloud(tmp_path, monkeypatch):
    for name, value in {"_QUESTIONS": 2, "_TURNS_ALONE": 2, "_TURNS": 1, "_ARRIVALS_S": 1, "_REPLY_TOKENS": 8}.items():
        monkeypatch.setattr(cascade, name, value)
    monkeypatch.setattr(cascade, "_keeps_up", lambda load: True)  # so that a slow machine reaches the live calls
    deployment = yaml.safe_load((DEPLOYMENTS / cascade.DEFAULT_CASCADE).read_text())
    deployment["stages"]["talker"]["model"] = str(kokoro_folder())
    deployment["stages"]["turn_detector"] = {"model": smart_turn_file()}
    (tmp_path / "own.yaml").write_text(yaml.safe_dump(deployment))
    bench("cascade", tmp_path / "out.json", tmp_path / "out.svg", streams=2, checkpoint=str(tmp_path / "own.yaml"))
    found = json.loads((tmp_path / "out.json").read_text())
    assert [(load["streams"], load["requests"]) for load in found["loads"]] == [(1, 2), (2, 2)]
    assert all(0 < load["tokens"] <= 8 and load["audio_length"] > 0.5 for load in found["loads"])
    assert found["figures"]["omnistage"]["cascade_turn_ms"] == found["loads"][0]["first_audio_ms"]["median"]
    assert found["figures"]["omnistage"]["cascade_interrupt_ms"] > 0  # the silence before it did not interrupt
