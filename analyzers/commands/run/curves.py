"""Judges a run's log, and finds what led up to its failure."""

from tfdebug.analyzers.commands.dynamics.analyze import judge_for_run, rate_breaks_before
from tfdebug.analyzers.commands.run.timeline import JudgedLog
from tfdebug.analyzers.core.gate import Gate
from tfdebug.analyzers.core.report import Finding
from tfdebug.analyzers.core.wording import valid_text
from tfdebug.loaders.training.logs.log import Log


def judge_curves(label: str, log: Log, other: Log | None, gate: Gate) -> JudgedLog:
    report, history = judge_for_run(log, other, label, gate)
    curves = JudgedLog(valid_text(label), log, history.logged_loss, report, [])
    began = [step for finding in report.findings if (step := onset(finding)) is not None]
    if began and history.loss is not None:
        # `dynamics` folds a break in the rate into the failure after it. A story needs it as its first step.
        told = {(finding.rule, finding.step) for finding in report.findings}
        breaks = rate_breaks_before(min(began), history, gate)
        curves.precursors += [finding for finding in breaks if (finding.rule, finding.step) not in told]
    return curves


def onset(finding: Finding) -> int | None:
    """For a finding of the log from which the run never recovered, the step at which that began."""
    if finding.rule == "divergence":
        return finding.step
    if finding.rule == "non-finite" and finding.evidence.get("lasts") and not finding.evidence.get("in_evaluation"):
        step: int | None = finding.evidence.get("diverged_at", finding.step)
        return step
    return None
