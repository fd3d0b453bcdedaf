"""Rules on how the weights move from one checkpoint to the next."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise, takewhile
from typing import Annotated

from tfdebug.analyzers.commands.run.checkpoint_change import UnchangedTensor
from tfdebug.analyzers.commands.run.checkpoint_summary import CheckpointSummary
from tfdebug.analyzers.commands.run.rule_traits import NON_FINITE
from tfdebug.analyzers.commands.run.timeline import Timeline, TimelineEntry, two_checkpoints
from tfdebug.analyzers.core.report import Facts
from tfdebug.analyzers.core.rule import Hit, RunTraits, Skip, Stage, rule
from tfdebug.analyzers.core.statistics import median
from tfdebug.analyzers.core.wording import counted, listed, number

_MIN_FOR_GROWTH = 4
_SLOWING = 0.9
"""The share of its fastest pace under which growth counts as slowing down.

A random walk covers 0.77 as much in its last third as in the one before, and weight decay slows it further.
"""


def _moved(timeline: Timeline) -> list[TimelineEntry]:
    """Returns the checkpoints whose weights differ from those of the one before."""
    return [entry for entry in timeline.series if entry.change and entry.change.relative_l2]


@rule(
    "warning",
    needs=[two_checkpoints],
    in_run=RunTraits(
        stage=Stage.CONSEQUENCE,
        order=3,
        follows={
            "lr-zero": "any time after",
            "no-gradient": "same tensors",
            "vanishing-gradients": "same tensors",
            "lost-updates": "same tensors",
        },
        headline="some weights do not train",
        recurs="by block",
        shows_no_gradient=True,
    ),
)
def unchanged_tensors(timeline: Timeline) -> Iterator[Hit]:
    """A block's weights never change, or stop changing, while the other blocks train.

    It is frozen, cut off from the gradient or left out of the optimizer. A block that starts late is unfrozen by
    design, and an adapter's base or a frozen backbone is not reported. Norm gains count only if they never move.

    Remedy: check `requires_grad` and the optimizer's groups. If the block is frozen on purpose, waive the finding.
    """
    moved = _moved(timeline)
    stopped, gains = _group_unchanged([entry.change.unchanged for entry in moved if entry.change])
    for span, members in sorted(stopped.items(), reverse=True):
        first = moved[-span]
        places = list(dict.fromkeys(str(tensor.block) for tensor in members))
        when = "at all" if span == len(moved) else f"after {first.previous_name}"
        yield Hit(
            message=f"{counted(len(members), 'tensor')} of {listed(places)} did not change {when}, while the other "
            f"blocks trained up to {moved[-1].name}.",
            advice="Check requires_grad and the optimizer's groups. If they are frozen on purpose, waive this finding.",
            tensors=[tensor.name for tensor in members],
            step=None if span == len(moved) else timeline.step_after(first.previous_name),
            evidence={"since": first.previous_name},
            facts=Facts(blocks=places),
        )
    if gains:
        yield Hit(
            message=f"{counted(len(gains), 'norm gain or bias', 'norm gains or biases')} did not change from "
            f"{moved[0].previous_name} to {moved[-1].name}, while the matrices trained.",
            advice="Their updates were probably rounded away, as in pure bfloat16. Train with float32 master weights.",
            tensors=gains,
            evidence={"since": moved[0].previous_name},
        )


def _group_unchanged(
    intervals: Sequence[Sequence[UnchangedTensor]],
) -> tuple[dict[int, list[UnchangedTensor]], list[str]]:
    """Returns the tensors of stopped blocks, by how many intervals ago they stopped; and gains that never moved."""
    newest_first = [set(unchanged) for unchanged in reversed(intervals)]
    spans = {tensor: _intervals_unchanged(tensor, newest_first) for tensor in (intervals[-1] if intervals else ())}
    block_spans: dict[str | None, int] = {}
    for tensor, span in spans.items():
        if tensor.is_matrix:
            block_spans[tensor.block] = min(span, block_spans.get(tensor.block, span))
    stopped: dict[int, list[UnchangedTensor]] = defaultdict(list)
    gains = []
    for tensor, span in spans.items():
        if tensor.is_matrix:
            stopped[span].append(tensor)
        elif tensor.block in block_spans and span >= block_spans[tensor.block]:
            stopped[block_spans[tensor.block]].append(tensor)
        elif span == len(intervals):
            gains.append(tensor.name)
    return stopped, gains


def _intervals_unchanged(tensor: UnchangedTensor, newest_first: Sequence[set[UnchangedTensor]]) -> int:
    return sum(1 for _ in takewhile(lambda unchanged: tensor in unchanged, newest_first))


@rule(
    "warning",
    needs=[two_checkpoints],
    in_run=RunTraits(
        stage=Stage.CONSEQUENCE,
        follows={Stage.BLOCKER: "any time after"},
        headline="the weights stopped changing{at_step}",
        shows_no_gradient=True,
        is_undone_by_rollback=True,
    ),
)
def stalled_weights(
    timeline: Timeline,
    *,
    steps: Annotated[float, "The fewest steps between two equal checkpoints. A schedule may end on a few at 0."] = 10,
) -> Iterator[Hit]:
    """No weight changed between checkpoints, although the steps went on.

    The learning rate is 0, a loss scaler skips every step, the optimizer holds other tensors than the model, or a stale
    copy is being saved.

    Remedy: stop the job. Check the learning rate, the loss scale, and that the optimizer was built from this model.
    """
    by_name = {entry.name: entry for entry in timeline.series}
    stalls = [
        (before, entry)
        for entry in timeline.series
        if entry.change and entry.change.relative_l2 == 0 and (before := by_name.get(entry.previous_name or ""))
        if _is_far(before, entry, steps)
    ]
    if stalls:
        before, first = stalls[0]
        more = f", and {counted(len(stalls) - 1, 'later checkpoint')} did not change either" if len(stalls) > 1 else ""
        yield Hit(
            message=f"{first.name} has exactly the same weights as {before.name}{more}.",
            advice="Check the learning rate, the loss scale, and that the optimizer was built from the saved model.",
            step=timeline.step_after(before.name),
            facts=Facts(checkpoints=[entry.name for _, entry in stalls]),
        )


def _is_far(before: TimelineEntry, after: TimelineEntry, steps: float) -> bool:
    """Returns whether two checkpoints are at least `steps` apart, or are of different epochs."""
    if before.checkpoint.step is None and None not in (
        before.checkpoint.ordinal,
        after.checkpoint.ordinal,
    ):  # a count of epochs
        return before.checkpoint.ordinal != after.checkpoint.ordinal and (
            before.step is None or before.step != after.step
        )
    return before.step is not None and after.step is not None and after.step - before.step >= steps


@rule(
    "warning",
    needs=[two_checkpoints],
    in_run=RunTraits(
        stage=Stage.CONSEQUENCE,
        follows={"lr-discontinuity": "any time after", "logit-growth": "any time after"},
        headline="weights grow without bound",
    ),
)
def weight_growth(
    timeline: Timeline,
    *,
    ratio: Annotated[
        float, "The last RMS over the first, and over the usual one at the start. Healthy small runs reach 4, slowing."
    ] = 5,
) -> Iterator[Hit | Skip]:
    """A matrix or a norm gain has grown several times larger, and is not slowing down.

    Training makes weights grow like a random walk, ever more slowly. Growth that is as fast in the last third of the
    checkpoints as in each third before will end in saturated attention or an overflow.

    Remedy: add weight decay, lower the learning rate, or normalise the layer's output.
    """
    points = {
        entry.position: entry
        for entry in timeline.series
        if entry.position is not None and entry.summary.weights_are_whole
    }
    entries = [entry for entry in points.values() if not entry.errors(NON_FINITE)]
    if len(entries) < _MIN_FOR_GROWTH:
        yield Skip(f"fewer than {_MIN_FOR_GROWTH} checkpoints")
        return
    samples = [entries[round(third * (len(entries) - 1) / 3)] for third in range(4)]
    kinds: Sequence[Callable[[CheckpointSummary], dict[str, float]]] = (
        lambda d: d.matrix_sizes,
        lambda d: d.gain_sizes,
    )
    growing: dict[str, list[float]] = {}
    for sizes_of in kinds:
        usual = median(sizes_of(samples[0].summary).values() or [0])
        for name in sizes_of(samples[0].summary):
            sizes = [sizes_of(sample.summary).get(name, 0) for sample in samples]
            if sizes[-1] >= ratio * max(sizes[0], usual) > 0 and _keeps_pace(sizes, samples):
                growing[name] = sizes
    for name, sizes in sorted(growing.items(), key=lambda item: item[1][0] / item[1][-1]):
        yield Hit(
            message=f"{name} grows from an RMS of {number(sizes[0])} in {samples[0].name} to {number(sizes[-1])} in "
            f"{samples[-1].name}, and is not slowing down.",
            advice="Add weight decay, lower the learning rate, or normalise that layer's output.",
            tensors=[name],
            step=_first_step_at_size(entries, name, ratio * sizes[0]),
            evidence={"rms": sizes},
            facts=Facts(checkpoints=[sample.name for sample in samples]),
            plural="tensors grow without bound",
        )


def _first_step_at_size(entries: Sequence[TimelineEntry], name: str, size: float) -> int | None:
    """Returns the step of the first checkpoint in which a tensor's RMS reaches `size`."""
    sizes = (
        (entry.step, entry.summary.matrix_sizes.get(name) or entry.summary.gain_sizes.get(name, 0)) for entry in entries
    )
    return next((step for step, own in sizes if own >= size), None)


def _keeps_pace(sizes: Sequence[float], samples: Sequence[TimelineEntry]) -> bool:
    """Returns whether growth is about as fast in the last interval as in any before it."""
    spans = [max((after.position or 0) - (before.position or 0), 1) for before, after in pairwise(samples)]
    paces = [(after - before) / span for (before, after), span in zip(pairwise(sizes), spans, strict=True)]
    return paces[1] > 0 and paces[-1] >= _SLOWING * max(paces)
