"""The view of `gradients`: the flow through depth, its history, and the tensors that carry the norm."""

from collections.abc import Iterator
from operator import attrgetter

from tfdebug.analyzers.commands.gradients.report import GradientsReport, GradientsSummary, GradientStats
from tfdebug.analyzers.core.wording import counted
from tfdebug.cli.options import Listing
from tfdebug.cli.views import Presentation, ranking
from tfdebug.cli.views.heat_maps import depth_maps
from tfdebug.cli.views.sections import (
    Cell,
    Column,
    HeatMap,
    Page,
    Section,
    Sparkline,
    Table,
    optional_share,
    prioritized_columns,
    shape_text,
)

_MAX_ROLES = 24
_TOP_TENSORS = 6

SORT_KEYS: ranking.SortKeys = {key: attrgetter(key) for key in ("share", "l2", "rms", "weight_ratio", "count", "nan")}


def page(report: GradientsReport, presentation: Presentation) -> Page:
    summary = report.summary
    subtitle = [counted(len(summary.dumps), "dump")]
    if summary.loss_scale != 1:
        subtitle.append(f"loss scale {summary.loss_scale:g}")
    return Page(subtitle, list(_sections(report, presentation)))


def _sections(report: GradientsReport, presentation: Presentation) -> Iterator[Section]:
    summary = report.summary
    asked = ranking.is_asked_for(presentation.listing)
    if presentation.spacious or not asked:
        slopes = summary.slopes[: None if presentation.spacious else _MAX_ROLES]
        yield from depth_maps(
            "Gradient RMS", [(s.group, dict(zip(s.blocks, s.block_rms, strict=False))) for s in slopes]
        )
        if len(summary.dumps) > 1:
            yield from _history(summary)
    if report.tensors:
        yield _tensors(report, ranking.top_unless_asked(presentation, _TOP_TENSORS))


def _history(summary: GradientsSummary) -> Iterator[Section]:
    dumps = summary.dumps
    if summary.nodes:
        rows = [list(row) for row in zip(*(dump.node_rms for dump in dumps), strict=False)]
        steps = [str(dump.step) for dump in dumps]
        yield HeatMap(
            "Gradient RMS by block and step",
            row_labels=[node.name for node in summary.nodes],
            column_labels=steps,
            values=rows,
            note="A gap is a gradient that is NaN, Inf or missing." if any(None in row for row in rows) else "",
        )
    columns = [Column(title) for title in ("Statistic", "First", "Last", "By step")]
    norms = [dump.global_norm for dump in dumps]
    cosines = [dump.median_cosine for dump in dumps[1:]]
    lifted = [None if cosine is None else 1 + cosine for cosine in cosines]  # a sparkline takes no negative values
    stats: list[list[Cell]] = [
        ["global norm", norms[0], norms[-1], Sparkline(norms)],
        ["median cosine with the previous dump", cosines[0], cosines[-1], Sparkline(lifted)],
    ]
    yield Table("History", columns, stats)


def _tensors(report: GradientsReport, listing: Listing) -> Table:
    order, note = ranking.ranked(report.tensors, listing, SORT_KEYS, default="l2")
    titles = {
        "Tensor": 0,
        "Shape": 6,
        "NaN/Inf": 0,
        "Norm": 0,
        "Share": 1,
        "RMS": 3,
        "Grad/weight": 2,
        "Cosine": 4,
        "By step": 5,
    }
    return Table("Tensors", prioritized_columns(titles), ranking.cells_in_order(report.tensors, order, _cells), note)


def _cells(row: GradientStats) -> list[Cell]:
    history: list[Cell] = [row.cosines[-1], Sparkline(row.norms)] if row.cosines and row.norms else [None, None]
    return [
        row.name,
        shape_text(row.shape),
        (row.nan or 0) + (row.inf or 0) or None,
        row.l2,
        optional_share(row.share),
        row.rms,
        row.weight_ratio,
        *history,
    ]
