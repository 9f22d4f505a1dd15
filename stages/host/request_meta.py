"""Who is asking, and how urgently. It goes with a request to each of its stages."""

from typing import NamedTuple

from omnistage.stages.loading.lora import Lora


class RequestMeta(NamedTuple):
    priority: int = 0  # the lowest goes first
    owner: str = ""  # who asked, such as an API key's name
    group: str = ""  # shared by the choices of one request
    cache_salt: str = ""  # only requests with one salt share what the stages have cached
    lora: Lora | None = None
    has_listener: bool = False  # its speech is played as it arrives


DEFAULT_META = RequestMeta()
