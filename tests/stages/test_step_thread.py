"""Several hosts on one thread, as the stages of a shared actor have it on a GPU."""

import threading
import time

from omnistage.stages import Declaration, Runner, Wait
from omnistage.stages.errors import BrokenRunnerError
from omnistage.stages.host.step_thread import StepThread
from support.harness import Bench, commands
from support.server import eventually


class Launcher(Runner):
    """Each job is one launch, which ends when the test sets `done`. It answers with the stream that was current."""

    declaration = Declaration(name="launcher", batches=True, prepares=False)
    current = threading.local()

    def __init__(self):
        self.done = threading.Event()
        self.threads = set()

    def enter(self):
        self.current.stream = self

    def step(self, jobs):
        self.threads.add(threading.current_thread())
        if jobs[0].value("in") == "break":
            raise BrokenRunnerError("broken")
        if not self.done.is_set():
            return Wait(time.monotonic() + 3600, self.done.is_set)
        for job in jobs:
            job.emit("out", self.current.stream)
            job.finish()


def hosted(runner, thread):
    return Bench(runner, thread=thread, set_up_thread=runner.enter)


def test_a_stage_that_waits_for_its_stream_holds_no_other_up_and_each_steps_on_its_own_stream():
    thread = StepThread()
    slow, quick = Launcher(), Launcher()
    quick.done.set()
    with hosted(slow, thread) as first, hosted(quick, thread) as second:
        first.host.post(commands("a", {"in": 1}, ["out"]))
        eventually(lambda: slow.threads)
        for job in "bcd":
            second.host.post(commands(job, {"in": 1}, ["out"]))
            second.until(lambda job=job: job in second.finished)
            assert second.chunks[job]["out"] == [quick]
        assert first.events.empty()
        slow.done.set()
        first.until(lambda: first.finished)
        assert first.chunks["a"]["out"] == [slow]
    assert slow.threads == quick.threads == {thread}
    eventually(lambda: not thread.is_alive())


def test_a_host_that_breaks_leaves_the_thread_to_the_others():
    thread = StepThread()
    broken, sound = Launcher(), Launcher()
    sound.done.set()
    with hosted(broken, thread) as first, hosted(sound, thread) as second:
        first.host.post(commands("a", {"in": "break"}, ["out"]))
        assert isinstance(first.host.stopped.exception(60), BrokenRunnerError)
        second.host.post(commands("b", {"in": 1}, ["out"]))
        second.until(lambda: second.finished)
        assert second.finished["b"].ending == "done"
