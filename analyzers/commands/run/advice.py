"""Fits the advice of a run's findings to the files that the run has."""

from tfdebug.analyzers.commands.run.report import RunReport
from tfdebug.analyzers.commands.run.resumability import Resumability
from tfdebug.analyzers.commands.run.rule_traits import traits_of
from tfdebug.analyzers.commands.run.timeline import Timeline


def fit_advice(report: RunReport, timeline: Timeline, resumability: Resumability) -> None:
    """Names the last good checkpoint before each finding that starts a chain, and that going back would undo."""
    for finding in report.active_findings:
        if finding.step is None or finding.follows or not traits_of(finding.rule).is_undone_by_rollback:
            continue
        if before := resumability.good_before(finding.step):
            finding.advice += f" The last checkpoint before it is {before.name}."
