"""Deadline scheduling, with no GPU: its rules, the claims between processes, and whole loads on a simulated GPU."""

import itertools
import math
import random
import subprocess
import sys
import threading
import time
from statistics import median
from types import SimpleNamespace

import pytest

from omnistage.cluster.api.middleware import bursts
from omnistage.stages import Declaration, Runner, Wait
from omnistage.stages.host import deadlines, gpu_claims
from omnistage.stages.host.deadlines import LEAD_S, PATIENCE_S, RESERVE_S, DeadlineScheduler, PlaybackBuffer
from omnistage.stages.host.gpu_claims import GpuClaims
from omnistage.stages.host.messages import Cancel
from omnistage.stages.host.runner import Defer
from omnistage.stages.runners.engine_pacing import EnginePacer
from support.harness import Bench, commands
from support.simulated_gpu import Caller, simulate


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0)
    for module in (deadlines, gpu_claims):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def playing(seconds):
    playback = PlaybackBuffer(True, first_chunk_s=0)
    playback.serve(seconds)
    return playback


def test_a_listener_is_due_now_until_its_first_chunk_and_then_ever_earlier_before_it_runs_dry(clock):
    playback = PlaybackBuffer(True)
    playback.serve(0.08)
    assert playback.deadline(100) == 100
    playback.serve(0.16)
    assert playback.deadline(100) == pytest.approx(100.16 - LEAD_S)
    playback.serve(3)
    assert playback.deadline(100) == pytest.approx(103 - RESERVE_S)
    clock.now = 105  # a player that has stalled does not skip what it missed
    playback.serve(3.5)
    assert playback.deadline(105) == pytest.approx(105.5 - RESERVE_S)
    assert PlaybackBuffer(False).deadline(100) == math.inf


def test_late_work_goes_before_a_newcomers_and_that_before_the_rest(clock):
    work = {
        "file": PlaybackBuffer(False),
        "ahead": playing(5),
        "new": PlaybackBuffer(True),
        "late": playing(LEAD_S / 2),
    }
    scheduler = DeadlineScheduler()
    assert scheduler.choose(work) == ["late"]
    del work["late"]
    assert scheduler.choose(work) == ["new"]
    del work["new"]
    assert scheduler.choose(work, in_flight=True) == []
    assert scheduler.choose(work) == []  # the next stage has a moment to claim the GPU
    clock.now += 0.01
    assert scheduler.choose(work) == ["ahead", "file"]


def test_a_stage_waits_for_another_stages_newcomer_only_until_its_own_listener_needs_it(clock, tmp_path):
    thinker, talker = DeadlineScheduler(str(tmp_path)), DeadlineScheduler(str(tmp_path))
    work = {"playing": playing(LEAD_S + 0.03)}
    thinker.choose({"new": PlaybackBuffer(True)})
    assert talker.choose(work) == []
    until, is_free = talker.defer()
    assert until == pytest.approx(100.03) and not is_free()
    assert DeadlineScheduler(str(tmp_path / "another GPU")).choose(work) == ["playing"]
    clock.now += 0.04
    assert talker.choose(work) == ["playing"]


@pytest.mark.parametrize("has_listener", [False, True])
def test_nothing_starves_beside_a_stream_that_is_always_late(clock, has_listener):
    scheduler, waiting, served = DeadlineScheduler(), PlaybackBuffer(has_listener), []
    for _ in range(100):
        if "waiting" in scheduler.choose({"late": playing(0.001), "waiting": waiting}):
            waiting.serve()
            served.append(clock.now)
        clock.now += PATIENCE_S / 9.5
    assert len(served) == 9


def test_decodes_join_a_prefill_or_a_late_step_but_not_a_newcomers_own_decode(clock):
    pacer = EnginePacer("", [])
    work = {"ahead": playing(5), "text prompt": PlaybackBuffer(False), "new": PlaybackBuffer(True)}
    assert pacer.next_batch(work, {"ahead"}) == ["new", "ahead"]
    assert pacer.next_batch(work, {"ahead", "new"}) == ["new"]
    assert set(pacer.next_batch(work | {"late": playing(0.01)}, {"ahead", "late"})) == {"ahead", "late"}


