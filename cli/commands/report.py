"""`tfdebug report`: shows a saved report again."""

from dataclasses import dataclass

from tfdebug.analyzers.core.options import argument, declared_options
from tfdebug.cli.options import Listing, Output, listing_options
from tfdebug.cli.typer_parameters import Values


@dataclass(frozen=True, kw_only=True)
class _ReportOptions(Output):
    file: str = argument("A report saved with --format json.", "FILE.json")


OPTIONS = [*declared_options(_ReportOptions), *listing_options("tensor, or other row", "those of the report's command")]


def execute(values: Values) -> int:
    """Show a saved report in any format, and exit with its code."""
    from tfdebug.analyzers.core.saved_reports import read_reports
    from tfdebug.cli.publish import publish

    options = _ReportOptions.from_values(values)
    return publish(read_reports(options.file), options, Listing.from_values(values), protected=[options.file])
