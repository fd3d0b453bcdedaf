"""The view of a `DebugSession`: a row for each analysis, and with room to spare their own sections."""

from tfdebug.analyzers.core.session_report import SessionReport
from tfdebug.cli.views import Presentation, page_of
from tfdebug.cli.views.sections import Cell, Column, Page, Section, Table

_MAX_ANALYSES = 20


def page(report: SessionReport, presentation: Presentation) -> Page:
    is_roomy = presentation.spacious or presentation.listing.all
    parts = sorted(report.reports, key=lambda part: part.verdict == "pass")
    rows: list[list[Cell]] = [[", ".join(part.inputs), part.command, part.verdict] for part in parts]
    shown = rows if is_roomy else rows[:_MAX_ANALYSES]
    hidden = len(rows) - len(shown)
    note = f"{hidden:,} more; --all lists them." if hidden else ""
    columns = [Column("Input"), Column("Analysis"), Column("Verdict")]
    sections: list[Section] = [Table("Analyses", columns, shown, note)] if rows else []
    if is_roomy:
        for part in parts[:_MAX_ANALYSES]:
            sections += page_of(part, presentation).sections
    return Page([], sections)
