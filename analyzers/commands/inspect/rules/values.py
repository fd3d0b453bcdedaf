"""Rules on the values within one tensor."""

from collections.abc import Iterator
from typing import Annotated

import numpy as np
from msgspec import structs

from tfdebug.analyzers.common.beside_model import has_unexplained_non_finite, non_finite_hit
from tfdebug.analyzers.common.measured_model import MeasuredModel, needs_values
from tfdebug.analyzers.core.casts import float_range
from tfdebug.analyzers.core.fixes import Renumber, Restore
from tfdebug.analyzers.core.rule import Hit, RunTraits, Stage, rule
from tfdebug.analyzers.core.wording import counted, number, percent
from tfdebug.analyzers.model.roles import (
    ADAPTER_FACTORS,
    LEARNED,
    MATRICES,
    RUNNING_STATS,
    Role,
    leaf_of,
    unobserved_bound,
)
from tfdebug.loaders.tensors.dtypes import DTYPES
from tfdebug.loaders.tensors.learned import names_an_optimizer_tensor
from tfdebug.loaders.tensors.nested import names_an_average
from tfdebug.loaders.tensors.tensor import Tensor

_GARBAGE = 1e30
"""The magnitude that suggests reused memory. No training leaves a finite value this large beside exact zeros."""

_ABOVE_PEERS = 10
"""How many times larger than its peers' largest value an outlier must be.

A tensor that has nearly all decayed to nothing has a tiny bulk; its few live values are ordinary for the model.
"""

_TRUNCATION_BOUND = 2.0
"""The bound at which torch's trunc_normal_ clips, whatever the deviation. In low precision some draws land on it."""

_TRUNCATION_GAP = 4
"""How many times larger that bound must be than every other value."""

_LAST_FIRST_POSITION = 2
"""Position ids start at 0, or after up to two that are reserved for padding."""


@rule("error", needs=[needs_values], unless=["bad-scale"], fix="donor")
def non_finite(model: MeasuredModel) -> Iterator[Hit]:
    """A tensor holds NaN or Inf.

    One such weight spreads to every output that it touches. Extra weights in the checkpoint are checked too, such as an
    EMA copy or a second model. An attention mask may hold −Inf, but not NaN, and a quantization observer's bounds may
    hold Inf.

    Remedy: go back to the last finite checkpoint. If only batch-norm statistics are affected, recompute them.

    Fix: `--from` takes the tensor from another checkpoint.
    """
    stats = model.stats
    faulty = [index for index in model.where(stats["nan"] + stats["inf"] > 0) if not _may_be_non_finite(model, index)]
    advice = _non_finite_advice(model, faulty)
    for index in faulty:
        yield structs.replace(non_finite_hit(model.tensors[index], stats[index], advice), fix=Restore())
    for tensor, own in model.other_weights:
        if has_unexplained_non_finite(tensor, own):
            yield non_finite_hit(tensor, own, advice if faulty else _advice_beside_model(tensor))


def _advice_beside_model(tensor: Tensor) -> str:
    if names_an_optimizer_tensor(tensor.name):
        return (
            "This is optimizer state, so a resumed run would break at its first step. Resume from an earlier "
            "checkpoint."
        )
    remedy = "Rebuild the average from finite weights." if names_an_average(tensor.name) else "Restore them."
    return f"The main model is finite; only these extra weights are affected. {remedy}"


def _may_be_non_finite(model: MeasuredModel, index: int) -> bool:
    """Returns whether a tensor's NaN or Inf is by design: in an observer's bounds or a mask."""
    tensor = model.tensors[index]
    role = model.anatomy.group_of(index).role
    if (bound := unobserved_bound(tensor.name)) is not None:
        return all(np.all(np.isfinite(block) | (block == bound)) for _, block in model.reader.value_blocks(tensor))
    if role is Role.MASK and not model.stats["nan"][index]:
        return not any(np.isposinf(block).any() for _, block in model.reader.value_blocks(tensor))
    return False


def _non_finite_advice(model: MeasuredModel, faulty: list[int]) -> str:
    """Returns the advice that fits where the NaN or Inf lie, and what lies beside them."""
    stats = model.stats[faulty]
    roles = {model.anatomy.group_of(index).role for index in faulty}
    if roles <= RUNNING_STATS:
        return (
            "Only running statistics are affected, as when a batch overflows and its step is skipped. "
            "Reset them, and recompute them on clean data."
        )
    if roles <= {Role.SCALE, Role.QUANTIZED}:
        return (
            "The quantizer produced these values. Check the source weights and the calibration data, and quantize "
            "again."
        )
    if np.all((model.peak[faulty] > _GARBAGE) & (stats["zeros"] > 0)):
        return (
            "Zeros and huge values occur too, which suggests memory that was never initialised. Initialise the tensor."
        )
    if not stats["nan"].any() and all(model.tensors[index].dtype.name == "float16" for index in faulty):
        return (
            "Inf without NaN suggests that a cast to float16 overflowed. Keep these tensors in float32, or use "
            "bfloat16."
        )
    is_float16 = any(model.tensors[index].dtype.name == "float16" for index in faulty)
    return (
        "Most likely the run diverged and kept saving. Go back to the last finite checkpoint, and lower the learning "
        f"rate or {'train in bfloat16' if is_float16 else 'clip the gradients'}."
    )