def test_steps_are_queued_behind_each_other_only_for_a_lone_listener_or_for_none():
    class InFlight(list):
        have_ended = object()

    pacer = EnginePacer("", InFlight([1]))
    for listeners, queued in (([True], True), ([False, False], True), ([False, True], False)):
        work = dict(enumerate(map(PlaybackBuffer, listeners)))
        answer = pacer.after_step(work, list(work), True)
        assert answer is True if queued else answer.ready is InFlight.have_ended


def test_another_process_is_seen_and_its_claim_lapses_and_its_seat_is_taken_again(tmp_path):
    ours = GpuClaims(str(tmp_path))
    until = time.monotonic() + 3600
    script = f"from {gpu_claims.__name__} import GpuClaims; GpuClaims({str(tmp_path)!r}).claim({until})"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert not ours.is_free()
    ours.claim(0)
    assert not ours.is_free()
    GpuClaims(str(tmp_path)).claim(time.monotonic())
    assert ours.is_free()


@pytest.mark.parametrize("answer", [Wait, Defer])
def test_the_host_steps_again_when_the_runner_is_ready_and_after_a_defer_also_on_input(answer):
    class Waiting(Runner):
        declaration = Declaration(name="waiting", batches=True, prepares=False)

        def step(self, jobs):
            (first_stepped if len(jobs) == 1 else both_stepped).set()
            if ready.is_set():
                for job in jobs:
                    job.finish()
            return answer(time.monotonic() + 3600, ready.is_set)

    ready, first_stepped, both_stepped = (threading.Event() for _ in range(3))
    with Bench(Waiting()) as bench:
        bench.host.post(commands("first", {}, []))
        first_stepped.wait()
        bench.host.post(commands("second", {}, []))
        assert both_stepped.wait(timeout=60 if answer is Defer else 0.1) == (answer is Defer)
        ready.set()
        bench.result("second")
    assert bench.finished["second"].ending == "done"


def test_an_inbox_that_is_never_empty_does_not_hold_up_the_next_step():
    class Quick(Runner):
        declaration = Declaration(name="quick", prepares=False)

        def step(self, jobs):
            taken_before_the_step.append(len(taken))
            jobs[0].finish()

    def endless():
        taken.append(1)
        if len(taken) < 1000:
            bench.host.post(endless())
        yield Cancel("nobody")

    taken, taken_before_the_step = [], []
    with Bench(Quick()) as bench:
        bench.host.post(itertools.chain(commands("job", {}, []), endless()))
        bench.result("job")
    assert taken_before_the_step == [1]


def arriving(rate, seconds):
    lot = random.Random(0)
    return [Caller(at) for at in sorted(lot.uniform(0, seconds) for _ in range(rate * seconds))]


def test_newcomers_are_heard_sooner_than_if_each_stage_ran_whenever_it_could(tmp_path, monkeypatch):
    scheduled = simulate(str(tmp_path), arriving(25, 6))
    monkeypatch.setattr(DeadlineScheduler, "choose", lambda self, work, in_flight=False: list(work))
    blind = simulate(str(tmp_path), arriving(25, 6))
    assert median(call.first_audio for call in scheduled) < 0.8 * median(call.first_audio for call in blind)
    assert max(call.longest_stall for call in scheduled) == 0


def test_in_a_burst_newcomers_wait_so_that_no_listener_runs_dry_and_chunks_grow(tmp_path):
    calls = simulate(str(tmp_path), [Caller(index / 2000) for index in range(400)])
    assert max(call.longest_stall for call in calls) == 0
    assert median(call.chunks for call in calls) < 25


@pytest.mark.parametrize("spread", [False, True])
def test_a_slow_ingress_stalls_listeners_unless_it_spreads_a_burst(tmp_path, monkeypatch, spread):
    if not spread:
        monkeypatch.setattr(bursts, "REQUESTS_PER_TURN", math.inf)
    calls = simulate(str(tmp_path), [Caller(index / 5000) for index in range(256)], rounds=2, request_s=0.003)
    longest = max(call.longest_stall for call in calls)
    assert longest == 0 if spread else longest > 0.1


def test_files_take_what_the_listeners_leave(tmp_path):
    files = [Caller(0, has_listener=False) for _ in range(32)]
    calls = simulate(str(tmp_path), files + arriving(25, 8))
    assert max(call.ended - call.arrived for call in files) < 8  # before the listeners stop coming
    assert max(call.longest_stall for call in calls if call.has_listener) == 0
