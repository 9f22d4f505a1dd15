"""What a request may ask of the built-in runners, and the limits on what it may bring."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypedDict

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
    with_config,
)

from omnistage.stages.documents import Strict
from omnistage.stages.errors import InputError, TooManyMediaError, explain
from omnistage.stages.request.chat_options import ChatOptions
from omnistage.stages.request.chunks import Detail, Medium, Message, Video
from omnistage.stages.request.clips import Span
from omnistage.stages.request.structure import MAX_JSON_ITEMS

Count = Annotated[int, Field(ge=0, lt=2**31)]
RowMode = Literal["all", "generation"]
Temperature = Annotated[float, Field(ge=0, le=100)]
TopK = Annotated[int, Field(ge=-1, lt=2**31)]  # 0 and -1 both mean no cut
TopP = Annotated[float, Field(ge=0, le=1)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
StopString = Annotated[str, Field(min_length=1, max_length=1000)]
TrackIndex = Annotated[int, Field(ge=0, description="An audio track, counted from 0, in place of the file's default.")]
MAX_LOGPROBS = 50
MAX_LISTED_TOKENS = 1024
MAX_PATTERN_SIZE = 1024


class _SharedField(BaseModel):
    """One runner's keys in a field that several read. The pipeline refuses keys that none reads."""

    model_config = ConfigDict(extra="ignore", frozen=True, allow_inf_nan=False)


class ModelSampling(BaseModel):
    """The options for which a deployment, a checkpoint or a family may state a default: see `generation_config.py`."""

    do_sample: bool | None = None  # as in transformers; a temperature beats it
    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: TopP | None = None
    min_p: TopP | None = None  # of the best token's probability, after the temperature and before top-k and top-p
    repetition_penalty: RepetitionPenalty | None = None  # an Omni talker's instead, in a request that it speaks
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    skip_special_tokens: bool | None = None


@with_config(ConfigDict(extra="forbid"))
class RepetitionDetection(TypedDict, total=False):
    """vLLM's: the reply ends once a pattern of tokens has come `min_count` times in a row."""

    max_pattern_size: Annotated[int, Field(ge=0, le=MAX_PATTERN_SIZE)]  # 0, the default, turns it off
    min_pattern_size: Count
    min_count: Count


def _can_detect(settings: RepetitionDetection) -> RepetitionDetection:
    if settings.get("min_pattern_size", 0) > settings.get("max_pattern_size", 0):
        raise ValueError("min_pattern_size is above max_pattern_size")
    if settings.get("max_pattern_size") and settings.get("min_count", 0) < 2:
        raise ValueError("min_count must be at least 2")
    return settings


class SamplingParams(_SharedField, ModelSampling):
    """How a request samples and stops. The routes, the runners and the engine all read this one class."""

    max_tokens: Count | None = None
    min_tokens: Count = 0
    seed: Seed | None = None
    stop: list[StopString] = Field(default=[], max_length=64)
    stop_token_ids: list[TokenId] = Field(default=[], max_length=MAX_LISTED_TOKENS)
    ignore_eos: bool = False
    repetition_detection: Annotated[RepetitionDetection, AfterValidator(_can_detect)] | None = None
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field(
        default={}, max_length=MAX_LISTED_TOKENS
    )


class TalkerSampling(_SharedField):
    """None leaves the choice to the talker."""

    seed: Seed | None = None
    talker_temperature: Temperature | None = None
    talker_top_k: TopK | None = None
    talker_top_p: TopP | None = None
    repetition_penalty: RepetitionPenalty = 1.05
    cp_temperature: Temperature = 1.0
    cp_top_k: TopK = 50
    cp_top_p: TopP = 0.8
    max_audio_length: PositiveInt = 4096
    min_audio_length: int = Field(0, ge=0)


class Style(_SharedField):
    speed: float = Field(1.0, ge=0.25, le=4.0)
    language: str | None = None
    instructions: str = ""  # the manner of speaking
    task_type: str | None = None  # the kind of Qwen3-TTS checkpoint that the client expects
    transcript_languages: list[str] = Field([], max_length=100)  # that may be detected; none means all
    transcript_hint: str | None = None
    transcript_temperature: float = Field(0, ge=0, le=1)
    transcript_task: Literal["transcribe", "translate"] = "transcribe"  # into English
    transcript_words: bool | Literal["auto"] = False  # each with its times; "auto" if the listener can time them


class LlmRequest(ChatOptions):
    """What the LLM gives besides text, and what shapes its reply."""

    output_logits: RowMode | None = None
    output_last_hidden_state: RowMode | None = None
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    pooling: Literal["auto", "mean", "last"] = "auto"
    forced_text: str | None = None
    spoken: bool = False  # the prompt is that of a request with a talker, though this one has none
    detokenize: bool = False  # the reply is the prompt's own text, and the model does not run


