"""What a family's talker must tell the speech engine."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from omnistage.stages.kernels.attention import BLOCK_SIZE
from omnistage.stages.llm.engine.request import Media
from omnistage.stages.llm.model import Model
from omnistage.stages.llm.transfers import upload
from omnistage.stages.loading.checkpoint import Checkpoint
from omnistage.stages.request.chunks import PromptIds
from omnistage.stages.speech.talking.predictor import CodePredictor

NO_CODE = -1
_EMBEDDING_PIECE = 16384  # tokens


class TextToken(NamedTuple):
    """What a talker reads beside a frame."""

    id: int
    hidden: Tensor | None = None  # [1, thinker's hidden], on the host


@dataclass(frozen=True)
class TalkerPrompt:
    """The talker's own prompt. A position's input is made of a text token and a code, unless `media` gives it.

    The step embeds those, since a few launches for each request would hold a burst up for longer than its prefill.
    """

    text_ids: Sequence[int]
    codes: Sequence[int]  # or `NO_CODE`
    positions: np.ndarray
    media: Media | None = None  # on the device
    penalised: list[int] = field(default_factory=list)  # codes that the repetition penalty starts with
    cache_ids: list[int] = field(default_factory=list)  # of its first positions, for the prefix cache


def cache_ids_of(prompt: PromptIds, sources: np.ndarray) -> list[int]:
    """Prefix cache ids for the positions that are made from the thinker's tokens at `sources`.

    A hidden state depends on every token before it, so each block's ids hash that whole prefix.
    """
    digest = hashlib.shake_128()
    cache_ids: list[int] = []
    if prompt.cache_ids is not None:
        for part in np.split(prompt.cache_ids, sources[BLOCK_SIZE - 1 :: BLOCK_SIZE] + 1)[:-1]:
            digest.update(part.tobytes())
            cache_ids += np.frombuffer(digest.digest(8 * BLOCK_SIZE), np.int64).tolist()
    return cache_ids


class CodecTalker(ABC):
    """Its input for each frame is made of the last frame and one text token."""

    temperature: ClassVar[float]
    top_k: ClassVar[int]
    top_p: ClassVar[float]
    frame_s: ClassVar[float]

    model: Model
    predictor: CodePredictor | None = None
    text_hidden_size = 0  # of the thinker's hidden state that comes with each text token, if one does
    voices: tuple[str, ...]
    end_codes: tuple[int, ...]
    suppress_bias: Tensor  # [vocabulary], added to the logits
    pad_id: int  # follows the text, for ever

    @property
    def num_codes(self) -> int:
        return self.predictor.num_codes if self.predictor else 1

    @abstractmethod
    def inputs(self, audio_embeds: Tensor, text_ids: Tensor, text_hidden: Tensor | None) -> Tensor:
        """The input embeddings [rows, hidden], from [rows, width], [rows] and [rows, text_hidden_size]."""

    def embed_frames(self, frames: Tensor) -> Tensor:
        first_embeds = self.model.embed(frames[:, 0])
        return self.predictor.embed(frames[:, 1:], first_embeds) if self.predictor else first_embeds

    def text_hidden(self, text: Sequence[TextToken]) -> Tensor | None:
        if not self.text_hidden_size:
            return None
        zeros = torch.zeros(1, self.text_hidden_size, dtype=self.model.dtype)
        hidden_states = torch.cat([zeros if token.hidden is None else token.hidden for token in text])
        return upload(hidden_states, self.model.device, self.model.dtype)

    def suppress(self, codes: Sequence[int]) -> None:
        self.suppress_bias = torch.zeros(self.model.config.vocab_size, device=self.model.device)
        self.suppress_bias[[code for code in codes if code not in self.end_codes]] = -torch.inf


class Talker(CodecTalker):
    """An Omni model's. It has the thinker's token embeddings, so the thinker sends it ids."""

    end_id: int  # follows the reply's last token

    @abstractmethod
    def build_prompt(self, prompt: PromptIds, hidden: Tensor, first: TextToken, voice: str) -> TalkerPrompt:
        """`hidden` is the thinker's: of the whole prompt if there is a `text_hidden_size`, or else of its media."""


def projected_embeddings(checkpoint: Checkpoint, project: Callable[[Tensor], Tensor]) -> Tensor:
    """The thinker's token embeddings as the talker takes them. That is narrower, and spares each step a product."""
    text = checkpoint.config.thinker_config.text_config
    weights = checkpoint.weights.under("thinker.model.")
    shape = (text.vocab_size, text.hidden_size)
    starts = range(0, text.vocab_size, _EMBEDDING_PIECE)
    pieces = (slice(start, min(start + _EMBEDDING_PIECE, text.vocab_size)) for start in starts)
    return torch.cat([project(weights.read("embed_tokens.weight", shape, piece)) for piece in pieces])
