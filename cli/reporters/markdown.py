"""GitHub-flavoured Markdown, for a pull request or a job summary."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TextIO

from tfdebug.analyzers.core.report import Report
from tfdebug.analyzers.core.wording import number
from tfdebug.cli.reporters import glyphs, phrases
from tfdebug.cli.reporters.plot import Plot, mark_text
from tfdebug.cli.safe_text import printable
from tfdebug.cli.views import Presentation, page_of
from tfdebug.cli.views.sections import (
    Cell,
    Chart,
    Facts,
    HeatMap,
    Histogram,
    Section,
    Sentences,
    SmallHistogram,
    Sparkline,
    Table,
)

# An underscore within a word and a dot within a number start nothing, so names stay readable in the source.
_MARKUP = re.compile(r"[\\`*\[\]|~#!$]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.|^[-+=]|(?<=^\d)[.)](?= )")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "@": "@&#8203;"})
_PLAIN_COMMAND = re.compile(r"tfdebug [\w ./=-]+", re.ASCII)
_CHART_WIDTH = 60


def write(reports: Iterable[Report], presentation: Presentation, stream: TextIO) -> None:
    for report in reports:
        stream.writelines(f"{block}\n\n" for block in _blocks(report, presentation))


def _text(text: str) -> str:
    """Escapes text, so that markup, HTML, bare links and mentions all stay text."""
    return _MARKUP.sub(r"\\\g<0>", printable(text)).translate(_ENTITIES)


def _prose(text: str) -> str:
    """Escapes a sentence, but keeps a command that it quotes as code, so that it can be copied."""
    parts = phrases.code_spans(text)
    if not all(map(_PLAIN_COMMAND.fullmatch, parts[1::2])):
        return _text(text)
    return "".join(f"`{part}`" if index % 2 else _text(part) for index, part in enumerate(parts))


def _blocks(report: Report, presentation: Presentation) -> Iterator[str]:
    page = page_of(report, presentation)
    yield f"## {report.verdict.upper()}: {_text(phrases.title(report))}"
    yield f"**{_text(report.summary.headline or report.verdict)}** {_text(' · '.join(page.subtitle))}".rstrip()
    items = [f"- **unread** {_text(reason)}" for reason in report.unread]
    for finding in report.active_findings:
        if finding.severity != "info" or not presentation.quiet:
            lead = "- then" if finding.follows else "-"
            lines = map(_prose, phrases.finding_lines(report, finding))
            items.append("\n  ".join([f"{lead} **{finding.severity}** {_text(finding.rule)}:", *lines]))
    if items:
        yield "\n".join(items)
    for section in page.sections:
        yield f"### {_text(section.title)}"
        yield _section(section)
        if isinstance(section, Table | HeatMap | Chart) and section.note:
            yield _text(section.note)
    yield from map(_prose, phrases.footnotes(report))


def _section(section: Section) -> str:
    match section:
        case Table():
            return _table([column.title for column in section.columns], section.rows)
        case Facts():
            return _table([name for name, _ in section.pairs], [[value for _, value in section.pairs]])
        case Sentences():
            return "\n".join(f"- **{_text(label)}**: {_text(sentence)}" for label, sentence in section.items)
        case Histogram():
            bars = glyphs.small_histogram(glyphs.log_counts(section.counts), len(section.counts), glyphs.UNICODE)
            return f"{number(section.low)} `{bars}` {number(section.high)} (counts on a log scale)"
        case Chart():
            return _chart(section)
        case HeatMap():
            return _heat_map(section)


def _heat_map(heat_map: HeatMap) -> str:
    scale = glyphs.HeatScale(heat_map)
    text = phrases.heat_text(heat_map)
    rows = []
    for label, values in zip(heat_map.row_labels, heat_map.values, strict=False):
        shades = "".join(scale.shade(value, glyphs.UNICODE) for value in glyphs.downsample(values, 96))
        rows.append(f"| {_text(label)} | `{shades}` |")
    span = _text(" to ".join([*heat_map.column_labels[:1], *heat_map.column_labels[-1:]]))
    zero = "· is zero, " if any(0 in row for row in heat_map.values) else ""
    legend = phrases.uniform_legend(heat_map) or f"{zero}░ is {text(scale.low)}, █ is {text(scale.high)}"
    return "\n".join([f"| | {span}; {legend} |", "|---|---|", *rows])


def _chart(chart: Chart) -> str:
    """Draws a sparkline for each curve and a row of pointers for each finding. No-break spaces keep them aligned."""
    plot = Plot(chart)
    bars = glyphs.UNICODE.bars
    gap = "\u00a0"
    rows = [
        (trace.label, [gap if peak is None else bars[1 + round(7 * peak)] for peak in plot.peaks(trace, _CHART_WIDTH)])
        for trace in chart.traces
    ]
    for mark in chart.marks:
        columns = {round(plot.across(x) * (_CHART_WIDTH - 1)) for x in mark.xs}
        rows.append((mark_text(mark), ["^" if column in columns else gap for column in range(_CHART_WIDTH)]))
    labels = [label for _, label in plot.levels()]
    scale = f"▁ is {labels[0]}, █ is {labels[-1]}" if len(labels) > 1 else f"constant at {labels[0]}"
    if plot.is_log:
        scale += ", on a log scale"
    header = f"| | {chart.unit}s {chart.span[0]:,} to {chart.span[1]:,}; {scale} |"
    return "\n".join([header, "|---|---|", *(f"| {_text(label)} | `{''.join(row)}` |" for label, row in rows)])


def _table(titles: Sequence[str], rows: Sequence[Sequence[Cell]]) -> str:
    lines = [map(_text, titles), ("---" for _ in titles), *(map(_cell, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _cell(cell: Cell) -> str:
    if isinstance(cell, Sparkline):
        return f"`{glyphs.sparkline(cell.values, 32, glyphs.UNICODE)}`"
    if isinstance(cell, SmallHistogram):
        return f"`{glyphs.small_histogram(cell.counts, 16, glyphs.UNICODE)}`"
    return _text(cell) if isinstance(cell, str) else phrases.cell_text(cell)
