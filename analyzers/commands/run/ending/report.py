"""The record of how a job ended."""

from typing import Final, Literal

from msgspec import Struct, field

from tfdebug.loaders.training.output.failures import Kind

Status = Literal["finished", "running", "unfinished", "crashed", "unknown"]

CRASHED: Final = "crashed"
UNFINISHED: Final = "unfinished"
"""The two statuses that are findings too, under a rule of the same name."""


class Cause(Struct, kw_only=True):
    """What ended a job."""

    kind: Kind
    error: str
    """The first line of the first real error."""
    led_to: str | None = None
    """The last of chained exceptions."""
    place: str | None = None
    """The innermost frame of the user's own code, such as `train.py:62 in main`."""
    file: str
    """The output or the recording that shows it."""
    rank: int | None = None
    """The rank that failed first. After a time-out, the one rank that was not waiting."""
    waiting_ranks: list[int] = field(default_factory=list)
    """The ranks that timed out, or lost their connection."""
    is_certain: bool = True
    """False for an exception that the job caught and printed, with nothing after it."""


class Ending(Struct, kw_only=True):
    status: Status = "unknown"
    step: int | None = None
    """The last step that the job is known to have reached."""
    planned_steps: int | None = None
    epoch: int | None = None
    """The last epoch that the job is known to have reached, if its plan is in epochs."""
    planned_epochs: int | None = None
    cause: Cause | None = None
    """What crashed the job, or the Ctrl-C or the cancellation that left it unfinished."""
    silent_since: str | None = None
    """When a job that is unfinished without a cause last wrote to a file, in UTC."""
