"""The shapes of replies. The routes build them, and the OpenAPI description is made from them.

They are typed dictionaries, not pydantic models, so that a streamed chunk pays for no validation.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, NotRequired, TypedDict

from pydantic import Field, WithJsonSchema

from omnistage.stages.request.chunks import AudioTrack

FinishReason = Annotated[
    str, WithJsonSchema({"type": "string", "enum": ["stop", "length", "repetition", "content_filter"]})
]
ChatFinishReason = Annotated[
    str, WithJsonSchema({"type": "string", "enum": ["stop", "length", "repetition", "tool_calls", "content_filter"]})
]


class Error(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class Failure(TypedDict):
    error: Error


class CacheUsage(TypedDict):
    cached_tokens: int


class ReasoningUsage(TypedDict):
    reasoning_tokens: int


class CompletionDetails(ReasoningUsage):
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int


class CompletionUsage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: CacheUsage
    completion_tokens_details: CompletionDetails


class CompletionHead(TypedDict):
    """What a whole completion and each chunk of a streamed one begin with."""

    id: str
    created: int
    model: str


class TopLogprob(TypedDict):
    token: str
    logprob: float | None
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]
    refusal: None


class CalledFunction(TypedDict):
    name: str
    arguments: str


class MessageCall(TypedDict):
    id: str
    type: Literal["function"]
    function: CalledFunction


class MessageAudio(TypedDict):
    id: str
    data: Annotated[str, Field(description="The audio file, as base64.")]
    expires_at: int
    transcript: str
    unspoken: NotRequired[Annotated[str, Field(description="Why the audio leaves out words that the transcript has.")]]


class AssistantMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning: NotRequired[str]
    reasoning_content: NotRequired[Annotated[str, Field(description="The same as `reasoning`.")]]
    tool_calls: NotRequired[list[MessageCall]]
    audio: NotRequired[MessageAudio]


class ChatChoice(TypedDict):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: ChatFinishReason


class SeenVideo(TypedDict):
    """What the model was given of a clip. Times are seconds from the clip's start."""

    frames: int
    longest_gap: float
    heard: bool
    start: float
    end: float
    frame_times: list[float]


class ChatCompletion(CompletionHead):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    usage: CompletionUsage
    videos: NotRequired[list[SeenVideo]]


class FunctionDelta(TypedDict):
    name: NotRequired[str]
    arguments: str


class CallDelta(TypedDict):
    """Only a call's first delta has its id, type and name."""

    index: int
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: FunctionDelta


class AudioDelta(TypedDict, total=False):
    id: str
    data: str
    expires_at: int
    transcript: str
    unspoken: str


class MessageDelta(TypedDict, total=False):
    role: Literal["assistant"]
    content: str
    reasoning: str
    reasoning_content: str
    tool_calls: list[CallDelta]
    audio: AudioDelta


class ChatChoiceDelta(TypedDict):
    index: int
    delta: MessageDelta
    logprobs: ChatLogprobs | None
    finish_reason: ChatFinishReason | None


class TextLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float | None] | None]
    text_offset: list[int]


class TextChoice(TypedDict):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: Annotated[FinishReason | None, Field(description="In a stream, only the last chunk has one.")]


class Completion(CompletionHead):
    object: Literal["text_completion"]
    choices: list[TextChoice]
    usage: CompletionUsage


class EmbeddingItem(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class Embeddings(TypedDict):
    object: Literal["list"]
    model: str
    data: list[EmbeddingItem]
    usage: EmbeddingUsage


class Array(TypedDict):
    dtype: Literal["float32"]
    shape: list[int]
    data: Annotated[str, Field(description="Little-endian, in row order: base64 in JSON, and bytes in msgpack.")]


class Generation(TypedDict):
    text: str
    reasoning: NotRequired[str]
    prompt_ids: list[int]
    token_ids: list[int]
    finish_reason: FinishReason
    usage: CompletionUsage
    videos: NotRequired[list[SeenVideo]]
    logits: NotRequired[Array]
    last_hidden_state: NotRequired[Array]


class Tokens(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]


class Detokenized(TypedDict):
    prompt: str


class TranscriptSegment(TypedDict):
    id: int
    seek: int
    start: float
    end: float
    text: str
    tokens: Sequence[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float
    language: str
    speaker: NotRequired[str]


class DiarizedSegment(TypedDict):
    type: Literal["transcript.text.segment"]
    id: str
    start: float
    end: float
    speaker: str
    text: str


class Subtitles(TypedDict):
    srt: str
    vtt: str


class Duration(TypedDict):
    type: Literal["duration"]
    seconds: int


class TranscriptWord(TypedDict):
    word: str
    start: float
    end: float


class Transcription(TypedDict):
    """`task`, `language`, `duration` and `segments` come with `verbose_json`, and all but `language` with speakers."""

    text: str
    usage: Duration
    task: NotRequired[Literal["transcribe", "translate"]]
    language: NotRequired[str]
    duration: NotRequired[float]
    segments: NotRequired[list[TranscriptSegment] | list[DiarizedSegment]]
    subtitles: NotRequired[Subtitles]
    words: NotRequired[list[TranscriptWord]]
    audio_tracks: NotRequired[Annotated[Sequence[AudioTrack], Field(description="If the file has several.")]]


class ResponseCacheUsage(CacheUsage):
    cache_write_tokens: int


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: ResponseCacheUsage
    output_tokens: int
    output_tokens_details: ReasoningUsage
    total_tokens: int


class ResponseFailure(TypedDict):
    code: str
    message: str


class IncompleteDetails(TypedDict):
    reason: Literal["max_output_tokens", "content_filter"]


class EchoedOptions(TypedDict):
    instructions: str | None
    previous_response_id: str | None
    max_output_tokens: int | None
    metadata: dict[str, str] | None
    tools: list[dict[str, Any]]
    tool_choice: str | dict[str, Any]
    parallel_tool_calls: bool
    temperature: float | None
    top_p: float | None
    text: dict[str, Any]
    reasoning: dict[str, Any]
    truncation: Literal["disabled"]


class ResponseHead(EchoedOptions):
    id: str
    created_at: int
    model: str


class ModelResponse(ResponseHead):
    """OpenAI's response object, which also echoes the request's options."""

    object: Literal["response"]
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    completed_at: NotRequired[int]
    output: Annotated[list[dict[str, Any]], Field(description="Items of type reasoning, message or function_call.")]
    error: ResponseFailure | None
    incomplete_details: IncompleteDetails | None
    usage: ResponseUsage | None


class DeletedResponse(TypedDict):
    id: str
    object: Literal["response"]
    deleted: bool


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    parent: NotRequired[Annotated[str, Field(description="The base model of an adapter.")]]


class Models(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


class Voices(TypedDict):
    voices: Annotated[list[str], Field(description="The first is the default.")]


ModelState = Literal["ready", "asleep", "down"]


class Health(TypedDict):
    stages: dict[str, bool]
    models: NotRequired[Annotated[dict[str, ModelState], Field(description="Where there are several, or one sleeps.")]]
    reasons: NotRequired[Annotated[dict[str, str], Field(description="Why a stage or a model did not load.")]]
    warnings: NotRequired[Annotated[dict[str, str], Field(description="What needs mending, by the setting's name.")]]
