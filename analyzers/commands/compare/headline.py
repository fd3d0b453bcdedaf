"""Words the sentence that opens the report."""

from collections import Counter

import numpy as np

from tfdebug.analyzers.commands.compare.auxiliary_weights import top_key
from tfdebug.analyzers.commands.compare.pairs import (
    MAX_ROUNDED_AWAY,
    MOVED,
    NEW_LAYOUT,
    SAME_VALUES,
    Comparison,
    Pair,
    rounded_away,
)
from tfdebug.analyzers.commands.compare.report import CompareSummary
from tfdebug.analyzers.core.statistics import median_low
from tfdebug.analyzers.core.wording import counted, listed, numbered, percent, valid_text
from tfdebug.analyzers.model.roles import MATRICES, Role

_MIN_TRAINED_SHARE = 0.2
"""The share of moved tensors from which a model counts as trained; fewer are an edit or damage."""
_MAX_FINE_TUNING_CHANGE = 0.75
"""A median relative change that fine-tuning does not reach. Independent weights are 1.41 apart."""
_COUNTED_RELATIONS = {
    "transposed": "transposed",
    "permuted": "permuted",
    "reshaped": "reshaped",
    "resized": "resized",
    "removed": "only in A",
    "added": "only in B",
    "unread": "not read",
}
"""The relations that the headline counts after its opening, each with its wording."""


def headline(comparison: Comparison, summary: CompareSummary) -> str:
    """Says in one sentence how B relates to A."""
    if comparison.undecoded:
        return _describe_undecoded(comparison)
    if comparison.is_unrelated:
        return "Unrelated models: they have no weights in common."
    if (conversion := comparison.conversion) and conversion.faults and not conversion.has_other_weights:
        others = len(conversion.faults) - 1
        more = f" (and {counted(others, 'more fault')})" if others else ""
        return valid_text(f"Wrong conversion to {conversion.format}: {conversion.faults[0].cause}{more}.")
    compared = len(comparison.having(*SAME_VALUES, *NEW_LAYOUT, *MOVED))
    counts = Counter[str](pair.relation for pair in comparison.pairs if not pair.is_left_out)
    counts.update(pair.undone for pair in comparison.pairs if pair.undone)
    unpaired = []
    if compared:
        opening = _describe_merge(comparison) or _describe_change(comparison, summary, compared) or ""
        if not opening:
            unpaired = [
                f"{counted(counts.pop(relation), 'is', 'are')} {_COUNTED_RELATIONS[relation]}"
                for relation in ("removed", "added")
                if relation in counts
            ]
            opening = _describe_sameness(comparison, compared, unpaired)
    elif "unread" in counts:
        opening = "No tensor could be compared"
    else:
        opening = "No tensor has a counterpart of the same size"
    relation_counts = [
        f"{counts[relation]:,} {words}" for relation, words in _COUNTED_RELATIONS.items() if relation in counts
    ]
    if rearranged := sum(pair.is_rearranged and pair.relation not in NEW_LAYOUT for pair in comparison.pairs):
        relation_counts.insert(0, f"{rearranged:,} rearranged")
    if beside := _describe_auxiliary(comparison):
        opening = opening.replace("Same weights", "Same model").replace("the same weights", "the same model")
    settings = _describe_settings(comparison, weights_differ=bool(unpaired or comparison.having(*MOVED)))
    clauses = comparison.assumption, listed(relation_counts, most=8), _describe_conversion(comparison), beside, settings
    return "; ".join(filter(None, (opening, *clauses))) + "."


def _describe_conversion(comparison: Comparison) -> str | None:
    """Says how many tensors a format's conventions explain, and whether the conversion went unchecked."""
    if (conversion := comparison.conversion) is None:
        return None
    if not conversion.is_known:
        return f"the conversion to {conversion.format} is not checked"
    changed = sum(pair.stored is not None for pair in comparison.pairs)
    left_out = sum(pair.is_left_out for pair in comparison.pairs)
    clauses = (
        changed and f"{counted(changed, 'tensor is', 'tensors are')} laid out as {conversion.format} requires",
        left_out and f"{counted(left_out, 'tensor is', 'tensors are')} on one side only, by design",
        conversion.not_checked and "the conversion is only partly checked",
    )
    return "; ".join(map(str, filter(None, clauses)))


def _describe_settings(comparison: Comparison, *, weights_differ: bool) -> str | None:
    """Names what differs beside the weights, if anything does."""
    parts = list(dict.fromkeys(change.part for change in comparison.settings.changes if not change.is_note))
    if not parts:
        return None
    subject = f"the {listed(parts, most=len(parts))} {'differs' if len(parts) == 1 else 'differ'}"
    return f"{subject} too" if weights_differ else f"but {subject}"


