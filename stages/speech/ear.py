"""What the listener asks of a model: to hear several windows at once."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from omnistage.stages.chunks import Segment
from omnistage.stages.options import Style

MOST_PLACES = {"cpu": 12, "cuda": 256}  # a CPU gains nothing from more: it then mostly reads each window's own keys


@dataclass(eq=False)
class Hearing:
    """One window's way through an ear. Its times count from the window's start."""

    samples: np.ndarray
    style: Style
    language: str | None  # a code; the ear detects it if it is None
    wants_words: bool
    speech_end: float = 0  # a segment that begins before this second is written out
    done: bool = False
    segments: list[Segment] = field(default_factory=list)
    unfinished: Segment | None = None  # what followed them, if the model began another and did not end it


class Ear(ABC):
    places: int  # for hearings
    languages: Mapping[str, str]  # names by code
    times_words = False
    translates = False

    @abstractmethod
    def add(self, hearing: Hearing) -> None:
        """Encodes its sound."""

    @abstractmethod
    def step(self) -> None:
        """Gives each hearing a token. One that is done leaves its place."""

    @abstractmethod
    def remove(self, hearing: Hearing) -> None:
        """If it still has a place."""
