"""JUnit XML: a suite for each report, and a case for each finding. A case fails if it reaches `--fail-on`."""

from collections.abc import Iterable
from typing import TextIO
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from tfdebug.analyzers.core import exit_codes
from tfdebug.analyzers.core.report import Finding, Report
from tfdebug.cli.reporters import phrases
from tfdebug.cli.safe_text import defuse_line, printable
from tfdebug.cli.views import Presentation

_COUNTED = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def write(reports: Iterable[Report], presentation: Presentation, stream: TextIO) -> None:
    root = Element("testsuites", name="tfdebug")
    root.extend([_suite(report) for report in reports])
    for element in (root, *root):
        element.attrib |= {key: str(len(element.findall(f".//{tag}"))) for key, tag in _COUNTED.items()}
    indent(root)
    stream.write(f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root).decode("ascii")}\n')


def _suite(report: Report) -> Element:
    suite = Element("testsuite", name=printable(f"tfdebug {report.command} {phrases.title(report)}"))

    def case(name: str, outcome: str | None = None, lines: list[str] | None = None, **attributes: str) -> Element:
        element = SubElement(suite, "testcase", classname=printable(phrases.title(report)), name=printable(name))
        if outcome and lines:
            message = {} if outcome == "system-out" else {"message": printable(lines[0])}
            child = SubElement(element, outcome, message | attributes)
            child.text = "\n".join(defuse_line(printable(line)) for line in lines)
        return element

    for finding in report.findings:
        lines = phrases.finding_lines(report, finding)
        if report.fails_gate(finding):
            element = case(_case_name(finding), "failure", lines, type=finding.severity)
        elif finding.suppressed:
            element = case(_case_name(finding), "skipped", [f"Accepted by a {finding.suppressed}.", *lines])
        else:
            element = case(_case_name(finding), "system-out", [f"{finding.severity}: {lines[0]}", *lines[1:]])
        if finding.line and finding.files:
            element.attrib |= {"file": printable(finding.files[0]), "line": str(finding.line)}
    for row in phrases.other_runs(report):
        case(f"other run: {row.name}", "system-out", [f"{row.verdict}: {row.headline}"])
    for skipped in report.skipped:
        case(phrases.skipped_title(skipped), "skipped", [skipped.reason])
    if report.complete:
        case("complete")
    else:
        case(
            "complete",
            "error" if report.exit_code == exit_codes.COULD_NOT_JUDGE else "skipped",
            phrases.incompleteness(report),
        )
    return suite


def _case_name(finding: Finding) -> str:
    if finding.line and finding.files:
        return f"{finding.rule}: {finding.files[0]}:{finding.line}"
    return f"{finding.rule}: {finding.tensors[0]}" if finding.tensors else finding.rule
