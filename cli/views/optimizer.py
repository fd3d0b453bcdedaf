"""The view of `optimizer`: each group's settings and updates, and the parameters that move most."""

from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter

from tfdebug.analyzers.commands.optimizer.report import OptimizerReport, ParameterStats, with_state
from tfdebug.analyzers.core.statistics import median
from tfdebug.cli.options import Listing
from tfdebug.cli.views import Presentation, ranking
from tfdebug.cli.views.sections import Cell, Column, Page, Section, Share, Table, shape_text

_MAX_GROUPS = 12
_TOP_PARAMETERS = 10
_STATS = {
    "update_rms": "Update RMS",
    "update_ratio": "Update ratio",
    "epsilon_share": "Under eps",
    "lost_share": "Rounded away",
}

SORT_KEYS: ranking.SortKeys = {key: attrgetter(key) for key in (*_STATS, "step", "lr")}


def page(report: OptimizerReport, presentation: Presentation) -> Page:
    summary, rows = report.summary, report.parameters
    counters = {"trainer": summary.trainer_step, "scheduler": summary.scheduler_step}
    subtitle = [f"{name} at step {step:,}" for name, step in counters.items() if step is not None]
    if inferred := sum(row.name_is_inferred for row in rows):
        subtitle.append(f"{inferred:,} of {len(rows):,} names inferred from order and shape")
    return Page(subtitle, list(_sections(report, presentation)) if rows else [])


def _sections(report: OptimizerReport, presentation: Presentation) -> Iterator[Section]:
    asked = ranking.is_asked_for(presentation.listing)
    if presentation.spacious or not asked:
        yield _groups(report.parameters, None if presentation.spacious else _MAX_GROUPS)
    yield _parameters(report, ranking.top_unless_asked(presentation, _TOP_PARAMETERS))


def _cell(key: str, value: float | None) -> Cell:
    return Share(value) if value is not None and key.endswith("share") else value


def _groups(rows: list[ParameterStats], limit: int | None) -> Table:
    """Returns the table of each group's medians. A median is shown only if most of the group has the statistic."""
    cells: list[list[Cell]] = []
    for group, found in groupby(rows, key=attrgetter("group")):
        members = with_state(list(found))
        known = {key: [value for row in members if (value := getattr(row, key)) is not None] for key in _STATS}
        medians = (
            _cell(key, median(values) if 2 * len(values) > len(members) else None) for key, values in known.items()
        )
        cells.append([f"group {group}", len(members), members[0].lr, *medians])
    columns = [Column("Medians of"), Column("Params"), Column("LR"), *map(Column, _STATS.values())]
    note = f"The first {limit} of {len(cells):,} groups." if limit and len(cells) > limit else ""
    return Table("Groups", columns, cells[:limit], note)


def _parameters(report: OptimizerReport, listing: Listing) -> Table:
    default = "update_ratio" if report.summary.median_update_ratio else "update_rms"
    order, note = ranking.ranked(report.parameters, listing, SORT_KEYS, default)
    columns = [Column("Parameter"), Column("Shape", 5), Column("Step", 6)]
    columns += [Column(title, priority) for title, priority in zip(_STATS.values(), (1, 0, 4, 3), strict=True)]

    def cells(row: ParameterStats) -> list[Cell]:
        shape = None if row.shape is None else shape_text(row.shape)
        return [row.label, shape, row.step, *(_cell(key, getattr(row, key)) for key in _STATS)]

    return Table("Parameters", columns, ranking.cells_in_order(report.parameters, order, cells), note)
