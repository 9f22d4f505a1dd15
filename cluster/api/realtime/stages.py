"""A conversation's use of the stages. Its flows share one affinity, so they find their prefix where they left it."""

import asyncio
import contextlib
import itertools
from collections.abc import Collection, Coroutine, Mapping, Sequence
from dataclasses import replace
from typing import Any

from omnistage.cluster.api.errors import ApiError, validated
from omnistage.cluster.api.lane import Lane
from omnistage.cluster.api.middleware.keys import Caller
from omnistage.cluster.api.realtime.conversation import prompt_of
from omnistage.cluster.api.realtime.items import Item, UserAudio
from omnistage.cluster.api.realtime.settings import InputTranscription, SemanticVad, Settings
from omnistage.cluster.api.routes.transcriptions import OPENAI_LISTENERS
from omnistage.cluster.api.timeline import TurnTimeline
from omnistage.cluster.requests.dispatcher import Dispatcher, own_voice, terminal
from omnistage.cluster.requests.flow import Flow
from omnistage.cluster.requests.query import Query
from omnistage.cluster.requests.shares import Claimant
from omnistage.cluster.requests.vetting import Vetting
from omnistage.cluster.telemetry.records import Call, Journal, Record
from omnistage.stages.errors import InputError, StageError, quoted
from omnistage.stages.graph.roles import terminals_for
from omnistage.stages.graph.routing import route
from omnistage.stages.graph.schema import REQUEST
from omnistage.stages.host.request_meta import RequestMeta
from omnistage.stages.loading.lora import Lora
from omnistage.stages.media.recording import Recording
from omnistage.stages.request.chunks import SAMPLE_RATE
from omnistage.stages.request.options import SamplingParams, TalkerSampling, parse_options

_LIVE = -1  # someone is waiting to be answered, so a turn goes ahead of its key's other requests
_LONGEST_HEARD_EARLY_S = 10  # to hear a longer turn whole at each of its pauses would cost its length squared
_JUDGED_BYTES = 8 * 2 * SAMPLE_RATE  # the turn detector hears only a turn's last 8 s
OPENAI_MODELS = ("gpt-realtime", "gpt-4o-realtime", "gpt-4o-mini-realtime", *OPENAI_LISTENERS)
_COMMITTED_BY_CLIENTS = (
    "gpt-live-transcribe",
    "gpt-realtime-whisper",
)  # which expect no turn detection unless they ask


