"""The report of `ranks`."""

from msgspec import Struct, field

from tfdebug.analyzers.commands.ranks.options import Layout
from tfdebug.analyzers.core.report import Report, Summary


class RankStats(Struct):
    """What one rank wrote, and how it compares with the others."""

    name: str
    step: int | None = None
    """The step of its latest checkpoint."""
    tensors: int = 0
    drifted: int = 0
    """How many of its tensors differ from the reference copy."""
    non_finite: int = 0
    """How many of its tensors hold NaN or Inf."""
    last_logged_step: int | None = None
    time: float | None = None
    """Its median time in the summary's `time_column`."""
    time_ratio: float | None = None
    """Its time divided by the other ranks' median time, as a median over the steps."""


class Drift(Struct):
    """A tensor whose copies differ, in the first checkpoint where they do.

    The statistics describe the copy that is farthest from the reference.
    """

    name: str
    step: int | None
    reference: str
    """The rank whose copy the others were compared with."""
    ranks: list[str]
    """The ranks whose copies differ from the reference."""
    count: int
    changed: int
    """How many of its `count` values differ."""
    max_abs_diff: float | None
    relative_l2: float | None


class RanksSummary(Summary, kw_only=True):
    layout: Layout | None = None
    """The kind of parallelism.

    Ranks hold whole copies (`data`), slices of the matrices beside copies of the norms (`tensor`), or a part of
    everything (`partitioned`).
    """
    saves: int = 0
    """How many checkpoints were found."""
    compared: int = 0
    """How many tensors of the latest checkpoint must be equal on several ranks."""
    left_alone: int = 0
    """How many tensors were not compared: slices, partitions and each rank's own statistics."""
    time_column: str | None = None
    """The logs' column by which the ranks' times were compared."""


class RanksReport(Report, kw_only=True, tag="ranks"):
    takes_many = True

    summary: RanksSummary = field(default_factory=RanksSummary)
    ranks: list[RankStats] = field(default_factory=list)
    tensors: list[Drift] = field(default_factory=list)
