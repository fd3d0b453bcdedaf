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
_CODE_SPAN = re.compile(r"`([^`]+)`")
_MAX_REASONS = 2
_CHECK_PHRASES = {
    "change": "the change between checkpoints",
    "dynamics": "the loss curve",
    "exact-maps": "the exact attention maps",
    "health": "the weights' health",
    "maps": "attention maps",
    "optimizer": "optimizer state",
    "optimizer-state": "optimizer state",
    "order": "the order of events",
    "other-files": "other files",
    "other-spans": "other spans",
    "other-traces": "other traces",
    "peak": "peak memory",
    "rest-of-trace": "the rest of the trace",
    "update-scale": "the scale of the updates",
}
"""What a note calls the skipped checks that are no rules, where the JSON's `check` would not be understood."""


def title(report: Report) -> str:
    """Returns a report's title: its inputs, or else its command."""
    paths = listed(report.inputs) if report.takes_many else " against ".join(report.inputs)
    return paths or report.command


def other_runs(report: Report) -> list["RunRow"]:
    """Returns the runs that a report shows beside its own, and that do not count for its verdict."""
    return [row for row in getattr(report, "runs", ()) if not row.gates]


def code_spans(text: str) -> list[str]:
    """Splits a sentence at its backticks, into prose and code in turn."""
    return _CODE_SPAN.split(text)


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


def uniform_legend(heat_map: HeatMap) -> str:
    """Returns what stands in place of the scale of a heat map whose values are all equal; else nothing."""
    values = {value for row in heat_map.values for value in row if value is not None}
    if len(values) > 1:
        return ""
    if not values:
        return "no finite values"
    (value,) = values
    return f"every value is {heat_text(heat_map)(value) if value else 'zero'}"


def short_names(paths: Sequence[str]) -> list[str]:
    """Returns the file name of each distinct path, with as many of its folders as it takes to tell them apart."""
    parts = [path.rstrip("/").split("/") for path in dict.fromkeys(paths)]
    names: list[str] = []
    for depth in range(1, max(map(len, parts), default=0) + 1):
        names = ["/".join(each[-depth:]) for each in parts]
        if len(set(names)) == len(names):
            break
    return names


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
    ambiguous = len(report.inputs) == 1 and len(report.sources) > 1
    is_told = any(os.path.basename(path) in finding.message for path in finding.files)
    files = listed(short_names(finding.files)) if ambiguous and not is_told else ""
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
    others = list(dict.fromkeys(report.summary.other_weights))
    # The files that were judged count too, so that no note seems to name one of them.
    name_of = dict(zip(others, short_names([*others, *_namesakes(others, read)]), strict=False))
    if scanned := [name_of[path] for path in others if path in read]:
        notes.append(f"Checked only for damage, NaN and Inf: {listed(scanned)}. Use --variant to check one in full.")
    in_rows = tuple(f"{row.path}/" for row in other_runs(report))
    if unjudged := [name_of[path] for path in others if path not in read and not path.startswith(in_rows)]:
        notes.append(f"Other weights were not checked: {listed(unjudged)}. Pick one with --variant or by its path.")
    return notes


def _namesakes(paths: Sequence[str], read: set[str]) -> list[str]:
    """Returns the files that were read, and their folders, that lie elsewhere under the name of one of these paths."""
    names = set(map(os.path.basename, paths))
    places = read | set(map(os.path.dirname, read))
    return sorted(place for place in places.difference(paths) if os.path.basename(place) in names)


def skipped_title(skipped: Skipped) -> str:
    """Returns a short title for something that was not read, compared or checked."""
    return {UNREAD: "unread input", UNPAIRED: "not compared"}.get(skipped.check, f"{skipped.check} (not checked)")


def _not_checked(skipped: Sequence[Skipped], *, is_brief: bool) -> str:
    """Folds the checks that lacked their input into one note. A brief one gives the reasons only if they are few."""
    by_reason: dict[str, list[str]] = {}
    for each in skipped:
        by_reason.setdefault(each.reason, []).append(_CHECK_PHRASES.get(each.check, each.check))
    if is_brief and len(by_reason) > _MAX_REASONS:
        checks = list(dict.fromkeys(check for same in by_reason.values() for check in same))
        return f"Not checked: {listed(checks, most=4)} (--all says why)."
    return f"Not checked: {'; '.join(f'{listed(checks, most=4)} ({why})' for why, checks in by_reason.items())}."
