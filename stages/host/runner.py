"""The interface between a stage's host and the code that computes."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from pydantic import BaseModel

from omnistage.stages.graph.schema import PortKind, StageKind
from omnistage.stages.host.messages import Chunk, Ending, Event
from omnistage.stages.host.request_meta import DEFAULT_META, RequestMeta
from omnistage.stages.loading.lora import LoraSettings
from omnistage.stages.request.options import Limits
from omnistage.stages.request.recipe import PLAIN_RECIPE, PageRecipe


@dataclass(frozen=True)
class Input:
    """One input that a runner accepts, and the port kinds that may feed it."""

    kinds: tuple[PortKind, ...]
    mandatory: bool = False


@dataclass(frozen=True, kw_only=True)
class Declaration:
    """All that can be known of a runner without loading it."""

    name: str
    kind: StageKind = "host"
    ports: Mapping[str, PortKind] = field(default_factory=dict)
    inputs: Mapping[str, Input] = field(default_factory=dict)
    required_config: tuple[str, ...] = ()
    batches: bool = False
    prepares: bool = True  # False saves each job of a runner with no `prepare` its trip to a side thread
    passes_through: bool = True  # with text in and out, what it does not emit of a reply is sent on for it
    reads_model: bool = True  # False if its config names all that it loads, so that different models can share it
    sampling_keys: tuple[str, ...] = ()
    style_fields: tuple[str, ...] = ()
    request_aliases: Mapping[str, str] = field(default_factory=dict)
    voices: tuple[str, ...] = ()
    max_length: int = 0  # an LLM's context in tokens, once it has loaded
    page_recipe: PageRecipe = PLAIN_RECIPE  # how `/v1/ocr` asks it to read a page
    tensor_parallel: bool = False
    follower: Callable[["StageContext"], "Follower"] | None = None  # builds ranks other than 0, in place of the runner
    sends_ahead: bool = False  # its GPU tensors are ready within a second of `emit`, so their refs need not wait
    shares_thread: bool = False  # its steps on a GPU are short, so one thread can launch those of several such stages
    gpu_weight: float = 0  # its claim on a GPU beside other stages; 0 keeps it on the CPU
    settings: type[BaseModel] | None = None  # the config keys that it knows
    download: Callable[["StageContext"], object] | None = None
    outline: Callable[["StageContext"], object] | None = None  # builds its weights on the meta device, to be weighed

    def cap(self, max_batch: int) -> int:
        return max_batch if self.batches else 1


@dataclass(frozen=True, kw_only=True)
class StageContext:
    """What a runner's factory is given."""

    stage: str
    model: str
    config: Mapping[str, Any] = field(default_factory=dict)
    ports: Collection[str] = ()  # those that the graph uses
    max_batch: int = 1
    max_seq: int = 0
    device: str = "cpu"
    dtype: str = "float32"
    auto_dtype: bool = False  # nobody named the dtype, so a runner may take a quicker one
    threads: int = 1
    gpu_share: float = 1.0
    revision: str | None = None  # of a model on the hub
    load_format: str = "auto"
    hf_overrides: Mapping[str, Any] = field(default_factory=dict)
    limits: Limits = field(default_factory=Limits)
    rank: int = 0
    ranks: int = 1
    rendezvous: str = ""  # a file through which the ranks find each other
    gpu_claims: str = ""  # a folder that the stages of its GPU share; see `GpuClaims`
    lora: LoraSettings | None = None  # if its requests may bring adapters


@dataclass
class JobLog:
    """What a host's jobs note for it, so that it need not look at each one after a step."""

    ended: deque["Job"] = field(default_factory=deque)
    cursors: dict["Stream", int] = field(default_factory=dict)  # where each stood before this step's first `take`


@dataclass(eq=False)
class Stream:
    """An append-only input. A single value is a stream of one."""

    chunks: list[Any] = field(default_factory=list)
    ended: bool = False
    taken: int = 0
    _log: JobLog | None = field(default=None, repr=False)

    def take(self) -> list[Any]:
        """The chunks that came since the last call."""
        new = self.chunks[self.taken :]
        if new and self._log:
            self._log.cursors.setdefault(self, self.taken)
        self.taken += len(new)
        return new

    @property
    def exhausted(self) -> bool:
        return self.ended and self.taken == len(self.chunks)


