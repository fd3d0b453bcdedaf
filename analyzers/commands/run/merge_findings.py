"""Turns what the other commands found in a run's files into hits, one for each cause however often it was seen."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec import structs

from tfdebug.analyzers.commands.run.rule_traits import REINITIALIZED, STALE_EMA, first_failure_onset, traits_of
from tfdebug.analyzers.commands.run.timeline import Timeline, TimelineEntry
from tfdebug.analyzers.core.gate import POLICY_RULES
from tfdebug.analyzers.core.report import Facts, Finding
from tfdebug.analyzers.core.rule import Hit, Rule

Occurrence = tuple[TimelineEntry, Finding]
"""A finding, with the checkpoint that it was made in."""

_MAX_CHECKPOINTS_WITH_FILES = 20


def occurrences(timeline: Timeline, rule: str) -> list[Occurrence]:
    """Returns a rule's findings in each checkpoint, without those that are normal at the start of training."""
    seen = [(entry, f) for entry in timeline.entries_and_strays for f in entry.summary.all_findings if f.rule == rule]
    last = next((entry for entry in reversed(timeline.series) if entry.summary.weights_are_whole), None)
    if traits_of(rule).normal == "early on" and not any(entry is last for entry, _ in seen):
        return []
    return [(entry, finding) for entry, finding in seen if not is_as_initialised(entry, finding)]


def is_as_initialised(entry: TimelineEntry, finding: Finding) -> bool:
    """Returns whether a finding only shows that a checkpoint is from before the first step."""
    return entry.step == 0 and traits_of(finding.rule).normal == "at step 0" and entry.checkpoint.epoch is None


def merge_occurrences(timeline: Timeline, seen: Sequence[Occurrence]) -> Iterator[Hit]:
    """Yields one hit for each cause, which names all the checkpoints that show it."""
    causes: dict[tuple[object, ...], list[Occurrence]] = defaultdict(list)
    for entry, finding in seen:
        causes[finding.severity, finding.suppressed, finding.advice].append((entry, finding))
    for same in causes.values():
        first, finding = same[0]
        entries = list(dict.fromkeys(entry for entry, _ in same))
        others = f" Also in {timeline.name_entries(entries[1:])}." if len(entries) > 1 else ""
        place = "" if finding.message.startswith(first.name) else f"In {first.name}: "
        yield structs.replace(
            Hit.from_finding(finding),
            message=f"{place}{finding.message}{others}",
            tensors=tensors_of(same),
            files=list(dict.fromkeys(path for _, each in same[:_MAX_CHECKPOINTS_WITH_FILES] for path in each.files)),
            step=first.step if finding.step is None else finding.step,
            facts=Facts(checkpoints=[entry.name for entry in entries]),
        )


def tensors_of(seen: Sequence[Occurrence]) -> list[str]:
    """Returns the distinct tensors that the findings name, in order."""
    distinct = {id(finding.tensors): finding.tensors for _, finding in seen}  # lists that repeat are shared
    return list(dict.fromkeys(name for names in distinct.values() for name in names))


def _hits_outside_checkpoints(timeline: Timeline, rule: str) -> Iterator[Hit]:
    """Yields a rule's hits in the log, the gradient dumps and the changes between checkpoints."""
    yield from (Hit.from_finding(f) for f in (*timeline.log_findings, *timeline.dumps.findings) if f.rule == rule)
    changes = [(entry, f) for entry in timeline.series if entry.change for f in entry.change.findings if f.rule == rule]
    onset = first_failure_onset(timeline.log_findings)
    for entry, finding in changes:
        if rule == REINITIALIZED and onset is not None and (entry.step or 0) >= onset:
            continue  # a divergence scrambles matrices too
        yield structs.replace(
            Hit.from_finding(finding),
            message=f"From {entry.previous_name} (A) to {entry.name} (B): {finding.message}",
            step=entry.step,
            plural="tensors change in this way during the run",
        )


def forwarded_hits(timeline: Timeline, rule: str) -> Iterator[Hit]:
    """Yields all that the other commands found under a rule's name."""
    yield from merge_occurrences(timeline, occurrences(timeline, rule))
    yield from _hits_outside_checkpoints(timeline, rule)


def forwarding_rules(timeline: Timeline, own: Sequence[Rule[Timeline]]) -> list[Rule[Timeline]]:
    """Returns a rule for each name among the other commands' findings that `run` has no rule of its own for.

    The policy then acts on those findings as it does in their command.
    """
    findings = [*timeline.log_findings, *timeline.dumps.findings]
    for entry in timeline.entries_and_strays:
        findings += entry.summary.all_findings + (entry.change.findings if entry.change else [])
    taken = {rule.name for rule in (*own, *POLICY_RULES)}
    return [_forwarding_rule(name) for name in dict.fromkeys(finding.rule for finding in findings) if name not in taken]


def _forwarding_rule(name: str) -> Rule[Timeline]:
    # One checkpoint may not show that an average is stale, and then its tensors look damaged or untrained.
    unless = [] if traits_of(name).spoils or name == STALE_EMA else [STALE_EMA]
    return Rule(name=name, severities=("info",), check=lambda timeline: forwarded_hits(timeline, name), unless=unless)
