"""Opens a saved report from Python."""

from tfdebug._analysis import takes_urls
from tfdebug.analyzers.core.report import Report
from tfdebug.analyzers.core.saved_reports import read_reports
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.types import PathLike


@takes_urls
def load_report(path: PathLike) -> Report:
    """Opens a report that `--format json` saved, as the type of its command."""
    report, *others = read_reports(path)
    if others:
        raise TfdebugError(f"{path}: holds {len(others) + 1} reports, one on each line")
    return report
