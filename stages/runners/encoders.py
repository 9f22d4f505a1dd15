"""`encoder.vision` and `encoder.audio`: encode a request's media into embeddings, batched across requests."""

import itertools
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from omnistage.stages.encoders.attention import may_take_bfloat16
from omnistage.stages.encoders.base import Encoder, EncoderInput, EncoderSettings
from omnistage.stages.encoders.cache import EncoderCache
from omnistage.stages.encoders.feed import EncoderFeed
from omnistage.stages.encoders.tiles import TileEncoder
from omnistage.stages.encoders.vision import VisionSettings
from omnistage.stages.errors import InputError, PromptTooLongError
from omnistage.stages.families import family_of, load_encoder, open_checkpoint, own_part
from omnistage.stages.families.family import Modality
from omnistage.stages.host.deadlines import DeadlineScheduler, PlaybackBuffer
from omnistage.stages.host.runner import Declaration, Defer, Input, Job, Runner, StageContext, Wait
from omnistage.stages.loading.checkpoint import Checkpoint, download_checkpoint
from omnistage.stages.media import isolated
from omnistage.stages.request.chunks import EncoderOutput, Medium
from omnistage.stages.tensorrt.settings import BackendSettings
from omnistage.stages.weights.encoder_lora import EncoderLora
from omnistage.stages.weights.peft import Adapter, AdapterCache

_FEED_POLL_S = 0.005
_HEAD_START = 16384  # embeddings by which a listener's media may overtake others, so that those never starve


class _StageSettings(EncoderSettings, BackendSettings):
    cache_mb: NonNegativeFloat = 512


class _VisionStageSettings(VisionSettings, _StageSettings):
    pass


@dataclass
class _MediumState:
    """One medium: its pages that are done, and those to come."""

    medium: Medium
    key: bytes
    cache_salt: str
    adapter: Adapter
    playback: PlaybackBuffer  # its job's
    outputs: list[EncoderOutput] = field(default_factory=list)
    pending: list[EncoderInput] = field(default_factory=list)
    finish_tags: list[float] = field(default_factory=list)  # of the pending pages; see `open`
    tile_embeds: list[Tensor] = field(default_factory=list)  # of the first pending page, so far
    ahead: list[EncoderOutput] = field(default_factory=list)  # its only page, sent on while still on the GPU
    feed: EncoderFeed | None = None  # of a clip whose later steps are not pending yet
    tokens: int = 0

    @property
    def is_done(self) -> bool:
        return not (self.pending or self.feed)

    def shares_adapter(self, other: "_MediumState") -> bool:
        return self.adapter is other.adapter or not (self.adapter or other.adapter)

    def page_key(self, page: int) -> bytes:
        """Of a pending page."""
        return self.key + b"/%d" % (len(self.outputs) + page)


def _size_of(outputs: list[EncoderOutput]) -> int:
    return sum(output.embeds.nbytes for output in outputs)


def create_encoder(checkpoint: Checkpoint, modality: Modality) -> Encoder:
    if BackendSettings.model_validate(checkpoint.context.config).backend == "torch":
        return load_encoder(checkpoint, modality)
    from omnistage.stages.tensorrt.encoders import encoder_on_engine

    return encoder_on_engine(checkpoint.context, modality)


