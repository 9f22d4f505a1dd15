"""The base of every vision and audio encoder."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor

from omnistage.stages.checkpoint import Checkpoint
from omnistage.stages.chunks import Medium, Piece
from omnistage.stages.errors import ConfigError
from omnistage.stages.kernels import kernels_for
from omnistage.stages.media.pictures import decode_pictures

# transformers hands the bounds of packed inputs only to a back end with "flash" in its name.
PACKED_ATTENTION = "omnistage_flash"


@dataclass(frozen=True)
class Prepared:
    """One picture or sound: the tower's inputs, and the ids that its placeholder expands to."""

    inputs: dict[str, Tensor]
    ids: np.ndarray
    positions: np.ndarray | None = None  # [3, ids]; None counts like text
    seconds: float = 0


class Encoder(ABC):
    """Subclasses load their tower, then call `allocate`. `preprocess` may run on several threads."""

    placeholder: int
    max_positions: int

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.device, self.dtype, self.context = checkpoint.device, checkpoint.dtype, checkpoint.context
        self.metrics: defaultdict[str, float] = defaultdict(float)
        transformers.AttentionInterface.register(PACKED_ATTENTION, _packed_attention)

    @abstractmethod
    def preprocess(self, medium: Medium) -> Iterator[Prepared]:
        """One item, or one for each page. Needs no tower, so it can be timed alone."""

    @abstractmethod
    def infer(self, items: Sequence[Prepared]) -> Tensor:
        """The items' rows in order, as [rows, 1 + deepstack layers, hidden]."""

    @abstractmethod
    def count(self, item: Prepared) -> None:
        """Adds an encoded item to `metrics`."""

    @abstractmethod
    def blank(self) -> Prepared:
        """An item to warm up with."""

    @torch.inference_mode()
    def warm_up(self) -> None:
        """A GPU library's first call takes seconds, which no request should pay."""
        self.infer([self.blank()])

    def allocate(self, text_config: Any, width: int, most_rows: int, deepstack_layers: int = 0) -> None:
        """Checks the tower against the LLM, and makes the buffer through which rows reach the host."""
        if width != text_config.hidden_size:
            raise ConfigError(f"the encoder's rows are {width} wide, but the LLM's are {text_config.hidden_size}")
        self.max_positions = text_config.max_position_embeddings
        self.capacity = min(self.max_positions, self.context.max_batch * most_rows)
        shape = self.capacity, 1 + deepstack_layers, width
        self._rows = torch.empty(shape, dtype=self.dtype, pin_memory=self.device.type == "cuda")

    def rows(self, item: Prepared) -> int:
        return int((item.ids == self.placeholder).sum())

    def joined(self, items: Sequence[Prepared], name: str, dim: int = 0) -> Tensor:
        return torch.cat([item.inputs[name].to(self.device, non_blocking=True) for item in items], dim)

    @torch.inference_mode()
    def encode(self, items: Sequence[Prepared], keys: Sequence[bytes]) -> list[Piece]:
        counts = [self.rows(item) for item in items]
        rows = self._rows[: sum(counts)].copy_(self.infer(items))
        pieces = []
        for item, key, embeds in zip(items, keys, rows.split(counts)):
            positions = np.tile(np.arange(len(item.ids)), (3, 1)) if item.positions is None else item.positions
            pieces.append(
                Piece(self.placeholder, item.ids, item.ids == self.placeholder, positions, embeds.clone(), key)
            )
            self.metrics["encoder_tokens_total"] += len(embeds)
            self.count(item)
        return pieces


class VisionEncoder(Encoder):
    # Processors refuse or collapse a sliver, so it is padded to this shape.
    longest_aspect: ClassVar[int] = 100

    @abstractmethod
    def preprocess_picture(self, picture: Image.Image, low_detail: bool) -> Prepared: ...

    def preprocess(self, medium: Medium) -> Iterator[Prepared]:
        low_detail = medium.detail == "low" or (medium.detail == "auto" and self.device.type == "cpu")
        for picture in decode_pictures(medium.data, self.context.limits):
            if min(picture.size) < (least := -(-max(picture.size) // self.longest_aspect)):
                picture.thumbnail((16384, 16384))
                least = min(least, -(-max(picture.size) // self.longest_aspect))
                canvas = Image.new("RGB", (max(picture.width, least), max(picture.height, least)), "white")
                canvas.paste(picture)
                picture = canvas
            yield self.preprocess_picture(picture, low_detail)

    def blank(self) -> Prepared:
        return self.preprocess_picture(Image.new("RGB", (448, 448)), low_detail=True)

    def count(self, item: Prepared) -> None:
        self.metrics["encoder_pictures_total"] += 1


def _packed_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *, cu_seq_lens_q: Tensor, max_length_q: int, **_: Any
) -> tuple[Tensor, None]:
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    return kernels_for(query.device).attend_packed(query, key, value, cu_seq_lens_q.int(), int(max_length_q))[
        None
    ], None
