"""The report of a `DebugSession`: the reports of its parts, under one verdict."""

from collections.abc import Sequence
from typing import Any

from msgspec import field

from tfdebug.analyzers.core.catalogue import AnyReport
from tfdebug.analyzers.core.gate import POLICY_RULES, count_findings, set_verdict
from tfdebug.analyzers.core.report import SEVERITY_RANK, UNREAD, Finding, Policy, Report, Skipped
from tfdebug.analyzers.core.tables import table_names, table_rows
from tfdebug.analyzers.core.wording import counted


class SessionReport(Report, kw_only=True, tag="session"):
    session_id: str = ""
    reports: list[AnyReport] = field(default_factory=list)

    @property
    def tables(self) -> list[str]:
        """The names that `rows` takes: the session's own tables, and those of its parts."""
        return list(dict.fromkeys(name for report in (self, *self.reports) for name in table_names(report)))

    def rows(self, table: str = "findings") -> list[dict[str, Any]]:
        """Returns a table as flat dicts. The parts' tables of one name are joined, and each row names its part."""
        if table in table_names(self) or table not in self.tables:
            return table_rows(self, table)
        parts = ((place, part) for place, part in enumerate(self.reports) if table in part.tables)
        return [{"report": place, "command": part.command} | row for place, part in parts for row in part.rows(table)]


def join_reports(session_id: str, parts: Sequence[AnyReport], policy: Policy, gaps: Sequence[Skipped]) -> SessionReport:
    """Joins a session's reports into one. A session that was shown nothing has checked nothing, and is incomplete."""
    own = {rule.name for rule in POLICY_RULES}
    findings = {(f.rule, f.message): f for part in parts for f in part.findings if f.rule not in own}
    skipped = [*gaps, *(each for part in parts for each in part.skipped)]
    if not parts and not any(gap.check == UNREAD for gap in gaps):
        skipped.append(Skipped(UNREAD, "the session was shown nothing"))
    report = SessionReport(
        session_id=session_id,
        inputs=[f"session {session_id}"],
        sources=list({source.path: source for part in parts for source in part.sources}.values()),
        policy=policy,
        findings=list(findings.values()),
        skipped=list(dict.fromkeys(skipped)),
        reports=list(parts),
    )
    report.findings = _most_severe_first(report.findings)
    set_verdict(report)
    checks = counted(len(parts), "analysis", "analyses")
    report.summary.headline = f"{count_findings(report).capitalize()} in {checks}." if parts else "Nothing was checked."
    return report


def _most_severe_first(findings: Sequence[Finding]) -> list[Finding]:
    """Sorts findings by severity, with the suppressed last. A chain of causes stays whole, under its most severe."""
    chains: list[list[Finding]] = []
    for finding in findings:
        if finding.follows and chains:
            chains[-1].append(finding)
        else:
            chains.append([finding])
    chains.sort(key=lambda chain: -max(SEVERITY_RANK[finding.severity] for finding in chain))
    return sorted((finding for chain in chains for finding in chain), key=lambda finding: bool(finding.suppressed))
