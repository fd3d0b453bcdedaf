"""GitHub Actions annotations: one workflow command for each finding."""

from collections.abc import Iterable
from typing import TextIO

from tfdebug.analyzers.core import exit_codes
from tfdebug.analyzers.core.report import Report
from tfdebug.cli.reporters import phrases
from tfdebug.cli.safe_text import printable
from tfdebug.cli.views import Presentation

_LEVELS = {"error": "error", "warning": "warning", "info": "notice"}


def write(reports: Iterable[Report], presentation: Presentation, stream: TextIO) -> None:
    for report in reports:
        for finding in report.active_findings:
            if finding.severity != "info" or not presentation.quiet:
                lines = phrases.finding_lines(report, finding)
                file = (finding.files or report.inputs)[0]
                stream.write(_command(_LEVELS[finding.severity], finding.rule, file, lines, finding.line))
        if not report.complete:
            level = "error" if report.exit_code == exit_codes.COULD_NOT_JUDGE else "warning"
            stream.write(_command(level, "incomplete", phrases.title(report), phrases.incompleteness(report)))
        if not presentation.quiet:
            summary = f"{phrases.title(report)}: {report.verdict}: {report.summary.headline}"
            stream.write(f"tfdebug: {_data(summary)}\n")


def _command(level: str, title: str, file: str, lines: list[str], line: int | None = None) -> str:
    location = f"file={_property(file)},line={line}" if line else f"file={_property(file)}"
    return f"::{level} {location},title={_property(f'tfdebug {title}')}::{'%0A'.join(map(_data, lines))}\n"


def _data(text: str) -> str:
    """Escapes a command's message. A command must start a line, so the colons in the middle of one are harmless."""
    return printable(text).replace("%", "%25")


def _property(text: str) -> str:
    return _data(text).replace(":", "%3A").replace(",", "%2C")
