"""Decides which checkpoints a job can resume from."""

import numpy as np
from msgspec import Struct

from tfdebug.analyzers.commands.run.merge_findings import is_as_initialised
from tfdebug.analyzers.commands.run.report import State
from tfdebug.analyzers.commands.run.rule_traits import NON_FINITE, failure_onset, traits_of
from tfdebug.analyzers.commands.run.timeline import Timeline, TimelineEntry
from tfdebug.analyzers.core.report import Finding, Policy


class Resumability(Struct):
    """The state of each checkpoint, and the one to resume from."""

    states: dict[TimelineEntry, State]
    fault_step: int | None
    """The step from which the training was lost."""
    last_good: TimelineEntry | None

    def good_before(self, step: int) -> TimelineEntry | None:
        """Returns the newest good checkpoint from before a step."""
        sound = (
            entry
            for entry, state in self.states.items()
            if state == "good" and entry.step is not None and entry.step < step
        )
        return max(sound, key=_recency, default=None)


def assess_resumability(timeline: Timeline, policy: Policy) -> Resumability:
    """Gives each checkpoint its state, and picks the last good one.

    Waivers count. Baselines and `--select` do not: they quieten a report, and make no checkpoint fit to resume from.
    """
    failures = [
        (step, finding)
        for finding in timeline.log_findings
        if (step := failure_onset(finding)) is not None and _counts(finding, policy)
    ]
    safe_until = min((_last_safe_step(timeline, step, finding) for step, finding in failures), default=None)
    first_non_finite = next((entry for entry in timeline.series if entry.errors(NON_FINITE)), None)
    shared = _errors_of_all(timeline)
    states: dict[TimelineEntry, State] = {}
    for entry in timeline.entries:
        is_past_log = safe_until is not None and (entry.step is None or entry.step > safe_until)
        is_late = is_past_log or (first_non_finite is not None and _is_after(timeline, entry, first_non_finite))
        state = _own_state(entry, shared, policy)
        states[entry] = "after-fault" if state == "good" and is_late else state

    good = [entry for entry in timeline.entries if states[entry] == "good"]
    candidates = [entry for entry in good if entry in timeline.series][-1:]
    candidates += [entry for entry in good if entry in timeline.copies and entry.step is not None]
    steps = [step for step, _ in failures]
    if first_non_finite and first_non_finite.step is not None:
        steps.append(first_non_finite.step)
    if steps and timeline.recorded_fault:
        steps.append(timeline.recorded_fault[1].step)
    last_good = max(candidates, key=_recency, default=None)
    return Resumability(states=states, fault_step=min(steps, default=None), last_good=last_good)


def is_damaged(entry: TimelineEntry) -> bool:
    """Returns whether a checkpoint is unfinished, or its files are broken."""
    return bool(entry.missing_files) or any(traits_of(f.rule).spoils == "damaged" for f in entry.errors())


def _recency(entry: TimelineEntry) -> tuple[float, bool]:
    """Sort key: by step, and at one step the numbered checkpoint last."""
    return np.inf if entry.step is None else entry.step, entry.checkpoint.ordinal is not None


def _counts(finding: Finding, policy: Policy) -> bool:
    """Returns whether a finding counts against a checkpoint. `--ignore` does not excuse a NaN."""
    is_excused = finding.rule in policy.ignore and finding.rule != NON_FINITE
    return finding.severity != "info" and not finding.suppressed and not is_excused


def _last_safe_step(timeline: Timeline, step: int, finding: Finding) -> int:
    """Returns the last step whose checkpoint is surely from before a failure that the log shows at `step`.

    Finite weights prove that a NaN came later. Any other failure may have begun at any step since the last logged one.
    """
    loss = timeline.curves.log.judged if timeline.curves else None
    if loss is None or (finding.rule == NON_FINITE and finding.facts.diverged_at is None):
        return step - 1
    earlier = loss.steps[loss.steps < step]
    return int(earlier[-1]) if len(earlier) else step - 1


def _is_after(timeline: Timeline, entry: TimelineEntry, other: TimelineEntry) -> bool:
    if entry in timeline.series:
        return timeline.series.index(entry) > timeline.series.index(other)
    return entry.step is not None and other.step is not None and entry.step > other.step


def _errors_of_all(timeline: Timeline) -> set[str]:
    """Returns the rules that fail in every checkpoint. That is no reason to resume from none, unless a rule says so."""
    judged = [{f.rule for f in entry.errors()} for entry in timeline.series if entry.summary.weights_are_whole]
    shared = set.intersection(*judged) if judged else set()
    return {rule for rule in shared if traits_of(rule).spoils is None}


def _own_state(entry: TimelineEntry, shared: set[str], policy: Policy) -> State:
    """Returns a checkpoint's state, whatever happened before it. `shared` are the rules that fail in all."""
    if entry.is_removed:
        return "removed"
    if entry.errors(NON_FINITE):
        return "non-finite"
    if is_damaged(entry):
        return "damaged"
    errors = (finding for finding in entry.errors() if not is_as_initialised(entry, finding))
    if any(finding.rule not in shared and _counts(finding, policy) for finding in errors):
        return "faulty"
    return "good" if entry.summary.complete or (policy.allow_incomplete and not entry.summary.failure) else "unread"
