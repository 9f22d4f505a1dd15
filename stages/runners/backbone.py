"""`llm.backbone`: a request's prompt in; text, and the logits or hidden states that were asked for, out."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from pydantic import PositiveInt

from omnistage.stages.families import family_of, open_checkpoint, refuse_unread_by_llm
from omnistage.stages.graph.registry import BACKBONE
from omnistage.stages.host.runner import Declaration, Defer, Input, Job, Runner, StageContext, Wait
from omnistage.stages.llm.cache.sizing import EngineSettings
from omnistage.stages.llm.engine.model_runner import ModelRunner
from omnistage.stages.llm.model import Model
from omnistage.stages.llm.speculation.eagle import fetch_eagle_head
from omnistage.stages.llm.speculation.engine import SpeculativeEngine
from omnistage.stages.loading.checkpoint import Checkpoint, download_checkpoint
from omnistage.stages.request.chunks import PromptIds, Token
from omnistage.stages.request.options import SamplingParams
from omnistage.stages.runners.engine_pacing import EnginePacer
from omnistage.stages.runners.input_processor import InputProcessor, InputSettings, Tokenized
from omnistage.stages.runners.reply_writer import ReplyWriter
from omnistage.stages.runners.spoken_tokens import IDS_PORT


class BackboneSettings(InputSettings, EngineSettings):
    max_logits_len: PositiveInt = 256


def _load_model(context: StageContext, checkpoint: Checkpoint) -> Model:
    speculation = BackboneSettings.model_validate(context.config).speculative_config
    return Model(family_of(checkpoint.model_type).layout(checkpoint), context, speculation=speculation)


def _outline(context: StageContext) -> Model:
    return _load_model(context, open_checkpoint(context))


def _download(context: StageContext) -> None:
    download_checkpoint(context)
    speculation = BackboneSettings.model_validate(context.config).speculative_config
    if speculation and speculation.model:
        fetch_eagle_head(speculation.model, context.load_format != "dummy")


class BackboneFollower:
    """A tensor-parallel rank other than 0. It holds its shard of the model, and mirrors rank 0's steps."""

    def __init__(self, context: StageContext) -> None:
        self._model_runner = ModelRunner(_load_model(context, open_checkpoint(context)), context)

    def rehearse(self) -> bool:
        self._model_runner.rehearse()
        return True

    def follow(self) -> None:
        self._model_runner.follow()


