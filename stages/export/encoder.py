"""What an encoder tells the exporter: its model as a function of tensors, and the bookkeeping that stays in Python."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from omnistage.stages.export.program import Axes, Program, Range

Call = tuple[dict[str, Tensor], int]  # a program's inputs, and the number of embeddings that they make
Ranges = Mapping[str, Range]
USUAL_EMBEDS = 1024


def embeds_up_to(most: int) -> dict[str, Range]:
    return {"rows": Range(1, min(USUAL_EMBEDS, most), most)}


@dataclass(frozen=True)
class EncoderExport[Item]:
    """The inputs' names and shapes are kept in engine folders, so they never change."""

    run: Callable[..., Tensor]  # takes the inputs by name, and returns embeddings as `Encoder.infer` does
    axes: Mapping[str, Axes]  # of the inputs; the output's is "rows", which counts embeddings
    ranges: Ranges  # from the stage's caps
    # Needs no weights. Each call is within the engine's ranges, and their outputs in order are the items'.
    calls: Callable[[Sequence[Item], Ranges], Iterable[Call]]
    example: Callable[[], Item]  # two of it make a call in which no dynamic axis has size 1
    unsplit: str | None = None  # the axis along which an item cannot be cut

    def program(self) -> Program:
        example, _ = next(iter(self.calls([self.example()] * 2, self.ranges)))
        return Program(lambda **inputs: (self.run(**inputs),), example, self.axes, {"embeds": ("rows",)}, self.ranges)