def _describe_auxiliary(comparison: Comparison) -> str | None:
    """Describes the auxiliary weights that differ, if any do."""
    pairs = comparison.beside.pairs if comparison.beside else []
    names = [pair.name for pair in pairs if pair.relation not in (*SAME_VALUES, "unread")]
    if not names:
        return None
    share = f"{len(names):,} of {counted(len(pairs), 'tensor')} {'differs' if len(names) == 1 else 'differ'}"
    keys = list(dict.fromkeys(map(top_key, names)))
    return f"outside the main model, {share} ({listed(keys)})"


def _describe_undecoded(comparison: Comparison) -> str:
    sides = listed(comparison.undecoded)
    same = len(comparison.having(*SAME_VALUES))
    compared = len(comparison.having(*SAME_VALUES, *NEW_LAYOUT, *MOVED))
    verb = "is" if same == 1 else "are"
    rest = f"; {same:,} of {counted(compared, 'other tensor')} {verb} the same" if compared else ""
    return f"Quantized: the codes in {sides} are not decoded, so those weights could not be compared{rest}."


def _describe_merge(comparison: Comparison) -> str | None:
    """Describes the result of `--adapter`, if it was given."""
    if not (merges := comparison.merges):
        return None
    if wrong := sum(merge.is_wrong for merge in merges):
        if not comparison.having(*MOVED):
            return "The merge applied nothing: B has A's weights"
        return f"Not a faithful merge: B is not A plus the adapter in {wrong:,} of {counted(len(merges), 'weight')}"
    right = sum(merge.outcome == "merged" for merge in merges)
    merged = f"B is A plus the adapter in {counted(right, 'weight')}"
    if others := len(comparison.moved_outside_adapter()):
        moved = f"{counted(others, 'other tensor')} changed"
        return f"More than a merge: {merged}, and {moved}" if right else f"More than a merge: {moved}"
    if why := next((merge.why for merge in merges if merge.why), None):
        return valid_text(f"Merge partly checked: {merged}" if right else f"Merge not checked: {why}")
    if (lost := rounded_away(merges)) > MAX_ROUNDED_AWAY:
        return f"Rounding lost {percent(lost)} of the adapter's update in {counted(right, 'weight')}"
    return f"Merged: {merged}"


def _describe_change(comparison: Comparison, summary: CompareSummary, compared: int) -> str | None:
    """Describes how the values changed, if any did."""
    if not (moved := comparison.having(*MOVED)):
        return None
    pairs = [comparison.pairs[index] for index in moved]
    typical = summary.median_relative_l2
    many = max(2, _MIN_TRAINED_SHARE * compared)
    share = f"{len(moved):,} of {compared:,} tensors"
    median = "a median of " if len(moved) > 1 else ""
    size = f", by {median}{percent(typical)}" if typical else ""
    if damage := _describe_damage(comparison, moved, many):
        return damage
    lost = sum(map(comparison.has_lost_resemblance, moved))
    matrices = sum(pair.group.role in MATRICES and pair.operands is not None for pair in comparison.pairs)
    is_far_apart = lost >= max(2, _MIN_TRAINED_SHARE * matrices)
    if not is_far_apart and (quantization := _describe_quantization(comparison, moved, compared)):
        return quantization
    if len(moved) == 1:
        how = f" ({pairs[0].explanation})" if pairs[0].explanation else size
        if compared == 1:
            return f"{pairs[0].name} differs{how}"
        return f"One of {compared:,} tensors differs: {pairs[0].name}{how}"
    if all(comparison.is_within_rounding(i) and not comparison.pairs[i].elements for i in moved):
        return f"Nearly the same weights: {share} differ{size}, which is about as much as rounding does"
    if all(pair.is_pruned or pair.elements for pair in pairs) and any(pair.is_pruned for pair in pairs):
        return f"{share} differ only in values that were set to zero, as by pruning"
    if is_far_apart:
        return f"Far apart: {share} differ, and {lost:,} of {matrices:,} matrices bear no resemblance between A and B"
    if sum(map(comparison.seems_trained, moved)) < many or (typical or 0) > _MAX_FINE_TUNING_CHANGE:
        return f"{share} differ{size}"
    return f"Fine-tuned: {share} changed{size}{_describe_unmoved_blocks(summary)}"


