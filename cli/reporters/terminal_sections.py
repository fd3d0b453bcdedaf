"""Draws each kind of section for a terminal."""

import math
from collections.abc import Iterator, Sequence
from itertools import takewhile

from rich.cells import cell_len

from tfdebug.analyzers.core.wording import number
from tfdebug.cli.reporters import glyphs
from tfdebug.cli.reporters.phrases import cell_text, fact_text, heat_text, uniform_legend
from tfdebug.cli.reporters.terminal import Line, Terminal
from tfdebug.cli.reporters.terminal_chart import draw_chart
from tfdebug.cli.views.sections import (
    Cell,
    Chart,
    Column,
    Facts,
    HeatMap,
    Histogram,
    Section,
    Sentences,
    SmallHistogram,
    Sparkline,
    Table,
)

_GAP = "  "
_HISTOGRAM_HEIGHT = 6
_HEAT_CELL_WIDTH = 3
"""Cells are wider only where that lets every column have its label."""
_MAX_ESSENTIAL_PRIORITY = 2
"""Columns up to this priority stay even if a long name then needs a line to itself."""


def draw(section: Section, terminal: Terminal) -> Iterator[Line]:
    """Yields the lines of a section, and of its note. A table should have lost its empty columns by now."""
    match section:
        case Table(wraps=True):
            yield from _wrapped_table(section, terminal)
        case Table():
            yield from _table(section, terminal)
        case HeatMap():
            yield from _heat_map(section, terminal)
        case Histogram():
            yield from _histogram(section, terminal)
        case Facts():
            yield from _facts(section, terminal)
        case Sentences():
            yield [(terminal.clean(section.title), "bold")]
            for label, sentence in section.items:
                yield from terminal.prose(sentence, lead=(f"  {terminal.clean(label)}  ", "green"), indent=4)
        case Chart():
            yield from draw_chart(section, terminal)
    if isinstance(section, Table | HeatMap | Chart):
        yield from terminal.prose(section.note, "dim")


def _cell(cell: Cell, terminal: Terminal) -> str:
    if isinstance(cell, Sparkline):
        return glyphs.sparkline(cell.values, _sparkline_width(terminal), terminal.glyphs)
    if isinstance(cell, SmallHistogram):
        return glyphs.small_histogram(cell.counts, 16 if terminal.width >= 150 else 8, terminal.glyphs)
    return terminal.clean(cell) if isinstance(cell, str) else cell_text(cell)


def _sparkline_width(terminal: Terminal) -> int:
    if terminal.width >= 150:
        return 32
    return 16 if terminal.width >= 120 else 10


def _table(table: Table, terminal: Terminal) -> Iterator[Line]:
    rows = [[_cell(cell, terminal) for cell in row] for row in table.rows]
    kinds = [{type(row[index]) for row in table.rows} for index in range(len(table.columns))]
    widths = [
        max(cell_len(text) for text in texts) for texts in zip([c.title for c in table.columns], *rows, strict=True)
    ]
    shown = list(range(1, len(table.columns))) if rows else []

    def room_for_names() -> int:
        return terminal.width - sum(widths[index] + len(_GAP) for index in shown)

    for index in sorted(shown, key=lambda index: -table.columns[index].priority):
        if room_for_names() < widths[0] and table.columns[index].priority > _MAX_ESSENTIAL_PRIORITY:
            shown.remove(index)
    name_width = max(min(widths[0], room_for_names()), 0)

    def lines(texts: Sequence[str], style: str = "") -> Iterator[Line]:
        name = texts[0]
        blank = list(takewhile(lambda index: not texts[index], shown))  # a long name may run on into these
        room = name_width + sum(len(_GAP) + widths[index] for index in blank)
        if cell_len(name) > room:
            yield [(name, style)]
            name = ""
        line = [(name + " " * (room - cell_len(name)), style)]
        for index in shown[len(blank) :]:
            padding = " " * (widths[index] - cell_len(texts[index]))
            is_picture = kinds[index] & {Sparkline, SmallHistogram}
            text = texts[index] + padding if is_picture or str in kinds[index] else padding + texts[index]
            line.append((_GAP + text, style or ("cyan" if is_picture else "")))
        while len(line) > 1 and not line[-1][0].strip():
            line.pop()
        yield [*line[:-1], (line[-1][0].rstrip(), line[-1][1])]

    yield from lines([column.title for column in table.columns], "bold")
    for row in rows:
        yield from lines(row)


