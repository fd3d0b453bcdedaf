"""Wording that the reporters share. Everything returned is raw text, for each reporter to escape."""

import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from tfdebug.analyzers.core.report import UNPAIRED, UNREAD, Finding, Report, Skipped
from tfdebug.analyzers.core.wording import counted, listed, number, numbered, percent
from tfdebug.cli.views.sections import Cell, HeatMap, Precise, Share

if TYPE_CHECKING:
    from tfdebug.analyzers.commands.run.report import RunRow

_FIRST_NUMBER = re.compile(r"(?<=[./])[0-9]{1,9}(?=[./])")
_MAX_REASONS = 2


def title(report: Report) -> str:
    """Returns a report's title: its inputs, or else its command."""
    paths = listed(report.inputs) if report.takes_many else " against ".join(report.inputs)
    return paths or report.command


def other_runs(report: Report) -> list["RunRow"]:
    """Returns the runs that a report shows beside its own, and that do not count for its verdict."""
    return [row for row in getattr(report, "runs", ()) if not row.gates]


def cell_text(cell: Cell) -> str:
    """Returns a cell as text. A picture has none, since each reporter draws those itself."""
    if isinstance(cell, Share):
        return percent(cell.value)
    if isinstance(cell, Precise):
        return f"{cell.value:.5f}"
    if isinstance(cell, int):
        return f"{cell:,}"
    if isinstance(cell, float):
        return number(cell)
    return cell if isinstance(cell, str) else ""


def fact_text(cell: Cell) -> str:
    """Returns a fact's value as text, with more digits than a table has room for."""
    return f"{cell:.6g}" if isinstance(cell, float) else cell_text(cell) or "undefined"


def heat_text(heat_map: HeatMap) -> Callable[[float], str]:
    """Returns the function that formats a heat map's values."""
    return percent if heat_map.as_percent else number


def tensors_phrase(finding: Finding) -> str:
    """Names a finding's tensors, if its message does not: `layers.*.q (blocks 0 to 5) and 3 more`."""
    tensors = finding.tensors
    first_patterns = {_FIRST_NUMBER.sub("*", name) for name in tensors[:6]}
    if len(tensors) < 4 or len(tensors) == len(first_patterns):  # too few or too unlike to group
        return listed(tensors, most=6) if any(name not in finding.message for name in tensors) else ""
    groups: dict[str, list[str]] = {}
    for name in tensors:
        groups.setdefault(_FIRST_NUMBER.sub("*", name), []).append(name)
    phrases = []
    for pattern, names in list(groups.items())[:3]:
        blocks = sorted({int(found[0]) for name in names if (found := _FIRST_NUMBER.search(name))})
        phrases.append(names[0] if len(names) == 1 else f"{pattern} ({numbered('block', blocks)})")
    if rest := sum(len(names) for names in list(groups.values())[3:]):
        phrases.append(counted(rest, "more tensor"))
    return listed(phrases, most=4)


def place_phrase(report: Report, finding: Finding) -> str:
    """Says where a finding lies: its tensors and, where there are several files to choose from, its files."""
    names = [os.path.basename(path) for path in finding.files]
    ambiguous = len(report.inputs) == 1 and len(report.sources) > 1
    is_told = any(name in finding.message for name in names)
    if len(set(names)) < len(names):  # as in a run, where each checkpoint's folder holds the same names
        names = ["/".join(path.split("/")[-2:]) for path in finding.files]
    files = listed(names) if ambiguous and not is_told else ""
    return "; ".join(filter(None, (tensors_phrase(finding), files)))


def finding_lines(report: Report, finding: Finding) -> list[str]:
    """Returns a finding's message, where it lies, and its advice."""
    place = place_phrase(report, finding)
    return [finding.message, *([f"In {place}."] if place else []), finding.advice]


def incompleteness(report: Report) -> list[str]:
    """Returns the headline of an incomplete report, and the reason for each thing that was not read."""
    return [report.summary.headline, *report.unread]


def footnotes(report: Report, *, is_brief: bool = False) -> list[str]:
    """Returns notes on what was suppressed, skipped or passed over, so that silence never reads as health.

    What went unread is not among them, since each reporter shows that first.
    """
    notes = []
    if suppressed := Counter((f.rule, f.suppressed) for f in report.findings if f.suppressed):
        notes.append(f"Suppressed: {', '.join(f'{rule} (by a {how})' for rule, how in suppressed)}.")
    notes += [f"Not compared: {each.reason}." for each in report.skipped if each.check == UNPAIRED]
    if routine := [each for each in report.skipped if each.check not in (UNPAIRED, UNREAD)]:
        notes.append(_not_checked(routine, is_brief=is_brief))
    if report.policy.select:
        notes.append(f"Only these rules ran: {', '.join(report.policy.select)}.")
    if report.policy.ignore:
        notes.append(f"Ignored rules: {', '.join(report.policy.ignore)}.")
    read = {source.path for source in report.sources}
    if scanned := [os.path.basename(path) for path in report.summary.other_weights if path in read]:
        notes.append(f"Checked only for damage, NaN and Inf: {listed(scanned)} (--variant judges one in full).")
    in_rows = tuple(f"{row.path}/" for row in other_runs(report))
    unjudged = [path for path in report.summary.other_weights if path not in read and not path.startswith(in_rows)]
    if others := list(map(os.path.basename, unjudged)):
        notes.append(f"Not judged: {listed(others)} (--variant picks another set of weights).")
    return notes


def _not_checked(skipped: Sequence[Skipped], *, is_brief: bool) -> str:
    """Folds the checks that lacked their input into one note. A brief one gives the reasons only if they are few."""
    by_reason: dict[str, list[str]] = {}
    for each in skipped:
        by_reason.setdefault(each.reason, []).append(each.check)
    if is_brief and len(by_reason) > _MAX_REASONS:
        return f"Not checked: {listed(list(dict.fromkeys(each.check for each in skipped)), most=4)} (--all says why)."
    return f"Not checked: {'; '.join(f'{listed(checks, most=4)} ({why})' for why, checks in by_reason.items())}."
