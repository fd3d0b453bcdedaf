"""The view of `activations`: the blocks' outputs by depth, and the largest activations or those at the first fault."""

from dataclasses import replace
from operator import attrgetter

from tfdebug.analyzers.commands.activations.report import ActivationsReport, ActivationStats, Stream
from tfdebug.cli.views import Presentation, ranking
from tfdebug.cli.views.sections import Cell, Column, Page, Section, Sparkline, Table, ranked_columns

_MAX_STREAMS = 8
_TOP_ACTIVATIONS = 6
SORT_KEYS: ranking.SortKeys = {
    **{key: attrgetter(key) for key in ("max_abs", "rms", "nan", "relative_l2")},
    "dead": lambda row: row.channels and row.channels.dead / row.channels.count,
}
_TITLES = (
    "Module",
    "NaN/Inf",
    "Relative L2",
    "Max",
    "Samples",
    "Dead",
    "RMS",
    "fp16 room",
    "Channels",
    "Saturated",
    "Copies",
)


def page(report: ActivationsReport, presentation: Presentation) -> Page:
    summary, rows = report.summary, report.tensors
    is_full = presentation.spacious or ranking.is_asked_for(presentation.listing)
    sections: list[Section] = []
    if streams := summary.streams[: None if is_full else _MAX_STREAMS]:
        columns = list(map(Column, ("Stack", "First", "Last", "By depth", "Max")))
        sections.append(Table("RMS of the blocks' outputs", columns, list(map(_stream_cells, streams))))
    listing = presentation.listing if is_full else replace(presentation.listing, top=_TOP_ACTIVATIONS)
    order, note = ranking.ranked(rows, listing, SORT_KEYS, default="relative_l2" if summary.compared else "max_abs")
    faults = [
        i for i, row in enumerate(rows) if row.name == summary.parts_at or (row.nan + row.inf and not row.is_mask)
    ]
    if faults and not is_full:
        start = max(faults[0] - _TOP_ACTIVATIONS // 2, 0)
        order = list(range(start, min(start + _TOP_ACTIVATIONS, len(rows))))
        note = "Around the first fault; --all lists every one."
    if order:
        columns = ranked_columns(*_TITLES)
        sections.append(Table("Activations", columns, ranking.cells_in_order(rows, order, _cells), note))
    return Page([] if summary.step is None else [f"step {summary.step:,}"], sections)


def _stream_cells(stream: Stream) -> list[Cell]:
    peak = max(filter(None, stream.max_abs), default=None)
    rms = stream.rms or [None]
    return [stream.stack, rms[0], rms[-1], Sparkline(stream.rms), peak]


def _cells(row: ActivationStats) -> list[Cell]:
    samples, dead, count, saturated, copies = (
        getattr(row.channels, key, None) for key in ("samples", "dead", "count", "saturated", "duplicate")
    )
    stats = [row.relative_l2, row.max_abs, samples, dead or None, row.rms, row.float16_headroom]
    return [row.name, row.nan + row.inf or None, *stats, count, saturated or None, copies or None]