def _wrapped_table(table: Table, terminal: Terminal) -> Iterator[Line]:
    """Yields a table in as many parts as its essential columns need, each with the names again."""
    texts = [[terminal.clean(column.title) for column in table.columns]]
    texts += [[_cell(cell, terminal) for cell in row] for row in table.rows]
    widths = [max(map(cell_len, column)) for column in zip(*texts, strict=True)]
    shown = list(range(1, len(widths)))
    for index in sorted(shown, key=lambda index: -table.columns[index].priority):
        is_too_wide = widths[0] + sum(widths[each] + len(_GAP) for each in shown) > terminal.width
        if is_too_wide and table.columns[index].priority > _MAX_ESSENTIAL_PRIORITY:
            shown.remove(index)
    parts = [[0]]
    for index in shown:
        if len(parts[-1]) > 1 and sum(widths[each] + len(_GAP) for each in parts[-1]) + widths[index] > terminal.width:
            parts.append([0])
        parts[-1].append(index)
    for part in parts:
        if part is not parts[0]:
            yield []
        columns = [Column(texts[0][index]) for index in part]
        yield from _table(Table(table.title, columns, [[row[index] for index in part] for row in table.rows]), terminal)


def _facts(facts: Facts, terminal: Terminal) -> Iterator[Line]:
    yield [(terminal.clean(facts.title), "bold")]
    line: Line = []
    for name, value in facts.pairs:
        pair = [(f"{_GAP}{terminal.clean(name)} ", "dim"), (f"{terminal.clean(fact_text(value))} ", "")]
        if line and sum(cell_len(text) for text, _ in line + pair) > terminal.width:
            yield line
            line = []
        line += pair
    yield line


def _histogram(histogram: Histogram, terminal: Terminal) -> Iterator[Line]:
    counts = list(histogram.counts)
    while len(counts) > terminal.width - len(_GAP):
        counts = [sum(counts[index : index + 2]) for index in range(0, len(counts), 2)]
    title = (f"{terminal.clean(histogram.title)} ", "bold")
    yield from terminal.prose(f"(counts on a log scale, up to {max(counts, default=0):,})", "dim", title, indent=2)
    heights = glyphs.log_counts(counts)
    eighths = [math.ceil(8 * _HISTOGRAM_HEIGHT * height / (max(heights) or 1)) for height in heights]
    for level in reversed(range(_HISTOGRAM_HEIGHT)):
        bars = "".join(terminal.glyphs.bars[min(max(height - 8 * level, 0), 8)] for height in eighths)
        yield [((_GAP + bars).rstrip(), "cyan")]
    low, high = number(histogram.low), number(histogram.high)
    yield [(_GAP + low + high.rjust(max(len(counts) - len(low), len(high) + 1)), "dim")]


def _heat_map(heat_map: HeatMap, terminal: Terminal) -> Iterator[Line]:
    labels = [terminal.clean(label) for label in heat_map.row_labels]
    margin = min(max(map(cell_len, labels), default=0), terminal.width // 2) + 2 * len(_GAP)
    count = min(len(heat_map.column_labels), terminal.width - margin)
    room = (terminal.width - margin) // max(count, 1)
    label_width = max(map(len, heat_map.column_labels), default=0) + 1
    cell_width = label_width if _HEAT_CELL_WIDTH < label_width <= room else min(room, _HEAT_CELL_WIDTH)
    scale = glyphs.HeatScale(heat_map)

    def paint(value: float | None, width: int) -> tuple[str, str]:
        if terminal.has_colour and value:
            return terminal.glyphs.shades[-1] * width, glyphs.heat_colour(scale.level(value))
        return scale.shade(value, terminal.glyphs) * width, ""

    yield from terminal.prose(heat_map.title, "bold")
    ticks = _ticks([terminal.clean(label) for label in heat_map.column_labels], count, cell_width)
    yield [(" " * margin + ticks, "dim")]
    for label, row in zip(labels, heat_map.values, strict=False):
        if cell_len(label) > margin - 2 * len(_GAP):
            yield [(_GAP + label, "")]
            label = ""
        cells = [paint(value, cell_width) for value in glyphs.downsample(row, count)]
        yield [(_GAP + label + " " * (margin - len(_GAP) - cell_len(label)), ""), *cells]
    if legend := uniform_legend(heat_map):
        yield [(" " * margin + terminal.clean(legend), "dim")]
        return
    text = heat_text(heat_map)
    ramp = [paint(scale.low ** (1 - step / 7) * scale.high ** (step / 7), 1) for step in range(8)]
    zero = f"   {terminal.glyphs.shades[0]} is zero" if any(0 in row for row in heat_map.values) else ""
    yield [(f"{' ' * margin}{text(scale.low)} ", "dim"), *ramp, (f" {text(scale.high)}{zero}", "dim")]


def _ticks(labels: Sequence[str], count: int, cell_width: int) -> str:
    """Returns evenly spaced labels for `count` cells, as many as fit."""
    label_width = max(map(len, labels), default=0) + 1
    step = math.ceil(label_width / cell_width)
    stop = max(count - step + 1, min(count, 1))
    shown = (labels[index * len(labels) // count] for index in range(0, stop, step))
    return "".join(label.ljust(step * cell_width) for label in shown).rstrip()
