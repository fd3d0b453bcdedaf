"""The view of a `DebugSession`: a row for each analysis, and with room to spare their own sections."""

from tfdebug.analyzers.core.session_report import SessionReport
from tfdebug.cli.views import Presentation, page_of
from tfdebug.cli.views.sections import Cell, Column, Page, Section, Table

_MOST_SHOWN = 20


def page(report: SessionReport, presentation: Presentation) -> Page:
    is_roomy = presentation.spacious or presentation.listing.all
    parts = sorted(report.reports, key=lambda part: part.verdict == "pass")
    rows: list[list[Cell]] = [[", ".join(part.inputs), part.command, part.verdict] for part in parts]
    hidden = 0 if is_roomy else max(len(rows) - _MOST_SHOWN, 0)
    note = f"{hidden:,} more; --all lists them." * bool(hidden)
    columns = [Column("Input"), Column("Analysis"), Column("Verdict")]
    sections: list[Section] = [Table("Analyses", columns, rows[: len(rows) - hidden], note)] if rows else []
    for part in parts[:_MOST_SHOWN] if is_roomy else ():
        sections += page_of(part, presentation).sections
    return Page([], sections)
