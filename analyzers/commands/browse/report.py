"""The report of `browse --first`."""

from msgspec import Struct, field

from tfdebug.analyzers.core.report import Report


class Match(Struct, gc=False):
    name: str
    figures: dict[str, int | float | None]
    """Those that the condition names."""


class SearchedCheckpoint(Struct):
    name: str
    path: str
    step: int | None
    holds: int = 0
    """For how many tensors the condition holds. The next three count the others."""
    fails: int = 0
    undefined: int = 0
    """It needs a figure that they lack, as one that is all NaN lacks an RMS."""
    unread: int = 0
    complete: bool = False


class BrowseReport(Report, kw_only=True, tag="browse"):
    condition: str = ""
    first_checkpoint: str | None = None
    """The name of the first one in which the condition holds; null if there is none."""
    checkpoints: list[SearchedCheckpoint] = field(default_factory=list)
    """In order, up to that one."""
    tensors: list[Match] = field(default_factory=list)
    """Those for which it holds there."""