class AudioTrackOptions(Strict):
    """Which of a file's audio tracks is heard."""

    audio_track: TrackIndex | None = None


class ClipOptions(AudioTrackOptions):
    """Which frames of a video the model sees, and whether it hears the audio track."""

    num_frames: PositiveInt | None = Field(default=None, description="This many frames, evenly spaced.")
    fps: float | None = Field(default=None, gt=0, le=1000, description="This many frames a second.")
    use_audio_in_video: bool | Literal["auto"] = Field(
        default=False, description="`auto` hears the track if the clip has one and the deployment can hear."
    )
    start: FiniteFloat | None = Field(default=None, ge=0, le=1e9, description="Seconds from the clip's start.")
    end: FiniteFloat | None = Field(default=None, gt=0, description="Seconds from the clip's start.")
    offset: FiniteFloat | None = Field(
        default=None, ge=-1e9, le=1e9, description="The file is a piece of a longer clip, and begins at this time."
    )

    @property
    def span(self) -> Span | None:
        if self.start is None and self.end is None and self.offset is None:
            return None
        start = max(0, self.offset or 0) if self.start is None else self.start
        return Span(start, self.end or math.inf, self.offset)

    @model_validator(mode="after")
    def _start_before_end(self) -> Self:
        span = self.span
        if span and span.start >= span.end:
            raise ValueError(f"end is {span.end:g}, expected more than start, {span.start:g}")
        return self

    @model_validator(mode="after")
    def _count_or_rate(self) -> Self:
        if self.num_frames and self.fps:
            raise ValueError("num_frames and fps are both set; give one of them")
        return self

    @model_validator(mode="after")
    def _track_is_heard(self) -> Self:
        if self.audio_track is not None and not self.use_audio_in_video:
            raise ValueError("audio_track needs use_audio_in_video")
        return self

    def parts(self) -> list[Message]:
        """What stands for the video in a message. The track is the request's next audio input."""
        return [{"type": "video"}, *[{"type": "audio", "track": True}] * (self.use_audio_in_video is True)]

    def media(self, data: bytes, detail: Detail) -> list[Medium]:
        """One for each of `parts`. `auto` must have been settled."""
        is_heard = self.use_audio_in_video is True
        video = Video(data, detail, self.num_frames, self.fps, is_heard, span=self.span)
        track = Medium(data, audio_track=self.audio_track, span=self.span or Span())
        return [video, track] if is_heard else [video]


class Limits(Strict):
    """Past any of these a request is refused."""

    max_body_mb: PositiveFloat = 128
    max_total_body_mb: PositiveFloat = 2048
    max_json_items: PositiveInt = MAX_JSON_ITEMS
    max_upload_pause_seconds: PositiveFloat = 30
    max_pixels: PositiveInt = 120_000_000
    max_pages: PositiveInt = 100
    max_media: PositiveInt = 64
    limit_mm_per_prompt: dict[Literal["image", "audio", "video"], NonNegativeInt] = Field(default_factory=dict)
    max_audio_seconds: PositiveFloat = 3600
    max_video_seconds: PositiveFloat = 3600
    max_video_frames: PositiveInt = 768
    max_frame_pixels: PositiveInt = 40_000_000
    max_video_gigapixels: PositiveFloat = 100
    max_decode_seconds: PositiveFloat = 10
    max_grammar_seconds: PositiveFloat = 2
    max_worker_memory_mb: PositiveFloat = 3072
    max_prompt_chars: PositiveInt = 2_000_000
    max_speech_chars: PositiveInt = 50_000
    max_schema_depth: PositiveInt = 64
    max_choices: PositiveInt = 128
    max_inputs: PositiveInt = 2048
    max_download_seconds: PositiveFloat = 30
    max_rows_mb: PositiveFloat = 1024
    max_queue: PositiveInt = 1024
    max_request_seconds: PositiveFloat = 3600
    max_connections: PositiveInt = 256
    max_total_conversation_mb: PositiveFloat = 2048
    max_idle_seconds: PositiveFloat = 300
    max_buffered_seconds: PositiveFloat = 120
    max_stored_mb: PositiveFloat = 512
    max_stored_seconds: PositiveFloat = 3600

    def check_media(self, counts: Mapping[str, int]) -> None:
        total = sum(counts.values())
        if total > self.max_media:
            raise TooManyMediaError(f"the request has {total} media, and max_media is {self.max_media}")
        for kind, most in self.limit_mm_per_prompt.items():
            count = counts.get(kind, 0)
            if count > most:
                raise TooManyMediaError(
                    f"the request has {count} of type {kind!r}, and limit_mm_per_prompt allows {most}"
                )


def parse_options[Options: BaseModel](model: type[Options], values: Mapping[str, Any] | None) -> Options:
    try:
        return model.model_validate(values or {})
    except ValidationError as error:
        raise InputError(explain(error)) from None
