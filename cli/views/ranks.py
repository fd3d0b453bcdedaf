"""The view of `ranks`: a row for each rank, and the tensors that drifted."""

from operator import attrgetter

from tfdebug.analyzers.commands.ranks.report import Drift, RanksReport, RankStats
from tfdebug.analyzers.core.wording import counted, listed
from tfdebug.cli.views import Presentation, ranking
from tfdebug.cli.views.sections import Cell, Page, Share, Table, ranked_columns

_MAX_RANKS = 16
_TOP_TENSORS = 8
SORT_KEYS: ranking.SortKeys = {key: attrgetter(key) for key in ("relative_l2", "max_abs_diff", "changed")}
_LAYOUTS = {"data": "data parallel", "tensor": "tensor parallel", "partitioned": "partitioned"}


def page(report: RanksReport, presentation: Presentation) -> Page:
    summary = report.summary
    is_full = presentation.spacious or ranking.is_asked_for(presentation.listing)
    ranks = report.ranks
    if len(ranks) > _MAX_RANKS and not is_full:
        ranks = sorted(ranks, key=lambda r: (r.non_finite, r.drifted, r.time_ratio or 0), reverse=True)[:_MAX_RANKS]
    note = ranking.note_on_rest(len(ranks), len(report.ranks), "worst")
    titles = ("Rank", "Step", "Drifted", "NaN/Inf", "Log ends", summary.time_column or "Time", "Time ratio", "Tensors")
    sections = [Table("Ranks", ranked_columns(*titles), list(map(_rank_cells, ranks)), note)]
    listing = ranking.top_unless_asked(presentation, _TOP_TENSORS)
    order, note = ranking.ranked(report.tensors, listing, SORT_KEYS, default="relative_l2")
    if order:
        columns = ranked_columns("Tensor", "Relative L2", "Max diff", "Ranks", "Step", "Changed")
        sections.append(Table("Drift", columns, ranking.cells_in_order(report.tensors, order, _drift_cells), note))
    subtitle = [_LAYOUTS[summary.layout]] if summary.layout else []
    if summary.saves:
        subtitle += [counted(summary.saves, "checkpoint"), f"{counted(summary.left_alone, 'tensor')} not compared"]
    return Page(subtitle, sections)


def _rank_cells(row: RankStats) -> list[Cell]:
    faults = row.drifted or None, row.non_finite or None
    return [row.name, row.step, *faults, row.last_logged_step, row.time, row.time_ratio, row.tensors or None]


def _drift_cells(row: Drift) -> list[Cell]:
    changed = Share(row.changed / max(row.count, 1))
    return [row.name, row.relative_l2, row.max_abs_diff, listed(row.ranks, 2), row.step, changed]
