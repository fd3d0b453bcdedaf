"""The report of `ranks`."""

from msgspec import Struct, field

from tfdebug.analyzers.commands.ranks.options import Layout
from tfdebug.analyzers.core.report import Report, Summary

"""Ranks hold whole copies, or slices of the matrices beside copies of the norms, or a part of everything."""


class RankStats(Struct):
    name: str
    step: int | None = None
    """Of its latest save."""
    tensors: int = 0
    drifted: int = 0
    non_finite: int = 0
    """How many of its tensors hold NaN or Inf."""
    last_logged_step: int | None = None
    time: float | None = None
    """The median of the summary's `time_column`."""
    time_ratio: float | None = None
    """The median, over the steps, of its time over the other ranks' median."""


class Drift(Struct):
    """A tensor whose copies differ, in the first save where they do. The figures are of the farthest copy."""

    name: str
    step: int | None
    reference: str
    ranks: list[str]
    """Those that differ from the reference."""
    count: int
    changed: int
    max_abs_diff: float | None
    relative_l2: float | None


class RanksSummary(Summary, kw_only=True):
    layout: Layout | None = None
    saves: int = 0
    compared: int = 0
    """How many tensors of the latest save must be equal on several ranks."""
    left_alone: int = 0
    """Slices, partitions and each rank's own statistics."""
    time_column: str | None = None


class RanksReport(Report, kw_only=True, tag="ranks"):
    takes_many = True

    summary: RanksSummary = field(default_factory=RanksSummary)
    ranks: list[RankStats] = field(default_factory=list)
    tensors: list[Drift] = field(default_factory=list)
