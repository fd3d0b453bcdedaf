"""The report of a `DebugSession`: the reports of its parts, under one verdict."""

from collections.abc import Sequence

from msgspec import field

from tfdebug.analyzers.core.catalogue import AnyReport
from tfdebug.analyzers.core.gate import POLICY_RULES, count_findings, set_verdict
from tfdebug.analyzers.core.report import SEVERITY_RANK, UNREAD, Policy, Report, Skipped
from tfdebug.analyzers.core.wording import counted


class SessionReport(Report, kw_only=True, tag="session"):
    session_id: str = ""
    reports: list[AnyReport] = field(default_factory=list)


def join_reports(session_id: str, parts: Sequence[AnyReport], policy: Policy, gaps: Sequence[Skipped]) -> SessionReport:
    """A session that was shown nothing has checked nothing, and is incomplete."""
    own = {rule.name for rule in POLICY_RULES}
    findings = {(f.rule, f.message): f for part in parts for f in part.findings if f.rule not in own}
    skipped = [*gaps, *(each for part in parts for each in part.skipped)]
    report = SessionReport(
        session_id=session_id,
        inputs=[f"session {session_id}"],
        sources=list({source.path: source for part in parts for source in part.sources}.values()),
        policy=policy,
        complete=bool(parts) and all(part.complete for part in parts) and not any(g.check == UNREAD for g in gaps),
        findings=list(findings.values()),
        skipped=list(dict.fromkeys(skipped)) if parts or gaps else [Skipped(UNREAD, "the session was shown nothing")],
        reports=list(parts),
    )
    # A story stays in one piece, under its gravest finding.
    ranks, story = dict[int, int](), list[int]()
    for finding in report.findings:
        story = [*story, id(finding)] if finding.follows else [id(finding)]
        rank = max(SEVERITY_RANK[finding.severity], ranks.get(story[0], 0))
        ranks |= dict.fromkeys(story, rank)
    report.findings.sort(key=lambda finding: (bool(finding.suppressed), -ranks[id(finding)]))
    set_verdict(report)
    checks = counted(len(parts), "analysis", "analyses")
    report.summary.headline = f"{count_findings(report).capitalize()} in {checks}." if parts else "Nothing was checked."
    return report
