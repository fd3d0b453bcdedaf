"""The report of `browse --first`."""

from msgspec import Struct, field

from tfdebug.analyzers.core.report import Report


class Match(Struct, gc=False):
    """A tensor for which the condition holds."""

    name: str
    figures: dict[str, int | float | None]
    """The statistics that the condition names."""


class SearchedCheckpoint(Struct):
    """The outcome of the search in one checkpoint."""

    name: str
    path: str
    step: int | None
    holds: int = 0
    """The number of tensors for which the condition holds. The next three count the others."""
    fails: int = 0
    undefined: int = 0
    """The number that lack a statistic that the condition needs, as one that is all NaN lacks an RMS."""
    unread: int = 0
    complete: bool = False


class BrowseReport(Report, kw_only=True, tag="browse"):
    condition: str = ""
    first_checkpoint: str | None = None
    """The name of the first checkpoint in which the condition holds; null if there is none."""
    checkpoints: list[SearchedCheckpoint] = field(default_factory=list)
    """The checkpoints that were searched, in order, up to that one."""
    tensors: list[Match] = field(default_factory=list)
    """The tensors for which the condition holds there."""
