"""`encoder.vision` and `encoder.audio`: a request's media in, prompt pieces out, batched across requests."""

import threading
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar

import torch
from pydantic import NonNegativeFloat

from omnistage.stages.checkpoint import Checkpoint, download_checkpoint
from omnistage.stages.chunks import Medium, Piece
from omnistage.stages.encoders.base import Encoder, EncoderSettings, Prepared
from omnistage.stages.encoders.vision import VisionSettings
from omnistage.stages.errors import InputError, PromptTooLongError
from omnistage.stages.families import family_of, load_encoder, open_checkpoint, own_part
from omnistage.stages.families.family import Modality
from omnistage.stages.runner import Declaration, Input, Job, Runner, StageContext
from omnistage.stages.tensorrt.settings import BackendSettings
from omnistage.stages.weights.peft import Adapter, AdapterShelf
from omnistage.stages.weights.tower_lora import TowerLora


class _StageSettings(EncoderSettings, BackendSettings):
    cache_mb: NonNegativeFloat = 512


class _VisionStageSettings(VisionSettings, _StageSettings):
    pass


@dataclass
class _Work:
    """One medium: its pages that are done, and those to come."""

    medium: Medium
    key: bytes
    adapter: Adapter
    pieces: list[Piece] = field(default_factory=list)
    pending: list[Prepared] = field(default_factory=list)
    ahead: list[Piece] = field(default_factory=list)  # its only page, sent on with its rows still on the GPU

    def shares_tower(self, other: "_Work") -> bool:
        return self.adapter is other.adapter or not (self.adapter or other.adapter)

    def page_key(self, page: int) -> bytes:
        """Of a pending page."""
        return self.key + b"/%d" % (len(self.pieces) + page)


class _PieceCache:
    """Drops the least recently used medium once it holds more than `limit` bytes."""

    def __init__(self, limit: float) -> None:
        self.size = self.hits = self.queries = 0
        self._limit = limit
        self._entries: OrderedDict[bytes, list[Piece]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: bytes) -> list[Piece] | None:
        with self._lock:
            self.queries += 1
            if key in self._entries:
                self.hits += 1
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def peek(self, key: bytes) -> list[Piece] | None:
        return self._entries.get(key)

    def put(self, key: bytes, pieces: list[Piece]) -> None:
        with self._lock:
            if key not in self._entries:
                self._entries[key] = pieces
                self.size += sum(piece.embeds.nbytes for piece in pieces)
            while self.size > self._limit:
                self.size -= sum(piece.embeds.nbytes for piece in self._entries.popitem(last=False)[1])


def create_encoder(checkpoint: Checkpoint, modality: Modality) -> Encoder:
    if BackendSettings.model_validate(checkpoint.context.config).backend == "torch":
        return load_encoder(checkpoint, modality)
    from omnistage.stages.tensorrt.encoders import encoder_on_engine

    return encoder_on_engine(checkpoint.context, modality)


