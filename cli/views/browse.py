"""The view of `browse --first`: the checkpoints that were searched, and the tensors that were found."""

from tfdebug.analyzers.commands.browse.report import BrowseReport
from tfdebug.analyzers.core.wording import counted
from tfdebug.cli.views import Presentation, ranking
from tfdebug.cli.views.ranking import note_on_rest
from tfdebug.cli.views.sections import Cell, Column, Page, Section, Table

_MAX_ROWS = 12


def page(report: BrowseReport, presentation: Presentation) -> Page:
    limit: int | None = ranking.MAX_ROWS_UNASKED if presentation.spacious else _MAX_ROWS
    if presentation.listing.all:
        limit = None
    sections: list[Section] = [_checkpoints(report, limit)]
    if report.tensors:
        sections.append(_tensors(report, limit))
    return Page([f"{counted(len(report.checkpoints), 'checkpoint')} searched"], sections)


def _checkpoints(report: BrowseReport, limit: int | None) -> Table:
    shown = report.checkpoints[-limit:] if limit else report.checkpoints
    rows: list[list[Cell]] = [
        [c.name, c.step, c.holds, c.fails, c.undefined or None, c.unread or None, None if c.complete else "not in full"]
        for c in shown
    ]
    columns = list(map(Column, ("Checkpoint", "Step", "True for", "False for", "Undefined", "Unread", "Read")))
    return Table("Checkpoints", columns, rows, note_on_rest(len(rows), len(report.checkpoints), "last"))


def _tensors(report: BrowseReport, limit: int | None) -> Table:
    rows: list[list[Cell]] = [[match.name, *match.figures.values()] for match in report.tensors[:limit]]
    columns = list(map(Column, ("Tensor", *report.tensors[0].figures)))
    return Table("Tensors", columns, rows, note_on_rest(len(rows), len(report.tensors)))