class Job:
    """One request's passage through one stage. Inputs that routing skipped are absent."""

    def __init__(
        self,
        id: str,
        inputs: Collection[str],
        ports: Collection[str],
        outbox: list[Event],
        meta: RequestMeta = DEFAULT_META,
        log: JobLog | None = None,
    ) -> None:
        self.id = id
        self.meta = meta
        self._log = log
        self.inputs = {name: Stream(_log=self._log) for name in inputs}
        self.ports = frozenset(ports)
        self.state: Any = None  # the runner's own
        self.ending: Ending | None = None
        self.error: Exception | None = None
        self._outbox = outbox
        self._emitted = dict.fromkeys(self.ports, 0)

    @property
    def cache_salt(self) -> str:
        """A runner's caches keep jobs with different salts apart. An adapter changes what is cached, so it counts."""
        return f"{self.meta.cache_salt}\0{self.meta.lora.digest}" if self.meta.lora else self.meta.cache_salt

    def value(self, name: str, default: Any = None) -> Any:
        """The first chunk of an input."""
        stream = self.inputs.get(name)
        return stream.chunks[0] if stream and stream.chunks else default

    def emit(self, port: str, value: Any) -> None:
        """Sends a chunk on, if the request wants that port."""
        if port in self.ports and self.ending is None:
            self._outbox.append(Chunk(self.id, port, self._emitted[port], value))
            self._emitted[port] += 1

    def finish(self) -> None:
        self._end("done")

    def fail(self, error: Exception) -> None:
        self._end("failed", error)

    def cancel(self) -> None:
        self._end("cancelled")

    def _end(self, ending: Ending, error: Exception | None = None) -> None:
        if self.ending is None:
            self.error = error
            self.ending = ending
            if self._log:
                self._log.ended.append(self)


class Wait(NamedTuple):
    """A step's answer while its device is still at work. Until then the host takes in jobs and input, then steps it."""

    until: float  # by `time.monotonic`
    ready: Callable[[], bool] | None = None  # ends the wait sooner; the host polls it


class Defer(NamedTuple):
    """A step's answer when it has put its work off. It is like a `Wait` that new input ends too."""

    until: float
    ready: Callable[[], bool] | None = None


class Follower(Protocol):
    """What a tensor-parallel rank other than 0 must do. A `Runner` that overrides `follow` is one."""

    def rehearse(self) -> bool: ...

    def follow(self) -> None: ...


class Runner(ABC):
    """Computes one stage. It is synchronous, and knows nothing of Ray.

    A job arrives once each of its inputs has a first chunk or has ended.
    """

    declaration: Declaration

    def prepare(self, job: Job) -> None:  # noqa: B027
        """Work on the job's first chunks that touches no shared state. It runs on a side thread."""

    def open(self, job: Job) -> None:  # noqa: B027
        """Takes the job on. Raise `InputError` to refuse it."""

    @abstractmethod
    def step(self, jobs: list[Job]) -> bool | Wait | Defer | None:
        """Advances the jobs a little, and returns True or a `Wait` if it could go on with no new input.

        The jobs are in order of priority, then of arrival.
        If it raises, each job is stepped again alone, and only those that raise again fail.
        """

    def estimate_step(self, jobs: list[Job]) -> float:
        """The size of the next step, in any measure of work. One larger than any before is given longer to end."""
        return 0

    def close(self, job: Job) -> None:  # noqa: B027
        """Frees what an opened job held, however it ended."""

    def rehearse(self) -> bool:
        """Runs its largest step on made-up inputs, or tells that it cannot. Only then is it held to its GPU share."""
        return False

    def metrics(self) -> Mapping[str, float]:
        """Gauges, and counters whose names end in `_total`."""
        return {}

    def follow(self) -> None:
        """What a rank other than 0 of a tensor-parallel runner does, for as long as it lives."""
        raise NotImplementedError(f"{type(self).__name__} has no ranks")
