"""Draws a chart for a terminal: in Braille dots, or a character a cell where only ASCII will do."""

from collections.abc import Iterator
from itertools import groupby

from rich.cells import cell_len

from tfdebug.cli.reporters.plot import Plot, cells_along, mark_text
from tfdebug.cli.reporters.terminal import SEVERITY_STYLES, Line, Span, Terminal
from tfdebug.cli.views.sections import Chart, Trace

_HEIGHT, _MINOR_HEIGHT = 11, 5
"""The most rows. A chart has fewer if that spaces its labels evenly."""
_MAX_WIDTH = 120
_MARGIN = 9
_BRAILLE = 0x2800
_DOTS = ((0x40, 0x04, 0x02, 0x01), (0x80, 0x20, 0x10, 0x08))
"""The bit of each dot in a Braille cell, by column and from the bottom up."""
_VERDICTS = {"pass": ("O", "bold green"), "fail": ("X", "bold red")}
_MARKERS = (("o", "magenta"), ("x", "green"), ("+", "yellow"), ("#", "blue"), ("%", "red"), ("=", "white"))
"""The marker and the style of each trace after the first. They must differ without colour too."""

Cells = dict[tuple[int, int], Span]
"""What is drawn in a chart's cells, by column, and by row from the bottom."""


def draw_chart(chart: Chart, terminal: Terminal) -> Iterator[Line]:
    """Yields a chart's lines: its title, the plot with its axes, and a legend."""
    plot = Plot(chart)
    is_ascii = terminal.glyphs.is_ascii
    width = min(terminal.width, _MAX_WIDTH) - _MARGIN - 2
    height = _height(plot, _MINOR_HEIGHT if chart.is_minor else _HEIGHT)
    upright, tick, corner, level, dotted, sample = "|++-:*" if is_ascii else "│┤└─┊⠒"
    cells: Cells = {}
    axis: list[Span] = [(level, "dim")] * width
    others = [(trace, _VERDICTS[trace.verdict]) for trace in chart.traces[1:] if trace.verdict]
    others += zip((trace for trace in chart.traces[1:] if not trace.verdict), _MARKERS, strict=False)
    legend: list[Span] = []
    if others:
        legend.append((f"{sample} {chart.traces[0].label}", "cyan"))
        legend += [(f"{marker} {trace.label}", style) for trace, (marker, style) in others]
    if hidden := len(chart.traces[1:]) - len(others):
        legend.append((f"({hidden} more not drawn)", "dim"))

    for count, mark in reversed(list(enumerate(chart.marks, 1))):
        style = SEVERITY_STYLES[mark.severity]
        for column in {round(plot.across(x) * (width - 1)) for x in mark.xs}:
            cells |= {(column, row): (dotted, style) for row in range(height)}
            axis[column] = (str(count % 10), f"bold {style}")
    legend += [(f"{n} {mark_text(mark)}", SEVERITY_STYLES[mark.severity]) for n, mark in enumerate(chart.marks, 1)]
    # The first trace hides a dense one, and lies under a sparse one.
    dense = [(trace, marker) for trace, marker in others if len(trace.xs) > width]
    for trace, marker in dense:
        cells |= _markers(plot, trace, marker, width, height)
    for trace in chart.traces[:1]:
        cells |= _line(plot, trace, width, height, is_ascii)
    for trace, marker in reversed([each for each in others if each not in dense]):
        cells |= _markers(plot, trace, marker, width, height)

    yield [(terminal.clean(chart.title), "bold"), (" (log scale)" if plot.is_log else "", "dim")]
    labels = {round(level * (height - 1)): label for level, label in plot.levels()}
    for row in reversed(range(height)):
        label = labels.get(row, "")
        drawn = _merged([cells.get((column, row), (" ", "")) for column in range(width)])
        yield [(f"{label:>{_MARGIN}} {tick if label else upright}", "dim"), *drawn]
    yield [(f"{'':>{_MARGIN}} {corner}", "dim"), *_merged(axis)]
    yield [(_tick_labels(plot, width), "dim")]
    yield from _legend(legend, terminal)


def _height(plot: Plot, most: int) -> int:
    gaps = len(plot.levels()) - 1
    return most if plot.is_log or not gaps else most - (most - 1) % gaps


def _line(plot: Plot, trace: Trace, width: int, height: int, is_ascii: bool) -> Cells:
    if is_ascii:
        return {cell: ("*", "cyan") for stroke in plot.strokes(trace) for cell in cells_along(stroke, width, height)}
    bits: dict[tuple[int, int], int] = {}
    for stroke in plot.strokes(trace):
        for x, y in cells_along(stroke, 2 * width, 4 * height):
            bits[x // 2, y // 4] = bits.get((x // 2, y // 4), 0) | _DOTS[x % 2][y % 4]
    return {cell: (chr(_BRAILLE + dots), "cyan") for cell, dots in bits.items()}


def _markers(plot: Plot, trace: Trace, marker: Span, width: int, height: int) -> Cells:
    points = (point for stroke in plot.strokes(trace) for point in stroke)
    return {(round(x * (width - 1)), min(int(y * height), height - 1)): marker for x, y in points}


def _merged(cells: list[Span]) -> Line:
    """Joins neighbouring cells of one style, and drops the blanks at the end."""
    spans = [("".join(text for text, _ in same), style) for style, same in groupby(cells, key=lambda cell: cell[1])]
    return spans[:-1] if spans[-1][0].isspace() else spans


def _tick_labels(plot: Plot, width: int) -> str:
    text = ""
    left = _MARGIN + 2
    for position, label in plot.ticks():
        start = min(left + round(position * (width - 1)) - len(label) // 2, left + width - len(label))
        if start > len(text):
            text = text.ljust(start) + label
    return text


def _legend(entries: list[Span], terminal: Terminal) -> Iterator[Line]:
    line: Line = []
    for text, style in entries:
        entry = ("   " + terminal.clean(text), style)
        if line and sum(cell_len(text) for text, _ in [*line, entry]) > terminal.width:
            yield line
            line = []
        if not line:
            line.append((" " * (_MARGIN - 1), ""))
        line.append(entry)
    if line:
        yield line