@rule(
    "error",
    needs=[needs_values],
    unless=["bad-scale", "non-finite"],
    in_run=RunTraits(stage=Stage.CONSEQUENCE),
    fix="donor",
)
def outlier_values(
    model: MeasuredModel,
    *,
    ratio: Annotated[float, "The largest magnitude over the bulk. Good models reach 600."] = 10_000,
    gap: Annotated[float, "The jump from one magnitude to the next. Good models reach 21."] = 150,
) -> Iterator[Hit]:
    """A few values are far larger than all the rest of their tensor.

    Values are compared with the tensor's bulk, which is the 99th percentile of its non-zero magnitudes. Outliers from
    training stay fairly close to the bulk. A flipped exponent bit or a burst of corrupt bytes lands orders of magnitude
    away, but is finite, so nothing else notices it. The values must also stand out from the same tensor in other
    blocks. Many values at exactly ±2 in a much narrower matrix are reported too: those are the default bounds of
    `trunc_normal_`.

    Remedy: replace the file with another copy. For `trunc_normal_`, initialise in float32 and scale the bounds by the
    standard deviation.

    Fix: `--from` takes the tensor from another checkpoint.
    """
    stats, peak = model.stats, model.peak
    at_bound = (peak == _TRUNCATION_BOUND) & (stats["past_gap"] == peak) & (stats["gap"] >= _TRUNCATION_GAP)
    clipped = model.where(at_bound & (stats["beyond_gap"] > 1), *MATRICES)
    for index in clipped:
        count, bulk = int(stats["beyond_gap"][index]), float(stats["bulk"][index])
        yield model.hit(
            index,
            f"{model.tensors[index].name} holds {count:,} values of magnitude exactly {_TRUNCATION_BOUND:g}, one at "
            f"{model.peak_position(index)}, while 99% lie within ±{number(bulk)}.",
            "These are the default bounds of trunc_normal_. Initialise in float32, and scale the bounds by std.",
            evidence={"count": count, "bulk": bulk},
            plural="tensors have many values at an initialiser's bounds",
        )
    extreme = (stats["bulk"] > 0) & ((peak / ratio >= stats["bulk"]) | (stats["gap"] >= gap))
    for index in sorted(set(model.where(extreme, *LEARNED)) - set(clipped)):
        if peak[index] >= _ABOVE_PEERS * model.usual_peak(index):
            yield _describe_outliers(model, index)


def _describe_outliers(model: MeasuredModel, index: int) -> Hit:
    tensor = model.tensors[index]
    peak = float(model.peak[index])
    bulk = float(model.stats["bulk"][index])
    floor = min(max(100 * bulk, model.usual_peak(index)), peak)
    count, first, last = 0, -1, -1
    for start, block in model.reader.value_blocks(tensor):
        found = np.flatnonzero(np.abs(block) >= floor)
        if len(found):
            if not count:
                first = start + int(found[0])
            last = start + int(found[-1])
            count += len(found)
    others = ""
    if count > 1:
        together = f", all within flat offsets {first:,} to {last:,}" if last - first < 8 * count else ""
        others = f" {count:,} values are above {number(floor)}{together}."
    place = model.peak_position(index)
    return model.hit(
        index,
        f"{tensor.name} holds a value of magnitude {number(peak)} at {place}, {number(peak / bulk)} times the "
        f"99th percentile ({number(bulk)}).{others}",
        "This looks like a flipped bit, corrupt bytes or uninitialised memory. Replace the file with another copy; "
        "`tfdebug compare` shows where the two differ.",
        evidence={"largest": peak, "index": place, "bulk": bulk, "count": count, "flat_offsets": [first, last]},
        plural="tensors hold extreme values",
        fix=Restore(),
    )


