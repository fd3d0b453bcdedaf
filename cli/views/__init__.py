"""What to show of each kind of report, as format-free sections. Reporters draw sections and know no command."""

from dataclasses import dataclass
from importlib import import_module

from tfdebug.analyzers.report import Report
from tfdebug.cli.options import Listing
from tfdebug.cli.views.sections import Page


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
    return page
