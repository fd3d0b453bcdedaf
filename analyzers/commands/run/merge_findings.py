"""Turns what the other commands found in a run's files into hits, one for each cause however often it was seen."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from tfdebug.analyzers.commands.run.curves import onset
from tfdebug.analyzers.commands.run.timeline import Timeline, TimelineEntry
from tfdebug.analyzers.core.gate import POLICY_RULES
from tfdebug.analyzers.core.report import Finding
from tfdebug.analyzers.core.rule import Hit, Rule

Sighting = tuple[TimelineEntry, Finding]

_OUTGROWN = ("untrained-norms", "untrained-tokens", "duplicate-tensor")
"""True of any model early on, so they count only if they are still there at the end."""
_AS_INITIALISED = ("dead-adapter", "zero-tensor", "zero-run", "scale-outlier")
_MOST_NAMED = 20


def hit_of(finding: Finding, **changes: Any) -> Hit:
    keys = ("message", "advice", "tensors", "files", "severity", "step", "evidence")
    return Hit(**{key: getattr(finding, key) for key in keys} | changes)


def sightings(timeline: Timeline, rule: str) -> list[Sighting]:
    seen = [(m, f) for m in timeline.moments for f in m.digest.all_findings if f.rule == rule]
    last = next((moment for moment in reversed(timeline.series) if moment.digest.weights_are_whole), None)
    if rule in _OUTGROWN and not any(moment is last for moment, _ in seen):
        return []
    return [(moment, finding) for moment, finding in seen if not is_as_initialised(moment, finding)]


def is_as_initialised(moment: TimelineEntry, finding: Finding) -> bool:
    return moment.step == 0 and finding.rule in _AS_INITIALISED and moment.save.epoch is None


def folded(timeline: Timeline, seen: Sequence[Sighting]) -> Iterator[Hit]:
    causes: dict[tuple[object, ...], list[Sighting]] = defaultdict(list)
    for moment, finding in seen:
        causes[finding.severity, finding.suppressed, finding.advice].append((moment, finding))
    for same in causes.values():
        (first, finding), moments = same[0], list(dict.fromkeys(moment for moment, _ in same))
        others = f" So it is in {timeline.naming(moments[1:])}." if len(moments) > 1 else ""
        yield hit_of(
            finding,
            message=f"In {first.name}: {finding.message}{others}",
            tensors=tensors_of(same),
            files=list(dict.fromkeys(path for _, each in same[:_MOST_NAMED] for path in each.files)),
            step=first.step if finding.step is None else finding.step,
            evidence=finding.evidence | {"checkpoints": [moment.name for moment in moments]},
        )


def tensors_of(seen: Sequence[Sighting]) -> list[str]:
    distinct = {id(finding.tensors): finding.tensors for _, finding in seen}  # lists that repeat are shared
    return list(dict.fromkeys(name for names in distinct.values() for name in names))


def elsewhere(timeline: Timeline, rule: str) -> Iterator[Hit]:
    """The hits of the log, the gradient dumps and the changes between checkpoints."""
    yield from (hit_of(f) for f in (*timeline.log_findings, *timeline.dumps.findings) if f.rule == rule)
    changes = [(m, f) for m in timeline.series if m.change for f in m.change.findings if f.rule == rule]
    lost_from = min((step for f in timeline.log_findings if (step := onset(f)) is not None), default=math.inf)
    for moment, finding in changes:
        if rule == "reinitialized" and (moment.step or 0) >= lost_from:  # a divergence scrambles matrices too
            continue
        message = f"From {moment.since} (A) to {moment.name} (B): {finding.message}"
        yield hit_of(finding, message=message, step=moment.step, plural="tensors change so in this run")


def carried(timeline: Timeline, rule: str) -> Iterator[Hit]:
    yield from folded(timeline, sightings(timeline, rule))
    yield from elsewhere(timeline, rule)


def relays(timeline: Timeline, own: Sequence[Rule[Timeline]]) -> list[Rule[Timeline]]:
    """A rule for each other name among the findings, so that the policy acts on them as it does in their command."""
    findings = [*timeline.log_findings, *timeline.dumps.findings]
    for moment in timeline.moments:
        findings += moment.digest.all_findings + (moment.change.findings if moment.change else [])
    taken = {rule.name for rule in (*own, *POLICY_RULES)}
    return [_relay(name) for name in dict.fromkeys(finding.rule for finding in findings) if name not in taken]


def _relay(name: str) -> Rule[Timeline]:
    return Rule(name, ("info",), lambda timeline: carried(timeline, name))
