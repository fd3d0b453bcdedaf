"""Rules on changes that are rarely meant."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Annotated

import numpy as np

from tfdebug.analyzers.commands.compare.pairs import (
    LOST_COSINE,
    MIN_VALUES_FOR_COSINE,
    MOVED,
    SAME_VALUES,
    Comparison,
    Pair,
    hit,
    related,
)
from tfdebug.analyzers.compute.measure.scan import measure
from tfdebug.analyzers.core import globs
from tfdebug.analyzers.core.report import Facts
from tfdebug.analyzers.core.rule import Hit, RunTraits, Stage, rule
from tfdebug.analyzers.core.statistics import median_low
from tfdebug.analyzers.core.wording import counted, listed, position
from tfdebug.analyzers.model.roles import ADAPTER_FACTORS, MATRICES, RUNNING_STATS, Role, unobserved_bound

_TRAINABLE_MATRICES = MATRICES | ADAPTER_FACTORS
_QUANTIZABLE = MATRICES | {Role.QUANTIZED, Role.SCALE}
_INTACT_COSINE = 0.95
_MIN_INTACT_SHARE = 0.2
_NEARLY_ALL = 0.8
"""The share of trained matrices above which it was a full fine-tune, with no role left out on purpose."""


@rule("error", "warning")
def non_finite(comparison: Comparison) -> Iterator[Hit]:
    """B holds NaN or Inf that A does not.

    A training step, a cast or a conversion introduced them. NaN or Inf that A already had is a warning, except in a
    mask.

    Remedy: go back to A. If a cast overflowed, keep those tensors in a wider dtype.
    """
    for part in comparison.parts:
        yield from _non_finite(part)


def _non_finite(comparison: Comparison) -> Iterator[Hit]:
    records, pairs = comparison.differences.records, comparison.pairs
    counts = {
        index: int(records["new_non_finite"][index])
        for index in np.flatnonzero(records["nan_b"] + records["inf_b"]).tolist()
    }
    firsts = {
        index: position(int(records["first_new_non_finite"][index]), operands[1].shape)
        for index, new in counts.items()
        if new and (operands := pairs[index].operands)
    }
    unmeasured = [(index, b) for index in comparison.having("added", "resized") if (b := pairs[index].b)]
    for (index, b), stats in zip(unmeasured, measure([b for _, b in unmeasured], comparison.pool).stats, strict=True):
        if (new := int(stats["nan"] + stats["inf"] - records["nan_a"][index] - records["inf_a"][index])) > 0:
            counts[index] = new
            firsts[index] = position(int(stats["first_non_finite"]), b.shape)
    for index, new in sorted(counts.items()):
        pair, record = pairs[index], records[index]
        may_be_infinite = pair.group.role is Role.MASK or unobserved_bound(pair.name) is not None
        if pair.group.role is Role.QUANTIZED or (may_be_infinite and not record["nan_b"]):
            continue
        if new and pair.relation not in ("transposed", "permuted"):
            first = firsts[index]
            overflowed = pair.relation == "cast"
            where = f", starting at {first}" if first else ""
            why = f"; {pair.explanation}" if overflowed else ""
            yield hit(
                pair,
                f"{pair.name} has {counted(new, 'NaN or Inf', 'NaN or Inf')} in B that A lacks{where}{why}.",
                "Keep these tensors in a wider dtype."
                if overflowed
                else "Go back to A. Whatever produced B introduced these values.",
                evidence={"count": new, "first_index": first},
                plural="tensors have new NaN or Inf",
            )
        else:
            message = f"{pair.name} holds NaN or Inf in both A and B."
            advice = "A was already broken. Run `tfdebug inspect` on it to find where."
            yield hit(pair, message, advice, severity="warning", plural="tensors hold NaN or Inf in both A and B")


@rule("warning")
def unrelated_models(comparison: Comparison) -> Iterator[Hit]:
    """The two have almost no weights in common, by name or by content.

    They are different models, or one architecture trained from different starts. Findings on single tensors would
    then be noise, so those rules are skipped.

    Remedy: check the paths. To compare a merged model with its base and its adapter, use `--adapter`.
    """
    if comparison.is_unrelated:
        shared = sum(pair.a is not None and pair.b is not None for pair in comparison.pairs)
        has_adapter = any(pair.group.role in ADAPTER_FACTORS for pair in comparison.pairs)
        yield Hit(
            message=f"{counted(shared, 'tensor')} could be paired, and their matrices are no more alike than chance."
            if shared
            else "No tensor could be paired, by name or by content.",
            advice="One side is an adapter: compare the base with the merged model, and give the adapter to --adapter."
            if has_adapter
            else "Check the paths. If one is a conversion that also changed the values, pair the names with --rename.",
        )


@rule(
    "warning",
    "info",
    needs=[related],
    unless=["conversion-error", "not-equal", "expectation-failed"],
    in_run=RunTraits(is_structural=True),
)
def missing_tensor(comparison: Comparison) -> Iterator[Hit]:
    """A tensor has no counterpart on the other side.

    A tied tensor that one side stores once is not missing. Buffers that are not learned (masks, position ids,
    counters) get only a note, since libraries differ in which they save.

    Remedy: expected when a head is swapped. Otherwise look at the conversion, or pair the names with `--rename`.
    """
    for index in comparison.having("removed", "added"):
        pair = comparison.pairs[index]
        has, lacks, other = ("A", "B", comparison.b) if pair.a else ("B", "A", comparison.a)
        if comparison.undecoded and pair.group.role in _QUANTIZABLE:
            continue  # they cannot be paired with what stands for them, and the report is incomplete for that
        if not other.may_hide_tensors and not pair.is_left_out and pair.name not in comparison.verified:
            matters = (
                pair.is_learned or pair.group.role in RUNNING_STATS or pair.group.role in (Role.QUANTIZED, Role.SCALE)
            )
            yield hit(
                pair,
                f"{pair.name} is in {has} and not in {lacks}.",
                f"That is expected if a head was replaced. Otherwise {'the tensor was lost; ' if pair.a else ''}check "
                "the conversion, or pair the names with --rename."
                if matters
                else "Libraries differ in which buffers they save.",
                severity="warning" if matters else "info",
                plural=f"{'tensors' if matters else 'buffers'} are only in {has}",
            )


@rule("warning", needs=[related], unless=["conversion-error", "not-equal"], in_run=RunTraits(is_structural=True))
def shape_mismatch(comparison: Comparison) -> Iterator[Hit]:
    """A tensor has another shape in B.

    Where they overlap, as when a vocabulary grows, the shared part is compared.

    Remedy: expected after resizing. Otherwise one side may hold a rank's slice; `tfdebug inspect` tells which.
    """
    for pair in comparison.pairs:
        if (
            pair.a
            and pair.b
            and pair.a.shape != pair.b.shape
            and pair.reordering != "transposed"
            and not pair.undecoded
            and pair.name not in comparison.verified
        ):
            yield hit(
                pair,
                f"{pair.name} is {list(pair.a.shape)} in A and {list(pair.b.shape)} in B{pair.aside}.",
                "That is expected after resizing. Otherwise run `tfdebug inspect` on both, since one may hold only a "
                "rank's slice.",
                evidence={"shape": list(pair.a.shape), "shape_b": list(pair.b.shape)},
                plural="tensors changed shape",
            )


@rule("warning", "info", unless=["conversion-error"], in_run=RunTraits(is_structural=True))
def layout_changed(comparison: Comparison) -> Iterator[Hit]:
    """B holds A's values in another order: transposed, in Fortran order, or with rows or columns permuted.

    Summary statistics cannot show this, and a square matrix still loads. Two libraries often store a weight
    differently, so it is only a note if the names differ too or one side is an ONNX export, and every block was changed
    in the same way. A layout that GGUF or ONNX is known to require is not reported. Matrices that swapped names are
    reported here too, and so is a fused tensor whose parts are not in the order q, k, v or gate, up.

    Remedy: check that the code that loads B expects this layout. For a rotary permutation, check the head count.
    """
    moved = [pair for pair in comparison.pairs if pair.reordering]
    # An export keeps the names, and stores a linear layer as MatMul takes it.
    is_export = comparison.a.is_in("onnx") != comparison.b.is_in("onnx")
    totals = Counter(pair.group.pattern for pair in comparison.pairs)
    counts = Counter(pair.group.pattern for pair in moved)
    head_sizes = sorted({pair.rotary_head_size for pair in moved if pair.rotary_head_size})
    for pair in moved:
        is_rotary = pair.rotary_head_size is not None
        is_transposed = pair.reordering == "transposed"
        is_converted = pair.is_renamed or (is_export and is_transposed and len(pair.tensor.shape) == 2)
        everywhere = counts[pair.group.pattern] == totals[pair.group.pattern]
        advice = "If the same code loads both, B will give wrong results. Check the conversion."
        if is_rotary and len(head_sizes) > 1:
            advice = f"The head sizes differ ({listed(head_sizes)}): were the keys given the queries' head count?"
        equivalent = is_converted and everywhere and (len(head_sizes) == 1 if is_rotary else is_transposed)
        yield hit(
            pair,
            f"{pair.name}: {pair.explanation}.",
            "This is an equivalent layout, if B's library expects it." if equivalent else advice,
            severity="info" if equivalent else "warning",
            evidence={"head_size": pair.rotary_head_size} if is_rotary else {},
            plural=f"tensors are {pair.reordering}",
        )
    for pair in comparison.pairs:
        if pair.is_rearranged and not pair.reordering:
            advice = "Unless layers were dropped on purpose, or B's library expects this, check the conversion."
            yield hit(pair, f"{pair.name}: {pair.explanation}.", advice, plural="tensors seem to be rearranged")


@rule("warning", needs=[related], unless=["non-finite", "conversion-error"], in_run=RunTraits(stage=Stage.CONSEQUENCE))
def reinitialized(
    comparison: Comparison,
    *,
    cosine: Annotated[
        float, "Between A and B. Fine-tuning leaves 0.95 or more, and reinitialising gives about 0."
    ] = LOST_COSINE,
) -> Iterator[Hit]:
    """A matrix in B is zero, or bears no resemblance to the one in A although the other matrices do.

    A lenient load initialises any weight whose name it cannot find, and only logs a warning. The matrix is first looked
    for in its own transpose and under other names; if it is found, the finding is `layout-changed` instead.

    Remedy: expected for a new head. Otherwise find the key that failed to load.
    """
    records = comparison.differences.records
    candidates = [
        index
        for index in comparison.having("identical", "cast", "changed", "scaled", "resized")
        if comparison.pairs[index].group.role in MATRICES
        and records["count"][index] >= MIN_VALUES_FOR_COSINE
        and records["aa"][index]
        and comparison.pairs[index].name not in comparison.verified
    ]
    cosines = np.nan_to_num(np.array([comparison.cosine[index] for index in candidates]))
    usual = median_low(cosines) if candidates else 0.0
    others = "median matrix"
    intact = cosines[cosines > _INTACT_COSINE]
    is_shuffled = any(pair.is_rearranged for pair in comparison.pairs)
    if usual <= 2 * cosine and len(intact) > max(1, _MIN_INTACT_SHARE * len(cosines)) and not is_shuffled:
        usual = median_low(intact)  # most of the model failed to load
        others = "intact matrices"
    for index, own in zip(candidates, cosines.tolist(), strict=True):
        pair = comparison.pairs[index]
        if not records["bb"][index]:
            advice = "The weight was never loaded or gathered, or the file is corrupt. Run `tfdebug inspect` on B."
            yield hit(pair, f"{pair.name} is all zeros in B.", advice, plural="matrices were zeroed")
        elif abs(own) < cosine and usual > 2 * cosine and not pair.is_rearranged:
            yield hit(
                pair,
                f"{pair.name} has a cosine similarity of {own:.2f} between A and B, against {usual:.3f} for the "
                f"{others}.",
                "The weight was probably reinitialised because its key failed to load. That is expected only for a "
                "new head.",
                evidence={"cosine": own},
                facts=Facts(median_cosine=usual),
                plural="matrices were reinitialised",
            )


@rule("warning", "info", needs=[related], unless=["expectation-failed"])
def unchanged_tensors(
    comparison: Comparison,
    *,
    share: Annotated[float, "The share of matrices that must change for B to count as trained."] = 0.2,
) -> Iterator[Hit]:
    """Some weights did not change, although the rest of the model was trained.

    They were frozen, cut off from the gradient, or left out of the optimizer. If they shrank uniformly, only weight
    decay reached them. If no norm gain changed, their updates were probably rounded away in bfloat16. It is only a note
    if whole kinds of layer are unchanged in every block, as after merging a LoRA.

    Remedy: if they were meant to be frozen, name them with `--expect-frozen`. Otherwise check `requires_grad`.
    """
    learned = [pair for pair in comparison.pairs if pair.is_learned and pair.relation in SAME_VALUES | MOVED]
    matrices = [pair for pair in learned if pair.group.role in _TRAINABLE_MATRICES]
    trained = [
        pair
        for index, pair in enumerate(comparison.pairs)
        if pair.group.role in _TRAINABLE_MATRICES and pair.rows is None and comparison.seems_trained(index)
    ]
    if len(trained) < max(2, share * len(matrices)) or comparison.merges or comparison.undecoded:
        return
    if comparison.conversion and comparison.conversion.faults:
        return
    moving_groups = {pair.group.pattern for pair in trained}
    moving_blocks = {(pair.group.stack, pair.numbers) for pair in trained}
    is_frozen = globs.matcher(comparison.options.expect_frozen)
    fully_trained = len(trained) > _NEARLY_ALL * len(matrices)
    gains = [pair for pair in learned if pair.group.role is Role.NORM_GAIN]
    gains_stuck = fully_trained and 2 * sum(map(_is_unchanged, gains)) > len(gains)
    causes: dict[str, list[Pair]] = defaultdict(list)
    for pair in learned:
        if _is_unchanged(pair) and not any(map(is_frozen, pair.names)):
            stack = pair.group.stack
            is_matrix = pair.group.role in _TRAINABLE_MATRICES
            in_unchanged_block = bool(stack) and (stack, pair.numbers) not in moving_blocks
            if in_unchanged_block or (is_matrix and pair.group.pattern in moving_groups):
                causes["frozen"].append(pair)
            elif gains_stuck and pair.group.role is Role.NORM_GAIN:
                causes["gains"].append(pair)
            else:
                causes["frozen" if fully_trained and is_matrix else "roles"].append(pair)
    for cause, pairs in causes.items():
        for pair in pairs:
            yield hit(
                pair,
                f"{pair.name} {'only shrank, by weight decay' if pair.scale else 'is unchanged'}, while "
                f"{len(trained):,} of {len(matrices):,} matrices changed.",
                _UNCHANGED_ADVICE[cause],
                severity="info" if cause == "roles" else "warning",
                plural="norm gains did not change" if cause == "gains" else "tensors did not change",
            )


_UNCHANGED_ADVICE = {
    "frozen": (
        "If they were frozen on purpose, name them with --expect-frozen. Otherwise check requires_grad and the "
        "optimizer."
    ),
    "gains": "Their updates were probably rounded away, as in pure bfloat16. Train with float32 master weights.",
    "roles": "That is normal where only some kinds of layer are trained, as with a merged LoRA.",
}


def _is_unchanged(pair: Pair) -> bool:
    """Returns whether a tensor kept its values, or only shrank as under weight decay."""
    return pair.relation in SAME_VALUES or (pair.scale is not None and 0.5 < pair.scale < 1)
