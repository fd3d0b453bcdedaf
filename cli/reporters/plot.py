"""Works out where a chart's points lie, for every reporter that draws one."""

import math
from collections.abc import Iterator

from tfdebug.analyzers.core.wording import number
from tfdebug.cli.reporters.axis import level_label, linear_levels, log_levels
from tfdebug.cli.views.sections import Chart, Mark, Trace

Point = tuple[float, float]
"""A position in a chart, from 0 to 1, rightward and upward."""

_MIN_RATIO_FOR_LOG = 30
"""The largest value over the smallest, from which a linear axis would flatten most of a curve."""
_MAX_MAGNITUDE = 1e300
_MAX_TICKS = 6
_MAX_GAPS, _MAX_MINOR_GAPS = 5, 4


class Plot:
    """A chart's axes, which turn steps and values into positions."""

    def __init__(self, chart: Chart) -> None:
        self._first, self._last = chart.span
        values = [y for trace in chart.traces for _, y in self._within(trace) if y is not None]
        low = max(min(values, default=0.0), -_MAX_MAGNITUDE)
        high = min(max(values, default=0.0), chart.ceiling or _MAX_MAGNITUDE, _MAX_MAGNITUDE)
        positive = min((value for value in values if value > 0), default=high)
        self.is_log = chart.may_be_log and low >= 0 and 0 < _MIN_RATIO_FOR_LOG * positive < high
        most_gaps = _MAX_MINOR_GAPS if chart.is_minor else _MAX_GAPS
        self._levels = log_levels(positive, high, most_gaps) if self.is_log else linear_levels(low, high, most_gaps)
        self._floor, self._ceiling = self._levels[0], self._levels[-1]
        self._low, self._high = self._scaled(self._floor), self._scaled(self._ceiling)

    def _within(self, trace: Trace) -> Iterator[tuple[int, float | None]]:
        return ((x, y) for x, y in zip(trace.xs, trace.ys, strict=False) if self._first <= x <= self._last)

    def _scaled(self, value: float) -> float:
        value = min(max(value, self._floor), self._ceiling)
        return math.log10(value) if self.is_log else value

    def across(self, x: int) -> float:
        """Returns the horizontal position of a step, from 0 to 1."""
        return (min(max(x, self._first), self._last) - self._first) / (self._last - self._first or 1)

    def _up(self, y: float) -> float:
        return (self._scaled(y) - self._low) / (self._high - self._low) if self._high > self._low else 0.5

    def strokes(self, trace: Trace) -> list[list[Point]]:
        """Returns the trace's unbroken parts."""
        strokes: list[list[Point]] = [[]]
        for x, y in self._within(trace):
            if y is None:
                strokes.append([])
            else:
                strokes[-1].append((self.across(x), self._up(y)))
                if trace.verdict:  # single points, which no line joins
                    strokes.append([])
        return [stroke for stroke in strokes if stroke]

    def levels(self) -> list[tuple[float, str]]:
        """Returns the height and the label of each round value up the side. A constant curve has only its own."""
        label = level_label if len(self._levels) > 1 else number
        return [(self._up(value), label(value)) for value in self._levels]

    def ticks(self) -> list[tuple[float, str]]:
        """Returns the position and the label of each round step along the bottom."""
        rough = max((self._last - self._first) / _MAX_TICKS, 1)
        unit = 10 ** int(math.log10(rough))
        gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        first_tick = -(-self._first // gap) * gap  # rounded up
        return [(self.across(x), f"{x:,}") for x in range(first_tick, self._last + 1, gap)]

    def path(self, trace: Trace) -> str:
        """Returns a trace as SVG path data, in a square of 1,000 units.

        A lone point is a line of no length, which round caps show.
        """
        return "".join(
            "M" + " ".join(f"{1000 * x:.1f},{1000 * (1 - y):.1f}" for x, y in stroke) + "h0"
            for stroke in self.strokes(trace)
        )

    def peaks(self, trace: Trace, width: int) -> list[float | None]:
        """Returns the greatest height in each of `width` columns, so that no spike is lost; None in a gap."""
        peaks: list[float | None] = [None] * width
        for stroke in self.strokes(trace):
            for column, height in cells_along(stroke, width, 1000):
                peaks[column] = max(peaks[column] or 0, height / 999)
        return peaks


def cells_along(stroke: list[Point], width: int, height: int) -> Iterator[tuple[int, int]]:
    """Yields the cells of a grid that a line through the points passes."""
    cells = [(round(x * (width - 1)), round(y * (height - 1))) for x, y in stroke]
    for (x, y), (next_x, next_y) in zip(cells, [*cells[1:], cells[-1]], strict=True):
        count = max(abs(next_x - x), min(abs(next_y - y), 64), 1)
        for index in range(count):
            yield x + round((next_x - x) * index / count), y + round((next_y - y) * index / count)


def mark_text(mark: Mark) -> str:
    more = f" and {len(mark.xs) - 1:,} more" if len(mark.xs) > 1 else ""
    return f"{mark.label} at {mark.xs[0]:,}{more}"