class _EncoderRunner(Runner):
    modality: ClassVar[Modality]

    def __init__(self, context: StageContext) -> None:
        isolated.warm_up()
        checkpoint = open_checkpoint(context)
        self._lora = EncoderLora(torch.device(context.device))
        self._on_torch = BackendSettings.model_validate(context.config).backend == "torch"
        if context.lora and self._on_torch:
            checkpoint.weights.lora = self._lora  # an engine exposes no matrices, so it refuses an encoder's adapter
        self.encoder = create_encoder(checkpoint, self.modality)
        part = partial(own_part, family_of(checkpoint.model_type), self.modality, self._lora.shapes)
        self._adapters = context.lora and AdapterCache(context.lora, checkpoint.dtype, part)
        cache_bytes = _StageSettings.model_validate(context.config).cache_mb * 2**20
        self._cache = EncoderCache(cache_bytes, _size_of)
        self._tiles = TileEncoder(self.encoder) if self.encoder.tiled and context.device == "cpu" else None
        self._virtual_time = 0.0  # the embeddings that a job would have got by now with an even share
        self._scheduler = DeadlineScheduler(context.gpu_claims)
        self._max_step_embeds = self.encoder.max_step_embeds
        # A job holds a slot while its feed runs, so most slots are kept for media that are ready.
        self._feeds = threading.Semaphore(max(1, context.max_batch // 4))
        if context.device == "cuda":
            self.encoder.warm_up()

    def rehearse(self) -> bool:
        items = self._on_torch and self.encoder.largest_step()
        if items:
            self.encoder.infer(items).clone()
        return bool(items)

    def prepare(self, job: Job) -> None:
        job.state = []
        tokens = 0
        playback = PlaybackBuffer(job.meta.has_listener)
        adapter = self._adapters.get(job.meta.lora) if self._adapters and job.meta.lora else {}
        media = [(kind, *own) for kind in self.declaration.inputs for own in enumerate(job.value(kind, ()), 1)]
        for place, (kind, number, medium) in enumerate(media, 1):
            options = [value for name, value in vars(medium).items() if name not in ("data", "digest")]
            key = medium.digest + f"{kind}/{options}/{job.cache_salt}".encode()
            state = _MediumState(medium, key, job.cache_salt, adapter, playback)
            state.outputs = self._cache.get(key) or []
            state.tokens = sum(len(output.ids) for output in state.outputs)
            if not state.outputs:
                items = self._preprocessed(job, state, kind, number, tokens)
                if kind == "video" and place == len(media):
                    state.pending += itertools.islice(items, 1)  # by now most faults of a file have shown
                    state.feed = (
                        EncoderFeed(items, self._feeds.release) if self._feeds.acquire(blocking=False) else None
                    )
                if not state.feed:
                    state.pending += items
            if job.ending:
                return
            tokens += state.tokens
            job.state.append(state)

    def _preprocessed(
        self, job: Job, state: _MediumState, kind: str, number: int, earlier_tokens: int
    ) -> Iterator[EncoderInput]:
        try:
            for item in self.encoder.preprocess(state.medium):
                state.tokens += len(item.ids)
                tokens = earlier_tokens + state.tokens
                if tokens > self.encoder.max_positions:
                    remedy = "; send fewer pages at a time, or use detail 'low'" if kind == "image" else ""
                    raise PromptTooLongError(
                        f"with it the media pass the model's {self.encoder.max_positions} positions{remedy}"
                    )
                yield item if tokens <= max(self._max_step_embeds, len(item.ids)) else item.unpinned()
                if job.ending:  # nobody waits for the other pages
                    break
        except InputError as error:
            raise error.within(f"{kind} {number}") from None

    def open(self, job: Job) -> None:
        """Fair queueing: a page's tag is the virtual time at which it would end if all jobs shared the encoder evenly.

        So a long document does not hold up a snapshot, and a stream of snapshots does not starve the document.
        """
        tag = self._virtual_time
        for state in job.state:
            for page in state.pending:
                tag += self.encoder.num_embeds(page)
                state.finish_tags.append(tag)

    def _read_feeds(self, jobs: list[Job]) -> None:
        for job in jobs:
            state = job.state[-1] if job.state else None
            if job.ending or not (state and state.feed):  # the feed of a job that has ended stops short
                continue
            try:
                steps = state.feed.take()
            except Exception as error:
                job.fail(error)
                continue
            tags = (own.finish_tags[-1] for own in job.state if own.finish_tags)
            tag = max([self._virtual_time, *tags])
            for step in steps:
                tag += self.encoder.num_embeds(step)
                state.finish_tags.append(tag)
            state.pending += steps
            if state.feed.is_exhausted:
                if not state.pending:
                    state.outputs = self._finished(state, state.outputs)
                state.feed = None

    def estimate_step(self, jobs: list[Job]) -> float:
        self._read_feeds(jobs)  # here, so that the step is no larger than its estimate
        _, num_embeds = self._next_batch(self._queue(jobs))
        return num_embeds

    def step(self, jobs: list[Job]) -> bool | Wait | Defer:
        jobs = [job for job in jobs if not job.ending]
        states: list[_MediumState] = [state for job in jobs for state in job.state]
        for state in states:
            if state.ahead and state.pending:
                self._add(state, *self.encoder.to_host(state.ahead))
            elif not state.is_done:
                cached = self._cache.peek(state.key)
                if cached:
                    state.outputs = cached
                    state.pending = []
                    state.feed = None
        work = {job: job.state[0].playback for job in jobs if any(state.pending for state in job.state)}
        chosen = self._scheduler.choose(work)
        if chosen and len(jobs) == len(states) == 1 and self._may_go_ahead(states[0]):
            [state] = states
            self._lora.use(state.adapter)
            state.ahead = self.encoder.launch(state.pending, [state.page_key(0)])
            jobs[0].emit("embeds", [self.encoder.finish(state.medium, state.ahead)])
            return True
        queue = self._queue(jobs) if chosen else []
        if queue:
            first, _ = queue[0]
            self._lora.use(first.adapter)
            num_embeds = self._encode_tile(self._tiles, first) if self._tiles else self._encode_batch(queue)
            self._virtual_time += num_embeds / len(jobs)
        for job in chosen:
            work[job].serve()
        self._scheduler.release()
        for job in jobs:
            if all(state.is_done for state in job.state):
                if not any(state.ahead for state in job.state):
                    job.emit("embeds", [state.outputs for state in job.state])
                job.finish()
        if work and not chosen:
            return self._scheduler.defer()
        awaits_frames = not queue and any(state.feed for state in states)
        return Wait(time.monotonic() + _FEED_POLL_S) if awaits_frames else True

    def _may_go_ahead(self, state: _MediumState) -> bool:
        """Sending ahead overlaps the transfer with the encoder. The reader waits only seconds, so it must be short."""
        one_page = len(state.pending) == 1 and not (state.outputs or state.feed)
        short = one_page and self.encoder.num_embeds(*state.pending) <= 2 * self._max_step_embeds
        return short and self.encoder.device.type == "cuda"

    def _queue(self, jobs: list[Job]) -> list[tuple[_MediumState, int]]:
        """The pending pages, in the order in which they are to be encoded."""
        # The choices of one request bring the same media: all but the first wait, and find them in the cache.
        firsts = {state.key: state for job in reversed(jobs) for state in reversed(job.state) if not state.is_done}
        queue = [
            (job.meta.priority, state.finish_tags[page] - _HEAD_START * job.meta.has_listener, state, page)
            for job in jobs
            for state in job.state
            if state.pending and firsts[state.key] is state
            for page in range(len(state.pending))
        ]
        queue.sort(key=lambda entry: entry[:2])
        return [(state, page) for _, _, state, page in queue]

    def _next_batch(self, queue: list[tuple[_MediumState, int]]) -> tuple[list[tuple[_MediumState, int]], int]:
        """Its pages, and the number of their embeddings."""
        batch: list[tuple[_MediumState, int]] = []
        num_embeds = 0
        for state, page in queue:
            if not state.shares_adapter(queue[0][0]):
                continue
            own_embeds = self.encoder.num_embeds(state.pending[page])
            if batch and num_embeds + own_embeds > self._max_step_embeds:
                break
            batch.append((state, page))
            num_embeds += own_embeds
        return batch, num_embeds

    def _encode_batch(self, queue: list[tuple[_MediumState, int]]) -> int:
        """Returns the number of embeddings that it made."""
        batch, num_embeds = self._next_batch(queue)
        keys = [state.page_key(page) for state, page in batch]
        outputs = self.encoder.encode([state.pending[page] for state, page in batch], keys)
        for (state, _), output in zip(batch, outputs):
            self._add(state, output)
        return num_embeds

    def _encode_tile(self, tiles: TileEncoder, state: _MediumState) -> int:
        """Returns the number of embeddings that it made."""
        page = state.pending[0]
        embeds = tiles.encode(page, len(state.tile_embeds), state.cache_salt)
        if len(state.tile_embeds) + 1 < len(page.inputs["tiles"]):
            state.tile_embeds.append(embeds)
        else:
            self._add(state, self.encoder.make_output(page, state.page_key(0), torch.cat([*state.tile_embeds, embeds])))
            state.tile_embeds.clear()
        return len(embeds)

    def _add(self, state: _MediumState, output: EncoderOutput) -> None:
        """The state changes last, since a step that raises is tried again."""
        outputs = [*state.outputs, output]
        is_last = len(state.pending) == 1 and not state.feed
        state.outputs = self._finished(state, outputs) if is_last else outputs
        del state.pending[0]
        del state.finish_tags[0]

    def _finished(self, state: _MediumState, outputs: list[EncoderOutput]) -> list[EncoderOutput]:
        finished = self.encoder.finish(state.medium, outputs)
        self._cache.put(state.key, finished)
        return finished

    def metrics(self) -> Mapping[str, float]:
        cache = self._cache
        return dict(self.encoder.metrics) | {
            "encoder_cache_bytes": cache.size,
            "encoder_cache_queries_total": cache.queries,
            "encoder_cache_hits_total": cache.hits,
        }


def _outline(context: StageContext, modality: Modality) -> Encoder:
    """For `omnistage plan`. The back end does not change the weights, and `sdpa` runs on every device."""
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
    """Gives the outputs of the images, and then those of the videos."""

    modality = "image"
    declaration = _declare(
        "encoder.vision",
        "image",
        {"image": Input(("image",), mandatory=True), "video": Input(("image",))},
        _VisionStageSettings,
    )

    def __init__(self, context: StageContext) -> None:
        # Decided here and not in the plan, since a cluster's nodes may have different CPUs.
        on_torch = BackendSettings.model_validate(context.config).backend == "torch"
        if on_torch and may_take_bfloat16(context):
            context = replace(context, dtype="bfloat16")
        super().__init__(context)


class AudioRunner(_EncoderRunner):
    modality = "audio"
    declaration = _declare("encoder.audio", "audio", {"audio": Input(("audio",), mandatory=True)}, _StageSettings)


RUNNERS = [VisionRunner, AudioRunner]
