"""The rules of `gradients`."""

from collections.abc import Iterator
from typing import Annotated, NamedTuple

import numpy as np

from tfdebug.analyzers.commands.gradients.flow import MIN_BLOCKS, Depths, Profile
from tfdebug.analyzers.commands.gradients.jumps import find_jumps
from tfdebug.analyzers.commands.gradients.series import GradientSeries, Snapshot
from tfdebug.analyzers.common.rules.files import FILE_RULES
from tfdebug.analyzers.core.rule import Hit, RunTraits, Stage, rule
from tfdebug.analyzers.core.statistics import median_low
from tfdebug.analyzers.core.wording import counted, listed, number, numbered, position
from tfdebug.analyzers.model.roles import ADAPTER_FACTORS, LEARNED, MATRICES, Role

_STEADY_SLOPE = 0.6
"""The r² from which a line describes a role. Noise, as in a key bias, gives less; a sudden step gives about 0.75."""
_VISIBLE = 100
"""The factor from the output's gradient at which a block's counts as affected."""


@rule("error", "info")
def non_finite(series: GradientSeries) -> Iterator[Hit]:
    """A gradient holds NaN or Inf.

    The first such dump is reported, with the deepest tensor first, since gradients travel from the output. With
    `--loss-scale`, an overflow in a lone dump that the next recovers from is the scaler probing, and gets a note.

    Remedy: look at that layer's inputs, and at the loss. Take dumps before clipping, which spreads one NaN to all.
    """
    snapshots, anatomy = series.snapshots, series.anatomy
    for place, snapshot in enumerate(snapshots):
        if not snapshot.non_finite:
            continue
        indices = sorted(
            snapshot.non_finite, key=lambda i: (i in anatomy.heads, anatomy.numbers[i][:1], i), reverse=True
        )
        count, first = snapshot.non_finite[indices[0]]
        tensor = anatomy.tensors[indices[0]]
        probing = series.is_scaled and place + 1 < len(snapshots) and not snapshots[place + 1].non_finite
        where = f", the first at {position(first, tensor.shape)}" if tensor.shape and first < tensor.count else ""
        others = f" Of {len(indices):,} such gradients, it is nearest the output." if len(indices) > 1 else ""
        yield Hit(
            message=f"{tensor.name} holds {count:,} NaN or Inf{snapshot.when}{where}.{others}",
            advice="The loss scaler skips such steps. It matters only if it keeps happening."
            if probing
            else "Look at that layer's inputs and at the loss, lower the learning rate, or switch from float16 to "
            "bfloat16.",
            tensors=series.names(indices),
            files=[snapshot.label] if series.checkpoints else [],
            severity="info" if probing else "error",
            step=snapshot.step,
            evidence={"count": count},
            plural="gradients overflowed under the loss scaler" if probing else None,
        )
        if not probing:
            return


class _Slope(NamedTuple):
    """A stack whose gradients grow or shrink steeply with depth, in the first dump that shows it."""

    snapshot: Snapshot
    profile: Profile
    """The role that shows it best."""
    members: list[int]
    """The affected tensors."""
    onset: int
    """The block from which down they are affected."""


def _sloping(series: GradientSeries, decades: float, sign: int) -> Iterator[_Slope]:
    """Finds the stacks whose gradients grow (`sign` 1) or shrink (-1) toward the input by `decades` or more."""
    depths = Depths(series)
    seen: set[str | None] = set()
    for snapshot in series.snapshots:
        steep: dict[str | None, list[Profile]] = {}
        for profile in depths.profiles(snapshot):
            if abs(profile.decades or 0) >= decades and (profile.r_squared or 0) >= _STEADY_SLOPE:
                steep.setdefault(profile.group.stack, []).append(profile)
        for stack, profiles in steep.items():
            # A bias's gradient is the backward signal alone; a matrix's also carries its inputs' growth.
            lead = max(profiles, key=lambda each: (each.group.role is Role.BIAS, abs(each.decades or 0)))
            if stack in seen or sign * (lead.decades or 0) < 0:
                continue
            seen.add(stack)
            flowing = [(block, rms) for block, rms in zip(lead.blocks, lead.rms.tolist(), strict=True) if rms > 0]
            far = [block for block, rms in flowing if (rms / flowing[-1][1]) ** sign >= _VISIBLE]
            onset = max(far, default=flowing[0][0])
            members = [i for each in profiles for i in each.group.members if series.anatomy.numbers[i][0] <= onset]
            yield _Slope(snapshot=snapshot, profile=lead, members=members, onset=onset)


