import pytest

from omnistage.stages.llm.launch_timer import LaunchTimer


def after(*steps):
    timer, now = LaunchTimer(), 100.0
    for tokens, seconds in steps:
        timer.note_landing(tokens, now := now + seconds)
    return lambda tokens: max(0, timer.next_launch(tokens, 50) - now)


def test_it_waits_for_most_of_the_quickest_recent_step_of_that_size():
    wait = after((50, 9), (50, 0.03), (150, 0.04), (50, 0.025), (50, 0.02))
    assert wait(50) == wait(1000) == pytest.approx(0.015)


def test_it_does_not_wait_by_larger_steps_nor_by_a_few_that_followed_pauses():
    assert after(*[(1024, 0.04)] * 8)(100) == 0
    assert after((50, 9), (50, 9))(50) == 0


def test_one_quick_step_ends_the_waiting():
    assert after(*[(50, 0.04)] * 8, (50, 0.004))(50) == 0
