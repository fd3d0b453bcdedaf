"""The default format, for a person at a terminal: the verdict, what was not read, the findings, the sections."""

from collections.abc import Iterable, Iterator
from typing import TextIO

from tfdebug.analyzers.core.report import Finding, Report
from tfdebug.cli.reporters import phrases
from tfdebug.cli.reporters.terminal import SEVERITY_STYLES, Line, Terminal
from tfdebug.cli.reporters.terminal_sections import draw
from tfdebug.cli.views import Presentation, page_of

_STYLES = SEVERITY_STYLES | {"fail": "red", "warn": "yellow", "incomplete": "magenta", "pass": "green"}
_MAX_FINDINGS = 12
_MAX_UNREAD = 6


def write(reports: Iterable[Report], presentation: Presentation, stream: TextIO) -> None:
    terminal = Terminal(stream)
    shown = (report for report in reports if not presentation.quiet or _has_news(report))
    for number, report in enumerate(shown):
        if number:
            terminal.show([[]])
        terminal.show(_lines(report, presentation, terminal))


def _has_news(report: Report) -> bool:
    return report.verdict != "pass" or any(row.verdict == "fail" for row in phrases.other_runs(report))


def _lines(report: Report, presentation: Presentation, terminal: Terminal) -> Iterator[Line]:
    page = page_of(report, presentation)
    verdict = (f"{report.verdict.upper()}  ", f"bold {_STYLES[report.verdict]}")
    yield from terminal.prose(report.summary.headline or report.verdict, "bold", lead=verdict)
    margin = (" " * len(verdict[0]), "")
    yield from terminal.prose(phrases.title(report), lead=margin)
    yield from terminal.phrases(page.subtitle, "dim", lead=margin)
    yield from _unread_lines(report, None if presentation.listing.all else _MAX_UNREAD, terminal)

    problems = [finding for finding in report.active_findings if finding.severity != "info" or finding.follows]
    limit = None if presentation.listing.all else _MAX_FINDINGS
    for finding in problems[:limit]:
        if not finding.follows:
            yield []
        yield from finding_lines(report, finding, terminal)
    if hidden := len(problems) - len(problems[:limit]):
        yield []
        yield from terminal.prose(f"{hidden:,} more findings; --all shows them.", "bold")
    if presentation.quiet:
        return
    if notes := [finding for finding in report.active_findings if finding.severity == "info" and not finding.follows]:
        yield []
        for finding in notes[:limit]:
            lead = (f"info {finding.rule}  ", _STYLES["info"])
            yield from terminal.prose(finding.message, lead=lead, indent=2)
    for section in page.sections:
        yield []
        yield from draw(section, terminal)
    if footnotes := phrases.footnotes(report, is_brief=not presentation.listing.all):
        yield []
        for note in footnotes:
            yield from terminal.prose(note, "dim", indent=2)


def _unread_lines(report: Report, limit: int | None, terminal: Terminal) -> Iterator[Line]:
    if unread := report.unread:
        yield []
        yield [("unread", f"bold {_STYLES['incomplete']}")]
        for reason in unread[:limit]:
            yield from terminal.prose(reason, lead=("  ", ""))
        if hidden := len(unread) - len(unread[:limit]):
            yield from terminal.prose(f"and {hidden:,} more; --all shows them", lead=("  ", ""))


def finding_lines(report: Report, finding: Finding, terminal: Terminal) -> Iterator[Line]:
    """Yields a finding's lines. One that follows from another has no advice, since its cause's stands above."""
    if finding.follows:
        lead = (f"  then {finding.severity} {terminal.clean(finding.rule)}  ", _STYLES[finding.severity])
        yield from terminal.prose(finding.message, lead=lead, indent=4)
        return
    yield [(f"{finding.severity} ", f"bold {_STYLES[finding.severity]}"), (terminal.clean(finding.rule), "bold")]
    yield from terminal.prose(finding.message, lead=("  ", ""))
    yield from terminal.prose(phrases.place_phrase(report, finding), "dim", lead=("  in ", "dim"))
    yield from terminal.prose(finding.advice, "green", lead=(terminal.glyphs.fit("  → "), "green"))