@rule(
    "error",
    needs=[needs_values],
    unless=["bad-scale", "non-finite"],
    in_run=RunTraits(stage=Stage.CONSEQUENCE),
    fix="donor",
)
def negative_variance(model: MeasuredModel) -> Iterator[Hit]:
    """A running variance is below zero.

    Evaluation takes its square root, so the model trains well and evaluates to NaN. Merging checkpoints by
    subtraction can do this, and so can corruption.

    Remedy: reset the running statistics and recompute them on clean data.

    Fix: `--from` takes the tensor from another checkpoint.
    """
    for index in model.where(model.stats["min"] < 0, Role.RUNNING_VARIANCE):
        low = float(model.stats["min"][index])
        place = model.position(index, model.stats["min_at"][index])
        yield model.hit(
            index,
            f"{model.tensors[index].name} is {number(low)} at {place}, and a variance cannot be negative.",
            "Evaluation will give NaN. Reset the running statistics, and recompute them on clean data.",
            evidence={"min": low, "index": place},
            fix=Restore(),
            plural="running variances are negative",
        )


@rule("warning", needs=[needs_values], unless=["bad-scale", "non-finite"], fix="safe")
def broken_position_ids(model: MeasuredModel) -> Iterator[Hit]:
    """Stored position ids, once truncated to integers, do not count upward in steps of one.

    Merging models applies arithmetic to them, and 41 becomes 40.99. A loader that uses the buffer then gives two
    tokens one position. Floats that hold exact integers are fine.

    Remedy: restore the range, and leave the buffer out of merges.

    Fix: writes the range as int64, from the first id on.
    """
    for index in model.where(model.stats["count"] > 1, Role.INDEX):
        tensor = model.tensors[index]
        if leaf_of(tensor.name) != "position_ids" or max(tensor.shape) != tensor.count:
            continue
        origin = np.rint(model.reader.values(tensor, 0, 1)[0])
        for start, block in model.reader.value_blocks(tensor):
            expected = origin + np.arange(start, start + len(block))
            if len(wrong := np.flatnonzero(np.trunc(block) != expected)):
                place = model.position(index, start + int(wrong[0]))
                yield model.hit(
                    index,
                    f"{tensor.name} holds {block[wrong[0]]:.7g} at {place}, but {expected[wrong[0]]:.0f} is expected.",
                    "A merge or a cast changed the position ids. Leave this buffer out of merges.",
                    evidence={"index": place},
                    plural="sets of position ids are out of order",
                    fix=Renumber(int(origin)) if 0 <= origin <= _LAST_FIRST_POSITION else None,
                )
                break


@rule("error", unless=["bad-scale", "non-finite", "outlier-values"])
def cast_overflow(model: MeasuredModel) -> Iterator[Hit]:
    """With `--cast DTYPE`: stored values are too large for that dtype.

    They would become Inf or NaN, or be clipped. The values are tested as stored, without a scale. Even if they all fit,
    activations can still overflow, which no checkpoint shows.

    Remedy: keep these tensors in a wider dtype, clamp masks, or apply a scale.
    """
    if target := model.cast:
        largest = float_range(DTYPES[target]).largest
        for index in model.where(model.would_be_cast & (model.stats["overflow"] > 0)):
            count, peak = int(model.stats["overflow"][index]), float(model.peak[index])
            place = model.peak_position(index)
            yield model.hit(
                index,
                f"{model.tensors[index].name} has {counted(count, 'value')} beyond {target}'s {number(largest)}, up to "
                f"{number(peak)}{f' at {place}' if place else ''}.",
                "Keep these tensors in a wider dtype, clamp them if they are masks, or apply a scale before the cast.",
                evidence={"count": count, "largest": peak, "index": place, "limit": largest},
                plural=f"tensors would overflow {target}",
            )


@rule("info", "warning")
def cast_underflow(model: MeasuredModel) -> Iterator[Hit]:
    """With `--cast DTYPE`: non-zero values would round to zero.

    A few always do, which is a note. It is a warning if a whole matrix or adapter factor would vanish.

    Remedy: keep that tensor in a wider dtype, or apply a scale.
    """
    stats, target = model.stats, model.cast
    flushing = model.would_be_cast & (stats["flushed"] > 0)
    advice = "If these values matter, keep their tensors in a wider dtype, or apply a scale before the cast."
    for index in model.where(flushing & (stats["flushed"] == stats["n"] - stats["zeros"]), *MATRICES, *ADAPTER_FACTORS):
        message = f"{model.tensors[index].name} would be all zeros; its largest value is {number(model.peak[index])}."
        yield model.hit(index, message, advice, severity="warning", plural=f"tensors would vanish in {target}")
    if indices := model.where(flushing):
        shares = stats["flushed"][indices] / stats["count"][indices]
        total = int(stats["flushed"][indices].sum())
        worst = model.tensors[indices[int(shares.argmax())]]
        yield model.hit(
            indices,
            f"{counted(total, 'value')} in {counted(len(indices), 'tensor')} would flush to zero in {target}; "
            f"{worst.name} would lose the most ({percent(shares.max())} of its values).",
            advice,
            evidence={"count": total},
        )
