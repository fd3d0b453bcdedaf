"""What to show of each kind of report, as format-free sections. Reporters draw sections and know no command."""

from dataclasses import dataclass
from importlib import import_module

from msgspec import structs

from tfdebug.analyzers.core.report import Report
from tfdebug.cli.options import Listing
from tfdebug.cli.views.sections import Page, Table


@dataclass(frozen=True)
class Presentation:
    """How much of a report to show."""

    listing: Listing
    quiet: bool = False
    spacious: bool = False
    """Whether the format has room for more than a screen, as HTML does."""


def page_of(report: Report, presentation: Presentation) -> Page:
    """Returns what to show of a report, from the view module that is named after its command."""
    if report.error is not None or presentation.quiet:
        return Page([], [])
    page: Page = import_module(f"{__name__}.{report.command}").page(report, presentation)
    sections = [each.without_empty_columns() if isinstance(each, Table) else each for each in page.sections]
    return structs.replace(page, sections=sections)
