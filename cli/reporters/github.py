"""GitHub Actions annotations: one workflow command for each finding."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TextIO

from tfdebug.analyzers.core import exit_codes
from tfdebug.analyzers.core.report import Report
from tfdebug.cli.reporters import phrases
from tfdebug.cli.safe_text import printable
from tfdebug.cli.views import Presentation

_LEVELS = {"error": "error", "warning": "warning", "info": "notice"}

# The limits of actions/runner, in ExecutionContext.cs.
_MAX_ANNOTATIONS = 10
"""Of each level, in one step. Later ones reach only the log."""
_MAX_MESSAGE_UNITS = 4096
"""In UTF-16 code units."""
_CUT = "... (cut; the other formats have all of it)"


class _Annotation(NamedTuple):
    level: str
    title: str
    lines: list[str]
    file: str | None = None
    line: int | None = None


def write(reports: Iterable[Report], presentation: Presentation, stream: TextIO) -> None:
    """Writes every finding. Where GitHub would drop some of a level, the last one that it keeps counts them."""
    seen: Counter[str] = Counter()
    held_back = defaultdict(list)
    for report in reports:
        for annotation in _annotations(report, quiet=presentation.quiet):
            seen[annotation.level] += 1
            if seen[annotation.level] < _MAX_ANNOTATIONS:
                stream.write(_command(annotation))
            else:
                held_back[annotation.level].append(annotation)
        if not presentation.quiet:
            summary = f"{phrases.title(report)}: {report.verdict}: {report.summary.headline}"
            stream.write(f"tfdebug: {printable(summary)}\n")
    for rest in held_back.values():
        stream.writelines(map(_command, [_summary(rest), *rest] if len(rest) > 1 else rest))


def _annotations(report: Report, *, quiet: bool) -> Iterator[_Annotation]:
    for finding in report.active_findings:
        if finding.severity != "info" or not quiet:
            lines = phrases.finding_lines(report, finding)
            file = (finding.files or report.inputs)[0]
            yield _Annotation(_LEVELS[finding.severity], finding.rule, lines, file, finding.line)
    if not report.complete:
        level = "error" if report.exit_code == exit_codes.COULD_NOT_JUDGE else "warning"
        yield _Annotation(level, "incomplete", phrases.incompleteness(report), phrases.title(report))


def _summary(dropped: list[_Annotation]) -> _Annotation:
    level = dropped[0].level
    by_rule = ", ".join(f"{rule} ({count})" for rule, count in Counter(each.title for each in dropped).most_common())
    lines = [f"{len(dropped):,} more {level}s: {by_rule}.", f"GitHub shows {_MAX_ANNOTATIONS}; the step's log has all."]
    return _Annotation(level, f"more {level}s", lines)


def _command(annotation: _Annotation) -> str:
    properties = {"file": annotation.file, "line": annotation.line, "title": f"tfdebug {annotation.title}"}
    given = ",".join(f"{key}={_property(str(value))}" for key, value in properties.items() if value)
    return f"::{annotation.level} {given}::{'%0A'.join(map(_data, _fitted(annotation.lines)))}\n"


def _fitted(lines: list[str]) -> list[str]:
    """Shortens a message that the runner would cut, so that it keeps its last line, which is the remedy."""
    *body, last = map(printable, lines)
    if _units("\n".join([*body, last])) <= _MAX_MESSAGE_UNITS:
        return lines
    last = _shortened(last, _MAX_MESSAGE_UNITS // 2)
    return [*_shortened("\n".join(body), _MAX_MESSAGE_UNITS - _units(last) - 1).split("\n"), last]


def _shortened(text: str, units: int) -> str:
    if _units(text) <= units:
        return text
    return text.encode("utf-16-le")[: 2 * (units - len(_CUT))].decode("utf-16-le", "ignore") + _CUT


def _units(text: str) -> int:
    return len(text.encode("utf-16-le")) // 2


def _data(text: str) -> str:
    """Escapes a command's message. A command must start a line, so the colons in the middle of one are harmless."""
    return printable(text).replace("%", "%25")


def _property(text: str) -> str:
    return _data(text).replace(":", "%3A").replace(",", "%2C")
