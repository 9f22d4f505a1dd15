import pytest

from omnistage.cluster.bench.client import Trace


def test_first_audio_waits_for_80_ms_and_a_stall_is_the_time_that_a_player_is_dry():
    trace = Trace(audio=[(1.0, 0.05), (1.04, 0.05), (1.4, 1.0), (2.3, 0.5), (3.0, 0.1)])
    assert trace.first_audio == 1.04
    assert trace.longest_stall == pytest.approx(0.3)
    assert trace.audio_length == pytest.approx(1.7)