class Backbone(Runner):
    """The whole LLM, or rank 0 of a tensor-parallel one."""

    declaration = Declaration(
        name=BACKBONE,
        kind="autoregressive",
        ports={
            "text": "text",
            "prompt_ids": "text",
            "prefill_embeds": "embeds",
            "accept_hidden": "hidden",
            "logits": "logits",
            "last_hidden_state": "hidden",
            "prompt_logprobs": "logits",
            "pooled": "hidden",
        },
        inputs={
            "prompt": Input(("text",), mandatory=True),
            "image": Input(("embeds",)),
            "audio": Input(("embeds",)),
            "transcript": Input(("text",)),
            # Edge-LLM binds its image metadata here. It is not read: each encoded image carries its own.
            "vision": Input(("request", "image", "text", "embeds")),
            "sampling": Input(("request",)),
            "request": Input(("request",)),
        },
        batches=True,
        sampling_keys=tuple(SamplingParams.model_fields),
        tensor_parallel=True,
        follower=BackboneFollower,
        shares_thread=True,
        gpu_weight=14,
        settings=BackboneSettings,
        download=_download,
        outline=_outline,
    )

    def __init__(self, context: StageContext) -> None:
        settings = BackboneSettings.model_validate(context.config)
        checkpoint = open_checkpoint(context)
        self.model = _load_model(context, checkpoint)
        self.model_runner = ModelRunner(self.model, context)
        page_recipe = family_of(checkpoint.model_type).page_recipe(checkpoint)
        self.declaration = replace(self.declaration, max_length=self.model_runner.max_length, page_recipe=page_recipe)
        refuse_unread_by_llm(checkpoint)  # followers cannot check this: they skip the biases that rank 0 adds
        self.engine = SpeculativeEngine(self.model_runner, settings.max_logits_len)
        self.input_processor = InputProcessor(context, checkpoint, self.model, self.model_runner.max_length)
        self._prompt_tokens = 0
        self._generated_tokens = 0
        self._pacer = EnginePacer(context.gpu_claims, self.engine.steps) if IDS_PORT in context.ports else None
        if settings.system_prompt:
            self._cache_system_prompt()

    def rehearse(self) -> bool:
        self.model_runner.rehearse()
        return True

    def prepare(self, job: Job) -> None:
        job.state = self.input_processor.process(job)

    def open(self, job: Job) -> None:
        if isinstance(job.state, Tokenized):
            prompt = job.state.prompt
            job.emit("prompt_ids", PromptIds(np.array(prompt.ids), np.less(prompt.cache_ids, 0), prompt.positions))
            job.emit("text", job.state.text)
        if not isinstance(job.state, ReplyWriter):
            return job.finish()
        request = job.state.request
        if "prompt_ids" in job.ports:
            cache_ids = np.array(request.cache_ids)
            shared = cache_ids if request.shares_prefix else None
            prompt_ids = PromptIds(np.array(request.token_ids), cache_ids < 0, request.prompt_positions, shared)
            job.emit("prompt_ids", prompt_ids)
        if "prompt_logprobs" in job.ports:
            first_token = self.input_processor.vocabulary.bytes_of(request.token_ids[0])
            job.emit("prompt_logprobs", (Token.of(first_token, None),))
        # Empty arrays first, so that a reply with no tokens still has outputs of the right width.
        job.emit("logits", np.empty((0, self.model.config.vocab_size), np.float32))
        job.emit("last_hidden_state", np.empty((0, self.model.config.hidden_size), np.float32))
        self.engine.add(request)

    def step(self, jobs: list[Job]) -> bool | Wait | Defer:
        if not self._pacer:
            return self.engine.step({job.state.request for job in jobs})
        work = {job.state: job.state.playback for job in jobs if job.state.request.has_work}
        batch = self._pacer.next_batch(work, {reply for reply in work if reply.request.num_sampled})
        passed_over = work.keys() - batch
        stepped = self.engine.step({job.state.request for job in jobs if job.state not in passed_over})
        for reply in batch:
            reply.playback.serve((reply.request.num_sampled - reply.first_spoken) * self.model.talker_frame_s)
        return self._pacer.after_step(work, batch, stepped)

    def close(self, job: Job) -> None:
        if not isinstance(job.state, ReplyWriter):
            return
        reply = job.state
        request = reply.request
        job.state = None
        self.engine.remove(request)
        if self._pacer and not self.engine.scheduler.sequences:
            self._pacer.release()
        request.listener = lambda output: None  # the cycle would keep its media until a collection
        self._prompt_tokens += request.prompt_length
        self._generated_tokens += reply.num_written

    def metrics(self) -> Mapping[str, float]:
        return self.engine.scheduler.metrics() | {
            "prompt_tokens_total": self._prompt_tokens,
            "generated_tokens_total": self._generated_tokens,
            "drafted_tokens_total": self.engine.num_drafted,
            "accepted_tokens_total": self.engine.num_accepted,
        }

    def _cache_system_prompt(self) -> None:
        job = Job("system prompt", ("prompt", "sampling"), (), [])
        job.inputs["prompt"].chunks.append([{"role": "user", "content": ""}])
        job.inputs["sampling"].chunks.append({"max_tokens": 0})
        self.prepare(job)
        self.open(job)
        while job.ending is None:
            self.step([job])
        self.close(job)


RUNNERS = [Backbone]
