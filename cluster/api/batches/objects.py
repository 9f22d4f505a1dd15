"""OpenAI's File and Batch, as they are sent and as they are stored."""

import secrets
import time
from typing import Literal

from pydantic import BaseModel, Field

from omnistage.cluster.batch.request_lines import Endpoint

Ending = Literal["completed", "failed", "expired", "cancelled"]
Purpose = Literal["batch", "batch_output"]


def now() -> int:
    return int(time.time())


def new_id(prefix: str) -> str:
    """Ids sort by age."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"


class File(BaseModel):
    id: str
    object: Literal["file"] = "file"
    bytes: int
    created_at: int = Field(default_factory=now)
    expires_at: int
    filename: str
    purpose: Purpose
    status: Literal["processed"] = "processed"


class Counts(BaseModel):
    total: int = 0
    completed: int = 0
    failed: int = 0


class BatchError(BaseModel):
    code: str
    message: str
    line: int | None = None
    param: str | None = None


class BatchErrors(BaseModel):
    object: Literal["list"] = "list"
    data: list[BatchError]


class Batch(BaseModel):
    id: str
    object: Literal["batch"] = "batch"
    endpoint: Endpoint
    model: str
    input_file_id: str
    completion_window: Literal["24h"] = "24h"
    status: Literal["validating", "in_progress", "finalizing", "cancelling"] | Ending = "validating"
    output_file_id: str | None = None
    error_file_id: str | None = None
    errors: BatchErrors | None = None
    request_counts: Counts = Counts()
    metadata: dict[str, str] | None = None
    created_at: int
    expires_at: int = Field(description="What is not answered by then fails as batch_expired.")
    in_progress_at: int | None = None
    finalizing_at: int | None = None
    cancelling_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    expired_at: int | None = None
    cancelled_at: int | None = None

    @property
    def ended_at(self) -> int | None:
        return self.completed_at or self.failed_at or self.expired_at or self.cancelled_at


class Deleted(BaseModel):
    id: str
    object: Literal["file"] = "file"
    deleted: bool = True


class Page[Stored: (File, Batch)](BaseModel):
    object: Literal["list"] = "list"
    data: list[Stored]
    first_id: str | None
    last_id: str | None
    has_more: bool
