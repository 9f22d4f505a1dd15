"""The step that text and speech share: schedule, run, commit."""

import time
from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import nullcontext
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from omnistage.stages.llm.launch_timer import LaunchTimer
from omnistage.stages.llm.model import Model
from omnistage.stages.llm.scheduler import S, Scheduler, Span
from omnistage.stages.llm.threads import WIDEST_MODEL, ThreadChoice
from omnistage.stages.llm.transfers import landing, to_host

Notes = TypeVar("Notes")


class Flight(NamedTuple, Generic[Notes]):
    """A step whose picks may still be on the device."""

    notes: Notes  # whose they are
    picks: Tensor
    on_host: Tensor
    landed: torch.cuda.Event | None
    urgent: bool  # worth waiting for before the next launch

    @property
    def comes_first(self) -> bool:
        return self.landed is not None and (self.urgent or self.landed.query())


def take_off(notes: Notes, picks: Tensor, device: torch.device) -> Flight[Notes]:
    """Starts the copy to the host. It lands together with every copy that was started before it."""
    return Flight(notes, picks, to_host(picks), landing() if device.type == "cuda" else None, False)


class StepLoop(ABC, Generic[S, Notes]):
    """With `overlap`, a step's layers are launched before the last one's picks are read, so the GPU never waits.

    The picks reach those layers on the device. They are committed before the new step samples, which depends on them.
    """

    def __init__(self, model: Model, scheduler: Scheduler[S], overlap: bool | None = None) -> None:
        self.model, self.scheduler = model, scheduler
        self._overlap = model.device.type == "cuda" if overlap is None else overlap
        self._flight: Flight[Notes] | None = None
        self._timer, self._tokens_in_flight = LaunchTimer(), 0
        self.next_launch = 0.0  # by `time.monotonic`: `step` need not be called before
        self._threads = ThreadChoice() if model.device.type == "cpu" and model.spec.hidden <= WIDEST_MODEL else None

    def add(self, sequence: S) -> None:
        self.scheduler.add(sequence)

    def remove(self, sequence: S) -> None:
        sequence.closed = True
        self.scheduler.remove(sequence)

    @torch.inference_mode()
    def step(self, active: Collection[S]) -> bool:
        """Tells whether it did anything. If it raises, its sequences are recomputed by later steps."""
        if (flight := self._flight) and flight.comes_first:
            self._commit()
            self.next_launch = self._timer.next_launch(0, time.monotonic())
            return True
        spans = self._schedule(active)
        tokens = sum([stop - start for _, start, stop in spans])
        with self._threads.step(tokens) if self._threads and spans else nullcontext():
            self._run(spans)
        if not self._overlap:
            self._commit()
        self._tokens_in_flight = tokens
        follows = flight and self._flight and not self._flight.urgent
        self.next_launch = self._timer.next_launch(tokens if follows else 0, time.monotonic())
        return bool(spans or flight)

    def _run(self, spans: list[Span[S]]) -> None:
        try:
            if spans:
                self._forward(spans)
                self.scheduler.advance(spans)
            self._commit()
            if spans:
                self._flight = self._sample(spans)
        except Exception:
            for span in spans:
                self.scheduler.reset(span.sequence)
            raise

    def _commit(self) -> None:
        if (flight := self._flight) is None:
            return
        if flight.landed:
            waited_from = time.monotonic()
            flight.landed.synchronize()
            self._timer.note_landing(self._tokens_in_flight, waited_from, time.monotonic())
        self._flight = None
        self._report(flight.notes, flight.on_host.tolist())

    @abstractmethod
    def _schedule(self, active: Collection[S]) -> list[Span[S]]: ...

    @abstractmethod
    def _forward(self, spans: list[Span[S]]) -> None:
        """Gives the model the spans' inputs."""

    @abstractmethod
    def _sample(self, spans: list[Span[S]]) -> Flight[Notes] | None:
        """If it raises, it has changed no sequence."""

    @abstractmethod
    def _report(self, notes: Notes, picks: list[Any]) -> None:
        """Gives each sequence that is still open what it picked."""
