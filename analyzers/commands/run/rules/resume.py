"""Rules on what a resume failed to carry over, and on where two runs part."""

from collections.abc import Iterator
from itertools import pairwise

from msgspec import structs

from tfdebug.analyzers.commands.run.checkpoint_summary import OptimizerStateSummary
from tfdebug.analyzers.commands.run.rule_traits import OPTIMIZER_RESET
from tfdebug.analyzers.commands.run.timeline import Timeline, TimelineEntry
from tfdebug.analyzers.core.report import Facts, Finding
from tfdebug.analyzers.core.rule import Hit, RunTraits, rule
from tfdebug.analyzers.core.wording import counted, percent

_RESTORE = "Resume from before the reset, and restore the optimizer and the scheduler."


def _with_optimizer(timeline: Timeline) -> list[tuple[TimelineEntry, OptimizerStateSummary]]:
    return [(entry, entry.summary.optimizer) for entry in timeline.series if entry.summary.optimizer]


@rule("warning")
def optimizer_reset(timeline: Timeline) -> Iterator[Hit]:
    """The optimizer or the scheduler was reset when the job resumed.

    Its step count is behind the trainer's, has not risen since the previous checkpoint although the weights moved, or
    went back in one of several optimizers. Every later checkpoint shows the same lag, and each reset is reported once.

    Remedy: resume from before that step, with the optimizer's and the scheduler's state.
    """
    before: TimelineEntry | None = None
    for entry, _ in _with_optimizer(timeline):
        lag = _lagging_count(entry)
        is_known = lag and before and _lagging_count(before) and (lag.step or 0) <= (before.step or 0)
        if lag and not is_known:
            yield structs.replace(
                Hit.from_finding(lag), message=f"In {entry.name}: {lag.message}", facts=Facts(checkpoints=[entry.name])
            )
        elif before and (fell := _fallen_count(before, entry)):
            what, old, new = fell
            yield Hit(
                message=f"The {what} has counted {counted(old, 'step')} in {before.name} and {new:,} in {entry.name}, "
                "so it was reset in between.",
                advice=_RESTORE,
                step=_first_step_counted(before, entry, new),
                evidence={"before": old, "after": new},
                facts=Facts(checkpoints=[entry.name]),
            )
        before = entry


def _lagging_count(entry: TimelineEntry) -> Finding | None:
    """Returns the finding of `optimizer`, if the checkpoint's count of steps trails the trainer's."""
    return next((finding for finding in entry.summary.all_findings if finding.rule == OPTIMIZER_RESET), None)


def _first_step_counted(before: TimelineEntry, after: TimelineEntry, count: int) -> int | None:
    """Returns the step at which a count that reached `count` at `after` must have begun."""
    if before.step is None:
        return None
    return max(before.step, (after.step or 0) - count) + 1


def _fallen_count(earlier: TimelineEntry, later: TimelineEntry) -> tuple[str, int, int] | None:
    """Returns which counter was started afresh between two checkpoints, with its old and new counts.

    A scheduler may step only once an epoch, and one of several optimizers may pause. So those must go back, where the
    highest count need only stand still.
    """
    before, after = earlier.summary.optimizer, later.summary.optimizer
    if before is None or after is None or not (later.change and later.change.relative_l2):
        return None
    if before.step and after.step is not None and after.step <= before.step:
        return "optimizer", before.step, after.step
    if before.scheduler_step and after.scheduler_step is not None and after.scheduler_step < before.scheduler_step:
        return "scheduler", before.scheduler_step, after.scheduler_step
    for group, old in before.group_steps.items() if before.shapes == after.shapes else ():
        if (new := after.group_steps.get(group, old)) < old:
            return f"optimizer of group {group}", old, new
    return None


@rule("warning", "info", in_run=RunTraits(follows={"optimizer-reset": "soon after"}, recurs="by checkpoint"))
def optimizer_changed(timeline: Timeline) -> Iterator[Hit]:
    """The optimizer's parameters differ from those in the previous checkpoint.

    State is matched to parameters by position, so a resume across the change fails, or gives a parameter another's
    moments. Parameters that are only added at the end, as in gradual unfreezing, get a note. A swap of two equal
    shapes cannot be seen.

    Remedy: restore the order and the set of trainable parameters, or start a fresh optimizer.
    """
    for (before, old), (after, new) in pairwise(_with_optimizer(timeline)):
        pairs = enumerate(zip(old.shapes, new.shapes, strict=False))
        clash = next(((place, a, b) for place, (a, b) in pairs if a is not None and b is not None and a != b), None)
        if old.shapes and new.shapes and (clash or len(old.shapes) != len(new.shapes)):
            place, was, now = clash or (0, (), ())
            sizes = f"has {counted(len(old.shapes), 'parameter')} in {before.name} and {len(new.shapes):,} in"
            shapes = f"has the shape {list(was)} for parameter {place:,} in {before.name}, and {list(now)} in"
            yield Hit(
                message=f"The optimizer {shapes if clash else sizes} {after.name}.",
                advice="To resume, keep the same trainable parameters in the same order, or start a fresh optimizer.",
                severity="info" if not clash and len(new.shapes) > len(old.shapes) else "warning",
                step=None if before.step is None else before.step + 1,
                facts=Facts(checkpoints=[after.name]),
            )


@rule("info")
def runs_part(timeline: Timeline) -> Iterator[Hit]:
    """With `--against`: where the two runs stop being the same.

    Runs with one seed, data and code log equal losses and save equal weights. The first step at which they do not is
    where to look for what changed. Runs with different seeds differ from the start.

    Remedy: none, unless the runs were meant to be the same.
    """
    if (against := timeline.against) is None:
        return
    step = against.losses_differ_from
    sentences = [] if step is None else [f"The logged losses differ from step {step:,}."]
    if apart := next((gap for gap in against.gaps if gap.relative_l2), None):
        equal = [gap.step for gap in against.gaps if gap.relative_l2 == 0 and gap.step < apart.step]
        before = f"equal at step {equal[-1]:,}, and " if equal else ""
        where = f", most of all in {apart.farthest}" if apart.farthest else ""
        sentences.append(
            f"The weights are {before}{percent(apart.relative_l2 or 0)} apart at step {apart.step:,}{where}."
        )
    if sentences:
        yield Hit(
            message=" ".join(sentences),
            advice="If the runs should be identical, find what differs at that step: data, seed, code or hardware.",
            step=min(each for each in (step, apart.step if apart else None) if each is not None),
        )
