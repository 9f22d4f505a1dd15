"""The kinds of failure, by who can mend them."""

from collections.abc import Iterable

from pydantic import ValidationError


class InputError(ValueError):
    """A request is wrong. It costs no other request anything."""


class ConfigError(ValueError):
    """A graph, deployment or checkpoint is wrong."""


class StageError(RuntimeError):
    """A stage failed while it held the request."""


class UnavailableError(StageError):
    """A stage that the request needs has no replica that is ready."""


class OverloadedError(StageError):
    """The queue is full; the same request may succeed later."""


class BrokenRunnerError(RuntimeError):
    """The runner can serve nobody any more, so its replica must be replaced."""


def quoted(value: object, limit: int = 80) -> str:
    """A user's value, escaped and short enough for a message or a log line."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name) for name in sorted(names)) or "none"


def explain(error: ValidationError) -> str:
    """The first of pydantic's complaints as one plain line."""
    first = error.errors()[0]
    where = ".".join(str(part)[:80] for part in first["loc"])
    if first["type"] == "extra_forbidden":
        return f"unknown key {where!r}"
    if first["type"] == "missing":
        return f"the required key {where!r} is missing"
    message = first["msg"].removeprefix("Value error, ")
    return f"{where}: {message}, found {quoted(first['input'])}" if where else message
