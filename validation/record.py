"""Decides whether tfdebug judged each case correctly, and sums the cases up as a table."""

import shutil
import tomllib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

import tfdebug

Result = Literal["right", "false alarm", "miss", "not run"]
Command = Callable[[], tfdebug.Report]


@dataclass(frozen=True)
class Outcome:
    case: str
    is_fault: bool
    result: Result
    detail: str = ""


def known_failures() -> list[str]:
    """Returns the patterns of the cases that tfdebug is known to get wrong."""
    entries = tomllib.loads(Path(__file__).with_name("known.toml").read_text()).get("known", [])
    return [pattern for entry in entries for pattern in entry["cases"]]


@dataclass
class Record:
    known: list[str]
    keep: Path | None = None
    """Where to copy the input of each case that goes wrong."""
    rows: dict[str, list[Outcome]] = field(default_factory=dict)
    """The cases that each row of the table counts."""
    largest: tuple[int, str] = (0, "")
    """The number of stored values in the largest published model, and its name."""
    _false_alarms: set[str] = field(default_factory=set)
    """Their messages. One that a faulty copy of the same model draws again has caught nothing."""

    def expect_clean(self, row: str, case: str, command: Command, folder: Path) -> None:
        """A healthy input must be read in full, and draw neither an error nor a warning."""
        findings, unread, _ = _run(command)
        self._false_alarms |= {each.message for each in findings}
        detail = _described(findings, unread)
        self._add(row, Outcome(case, False, "false alarm" if detail else "right", detail), folder)

    def expect_fault(
        self, row: str, case: str, command: Command, folder: Path, rules: Collection[str], tensor: str | None = None
    ) -> None:
        """A fault must draw an error or a warning from one of `rules`, which has to name `tensor` if that is given."""
        findings, unread, skipped = _run(command)
        findings = [each for each in findings if each.message not in self._false_alarms]
        if any(each.rule in rules and (tensor is None or _names(each, tensor)) for each in findings):
            self._add(row, Outcome(case, True, "right"), folder)
            return
        wanted = " or ".join(rules) + (f" in {tensor}" if tensor else "")
        detail = f"expected {wanted}, and got {_described(findings, unread) or 'a pass'}"
        if "config-mismatch" in skipped:
            detail += "; the report says that config-mismatch was not checked"
        self._add(row, Outcome(case, True, "miss", detail), folder)

    def could_not_run(self, row: str, case: str, error: Exception | str) -> None:
        reason = error if isinstance(error, str) else f"{type(error).__name__}: {error}"
        self.rows.setdefault(row, []).append(Outcome(case, False, "not run", reason.strip().partition("\n")[0]))

    def _add(self, row: str, outcome: Outcome, folder: Path) -> None:
        self.rows.setdefault(row, []).append(outcome)
        if self.keep and outcome.result != "right":
            name = outcome.case.replace(": ", "--").replace("/", "--").replace(" ", "-")
            shutil.copytree(folder, self.keep / name, dirs_exist_ok=True)

    @property
    def outcomes(self) -> list[Outcome]:
        return [each for outcomes in self.rows.values() for each in outcomes]

    def is_known(self, outcome: Outcome) -> bool:
        return outcome.result != "not run" and any(fnmatchcase(outcome.case, pattern) for pattern in self.known)

    @property
    def exit_code(self) -> int:
        """1 for a false alarm or a miss that is not known, and else 2 if a case, or everything, was not run."""
        results = {each.result for each in self.outcomes if not self.is_known(each)}
        if results & {"false alarm", "miss"}:
            return 1
        return 2 if "not run" in results or not self.outcomes else 0

    def table(self) -> str:
        """Returns the Markdown that docs/validation.md states. Known failures count like any others."""
        lines = ["| Input | False alarms | Faults caught |", "|---|---|---|"]
        lines += [_row(title, outcomes) for title, outcomes in self.rows.items() if outcomes]
        lines.append(_row("**All**", self.outcomes))
        values, name = self.largest
        if values:
            lines += ["", f"The largest model tried is {name}, with {values / 1e6:,.0f} million values."]
        return "\n".join(lines)

    def failures(self) -> list[str]:
        return [
            f"{'known ' * self.is_known(each)}{each.result}: {each.case}: {each.detail}"
            for each in self.outcomes
            if each.result != "right"
        ]


def _run(command: Command) -> tuple[list[tfdebug.Finding], list[str], list[str]]:
    """Returns the errors and warnings, what went unread, and the checks that were skipped."""
    try:
        report = command()
    except tfdebug.TfdebugError as error:
        return [], [str(error)], []
    findings = [each for each in report.findings if each.severity != "info"]
    return findings, report.unread, [each.check for each in report.skipped]


def _names(finding: tfdebug.Finding, tensor: str) -> bool:
    return any(name.partition("[")[0] == tensor for name in finding.tensors)  # a stacked expert is NAME[3]


def _described(findings: list[tfdebug.Finding], unread: list[str]) -> str:
    parts = [f"{each.severity} {each.rule} ({each.message})" for each in findings]
    return "; ".join([*parts, *(f"unread ({reason})" for reason in unread)])


def _row(title: str, outcomes: list[Outcome]) -> str:
    ran = [each for each in outcomes if each.result != "not run"]
    alarms = [each.result == "false alarm" for each in ran if not each.is_fault]
    caught = [each.result == "right" for each in ran if each.is_fault]
    if len(ran) < len(outcomes):
        title += f" ({len(outcomes) - len(ran)} not run)"
    cells = [f"{sum(flags):,} of {len(flags):,}" if flags else "" for flags in (alarms, caught)]
    return f"| {title} | {' | '.join(cells)} |"