def _slope_hit(series: GradientSeries, found: _Slope, verb: str, advice: str) -> Hit:
    snapshot, profile, members, onset = found
    flowing = [(block, rms) for block, rms in zip(profile.blocks, profile.rms.tolist(), strict=True) if rms > 0]
    (first, at_first), (last, at_last) = flowing[0], flowing[-1]
    return Hit(
        message=f"Gradients {verb} toward the input{snapshot.when}. In block {onset} and earlier, they differ from "
        f"the last block's by over {_VISIBLE} times: {profile.group.pattern} has an RMS of {number(at_last)} in block "
        f"{last}, and {number(at_first)} in block {first}.",
        advice=advice,
        tensors=series.names(sorted(members)),
        step=snapshot.step,
        evidence={"block": onset, "decades": profile.decades, "r_squared": profile.r_squared},
    )


def _off_peers(
    series: GradientSeries, ratio: float, sign: int, explained: set[str]
) -> Iterator[tuple[Snapshot, int, float]]:
    """Finds the matrices far above (`sign` 1) or below (-1) their role's median, each in the first dump to show it.

    Yields the dump, the tensor's index and the factor. Experts vary too much, and are left out.
    """
    anatomy = series.anatomy
    groups = [g for g in anatomy.groups if g.role is Role.MATRIX and len(g.members) >= MIN_BLOCKS]
    for snapshot in series.snapshots:
        rms = series.rms(snapshot)
        for group in (each for each in groups if len(anatomy.numbers[each.members[0]]) == 1):
            members = np.array(group.members)[rms[group.members] > 0]
            if len(members) >= MIN_BLOCKS:
                logs = np.log10(rms[members])
                factors = sign * (logs - median_low(logs))
                # Along a slope, each block is close to its neighbour; a fault of one layer is not.
                apart = np.minimum(*(np.abs(logs - np.roll(logs, shift)) for shift in (1, -1)))
                isolated = np.where(2 * apart > factors, factors, 0)
                for index, factor in zip(members.tolist(), isolated.tolist(), strict=True):
                    if factor >= np.log10(ratio) and anatomy.tensors[index].name not in explained:
                        explained.add(anatomy.tensors[index].name)
                        yield snapshot, index, 10 ** min(factor, 300)


@rule(
    "error", "warning", in_run=RunTraits(stage=Stage.INSTABILITY, order=2, headline="the gradients exploded{at_step}")
)
def exploding_gradients(
    series: GradientSeries,
    *,
    decades: Annotated[
        float, "Powers of ten of growth from the last block to the first. Healthy stacks span under 1."
    ] = 3,
    peers: Annotated[float, "A matrix's RMS over the median of its role."] = 300,
    spike: Annotated[float, "The global norm over its trailing median, for a warning. Healthy runs reach 9."] = 20,
    blow_up: Annotated[float, "The same, or one matrix's own rise, for an error."] = 100,
) -> Iterator[Hit]:
    """Gradients grow steeply toward the input, are far larger in one block, or jump from one dump to the next.

    Growth is measured by fitting a line to the logarithm of the RMS against depth, which needs four blocks.

    A jump is measured from the median of the previous 20 dumps. It must also reach `spike` times the size that
    gradients had in the first half of the dumps before it. No absolute size fits all models, so `--threshold`, a limit
    on each tensor's norm, applies only if given.

    Remedy: for growth through depth, check the initialisation and add normalisation. For a jump, clip the global norm,
    lower the learning rate, and look at that step's batch.
    """
    explained: set[str] = set()
    for hit in find_jumps(series, spike, blow_up):
        explained.update(hit.tensors)
        yield hit
    for found in _sloping(series, decades, 1):
        hit = _slope_hit(
            series, found, "grow", "Scale the initialisation down, add normalisation, and clip the global norm."
        )
        explained.update(hit.tensors)
        yield hit
    for snapshot, index, factor in _off_peers(series, peers, 1, explained):
        yield Hit(
            message=f"{series.names([index])[0]} has {number(factor)} times the gradient RMS of the same tensor in "
            f"other blocks{snapshot.when}.",
            advice="Look at that layer's weights and inputs, and clip the global norm.",
            tensors=series.names([index]),
            step=snapshot.step,
            evidence={"ratio": factor},
            plural="gradients are far larger than in the other blocks",
        )
    for snapshot in series.snapshots if series.threshold is not None else ():
        if over := np.flatnonzero(snapshot.norms > (series.threshold or 0)).tolist():
            over.sort(key=lambda index: -snapshot.norms[index])
            yield Hit(
                message=f"{counted(len(over), 'gradient')} above the threshold of {series.threshold:g}{snapshot.when}; "
                f"{series.names(over[:1])[0]} has a norm of {number(snapshot.norms[over[0]])}.",
                advice="Clip the global norm, or lower the learning rate.",
                tensors=series.names(over),
                step=snapshot.step,
                evidence={"norm": float(snapshot.norms[over[0]]), "threshold": series.threshold},
            )
            break


