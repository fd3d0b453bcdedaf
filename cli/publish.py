"""Sends reports through a reporter to their destination."""

import os
from collections.abc import Iterable, Iterator, Sequence
from importlib import import_module

from tfdebug.analyzers.core.options import Format
from tfdebug.analyzers.core.report import Report
from tfdebug.cli.destination import open_destination
from tfdebug.cli.options import Listing, Output
from tfdebug.cli.overwrite import reject_overwriting_inputs
from tfdebug.cli.reporters import Reporter
from tfdebug.cli.safe_text import print_to_stderr
from tfdebug.cli.views import Presentation

_FORMAT_OF_SUFFIX: dict[str, Format] = {".json": "json", ".md": "markdown", ".xml": "junit", ".html": "html"}


def format_of(output: Output) -> Format:
    """Returns the format that was asked for, or else the one that the file's suffix names."""
    return output.format or _FORMAT_OF_SUFFIX.get(os.path.splitext(output.output or "")[1].lower(), "table")


def reporter_for(output: Output) -> Reporter:
    reporter: Reporter = import_module(f"tfdebug.cli.reporters.{format_of(output)}")
    return reporter


def publish(reports: Iterable[Report], output: Output, listing: Listing, protected: Sequence[str]) -> int:
    """Writes the reports, and returns the highest exit code.

    `reports` may be lazy: the destination is checked before the first is made.
    """
    reporter = reporter_for(output)
    codes = [0]
    verdicts = []

    def noted() -> Iterator[Report]:
        for report in reports:
            reject_overwriting_inputs(output.output, (source.path for source in report.sources))
            codes.append(report.exit_code)
            verdicts.append(f"{report.verdict}: {report.summary.headline}")
            yield report

    reject_overwriting_inputs(output.output, protected)
    pending = noted()
    with open_destination(output.output) as stream:
        reporter.write(pending, Presentation(listing, output.quiet), stream)
    for _ in pending:  # the pipe closed early, and the remaining verdicts still count
        pass
    if output.output not in (None, "-") and not output.quiet:
        print_to_stderr(f"wrote {output.output}" + (f"; {verdicts[0]}" if len(verdicts) == 1 else ""))
    return max(codes)
