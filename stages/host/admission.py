"""Which jobs get the slots of a stage's batch."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import islice

from omnistage.stages.host.preparer import Preparation
from omnistage.stages.host.request_queue import RequestQueue
from omnistage.stages.host.runner import Job
from omnistage.stages.host.stopwatch import Stopwatch


@dataclass(eq=False, slots=True)
class JobState:
    """What the host knows of a job, and its runner does not."""

    job: Job
    watch: Stopwatch
    preparation: Preparation | None = None
    opened: bool = False
    paused: bool = False  # its reader is behind
    in_batch: bool = False

    @property
    def is_preparing(self) -> bool:
        return bool(self.preparation and not self.preparation.future.done())

    @property
    def has_begun(self) -> bool:
        return bool(self.preparation and self.preparation.began)

    @property
    def is_slow(self) -> bool:
        return bool(self.preparation and self.preparation.slow and self.is_preparing)


class Admission:
    """The lowest priority goes first. Within one, the owners take turns.

    While there are several groups, none has more than `group_slots`, and likewise for owners and `owner_slots`:
    each job slows the steps of the others.
    If the runner batches, a job can lose its slot: to a better claim, as it is paused, or as it is slow to prepare.
    """

    def __init__(self, slots: int, group_slots: int, owner_slots: int, batches: bool) -> None:
        self.queue = RequestQueue[JobState](lambda state: state.job.meta.priority)  # every job
        self.running: set[JobState] = set()  # they have slots
        self._waiting: set[JobState] = set()  # they want one
        self._paused: set[JobState] = set()
        self._slots = slots
        self._group_slots = group_slots
        self._owner_slots = owner_slots
        self._batches = batches
        self._claimants = Counter[tuple[int, str]]()  # jobs by priority and owner
        self._owners = Counter[str]()
        self._groups = Counter[str]()
        self._large_groups: set[str] = set()

    @property
    def num_queued(self) -> int:
        return len(self.queue) - len(self.running) - len(self._paused - self.running)

    def add(self, state: JobState) -> None:
        self.queue.add(state)
        self._count(state, 1)

    def remove(self, state: JobState) -> None:
        self.queue.discard(state)
        self.running.discard(state)
        self._waiting.discard(state)
        self._paused.discard(state)
        self._count(state, -1)

    def assign(self, changed: Iterable[JobState]) -> list[JobState]:
        """Given the jobs whose state changed, returns those that got or lost a slot for another's sake."""
        for state in changed:
            self._review(state)
        is_full = len(self.running) + len(self._waiting) > self._slots
        if self._large_groups or self._has_large_owner() or (is_full and len(self._claimants) > 1):
            moved = self._fair_shares() ^ self.running
        else:
            # No job can lose its slot, so those that run need no look.
            free = min(self._slots - len(self.running), len(self._waiting))
            moved = set(islice(filter(self._waiting.__contains__, self.queue), free))
        self.running ^= moved
        self._waiting ^= moved
        return list(moved)

    def _review(self, state: JobState) -> None:
        if state.paused:
            self._paused.add(state)
        else:
            self._paused.discard(state)
        is_slow = self._batches and state.is_slow  # it asks for a slot again when it is ready
        if is_slow or state.paused or state.job.ending:
            self._waiting.discard(state)
            if is_slow or not self._is_pinned(state):
                self.running.discard(state)
        elif state not in self.running:
            self._waiting.add(state)

    def _is_pinned(self, state: JobState) -> bool:
        """Whether it keeps the slot that it has, whoever else wants it."""
        return not self._batches or (not state.opened and state.has_begun)

    def _fair_shares(self) -> set[JobState]:
        running = [state for state in self.queue if state in self.running]
        pinned = set(filter(self._is_pinned, running))
        rivals = [state for state in running if state not in pinned]  # first, so that an equal takes no slot
        rivals += [state for state in self.queue if state in self._waiting]
        if self._large_groups:
            groups = [state.job.meta.group or state.job.id for state in rivals]
            rivals = _at_most(self._group_slots, rivals, groups)
        if self._has_large_owner():
            rivals = _at_most(self._owner_slots, rivals, [state.job.meta.owner for state in rivals])
        jobs_so_far: dict[tuple[int, str], int] = {}
        turns = []
        for state in rivals:
            claimant = (state.job.meta.priority, state.job.meta.owner)
            turn = jobs_so_far.get(claimant, 0)
            jobs_so_far[claimant] = turn + 1
            turns.append((state.job.meta.priority, turn))
        order = sorted(range(len(rivals)), key=turns.__getitem__)
        return pinned.union(rivals[index] for index in order[: self._slots - len(pinned)])

    def _has_large_owner(self) -> bool:
        return len(self._owners) > 1 and max(self._owners.values()) > self._owner_slots

    def _count(self, state: JobState, change: int) -> None:
        meta = state.job.meta
        _add(self._claimants, (meta.priority, meta.owner), change)
        _add(self._owners, meta.owner, change)
        if meta.group and _add(self._groups, meta.group, change) > self._group_slots:
            self._large_groups.add(meta.group)
        else:
            self._large_groups.discard(meta.group)


def _at_most(slots: int, rivals: list[JobState], names: list[str]) -> list[JobState]:
    """The first `slots` rivals of each name. A name that is alone has no bound."""
    if len(set(names)) == 1:
        return rivals
    jobs_so_far = Counter[str]()
    allowed = []
    for state, name in zip(rivals, names):
        jobs_so_far[name] += 1
        if jobs_so_far[name] <= slots:
            allowed.append(state)
    return allowed


def _add[Key: Hashable](counts: Counter[Key], key: Key, change: int) -> int:
    """Returns the new count. A key goes with its last."""
    counts[key] += change
    return counts[key] or counts.pop(key)
