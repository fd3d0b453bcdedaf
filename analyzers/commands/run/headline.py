"""Words a run's result in a few sentences: how the job ended, what broke first, and where to resume."""

from collections.abc import Sequence

from tfdebug.analyzers.commands.run.ending.report import CRASHED, UNFINISHED
from tfdebug.analyzers.commands.run.ending.wording import opening
from tfdebug.analyzers.commands.run.merge_findings import occurrences
from tfdebug.analyzers.commands.run.report import RunReport
from tfdebug.analyzers.commands.run.resumability import Resumability
from tfdebug.analyzers.commands.run.rule_traits import NO_GRADIENT, NON_FINITE, OVERFITTING, traits_of
from tfdebug.analyzers.commands.run.rules.failures import describe_stored_non_finite
from tfdebug.analyzers.commands.run.timeline import Timeline
from tfdebug.analyzers.core.gate import count_findings, no_problems
from tfdebug.analyzers.core.report import Finding
from tfdebug.analyzers.core.rule import Stage
from tfdebug.analyzers.core.wording import counted, listed


def headline(report: RunReport, timeline: Timeline, resumability: Resumability) -> str:
    """Returns the sentences at the top of a run's report."""
    return " ".join(filter(None, (opening(timeline.ending), _what_broke(report, timeline, resumability))))


def _what_broke(report: RunReport, timeline: Timeline, resumability: Resumability) -> str:
    """Returns the sentences on all but the job's ending."""
    serious = [finding for finding in report.active_findings if finding.severity != "info"]
    problems = [finding for finding in serious if finding.rule not in (CRASHED, UNFINISHED)]
    if serious and not (problems or timeline.entries or timeline.curves):
        return "It left no checkpoint or log here."
    if not problems:
        nothing = no_problems(report.findings).replace("no ", "No other " if serious else "No ", 1)
        summary = f"{nothing} in {_what_was_read(report, timeline)}."
        return " ".join([summary, *_where_to_resume(report, resumability)])
    first = problems[0]
    led_to_the_crash = any(finding.rule == CRASHED and finding.follows == first.rule for finding in serious)
    description = _describe(first, timeline, "Before that, " * led_to_the_crash)
    sentences = [description or f"{count_findings(report).capitalize()} in {_what_was_read(report, timeline)}."]
    failures = (f for f in problems if f.follows == first.rule and traits_of(f.rule).stage is Stage.FAILURE)
    failure = next(failures, None)
    if failure and (sequel := _describe(failure, timeline, "Then ")):
        sentences.append(sequel.replace(f"{_at_step(first)}.", "."))  # one step is not named twice
    seen = [(entry, finding) for entry, finding in occurrences(timeline, NON_FINITE) if not finding.suppressed]
    if seen and any(finding.rule == NON_FINITE for finding in problems):
        if first.rule == NON_FINITE and not description:
            sentences = []
        sentences.append(describe_stored_non_finite(timeline, seen))
    return " ".join([*sentences, *_where_to_resume(report, resumability, first)])


def _describe(finding: Finding, timeline: Timeline, lead: str = "") -> str | None:
    """Returns a sentence that says what happened and begins with `lead`, or None if the rule has no wording for it."""
    if finding.rule == NON_FINITE:
        event = _what_went_non_finite(finding, timeline)
        if event is None:
            return None
        sentence = f"{lead}{event}{_at_step(finding)}."
        return _capitalised(sentence) if sentence.startswith(("the ", "a ")) else sentence  # a name keeps its case
    if finding.rule == NO_GRADIENT and (tensors := finding.tensors):  # the dumps show which; the rest may still learn
        subject = tensors[0] if len(tensors) == 1 else counted(len(tensors), "tensor")
        return f"{lead}{subject} got no gradient{_at_step(finding).replace(' at ', ' from ')}."
    template = traits_of(finding.rule).headline
    names = finding.facts.checkpoints or ()
    if template is None or ("{checkpoints}" in template and not names):
        return None
    return _capitalised(f"{lead}{template}.").format(
        at_step=_at_step(finding), checkpoints=listed(names), are="is" if len(names) == 1 else "are"
    )


def _at_step(finding: Finding) -> str:
    step = finding.facts.lasts_from or finding.step
    return "" if step is None else f" at step {step:,}"


def _capitalised(sentence: str) -> str:
    return sentence[0].upper() + sentence[1:]


def _what_went_non_finite(finding: Finding, timeline: Timeline) -> str | None:
    """Returns a clause on the first NaN, from the recording, the log or the dumps. None if only checkpoints show it."""
    if timeline.recorded_fault:
        _, fault = timeline.recorded_fault
        return f"{fault.place} went NaN or Inf"
    metric = finding.facts.metric
    if timeline.curves and metric and _is_among(finding, timeline.log_findings):
        log = timeline.curves.log
        clauses = {
            "the loss went NaN": log.loss,
            "the gradient norm went NaN": log.grad_norm,
            "the loss scale fell to its minimum": log.loss_scale,
        }
        matching = (clause for clause, series in clauses.items() if series and series.name == metric)
        return next(matching, "the evaluation went NaN" if finding.facts.in_evaluation else f"{metric} went NaN")
    return "the gradients went NaN or Inf" if _is_among(finding, timeline.dumps.findings) else None


def _is_among(finding: Finding, others: Sequence[Finding]) -> bool:
    return any(other.rule == finding.rule and other.step == finding.step for other in others)


def _what_was_read(report: RunReport, timeline: Timeline) -> str:
    """Returns a phrase such as `4 checkpoints and a log up to step 400`."""
    parts = []
    if report.checkpoints:
        parts.append(counted(len(report.checkpoints), "checkpoint"))
    if (dynamics := report.summary.dynamics) and dynamics.last_step is not None:
        parts.append(f"a log up to step {dynamics.last_step:,}")
    if timeline.dumps.count:
        parts.append(counted(timeline.dumps.count, "gradient dump"))
    return listed(parts) or "what could be read"


def _where_to_resume(report: RunReport, resumability: Resumability, first: Finding | None = None) -> list[str]:
    """Returns the closing sentences, on which checkpoint to use. `first` is the report's first problem."""
    states = [each.state for each in report.checkpoints if each.state != "removed"]
    if not states:
        return []
    unread = states.count("unread")
    sentences = [f"{counted(unread, 'checkpoint')} could not be read in full."] if unread else []
    if resumability.last_good is None:
        return [*sentences, "No checkpoint is safe to resume from."]
    if first and first.rule == OVERFITTING and report.best_checkpoint:
        return [*sentences, f"The best checkpoint is {report.best_checkpoint}."]
    is_setback = resumability.fault_step is not None or states[-1] != "good"
    is_setback |= report.summary.ending.status in (CRASHED, UNFINISHED)
    name = resumability.last_good.name
    return [*sentences, f"Resume from {name}." if is_setback else f"The last good checkpoint is {name}."]
