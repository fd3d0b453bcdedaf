"""Makes one story of a run's findings, with advice that fits the files that the run has."""

from tfdebug.analyzers.commands.run.report import RunReport
from tfdebug.analyzers.commands.run.resumability import Resumability
from tfdebug.analyzers.commands.run.rule_traits import NON_FINITE, NOT_LEARNING, OPTIMIZER_RESET, PLATEAU, traits_of
from tfdebug.analyzers.commands.run.timeline import Timeline
from tfdebug.analyzers.core.gate import set_verdict
from tfdebug.analyzers.core.report import Finding
from tfdebug.analyzers.core.rule import Stage


def fit_advice(report: RunReport, timeline: Timeline, resumability: Resumability) -> None:
    """Folds symptoms into their cause, and completes each finding's advice from the run's files."""
    _fold_symptoms(report, timeline)
    for finding in report.active_findings:
        if finding.rule == OPTIMIZER_RESET and _lacks_a_scheduler(timeline):
            finding.advice = (
                "Resume from before the reset with the optimizer's state, and compute the learning rate from the "
                "global step."
            )
        if finding.follows == OPTIMIZER_RESET and traits_of(finding.rule).stage is Stage.INSTABILITY:
            finding.advice = "The optimizer reset explains this, so there is no need to check the data."
        if (
            finding.rule == NON_FINITE
            and _may_be_an_overflow(finding)
            and any(entry.summary.scales_loss for entry in timeline.series)
        ):
            finding.advice += " The run saves a loss scaler, so it computes in float16: try bfloat16."
        is_undone = finding.step is not None and not finding.follows and traits_of(finding.rule).is_undone_by_rollback
        if is_undone and (before := resumability.good_before(finding.step or 0)):
            finding.advice += f" The last good checkpoint before step {finding.step:,} is {before.name}."


def _fold_symptoms(report: RunReport, timeline: Timeline) -> None:
    """Drops the findings that only show again that nothing is learned, and whose advice would be a wrong lead."""
    cause = next((each for each in report.active_findings if each.rule == NOT_LEARNING), None)
    judged = timeline.curves.log.judged if timeline.curves else None
    if cause is None or cause.severity != "error" or judged is None:
        return
    symptoms = [each for each in report.active_findings if each.rule == PLATEAU]
    # A loss at chance has gradients, and a finding on them may be its cause.
    if cause.facts.classes is None and (cause.step or 0) <= judged.steps[0]:
        untrained = (each for each in report.active_findings if traits_of(each.rule).shows_no_gradient)
        if stored := [each for each in untrained if each.rule != OPTIMIZER_RESET or each.step is None]:
            cause.message += " The checkpoints confirm that the weights got no gradient."
            symptoms += stored
    if rules := {each.rule for each in symptoms}:
        report.findings = [each for each in report.findings if each not in symptoms]
        for each in report.findings:
            each.follows = None if each.follows in rules else each.follows
        set_verdict(report)


def _lacks_a_scheduler(timeline: Timeline) -> bool:
    return not any(entry.summary.optimizer and entry.summary.optimizer.scheduler_step for entry in timeline.series)


def _may_be_an_overflow(finding: Finding) -> bool:
    """Whether a NaN is one of the training, for which the advice does not name bfloat16 yet."""
    is_aside = finding.facts.in_other_metric or finding.facts.first_kind in ("weight", "input")
    return finding.severity == "error" and not is_aside and "bfloat16" not in finding.advice
