"""The few shapes that every report is shown in."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from tfdebug.analyzers.core.report import Severity


class Sparkline(Struct):
    """Non-negative values in order; None where one is missing."""

    values: Sequence[float | None]


class Profile(Struct):
    """A small histogram."""

    counts: Sequence[float]


class Share(Struct):
    """A fraction, shown in percent."""

    value: float


class Precise(Struct):
    """A figure whose interest lies in its later digits, such as a cosine."""

    value: float


Cell = str | int | float | None | Share | Precise | Sparkline | Profile


class Column(Struct):
    title: str
    priority: int = 0
    """Where room is short, the columns with the highest numbers go first."""


class Table(Struct):
    """The first column holds names, which are never cut."""

    title: str
    columns: Sequence[Column]
    rows: Sequence[Sequence[Cell]]
    note: str = ""


class HeatMap(Struct):
    """Non-negative values on a logarithmic scale; None where there is none."""

    title: str
    row_labels: Sequence[str]
    column_labels: Sequence[str]
    values: Sequence[Sequence[float | None]]
    note: str = ""
    as_percent: bool = False
    centre: float | None = None
    """The value for the middle of the scale, if one is ordinary."""
    least: float = 0.0
    """Smaller values look like this one, so that a few tiny ones do not take up the scale."""


class Histogram(Struct):
    """Counts over equal bins."""

    title: str
    low: float
    high: float
    counts: Sequence[int]


class Facts(Struct):
    title: str
    pairs: Sequence[tuple[str, Cell]]


class Trace(Struct):
    """One curve of a chart; a None breaks it."""

    label: str
    xs: Sequence[int]
    ys: Sequence[float | None]
    verdict: Literal["pass", "fail"] | None = None
    """If set, these are single points that no line joins, in the verdict's colour."""


class Mark(Struct):
    """A finding, at one or more places along a chart."""

    label: str
    severity: Severity
    xs: Sequence[int]


class Chart(Struct):
    """Curves over steps. The first is the main one."""

    title: str
    span: tuple[int, int]
    """The first step and the last. Charts that share them line up."""
    traces: Sequence[Trace]
    marks: Sequence[Mark] = ()
    note: str = ""
    is_minor: bool = False
    """Drawn less tall."""
    may_be_log: bool = True
    """Whether values that span a wide range get a logarithmic axis."""
    unit: str = "step"
    """What is counted along the bottom."""


Section = Table | HeatMap | Histogram | Facts | Chart


class Page(Struct):
    subtitle: Sequence[str]
    """Short phrases that describe the input."""
    sections: Sequence[Section]