class _EncoderRunner(Runner):
    modality: ClassVar[Modality]

    def __init__(self, context: StageContext) -> None:
        checkpoint, self._lora = open_checkpoint(context), TowerLora(torch.device(context.device))
        self._on_torch = BackendSettings.model_validate(context.config).backend == "torch"
        if context.lora and self._on_torch:
            checkpoint.weights.lora = self._lora  # an engine offers no matrix, so it refuses a tower's adapter
        self.encoder = create_encoder(checkpoint, self.modality)
        part = partial(own_part, family_of(checkpoint.model_type), self.modality, self._lora.shapes)
        self._shelf = context.lora and AdapterShelf(context.lora, checkpoint.dtype, part)
        self._cache = _PieceCache(_StageSettings.model_validate(context.config).cache_mb * 2**20)
        self._step_rows = self.encoder.step_rows
        if context.device == "cuda":
            self.encoder.warm_up()

    def rehearse(self) -> bool:
        if items := self._on_torch and self.encoder.largest_step():
            self.encoder.infer(items).clone()
        return bool(items)

    def prepare(self, job: Job) -> None:
        job.state, tokens = [], 0
        adapter = self._shelf.get(job.lora) if self._shelf and job.lora else {}
        for kind in self.declaration.inputs:
            for number, medium in enumerate(job.value(kind, ()), 1):
                try:
                    work, tokens = self._look_up_or_preprocess(job, kind, medium, tokens, adapter)
                except InputError as error:
                    raise error.within(f"{kind} {number}") from None
                if job.ending:
                    return
                job.state.append(work)

    def _look_up_or_preprocess(
        self, job: Job, kind: str, medium: Medium, tokens: int, adapter: Adapter
    ) -> tuple[_Work, int]:
        options = [value for name, value in vars(medium).items() if name not in ("data", "digest")]
        work = _Work(medium, medium.digest + f"{kind}/{options}/{job.cache_salt}".encode(), adapter)
        if cached := self._cache.get(work.key):
            work.pieces = cached
            return work, tokens + sum(len(piece.ids) for piece in cached)
        for item in self.encoder.preprocess(medium):
            if (tokens := tokens + len(item.ids)) > self.encoder.max_positions:
                raise PromptTooLongError(f"with it the media pass the model's {self.encoder.max_positions} positions")
            work.pending.append(item if tokens <= max(self._step_rows, len(item.ids)) else item.unpinned())
            if job.ending:  # nobody waits for the other pages
                break
        return work, tokens

    def step(self, jobs: list[Job]) -> bool:
        works: list[_Work] = [work for job in jobs for work in job.state]
        for work in works:
            if work.ahead and work.pending:
                self._add(work, *self.encoder.land(work.ahead))
            elif work.pending and (pieces := self._cache.peek(work.key)):
                work.pieces, work.pending = pieces, []
        if len(jobs) == len(works) == 1 and self._may_go_ahead(work := works[0]):
            self._lora.use(work.adapter)
            work.ahead = self.encoder.launch(work.pending, [work.page_key(0)])
            jobs[0].emit("embeds", [self.encoder.finish(work.medium, work.ahead)])
            return True
        self._encode_batch(jobs)
        for job in jobs:
            if not any(work.pending for work in job.state):
                if not any(work.ahead for work in job.state):
                    job.emit("embeds", [work.pieces for work in job.state])
                job.finish()
        return True

    def _may_go_ahead(self, work: _Work) -> bool:
        """Its way to the next stage then overlaps the tower. That stage waits only seconds, so it must be short."""
        one_page = len(work.pending) == 1 and not work.pieces
        short = one_page and self.encoder.rows(*work.pending) <= 2 * self._step_rows
        return short and self.encoder.device.type == "cuda"

    def _encode_batch(self, jobs: list[Job]) -> None:
        # Each job's first page, then each job's second: a long document does not hold up a snapshot.
        # The choices of one request bring the same media: all but the first wait, and find them in the cache.
        firsts = {work.key: work for job in reversed(jobs) for work in reversed(job.state) if work.pending}
        owns = ([work for work in job.state if work.pending and firsts[work.key] is work] for job in jobs)
        queues = [[(work, page) for work in own for page in range(len(work.pending))] for own in owns]
        turns = sorted(((turn, entry) for queue in queues for turn, entry in enumerate(queue)), key=lambda t: t[0])
        batch, rows = list[tuple[_Work, int]](), 0
        for _, (work, page) in turns:
            if batch and not work.shares_tower(batch[0][0]):
                continue
            rows += self.encoder.rows(work.pending[page])
            if batch and rows > self._step_rows:
                break
            batch.append((work, page))
        if batch:
            self._lora.use(batch[0][0].adapter)
            self.step_size = sum(self.encoder.rows(work.pending[page]) for work, page in batch)
            keys = [work.page_key(page) for work, page in batch]
            pieces = self.encoder.encode([work.pending[page] for work, page in batch], keys)
            for (work, _), piece in zip(batch, pieces):
                self._add(work, piece)

    def _add(self, work: _Work, piece: Piece) -> None:
        work.pieces.append(piece)
        del work.pending[0]
        if not work.pending:
            work.pieces = self.encoder.finish(work.medium, work.pieces)
            self._cache.put(work.key, work.pieces)

    def metrics(self) -> Mapping[str, float]:
        cache = self._cache
        return dict(self.encoder.metrics) | {
            "encoder_cache_bytes": cache.size,
            "encoder_cache_queries_total": cache.queries,
            "encoder_cache_hits_total": cache.hits,
        }


def _outline(context: StageContext, modality: Modality) -> Encoder:
    """An engine holds the same weights. Attention has none, and this back end is on every device."""
    config = {**context.config, "mm_encoder_attn_backend": "sdpa"}
    return load_encoder(open_checkpoint(replace(context, config=config)), modality)


def _declare(name: str, modality: Modality, inputs: Mapping[str, Input], settings: type[_StageSettings]) -> Declaration:
    return Declaration(
        name=name,
        kind="engine",
        ports={"embeds": "embeds"},
        inputs=inputs,
        batches=True,
        sends_ahead=True,
        gpu_weight=1.5,
        settings=settings,
        download=download_checkpoint,
        outline=lambda context: _outline(context, modality),
    )


class VisionRunner(_EncoderRunner):
    """Gives the pieces of the pictures, and then those of the videos."""

    modality = "image"
    declaration = _declare(
        "encoder.vision",
        "image",
        {"image": Input(("image",), mandatory=True), "video": Input(("image",))},
        _VisionStageSettings,
    )


class AudioRunner(_EncoderRunner):
    modality = "audio"
    declaration = _declare("encoder.audio", "audio", {"audio": Input(("audio",), mandatory=True)}, _StageSettings)


RUNNERS = [VisionRunner, AudioRunner]