class Stages:
    def __init__(
        self,
        dispatcher: Dispatcher,
        caller: Caller,
        claimant: Claimant,
        call: Call,
        journal: Journal,
        loras: Mapping[str, Lora],
        timed: bool = False,
    ) -> None:
        self.dispatcher = dispatcher
        self.graph = dispatcher.service.graph
        self.limits = dispatcher.service.limits
        self.caller = caller
        self._call = call
        self._journal = journal
        self._numbers = itertools.count()
        self.lane = Lane(caller, self.limits)  # for the work on its settings, which are large in few conversations
        self._slots = dispatcher.queue.claim(claimant)
        self._loras = loras  # as they were when the conversation began
        self._lora: Lora | None = None
        self.timeline = TurnTimeline() if timed else None
        self._tasks: set[asyncio.Task[None]] = set()
        self._prefills: list[asyncio.Task[None]] = []
        readers = self.graph.readers("messages")
        self._llms = [stage.id for stage in readers]
        kinds = {name: port.kind for name, port in self.graph.ports().items()}
        takes_options = all(any(b.source == f"{REQUEST}:llm_request" for b in stage.inputs) for stage in readers)
        self._feeds_embeddings = takes_options and any(f"{stage}:prefill_embeds" in kinds for stage in self._llms)
        self._hears = not any(kinds.get(b.source) == "text" for stage in readers for b in stage.inputs)

    @property
    def speaks(self) -> bool:
        ports = self.graph.ports()
        return any(ports[name].kind == "audio" for name in self.graph.terminals)

    @property
    def transcribes(self) -> bool:
        return bool(terminals_for(self.graph, "segments"))

    @property
    def is_stopping(self) -> bool:
        return any(link.draining for stage in self._llms for link in self.dispatcher.links.of(stage))

    def context(self) -> int:
        """In tokens, or 0 where the runner does not say."""
        return min((self.dispatcher.declaration(stage).max_length for stage in self._llms), default=0)

    def check_model(self, name: str | None) -> None:
        service = self.dispatcher.service
        if name and name not in (*service.names, *self._loras) and not name.startswith(OPENAI_MODELS):
            message = f"model is {quoted(name)}, but this conversation has {service.model_name!r}, which its URL chose"
            raise ApiError(message, "model", 404, "model_not_found")

    def opening(self, kind: str, model: str | None) -> Settings:
        """A new session's settings."""
        self.check_model(model)
        heard = {
            "turn_detection": None if (model or "").startswith(_COMMITTED_BY_CLIENTS) else {"type": "server_vad"},
            "transcription": {} if kind == "transcription" else None,
        }
        name = self.dispatcher.service.model_name
        modality = "audio" if self.speaks else "text"
        lora = self._loras.get(model or "")
        if lora:
            name = lora.name
        keys = {"type": kind, "model": name, "output_modalities": [modality], "audio": {"input": heard}}
        settings = validated(Settings, keys, "session")
        if settings.type == "transcription":
            terminal(self.graph, "segments")
        elif not self._llms:
            terminal(self.graph, "text")
        return settings

    def changed(self, before: Settings, changes: Mapping[str, Any], where: str) -> Settings:
        """What really applies. Clients ask for transcripts by default, so without a listener they go without."""
        settings = before.updated(changes, where)
        if settings.type == "transcription":
            settings.audio.input.transcription = settings.audio.input.transcription or InputTranscription()
        elif not self.transcribes:
            settings.audio.input.transcription = None
        vad = settings.audio.input.turn_detection
        if isinstance(vad, SemanticVad) and not terminals_for(self.graph, "end_of_turn"):
            settings.audio.input.turn_detection = vad.by_the_pause()
        if settings.truncation != "disabled" and not terminals_for(self.graph, "prompt_ids"):
            settings.truncation = "auto"  # an LLM that gives no count of a prompt's tokens
        self._check(settings, before)
        return settings

    def adopt(self, settings: Settings) -> None:
        """They become the session's."""
        self._lora = self._loras.get(settings.model or "")

    def _check(self, settings: Settings, before: Settings) -> None:
        """Refuses now what would fail each response."""
        self.check_model(settings.model)
        if settings.speaks and settings.type == "realtime":
            terminal(self.graph, "audio")
        voice = settings.audio.output.voice
        if voice and voice != before.audio.output.voice and self.speaks:
            own_voice(voice, self.dispatcher.voices())
        settings.chat_options().check(self.limits.max_schema_depth, bool(settings.sampling.get("ignore_eos")))
        length = len(settings.instructions)
        most = self.limits.max_prompt_chars
        if length > most:
            raise InputError(f"the instructions have {length} characters, and max_prompt_chars is {most}")
        if "max_tokens" in settings.sampling:
            raise InputError("sampling.max_tokens is not supported; set max_output_tokens")
        parse_options(SamplingParams, settings.sampling)
        parse_options(TalkerSampling, settings.sampling)

    def check_takes(self, medium: str) -> None:
        if self._llms:  # without one, a session only transcribes
            route(self.graph, [f"{REQUEST}:messages", f"{REQUEST}:{medium}"], Query(messages=[]).wanted(self.graph))

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """A task that ends with the conversation."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def ask(self, query: Query, wanted: Collection[str] = ()) -> Flow:
        fields = query.fields()
        vetting = Vetting(self.limits)
        await self.lane.run(vetting.prepare, fields)
        return self._start(fields, wanted or query.wanted(self.graph), vetting=vetting, has_listener=query.speak)

    async def count_tokens(self, items: Sequence[Item], settings: Settings) -> int:
        with await self.ask(await self.query(items, settings), [terminal(self.graph, "prompt_ids")]) as flow:
            return sum([len(prompt.ids) async for _, prompt in flow])

    async def hear(self, audio: UserAudio, options: InputTranscription | None) -> None:
        """Once, however many wait for it; but a failure is tried again by the next to ask."""
        if audio.transcript is None:
            if audio.hearing is None or audio.hearing.done():
                audio.hearing = self.spawn(self._keep_transcript(audio, options or InputTranscription()))
            await asyncio.shield(audio.hearing)

    async def transcribe(self, audio: UserAudio, options: InputTranscription, priority: int = _LIVE) -> str:
        fields = {"audio": [audio.recording], "style": options.style()}
        with self._start(fields, [terminal(self.graph, "segments")], priority) as flow:
            return "".join([heard.text async for _, heard in flow]).strip()

    async def end_of_turn(self, audio: UserAudio) -> float:
        """The probability that the person has finished."""
        fields = {"audio": [Recording.of(bytes(audio.recording.pcm[-_JUDGED_BYTES:]))]}
        with self._start(fields, [terminal(self.graph, "end_of_turn")]) as flow:
            [probability] = [value async for _, value in flow]
        return probability

    async def query(self, items: Sequence[Item], settings: Settings) -> Query:
        for audio in () if self._hears else (audio for item in items for audio in item.audio_parts):
            await self.hear(audio, settings.audio.input.transcription)
        query = prompt_of(settings.instructions, items, self._hears)
        if not query.messages:
            raise InputError("there is nothing to answer: the conversation is empty, and has no instructions")
        return replace(query, llm=await self.lane.run(lambda: settings.chat_options().as_llm_request()))

    def prefill(self, items: Sequence[Item], settings: Settings) -> None:
        """Fills the stages' caches for a response that may follow."""
        self._prefills = [task for task in self._prefills if not task.done()]
        if len(self._prefills) > 1:
            self._prefills.pop().cancel()  # it had not begun, and this one covers it
        self._prefills.append(self.spawn(self._prefill(list(self._prefills), items, settings)))

    def drop_prefill(self, item: Item) -> None:
        """Of an item that turned out not to be the turn."""
        for task in (*self._prefills[-1:], *(audio.hearing for audio in item.audio_parts)):
            if task:
                task.cancel()

    async def prefilled(self) -> None:
        """Work that is under way is not cached yet, so going ahead would do it twice."""
        if self._prefills:
            await asyncio.wait(self._prefills)

    async def _prefill(self, earlier: list[asyncio.Task[None]], items: Sequence[Item], settings: Settings) -> None:
        with contextlib.suppress(InputError, StageError):  # the response meets the same fault, and reports it
            if settings.type == "transcription":
                [audio] = items[-1].audio_parts
                if audio.recording.seconds <= _LONGEST_HEARD_EARLY_S:
                    await self.hear(audio, settings.audio.input.transcription)
                return
            query = await self.query(items, settings)
            if settings.speaks and self._feeds_embeddings:  # or its prefix would not be the response's
                query = replace(query, llm={**query.llm, "spoken": True})
            if earlier:
                await asyncio.wait(earlier)
            with await self.ask(replace(query, sampling={"max_tokens": 0})) as flow:
                async for _ in flow:
                    pass

    async def _keep_transcript(self, audio: UserAudio, options: InputTranscription) -> None:
        audio.transcript = await self.transcribe(audio, options)

    def _start(
        self,
        fields: Mapping[str, Any],
        wanted: Collection[str],
        priority: int = _LIVE,
        vetting: Vetting | None = None,
        has_listener: bool = False,
    ) -> Flow:
        part = self._call.part(next(self._numbers))

        def log(record: Record) -> None:
            part.records.append(record)
            self._journal.end(part)

        flow = self.dispatcher.start(
            fields,
            wanted,
            id=part.id,
            affinity=self._call.id.encode(),
            meta=RequestMeta(
                priority=self.caller.terms.priority + priority,
                owner=self.caller.name,
                cache_salt=self.caller.cache_salt,
                lora=self._lora,
                has_listener=has_listener,
            ),
            claim=self._slots,
            vetting=vetting,
            on_end=log,
        )
        if self.timeline:
            self.timeline.add(flow)
        return flow
