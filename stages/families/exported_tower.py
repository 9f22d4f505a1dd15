"""An encoder's tower, cut in two: the shapes' bookkeeping, which stays in Python, and a program of tensors."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from omnistage.stages.families.encoder import Prepared
from omnistage.stages.families.sound_encoder import RATE
from omnistage.stages.tensorrt.attention import use_exported_attention
from omnistage.stages.tensorrt.program import Axes, Program, Range

Call = tuple[dict[str, Tensor], int]  # a program's inputs, and the number of rows that they make
Ranges = Mapping[str, Range]
_USUAL_ROWS = 1024


def rows_up_to(most: int) -> dict[str, Range]:
    return {"rows": Range(1, min(_USUAL_ROWS, most), most)}


class ExportedTower(ABC):
    """It looks inside its encoder, whose preprocessing and weights it uses as they are."""

    axes: Mapping[str, Axes]  # of the inputs; the output's is "rows"
    unsplit: ClassVar[str | None] = None  # the axis along which an item cannot be cut

    def __init__(self, encoder: Any) -> None:
        self.encoder = encoder

    @abstractmethod
    def ranges(self) -> Ranges:
        """From the stage's caps."""

    @abstractmethod
    def calls(self, items: Sequence[Prepared], ranges: Ranges) -> Iterator[Call]:
        """Needs no weights. Each call is within `ranges`, and their rows in order are the items'."""

    @abstractmethod
    def run(self, **inputs: Tensor) -> Tensor:
        """As `Encoder.infer` returns them."""

    def example(self) -> Prepared:
        """An item to trace. Twice over, it makes a call in which no dynamic axis is 1 long."""
        return self.encoder.blank()

    def program(self) -> Program:
        ranges = self.ranges()
        example, _ = next(self.calls([self.example()] * 2, ranges))
        return Program(lambda **inputs: (self.run(**inputs),), example, self.axes, {"embeds": ("rows",)}, ranges)


class Tiles(ExportedTower):
    """For an encoder whose `infer` exports as it is, and makes as many rows of each tile, whatever the others are."""

    axes = {"tiles": ("tiles",)}  # noqa: RUF012

    def ranges(self) -> Ranges:
        blank = self.encoder.blank()
        each = self.encoder.rows(blank) // len(blank.inputs["tiles"])
        tiles = Range(1, 1, max(2, min(self.encoder.context.max_batch, self.encoder.capacity // each)))
        return {"tiles": tiles, "rows": Range(*(count * each for count in tiles))}

    def calls(self, items: Sequence[Prepared], ranges: Ranges) -> Iterator[Call]:
        for tiles in self.encoder.joined(items, "tiles").split(ranges["tiles"].most):
            yield {"tiles": tiles}, len(tiles) * ranges["rows"].least

    def run(self, **inputs: Tensor) -> Tensor:
        use_exported_attention(self.encoder._tower)
        return self.encoder.infer([Prepared(inputs, np.empty(0))])


class Sounds(ExportedTower):
    """For an encoder whose `infer` exports as it is for one sound, with the mask of its real frames."""

    axes, unsplit = dict.fromkeys(("features", "real"), (None, "frames")), "rows"

    def __init__(self, encoder: Any) -> None:
        super().__init__(encoder)
        blank = encoder.blank()
        self._frames_a_row = round(blank.inputs["real"].shape[1] / encoder.rows(blank))

    def ranges(self) -> Ranges:
        blank, longest = self.encoder.blank(), self.encoder.longest
        most = math.ceil(self.encoder.rows(blank) * longest / (5 * RATE)) + 1 if longest else self.encoder.max_positions
        rows = rows_up_to(most)["rows"]
        return {"rows": rows, "frames": Range(*(count * self._frames_a_row for count in rows))}

    def calls(self, items: Sequence[Prepared], ranges: Ranges) -> Iterator[Call]:
        for item in items:
            rows = self.encoder.rows(item)
            yield {name: item.inputs[name][:, : rows * self._frames_a_row] for name in self.axes}, rows

    def run(self, **inputs: Tensor) -> Tensor:
        return self.encoder.infer([Prepared(inputs, np.full(2**20, self.encoder.placeholder))])
