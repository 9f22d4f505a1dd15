"""The step loop that every stage runs. It looks only at the jobs whose state has changed."""

import logging
import math
import queue
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from functools import partial

from omnistage.stages.errors import BrokenRunnerError, InputError, StageError
from omnistage.stages.host.admission import Admission, JobState
from omnistage.stages.host.messages import Cancel, Chunk, Command, End, Event, Finished, Open, Pause, Stop
from omnistage.stages.host.preparer import Preparation, Preparer
from omnistage.stages.host.relay import RelayJob, relays
from omnistage.stages.host.runner import Defer, Job, JobLog, Runner, Wait
from omnistage.stages.host.step_thread import StepLoop, StepThread
from omnistage.stages.host.stopwatch import StepClock, Stopwatch, Times

log = logging.getLogger(__name__)
_POLL_S = 0.0003
_NO_WAIT = Wait(0)
_Post = tuple[float, Iterable[Command]] | Preparation | None  # None stops the host
_Naps = Generator[float, None, bool]  # see `StepLoop`; it returns False if the host was stopped


class Host:
    """Admits jobs between steps, up to the cap, and steps the runner, by default on a thread of its own."""

    def __init__(
        self,
        runner: Runner,
        cap: int,
        send: Callable[[list[Event]], None],
        on_step: Callable[[int, float], None] = lambda jobs, seconds: None,
        side_threads: int = 2,
        group_cap: int | None = None,
        set_up_thread: Callable[[], None] = lambda: None,
        owner_cap: int | None = None,
        thread: StepThread | None = None,
    ) -> None:
        self.runner = runner
        self.stopped: Future[None] = Future()
        self.step_began: float | None = None
        self.step_size = 0.0  # as the runner estimated it
        self.active = 0
        self.queued = 0
        self._send = send
        self._on_step = on_step
        self._admission = Admission(cap, group_cap or cap, owner_cap or cap, runner.declaration.batches)
        text_ports = [port for port, kind in runner.declaration.ports.items() if kind == "text"]
        self._new_job: Callable[..., Job] = partial(RelayJob, text_ports) if relays(runner.declaration) else Job
        self._jobs: dict[str, JobState] = {}
        self._changed: set[JobState] = set()  # since slots were last assigned
        self._slot_freed = False
        self._joining: set[JobState] = set()  # they enter the batch with the next step
        self._batch: list[Job] | None = []  # in the queue's order; None once a job has left
        self._wait: Wait | Defer = _NO_WAIT  # before the next step
        self._clock = StepClock()
        self._clock_at_last_step = 0.0
        self._inbox: queue.SimpleQueue[_Post] = queue.SimpleQueue()
        self._num_posts = 0  # taken from the inbox
        self._outbox: list[Event] = []
        self._log = JobLog()
        self.preparer = Preparer(side_threads, set_up_thread, self._put)
        self.thread = thread or StepThread()
        self.thread.add(StepLoop(self._run(), lambda: not self._inbox.empty(), set_up_thread))

    def post(self, commands: Iterable[Command]) -> None:
        self._put((time.monotonic(), commands))  # a step may keep them in the inbox for long

    def times_so_far(self, job: str) -> Times | None:
        """With the step under way. None for a job that is still in the inbox, or has ended."""
        state = self._jobs.get(job)
        return state.watch.read() if state else None

    def stop(self) -> None:
        self._put(None)
        self.stopped.exception()

    def _put(self, post: _Post) -> None:
        self._inbox.put(post)
        self.thread.wake()

    def _run(self) -> Iterator[float]:
        try:
            busy = False
            while (yield from self._receive(0) if busy else self._idle()):
                self.step_began = time.monotonic()  # opening and closing may hang too
                self._admit()
                if not (yield from self._wait_for_device()):
                    break
                busy = self._step_batch()
                self._retire()
                busy |= self._slot_freed or bool(self._changed)
                self._count()
                self.step_began = None
                if self._outbox:
                    events = self._outbox.copy()
                    self._outbox.clear()
                    self._send(events)
            self.stopped.set_result(None)
        except Exception as error:
            log.exception("the step loop stopped")
            self.stopped.set_exception(error)
        finally:
            self.preparer.close()

    def _count(self) -> None:
        self.active = len(self._jobs)
        self.queued = self._admission.num_queued

    def _idle(self) -> _Naps:
        """Until there is input, or it is time for work that was put off."""
        if not isinstance(self._wait, Defer):
            return (yield from self._receive(math.inf))
        num_posts = self._num_posts
        while num_posts == self._num_posts and (nap_s := self._nap_s()):
            if not (yield from self._receive(nap_s)):
                return False
        return True

    def _wait_for_device(self) -> _Naps:
        """Jobs that come meanwhile are prepared, and so join the next step."""
        if isinstance(self._wait, Wait) and self._nap_s():
            self._clock.start()  # the device works meanwhile, so this is part of the step
            while nap_s := self._nap_s():
                if not (yield from self._receive(nap_s)):
                    return False
                self._admit()
            self._clock.stop()
        self._wait = _NO_WAIT
        return True

    def _nap_s(self) -> float:
        """How long to sleep before looking again. 0 once the wait is over."""
        until, ready = self._wait
        left_s = max(0, until - time.monotonic())
        if ready is None:
            return left_s
        return 0 if ready() else min(left_s, _POLL_S)

    def _receive(self, wait_s: float) -> _Naps:
        """It takes only what is there after the nap, or a burst's preparations would hold the next step up."""
        yield wait_s
        posts = [self._inbox.get() for _ in range(self._inbox.qsize())]
        self._num_posts += len(posts)
        for post in posts:
            if post is None:
                return False
            if isinstance(post, Preparation):  # it has ended, or has proved slow
                self._on_preparation(post.job)
                continue
            posted, commands = post
            for command in commands:
                if isinstance(command, Open):
                    self._add(command, posted)
                else:
                    self._apply(command)
        return True

    def _add(self, command: Open, arrived: float) -> None:
        job = self._new_job(command.job, command.inputs, command.ports, self._outbox, command.meta, self._log)
        state = JobState(job, Stopwatch(arrived, self._clock))
        self._jobs[job.id] = state
        self._admission.add(state)
        self._changed.add(state)

    def _apply(self, command: Chunk | End | Pause | Cancel | Stop) -> None:
        state = self._jobs.get(command.job)
        if state is None:
            return  # it ended while the command was on its way
        job = state.job
        match command:
            case Chunk():
                chunks = job.inputs[command.stream].chunks
                if command.number != len(chunks):
                    job.fail(StageError(f"input {command.stream!r} got chunk {command.number}, expected {len(chunks)}"))
                chunks.append(command.value)
            case End():
                job.inputs[command.stream].ended = True
            case Pause():
                state.paused = command.paused
                self._changed.add(state)
            case Cancel():
                job.cancel()
            case Stop():
                job.finish()

    def _on_preparation(self, job: Job) -> None:
        state = self._jobs.get(job.id)
        if state:
            self._changed.add(state)
            if job.ending:
                self._log.ended.append(job)

    def _admit(self) -> None:
        self._retire()
        if not (self._changed or self._slot_freed):
            return
        changed = self._changed
        self._changed = set()
        self._slot_freed = False
        changed.update(self._admission.assign(changed))
        for state in filter(changed.__contains__, self._admission.queue):
            has_slot = state in self._admission.running
            if not has_slot:
                self._withdraw(state)
            elif not state.opened and state.job.ending is None:
                self._prepare(state)
                self._open_if_prepared(state)
            if not has_slot or not state.opened or state.paused:
                self._leave_batch(state)
            elif not state.in_batch:
                self._joining.add(state)
        self._retire()
        self._count()

    def _prepare(self, state: JobState) -> None:
        if not state.preparation and self.runner.declaration.prepares:
            work = state.watch.setting_up()(self.runner.prepare)
            state.preparation = Preparation(state.job, work)
            self.preparer.submit(state.preparation)

    def _withdraw(self, state: JobState) -> None:
        if state.preparation and not state.has_begun and self.preparer.withdraw(state.preparation):
            state.preparation = None

    def _open_if_prepared(self, state: JobState) -> None:
        if state.is_preparing:
            return
        try:
            if state.preparation:
                state.preparation.future.result()
            with state.watch.setting_up():
                self.runner.open(state.job)
            state.opened = True
            self._changed.add(state)  # from now on it can lose its slot
        except BrokenRunnerError:
            raise
        except Exception as error:
            state.job.fail(error)

    def _leave_batch(self, state: JobState) -> None:
        self._joining.discard(state)
        if state.in_batch:
            state.in_batch = False
            state.watch.leave_batch()
            self._batch = None

    def _next_batch(self) -> list[Job]:
        if self._joining or self._batch is None:
            for state in self._joining:
                state.in_batch = True
                state.watch.join_batch()
            self._joining.clear()
            self._batch = [state.job for state in self._admission.queue if state.in_batch]
        return self._batch

    def _step_batch(self) -> bool:
        jobs = self._next_batch()
        if not jobs:
            return False
        num_events = len(self._outbox)
        self._clock.start()
        more = self._step(jobs)
        self._clock.stop()
        self._log.cursors.clear()  # they would keep the inputs of jobs that have ended
        if more or len(self._outbox) > num_events:
            self._on_step(len(jobs), self._clock.read() - self._clock_at_last_step)
        self._clock_at_last_step = self._clock.read()
        return more

    def _step(self, jobs: list[Job]) -> bool:
        num_events = len(self._outbox)
        self._log.cursors.clear()
        try:
            self.step_size = self.runner.estimate_step(jobs)
            more = self.runner.step(jobs.copy())
            if isinstance(more, (Wait, Defer)):
                self._wait = more
            return bool(more) and not isinstance(more, Defer)
        except BrokenRunnerError:
            raise
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].fail(error)
                return True
        # Find the culprit. Chunks that were taken but led to nothing are offered again.
        answered = {event.job for event in self._outbox[num_events:]}
        for job in jobs:
            if job.id not in answered:
                for stream in job.inputs.values():
                    stream.taken = self._log.cursors.get(stream, stream.taken)
        for job in jobs:
            if job.ending is None:
                self._step([job])
        return True

    def _retire(self) -> None:
        """Closes the jobs that ended."""
        while self._log.ended:
            job = self._log.ended.popleft()
            state = self._jobs.get(job.id)
            if state is None or state.job is not job:
                continue
            self._withdraw(state)
            if state.is_preparing:  # it comes here again when that ends
                self._changed.add(state)
                continue
            self._leave_batch(state)
            times = state.watch.read()
            del self._jobs[job.id]
            self._changed.discard(state)
            self._admission.remove(state)
            self._slot_freed = True
            if state.opened:
                self.runner.close(job)
            assert job.ending is not None
            self._outbox.append(Finished(job.id, job.ending, _portable(job), *times))


def _portable(job: Job) -> Exception | None:
    """The job's error as a plain one, which holds no tensors and unpickles anywhere."""
    if job.error is None:
        return None
    if isinstance(job.error, InputError):
        ours = next(kind for kind in type(job.error).__mro__ if kind.__module__ == InputError.__module__)
        return ours(str(job.error), param=getattr(job.error, "param", None))
    log.error("request %s failed", job.id, exc_info=job.error)
    return StageError(f"{type(job.error).__name__}: {job.error}")
