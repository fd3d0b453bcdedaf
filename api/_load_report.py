"""Opens a saved report from Python."""

from tfdebug._calls import takes_urls, with_plain_rows
from tfdebug.analyzers.core.report import Report
from tfdebug.analyzers.core.saved_reports import read_reports
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.types import PathLike, checked_path


@takes_urls
def load_report(path: PathLike) -> Report:
    """Opens a report that was saved as JSON, as the type of its command."""
    report, *others = read_reports(checked_path(path))
    if others:
        raise TfdebugError(f"{path}: holds {len(others) + 1} reports, one on each line")
    return with_plain_rows(report)
