"""What to show of each kind of report, as format-free sections. Reporters draw sections and know no command."""

from dataclasses import dataclass
from importlib import import_module

from msgspec import structs

from tfdebug.analyzers.core.report import Report
from tfdebug.cli.options import Listing
from tfdebug.cli.views.sections import Page, Table


@dataclass(frozen=True)
class Presentation:
    listing: Listing
    quiet: bool = False
    spacious: bool = False
    """For a format that need not fit a screen."""


def page_of(report: Report, presentation: Presentation) -> Page:
    """Asks the module that is named after the report's command."""
    if report.error is not None or presentation.quiet:
        return Page([], [])
    page: Page = import_module(f"{__name__}.{report.command}").page(report, presentation)
    sections = [_without_empty_columns(each) if isinstance(each, Table) else each for each in page.sections]
    return structs.replace(page, sections=sections)


def _without_empty_columns(table: Table) -> Table:
    kept = [i for i in range(len(table.columns)) if not i or any(row[i] not in (None, "") for row in table.rows)]
    if not table.rows or len(kept) == len(table.columns):
        return table
    return structs.replace(
        table, columns=[table.columns[i] for i in kept], rows=[[row[i] for i in kept] for row in table.rows]
    )
