"""What the reader has to say about a page."""

from typing import Literal, TypedDict

Kind = Literal["blank", "turned", "retried", "doubtful", "cut off", "unreadable", "unread", "unwritten"]
HARMLESS = ("blank", "turned", "retried")


class Finding(TypedDict):
    kind: Kind
    message: str
