from typing import Annotated

from typer import Argument

from tfdebug.cli.options import Listing, Output


def report(
    file: Annotated[str, Argument(metavar="FILE.json", help="A report that --format json saved.")],
    output: Output,
    listing: Listing,
) -> int:
    """Show a saved report again, in any format. Exits with the report's code."""
    from tfdebug.analyzers.core.saved_reports import read_reports
    from tfdebug.cli.publish import publish

    return publish(read_reports(file), output, listing, protected=[file])
