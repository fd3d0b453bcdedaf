"""Rules on how an averaged copy of the weights, such as an EMA, follows the model."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated

from tfdebug.analyzers.commands.run.average_sample import AverageSample
from tfdebug.analyzers.commands.run.merge_findings import forwarded_hits
from tfdebug.analyzers.commands.run.rule_traits import NON_FINITE, STALE_EMA
from tfdebug.analyzers.commands.run.timeline import Timeline, TimelineEntry
from tfdebug.analyzers.core.report import Facts
from tfdebug.analyzers.core.rule import Hit, RunTraits, rule
from tfdebug.analyzers.core.wording import number
from tfdebug.analyzers.model.averages import STALE_ADVICE


@rule(
    "warning",
    in_run=RunTraits(
        follows={"optimizer-reset": "soon after"},
        headline="the averaged weights were reset{at_step}",
        is_undone_by_rollback=True,
    ),
)
def ema_reset(
    timeline: Timeline,
    *,
    ratio: Annotated[float, "How many times faster the distance must shrink than the weights' own updates do."] = 20,
) -> Iterator[Hit]:
    """The averaged weights, such as an EMA, suddenly equal the live weights.

    Its counter was not restored at a resume, so the average began again; or it was copied over the live weights for
    validation and never swapped back. The distance is measured on a sample of the matrices.

    Remedy: save and restore the average's counter, and restore the live weights after validation.
    """
    distances = [(entry, sample.distance) for entry, sample in _averages(timeline) if sample.distance is not None]
    for (before, old), (after, new) in pairwise(distances):
        earlier, later = (entry.change.relative_l2 if entry.change else None for entry in (before, after))
        slowing = min(later / earlier, 1) if earlier and later is not None else 1
        if later and old * slowing > ratio * new and (earlier or new == 0):
            yield Hit(
                message=f"The relative distance between the averaged and the live weights drops from {number(old)} in "
                f"{before.name} to {number(new)} in {after.name}, although the live weights moved by {number(later)}.",
                advice="Save and restore the average's counter, and restore the live weights after validation.",
                step=timeline.step_after(before.name),
                evidence={"before": old, "after": new},
                facts=Facts(checkpoints=[after.name]),
            )


@rule("warning")
def stale_ema(
    timeline: Timeline,
    *,
    share: Annotated[float, "The share of the model's changed values that must also change in the average."] = 0.02,
) -> Iterator[Hit]:
    """The averaged weights, such as an EMA, do not change from one checkpoint to the next, while the model trains.

    Its update is never called, was lost at a resume, or is rounded away in 16 bits. An average is recognised by `ema`,
    `swa` or `average` in its key, file name or folder name. Up to 16 of its matrices are compared.

    Remedy: use the live weights. Update the average after each optimizer step, and keep it in float32.
    """
    samples = _averages(timeline)
    since = None
    for (before, old), (_, new) in reversed(list(pairwise(samples))):
        if (following := new.share_following(old)) is not None:
            if following >= share:
                break
            since = before
    if since is None:
        yield from forwarded_hits(timeline, STALE_EMA)
        return
    last, sample = samples[-1]
    yield Hit(
        message=f"The averaged weights do not change from {since.name} to {last.name}, while the model trains.",
        advice=STALE_ADVICE,
        tensors=sample.tensors,
        step=None if since is samples[0][0] else timeline.step_after(since.name),
        evidence={"since": since.name, "distance": sample.distance},
    )


def _averages(timeline: Timeline) -> list[tuple[TimelineEntry, AverageSample]]:
    finite = (entry for entry in timeline.series if not entry.errors(NON_FINITE))
    return [(entry, entry.summary.average) for entry in finite if entry.summary.average]
