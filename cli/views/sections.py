"""The kinds of section and cell in which every report is shown."""

from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct, structs

from tfdebug.analyzers.core.report import Severity


class Sparkline(Struct):
    """A small chart of non-negative values in order; None where one is missing."""

    values: Sequence[float | None]


class SmallHistogram(Struct):
    """A histogram small enough for a cell."""

    counts: Sequence[float]


class Share(Struct):
    """A fraction, shown in percent."""

    value: float


class Precise(Struct):
    """A number that is shown with more digits, such as a cosine."""

    value: float


Cell = str | int | float | None | Share | Precise | Sparkline | SmallHistogram


def optional_share(value: float | None) -> Share | None:
    return None if value is None else Share(value)


class Column(Struct):
    title: str
    priority: int = 0
    """Decides which columns are dropped where room is short: those with the highest numbers go first."""


def prioritized_columns(priorities: Mapping[str, int]) -> list[Column]:
    """Returns a column for each title, with its priority."""
    return [Column(title, priority) for title, priority in priorities.items()]


def ranked_columns(*titles: str) -> list[Column]:
    """Returns columns that are dropped from the right where room is short."""
    return [Column(title, priority) for priority, title in enumerate(titles)]


class Table(Struct):
    """Rows of cells. The first column holds names, which are never cut."""

    title: str
    columns: Sequence[Column]
    rows: Sequence[Sequence[Cell]]
    note: str = ""
    wraps: bool = False
    """Whether essential columns that do not fit go on below, where they would otherwise crowd out the names."""

    def without_empty_columns(self) -> "Table":
        """Returns the table without the columns that no row fills. The first stays, as do all if there are no rows."""
        kept = [i for i in range(len(self.columns)) if i == 0 or any(row[i] not in (None, "") for row in self.rows)]
        if not self.rows or len(kept) == len(self.columns):
            return self
        columns = [self.columns[i] for i in kept]
        return structs.replace(self, columns=columns, rows=[[row[i] for i in kept] for row in self.rows])


class HeatMap(Struct):
    """A grid of non-negative values, coloured on a logarithmic scale; None where there is none."""

    title: str
    row_labels: Sequence[str]
    column_labels: Sequence[str]
    values: Sequence[Sequence[float | None]]
    note: str = ""
    as_percent: bool = False
    centre: float | None = None
    """The value for the middle of the scale, if one is ordinary."""
    floor: float = 0.0
    """The bottom of the scale. Smaller values look like it, so that a few tiny ones do not take up the scale."""


class Histogram(Struct):
    """Counts over equal bins."""

    title: str
    low: float
    high: float
    counts: Sequence[int]


class Facts(Struct):
    """Named values, shown side by side."""

    title: str
    pairs: Sequence[tuple[str, Cell]]


class Sentences(Struct):
    """A list of sentences, each after a short label."""

    title: str
    items: Sequence[tuple[str, str]]


class Trace(Struct):
    """One curve of a chart; a None breaks it."""

    label: str
    xs: Sequence[int]
    ys: Sequence[float | None]
    verdict: Literal["pass", "fail"] | None = None
    """The verdict in whose colour the points are drawn, with no line between them; None for a curve."""
    colour: int | None = None
    """Its place in the palette, if it must look the same in several charts. By default, its place in the chart."""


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
    """Whether it is drawn less tall."""
    may_be_log: bool = True
    """Whether values that span a wide range get a logarithmic axis."""
    unit: str = "step"
    """What is counted along the bottom."""
    ceiling: float | None = None
    """The top of the axis. Larger values are drawn there, so that one curve that explodes does not flatten the rest."""


Section = Table | HeatMap | Histogram | Facts | Sentences | Chart


class Page(Struct):
    """All that a view shows of a report, besides its verdict and findings."""

    subtitle: Sequence[str]
    """Short phrases that describe the input."""
    sections: Sequence[Section]


def shape_text(shape: Sequence[int] | None) -> str:
    """Returns a shape as text, such as `4096×1024`. None stands for a group whose shapes differ."""
    if shape is None:
        return "mixed"
    return "×".join(map(str, shape)) or "scalar"