@rule(
    "warning",
    unless=["exploding-gradients"],
    in_run=RunTraits(stage=Stage.CONSEQUENCE, order=1, headline="the gradients vanished{at_step}"),
)
def vanishing_gradients(
    series: GradientSeries,
    *,
    decades: Annotated[
        float, "Powers of ten of decline from the last block to the first. Healthy stacks span under 1."
    ] = 3,
    peers: Annotated[float, "The median of a matrix's role over its own RMS."] = 10_000,
) -> Iterator[Hit]:
    """Gradients shrink steeply toward the input, or are far smaller in one block than in the others.

    Each tensor is compared with the same tensor in the other blocks, since different kinds of tensor differ by hundreds
    of times in a healthy model.

    Remedy: use residual connections and normalisation, and an activation that does not saturate.
    """
    explained: set[str] = set()
    for found in _sloping(series, decades, -1):
        hit = _slope_hit(
            series, found, "shrink", "Add residual connections or normalisation, and avoid saturating activations."
        )
        explained.update(hit.tensors)
        yield hit
    for snapshot, index, factor in _off_peers(series, peers, -1, explained):
        yield Hit(
            message=f"{series.names([index])[0]} has 1/{number(factor)} of the gradient RMS of the same tensor in "
            f"other blocks{snapshot.when}.",
            advice="Look for saturated or dead units in that layer.",
            tensors=series.names([index]),
            step=snapshot.step,
            evidence={"ratio": factor},
            plural="gradients are far smaller than in the other blocks",
        )


@rule("warning", "info", unless=["vanishing-gradients"])
def no_gradient(series: GradientSeries) -> Iterator[Hit]:
    """Gradients are exactly zero in the latest dump, or missing although other blocks have them.

    Whole blocks without one lie behind a `detach()`, or are frozen. Zero rows of an embedding, a fresh LoRA's A, and a
    lone bias are normal. Experts that no token reached, and unused layers outside the blocks, get a note.

    Remedy: look for `detach()`, `no_grad` or `requires_grad=False` just above the last such block.
    """
    anatomy = series.anatomy
    last = series.snapshots[-1]
    zero = np.flatnonzero((last.norms == 0) & anatomy.having(*LEARNED - {Role.ADAPTER_A})).tolist()
    stopped = dict.fromkeys(key for key, members in Depths(series).blocks.items() if np.all(last.norms[members] == 0))
    weights = MATRICES | ADAPTER_FACTORS
    in_stopped = {i for i in zero if (anatomy.group_of(i).stack, anatomy.block_of(i)) in stopped}
    lone = {
        i
        for i in zero
        if anatomy.group_of(i).role in weights and (len(anatomy.numbers[i]) == 1 or i in anatomy.token_tables)
    }
    cut_off = bool(stopped) or not np.any(last.norms > 0)
    faulty = sorted(in_stopped | lone | {i for i in zero if cut_off and not anatomy.numbers[i]})
    if faulty or series.without_gradient:
        flowing = [place for place, each in enumerate(series.snapshots[:-1]) if np.any(each.norms[faulty] > 0)]
        began = series.snapshots[max(flowing, default=-1) + 1]
        stacks = {stack: numbered("block", [block for own, block in stopped if own == stack]) for stack, _ in stopped}
        names = [*series.names(faulty), *series.without_gradient]
        places = [blocks if stack == "*" else f"{blocks} of {stack}" for stack, blocks in stacks.items()]
        where = listed(places) or listed(names, most=2)
        yield Hit(
            message=f"No gradient reaches {where}{began.when.replace(' at ', ' from ')}.",
            advice="Unless these weights are frozen on purpose, look for detach() or no_grad just after them in the "
            "forward pass."
            if np.any(last.norms > 0)
            else "The dump was taken after zero_grad(), or the loss does not depend on the weights.",
            tensors=names,
            step=began.step,
        )
    if idle := sorted({index for index in zero if anatomy.group_of(index).role in weights} - set(faulty)):
        yield Hit(
            message=f"{counted(len(idle), 'unused weight')} got no gradient, such as {series.names(idle[:1])[0]}.",
            advice="That is normal for an unused head, or an expert that no token reached.",
            tensors=series.names(idle),
            severity="info",
        )


RULES = (*FILE_RULES, non_finite, exploding_gradients, vanishing_gradients, no_gradient)
