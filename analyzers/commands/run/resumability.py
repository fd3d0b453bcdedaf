"""Which checkpoints a job can resume from."""

import numpy as np
from msgspec import Struct

from tfdebug.analyzers.commands.run.curves import onset
from tfdebug.analyzers.commands.run.merge_findings import is_as_initialised
from tfdebug.analyzers.commands.run.report import State
from tfdebug.analyzers.commands.run.timeline import Timeline, TimelineEntry
from tfdebug.analyzers.core.report import Finding, Policy

_DAMAGE = ("damaged-file", "missing-shard", "index-mismatch", "empty-tensor")
_FATAL = ("unsafe-pickle", "invalid-optimizer-state", "dead-adapter")
"""Any other error that every checkpoint has is no reason to prefer none of them."""


class Resumability(Struct):
    states: dict[TimelineEntry, State]
    fault_step: int | None
    last_good: TimelineEntry | None

    def good_before(self, step: int) -> TimelineEntry | None:
        sound = (m for m, state in self.states.items() if state == "good" and m.step is not None and m.step < step)
        return max(sound, key=_recency, default=None)


def assess_resumability(timeline: Timeline, policy: Policy) -> Resumability:
    """Waivers count. Baselines and `--select` do not: they quieten a report, and make no checkpoint fit to resume."""
    failures = [
        (step, finding)
        for finding in timeline.log_findings
        if (step := onset(finding)) is not None and _counts(finding, policy)
    ]
    safe_until = min((_last_safe_step(timeline, step, finding) for step, finding in failures), default=None)
    poisoned = next((moment for moment in timeline.series if moment.errors("non-finite")), None)
    shared = _errors_of_all(timeline)
    states: dict[TimelineEntry, State] = {}
    for moment in timeline.moments:
        is_past_log = safe_until is not None and (moment.step is None or moment.step > safe_until)
        is_late = is_past_log or (poisoned is not None and _is_after(timeline, moment, poisoned))
        state = _own_state(moment, shared, policy)
        states[moment] = "after-fault" if state == "good" and is_late else state

    good = [moment for moment in timeline.moments if states[moment] == "good"]
    candidates = [moment for moment in good if moment in timeline.series][-1:]
    candidates += [moment for moment in good if moment in timeline.aside and moment.step is not None]
    steps = [step for step, _ in failures] + ([poisoned.step] if poisoned and poisoned.step is not None else [])
    if steps and timeline.recorded_fault:
        steps.append(timeline.recorded_fault[1].step)
    return Resumability(states, min(steps, default=None), max(candidates, key=_recency, default=None))


def is_damaged(moment: TimelineEntry) -> bool:
    return bool(moment.lacks or moment.errors(*_DAMAGE))


def _recency(moment: TimelineEntry) -> tuple[float, bool]:
    return np.inf if moment.step is None else moment.step, moment.save.ordinal is not None


def _counts(finding: Finding, policy: Policy) -> bool:
    is_excused = finding.rule in policy.ignore and finding.rule != "non-finite"
    return finding.severity != "info" and not finding.suppressed and not is_excused


def _last_safe_step(timeline: Timeline, step: int, finding: Finding) -> int:
    """Finite weights prove that a NaN came later. A divergence may have begun at any step since the last logged one."""
    loss = timeline.curves.log.loss if timeline.curves else None
    if loss is None or (finding.rule == "non-finite" and "diverged_at" not in finding.evidence):
        return step - 1
    earlier = loss.steps[loss.steps < step]
    return int(earlier[-1]) if len(earlier) else step - 1


def _is_after(timeline: Timeline, moment: TimelineEntry, other: TimelineEntry) -> bool:
    if moment in timeline.series:
        return timeline.series.index(moment) > timeline.series.index(other)
    return moment.step is not None and other.step is not None and moment.step > other.step


def _errors_of_all(timeline: Timeline) -> set[str]:
    judged = [{f.rule for f in moment.errors()} for moment in timeline.series if moment.digest.weights_are_whole]
    return set.intersection(*judged).difference(_FATAL) if judged else set()


def _own_state(moment: TimelineEntry, shared: set[str], policy: Policy) -> State:
    if moment.is_removed:
        return "removed"
    if moment.errors("non-finite"):
        return "non-finite"
    if is_damaged(moment):
        return "damaged"
    errors = (finding for finding in moment.errors() if not is_as_initialised(moment, finding))
    if any(finding.rule not in shared and _counts(finding, policy) for finding in errors):
        return "faulty"
    return "good" if moment.digest.complete or (policy.allow_incomplete and not moment.digest.failure) else "unread"
