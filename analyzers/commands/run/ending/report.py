"""The record of how a job ended."""

from typing import Literal

from msgspec import Struct

Status = Literal["finished", "running", "unfinished", "crashed", "unknown"]


class Ending(Struct, kw_only=True):
    status: Status = "unknown"
    step: int | None = None
    """The last step that the job is known to have reached."""
    planned_steps: int | None = None