def _describe_quantization(comparison: Comparison, moved: list[int], compared: int) -> str | None:
    """Describes the change as quantization, if that explains most of the moved tensors."""
    quantized = [index for index in moved if comparison.pairs[index].is_quantized]
    errors = np.array([comparison.relative_l2[index] for index in quantized])
    if 2 * len(quantized) <= len(moved) or not np.isfinite(errors).any():
        return None
    forms = []
    for side in ("a", "b"):
        schemes = Counter(getattr(comparison.pairs[index], side).quantization for index in quantized)
        if names := [name for name, _ in schemes.most_common() if name]:
            forms.append(f"{'/'.join(names)} in {side.upper()}")
    verb, article = ("is", "an") if len(quantized) == 1 else ("are", "a median")
    others = len(moved) - len(quantized)
    also = f"; {counted(others, 'other')} changed too" if others else ""
    return (
        f"Quantized: {len(quantized):,} of {counted(compared, 'tensor')} {verb} {listed(forms)}, "
        f"with {article} error of {percent(median_low(errors[np.isfinite(errors)]))}{also}"
    )


def _describe_damage(comparison: Comparison, moved: list[int], many: float) -> str | None:
    """Describes the NaN, Inf or zeroed tensors that only one side has, which make other statistics meaningless."""
    records = comparison.differences.records[[i for i in moved if comparison.pairs[i].group.role is not Role.MASK]]
    non_finite = {"A": records["nan_a"] + records["inf_a"], "B": records["nan_b"] + records["inf_b"]}
    squares = {"A": records["aa"], "B": records["bb"]}
    directions = ("B", "A"), ("A", "B")
    for side, other in directions:
        if broken := int(np.count_nonzero(non_finite[side] > non_finite[other])):
            opening = f"{counted(broken, 'tensor has', 'tensors have')} NaN or Inf in {side} but not in {other}"
            return f"{opening}; {len(moved):,} differ in all" if len(moved) > broken else opening
    for side, other in directions:
        zeroed = int(np.count_nonzero((squares[side] == 0) & (squares[other] > 0)))
        if zeroed >= max(many, len(moved)):
            return f"{counted(zeroed, 'tensor')} are all zeros in {side}"
    return None


def _describe_unmoved_blocks(summary: CompareSummary) -> str:
    """Returns the clause that names the blocks that did not move; empty if all moved."""
    stacks: dict[str, list[int]] = {}
    for name, pooled in summary.by_block.items():
        stack = name.rstrip("0123456789")
        blocks = stacks.setdefault(stack, [])
        if pooled.moved == 0:
            blocks.append(int(name[len(stack) :]))
    phrases = []
    for stack, blocks in stacks.items():
        if blocks:
            of_stack = f" of {stack.rstrip('./_')}" if stack and len(stacks) > 1 else ""
            phrases.append(numbered("block", sorted(blocks)) + of_stack)
    return f"; {listed(phrases)} did not change" if phrases else ""


def _describe_sameness(comparison: Comparison, compared: int, unpaired: list[str]) -> str:
    """Describes two models in which no compared value moved. `unpaired` counts the tensors that only one has."""
    pairs, records = comparison.pairs, comparison.differences.records
    same = [pairs[index] for index in comparison.having(*SAME_VALUES)]
    kept = same + [pairs[index] for index in comparison.having(*NEW_LAYOUT)]
    renamed = sum(pair.matched_by != "name" for pair in kept)
    opening = "Same weights" if same else "Same values in another layout"
    if unpaired:
        opening = f"The shared tensors have the same values{'' if same else ' in another layout'}"
    unqualified = opening
    if 2 * renamed > compared:
        opening += " under other names"
    if comparison.having("unread") or comparison.a.may_hide_tensors or comparison.b.may_hide_tensors:
        opening += " where they could be read"
    if any(records["changed"][i] and not comparison.is_within_rounding(i) for i in comparison.having("resized")):
        opening += " where the shapes agree"
    if casts := Counter(filter(None, map(_describe_cast, kept))):
        how, count = casts.most_common(1)[0]
        opening += f", {how}"
        if 2 * count < compared:
            opening += f" in {count:,} of {compared:,} tensors"
    elif unpaired and opening == unqualified and len(same) == sum(bool(pair.a and pair.b) for pair in pairs):
        opening = f"The {counted(len(same), 'shared tensor is', 'shared tensors are')} identical"
    elif same:
        floats = sum(pair.tensor.dtype.kind == "float" for pair in same)
        kinds = counted(len(same), "tensor")
        if 0 < floats < len(same):
            kinds = f"{counted(floats, 'float tensor')} and {len(same) - floats:,} more"
        opening += f": {kinds} {'is' if len(same) == 1 else 'are'} identical"
    if 2 * renamed <= compared and (by_content := sum(pair.matched_by == "content" for pair in kept)):
        opening += f", {by_content:,} of them under other names"
    return f"{opening}, but {listed(unpaired)}" if unpaired else opening


def _describe_cast(pair: Pair) -> str | None:
    a, b = pair.stored or (pair.a, pair.b)
    if a and b and a.dtype != b.dtype:
        return f"cast from {a.dtype.name} to {b.dtype.name}"
    return f"rounded to {pair.rounded_to.name}" if pair.rounded_to else None
