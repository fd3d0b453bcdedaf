"""A run's result in a few sentences: what broke first, and where to resume."""

from tfdebug.analyzers.commands.run.merge_findings import occurrences
from tfdebug.analyzers.commands.run.report import RunReport
from tfdebug.analyzers.commands.run.resumability import Resumability
from tfdebug.analyzers.commands.run.rules.failures import describe_stored_non_finite
from tfdebug.analyzers.commands.run.timeline import Timeline
from tfdebug.analyzers.core.gate import count_findings
from tfdebug.analyzers.core.report import Finding
from tfdebug.analyzers.core.wording import counted, listed

_EVENTS = {
    "optimizer-reset": "the optimizer was reset",
    "lr-discontinuity": "the learning rate broke from its schedule",
    "lr-zero": "the learning rate stopped",
    "exploding-gradients": "the gradients exploded",
    "vanishing-gradients": "the gradients vanished",
    "no-gradient": "the gradients stopped",
    "loss-spike": "the loss spiked",
    "divergence": "the loss diverged",
    "overfitting": "the evaluation loss turned upward",
    "regression": "the run fell behind the other",
    "stalled-weights": "the weights stopped moving",
    "ema-reset": "the averaged weights were reset",
}
_STATES = {
    "unchanged-tensors": "Some weights do not train",
    "lost-updates": "Updates are lost to rounding",
    "weight-growth": "Weights grow without bound",
}
_FAILURES = ("divergence", "non-finite")


def headline(report: RunReport, timeline: Timeline, resumability: Resumability) -> str:
    problems = [finding for finding in report.active_findings if finding.severity != "info"]
    if not problems:
        return " ".join(
            [f"No errors or warnings in {_what_was_read(report, timeline)}.", *_where_to_resume(report, resumability)]
        )
    first = problems[0]
    opening = (
        _describe(first, timeline) or f"{count_findings(report).capitalize()} in {_what_was_read(report, timeline)}."
    )
    failure = next((f for f in problems if f.rule in _FAILURES and f.follows == first.rule), None)
    sentences = [opening]
    if failure and (sequel := _describe(failure, timeline, "Then ")):
        sentences.append(sequel.replace(f" at step {first.step:,}.", ".") if first.step is not None else sequel)
    seen = [(entry, finding) for entry, finding in occurrences(timeline, "non-finite") if not finding.suppressed]
    if seen and any(finding.rule == "non-finite" for finding in problems):
        stored = describe_stored_non_finite(timeline, seen)
        sentences = [stored] if first.rule == "non-finite" and not _describe(first, timeline) else [*sentences, stored]
    return " ".join([*sentences, *_where_to_resume(report, resumability, first)])


def _describe(finding: Finding, timeline: Timeline, lead: str = "") -> str | None:
    event = _EVENTS.get(finding.rule)
    if finding.rule == "non-finite":
        event = _what_went_non_finite(finding, timeline)
    if event is None:
        names = finding.evidence.get("checkpoints")
        if names and finding.rule == "damaged-file":
            return f"{listed(names)} {'is' if len(names) == 1 else 'are'} damaged."
        if names and finding.rule == "dead-adapter":
            return f"The adapter does nothing in {listed(names)}."
        return f"{_STATES[finding.rule]}." if finding.rule in _STATES else None
    sentence = f"{lead}{event}{'' if finding.step is None else f' at step {finding.step:,}'}."
    return sentence[0].upper() + sentence[1:] if sentence.startswith(("the ", "a ")) else sentence


def _what_went_non_finite(finding: Finding, timeline: Timeline) -> str | None:
    if timeline.recorded_fault:
        return f"{timeline.recorded_fault[1].place} went NaN or Inf"
    log, metric = timeline.curves.log if timeline.curves else None, finding.evidence.get("metric")
    if log and metric and any(f.rule == "non-finite" and f.step == finding.step for f in timeline.log_findings):
        names = {"the loss went NaN": log.loss, "the gradient norm went NaN": log.grad_norm}
        names["the loss scale gave out"] = log.loss_scale
        return next((words for words, each in names.items() if each and each.name == metric), "the evaluation went NaN")
    is_dumped = any(f.rule == "non-finite" and f.step == finding.step for f in timeline.dumps.findings)
    return "the gradients went NaN or Inf" if is_dumped else None


def _what_was_read(report: RunReport, timeline: Timeline) -> str:
    parts = [counted(len(report.checkpoints), "checkpoint")] * bool(report.checkpoints)
    if (dynamics := report.summary.dynamics) and dynamics.last_step is not None:
        parts.append(f"a log up to step {dynamics.last_step:,}")
    parts += [counted(timeline.dumps.count, "gradient dump")] * bool(timeline.dumps.count)
    return listed(parts) or "what could be read"


def _where_to_resume(report: RunReport, resumability: Resumability, first: Finding | None = None) -> list[str]:
    states = [each.state for each in report.checkpoints if each.state != "removed"]
    unread = states.count("unread")
    sentences = [f"{counted(unread, 'checkpoint')} could not be read in full."] * bool(unread)
    if not states:
        return []
    if resumability.last_good is None:
        return [*sentences, "No checkpoint is fit to resume from."]
    if first and first.rule == "overfitting" and report.best_checkpoint:
        return [*sentences, f"The best checkpoint is {report.best_checkpoint}."]
    is_setback = resumability.fault_step is not None or any(state != "good" for state in states[-1:])
    name = resumability.last_good.name
    return [*sentences, f"Resume from {name}." if is_setback else f"The last good checkpoint is {name}."]
