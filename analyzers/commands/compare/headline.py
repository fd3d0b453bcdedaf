"""The sentence that opens the report."""

from collections import Counter

import numpy as np

from tfdebug.analyzers.commands.compare.auxiliary_weights import top_key
from tfdebug.analyzers.commands.compare.pairs import MOVED, NEW_LAYOUT, SAME_VALUES, Comparison, Pair
from tfdebug.analyzers.commands.compare.report import CompareSummary
from tfdebug.analyzers.core.statistics import median
from tfdebug.analyzers.core.wording import counted, listed, percent, ranges
from tfdebug.analyzers.model.roles import MATRICES, Role

_MANY = 0.2
"""When this share of the tensors has moved, the model was trained; fewer are an edit or damage."""
_FAR = 0.75
"""A median relative change that fine-tuning does not reach. Independent weights are 1.41 apart."""
_ASIDES = {
    "transposed": "transposed",
    "permuted": "permuted",
    "reshaped": "reshaped",
    "resized": "resized",
    "removed": "only in A",
    "added": "only in B",
    "unread": "not read",
}


def headline(comparison: Comparison, summary: CompareSummary) -> str:
    if comparison.undecoded:
        return _undecoded(comparison)
    if comparison.is_unrelated:
        return "Unrelated models: they have no weights in common."
    compared = len(comparison.having(*SAME_VALUES, *NEW_LAYOUT, *MOVED))
    counts = Counter(summary.relations) + Counter(pair.undone for pair in comparison.pairs if pair.undone)
    asides = [f"{counts[relation]:,} {words}" for relation, words in _ASIDES.items() if relation in counts]
    if rearranged := sum(pair.is_rearranged and pair.relation not in NEW_LAYOUT for pair in comparison.pairs):
        asides.insert(0, f"{rearranged:,} rearranged")
    if compared:
        opening = _merge(comparison) or _change(comparison, summary, compared) or _sameness(comparison, compared)
    else:
        opening = "No tensor has a counterpart of its size"
        if "unread" in counts:
            opening = "No tensor could be compared"
    if beside := _beside(comparison):
        opening = opening.replace("Same weights", "Same model").replace("the same weights", "the same model")
    return "; ".join(filter(None, (opening, listed(asides, most=8), beside))) + "."


def _beside(comparison: Comparison) -> str | None:
    pairs = comparison.beside.pairs if comparison.beside else []
    if not (names := [pair.name for pair in pairs if pair.relation not in (*SAME_VALUES, "unread")]):
        return None
    share = f"{len(names):,} of {counted(len(pairs), 'tensor')} {'differs' if len(names) == 1 else 'differ'}"
    return f"beside the model, {share} ({listed([*dict.fromkeys(map(top_key, names))])})"


def _undecoded(comparison: Comparison) -> str:
    sides = listed(comparison.undecoded)
    same, compared = len(comparison.having(*SAME_VALUES)), len(comparison.having(*SAME_VALUES, *NEW_LAYOUT, *MOVED))
    rest = f"; {same:,} of {counted(compared, 'other tensor')} {'is' if same == 1 else 'are'} the same" * (compared > 0)
    return f"Quantized: the codes in {sides} are not decoded, so those weights could not be compared{rest}."


def _merge(comparison: Comparison) -> str | None:
    if not (merges := comparison.merges):
        return None
    if wrong := sum(merge.outcome != "merged" for merge in merges):
        if not comparison.having(*MOVED):
            return "The merge applied nothing: B has A's weights"
        return f"Not a faithful merge: B is not A plus the adapter in {wrong:,} of {counted(len(merges), 'weight')}"
    merged = f"B is A plus the adapter in {counted(len(merges), 'weight')}"
    if others := len(comparison.moved_outside_adapter()):
        return f"More than a merge: {merged}, and {counted(others, 'other tensor')} moved"
    return f"Merged: {merged}"


def _change(comparison: Comparison, summary: CompareSummary, compared: int) -> str | None:
    if not (moved := comparison.having(*MOVED)):
        return None
    pairs, typical = [comparison.pairs[index] for index in moved], summary.median_relative_l2
    share, many = f"{len(moved):,} of {compared:,} tensors", max(2, _MANY * compared)
    size = f", by {percent(typical)}{' at the median' * (len(moved) > 1)}" if typical else ""
    if damage := _damage(comparison, moved, many):
        return damage
    lost = sum(map(comparison.has_lost_resemblance, moved))
    matrices = sum(pair.group.role in MATRICES and pair.operands is not None for pair in comparison.pairs)
    is_far_apart = lost >= max(2, _MANY * matrices)
    if not is_far_apart and (quantization := _quantization(comparison, moved, compared)):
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
        return f"Far apart: {share} differ, and {lost:,} of {matrices:,} matrices are nothing like their namesakes"
    if sum(map(comparison.seems_trained, moved)) < many or (typical or 0) > _FAR:
        return f"{share} differ{size}"
    return f"Fine-tuned: {share} moved{size}{_still_blocks(summary)}"


def _quantization(comparison: Comparison, moved: list[int], compared: int) -> str | None:
    quantized = [index for index in moved if comparison.pairs[index].is_quantized]
    errors = np.array([comparison.relative_l2[index] for index in quantized])
    if 2 * len(quantized) <= len(moved) or not np.isfinite(errors).any():
        return None
    forms = []
    for side in "ab":
        schemes = Counter(getattr(comparison.pairs[index], side).quantization for index in quantized)
        if names := [name for name, _ in schemes.most_common() if name]:
            forms.append(f"{'/'.join(names)} in {side.upper()}")
    one, others = len(quantized) == 1, len(moved) - len(quantized)
    return (
        f"Quantized: {len(quantized):,} of {counted(compared, 'tensor')} {'is' if one else 'are'} {listed(forms)}, "
        f"with {'an' if one else 'a median'} error of {percent(median(errors[np.isfinite(errors)]))}"
        + (f"; {counted(others, 'other')} moved too" if others else "")
    )


def _damage(comparison: Comparison, moved: list[int], many: float) -> str | None:
    """NaN and zeros leave the other figures meaningless."""
    records = comparison.differences.records[[i for i in moved if comparison.pairs[i].group.role is not Role.MASK]]
    holes = {side: records[f"nan_{side}"] + records[f"inf_{side}"] for side in "ab"}
    for side, other in ("ba", "ab"):
        if broken := int(np.count_nonzero(holes[side] > holes[other])):
            opening = f"{side.upper()} has NaN or Inf that {other.upper()} lacks in {counted(broken, 'tensor')}"
            return f"{opening}, of {len(moved):,} that differ" if len(moved) > broken else opening
    for side, other in ("ba", "ab"):
        if (zeroed := np.count_nonzero((records[side * 2] == 0) & (records[other * 2] > 0))) >= max(many, len(moved)):
            return f"{counted(int(zeroed), 'tensor')} are all zeros in {side.upper()}"
    return None


def _still_blocks(summary: CompareSummary) -> str:
    stacks: dict[str, list[int]] = {}
    for name, pooled in summary.by_block.items():
        stack = name.rstrip("0123456789")
        stacks.setdefault(stack, []).extend([int(name[len(stack) :])] * (pooled.moved == 0))
    phrases = [
        f"block{'s' * (len(blocks) > 1)} {ranges(sorted(blocks))}"
        + (f" of {stack.rstrip('./_')}" if len(stacks) > 1 else "")
        for stack, blocks in stacks.items()
        if blocks
    ]
    return f"; {listed(phrases)} did not" if phrases else ""


def _sameness(comparison: Comparison, compared: int) -> str:
    pairs, records = comparison.pairs, comparison.differences.records
    same = [pairs[index] for index in comparison.having(*SAME_VALUES)]
    kept = same + [pairs[index] for index in comparison.having(*NEW_LAYOUT)]
    renamed = sum(pair.matched_by != "name" for pair in kept)
    opening = "Same weights" if same else "Same values in another layout"
    if 2 * renamed > compared:
        opening += " under other names"
    if comparison.having("unread") or comparison.a.may_hide_tensors or comparison.b.may_hide_tensors:
        opening += " where they could be read"
    if any(records["changed"][i] and not comparison.is_within_rounding(i) for i in comparison.having("resized")):
        opening += " where the shapes agree"
    if casts := Counter(filter(None, map(_cast, kept))):
        how, count = casts.most_common(1)[0]
        opening += f", {how}" + f" in {count:,} of {compared:,} tensors" * (2 * count < compared)
    elif same:
        floats = sum(pair.tensor.dtype.kind == "float" for pair in same)
        kinds = counted(len(same), "tensor")
        if 0 < floats < len(same):
            kinds = f"{counted(floats, 'float tensor')} and {len(same) - floats:,} more"
        opening += f": {kinds} {'is' if len(same) == 1 else 'are'} identical"
    if 2 * renamed <= compared and (by_content := sum(pair.matched_by == "content" for pair in kept)):
        opening += f", {by_content:,} of them under other names"
    return opening


def _cast(pair: Pair) -> str | None:
    if pair.a and pair.b and pair.a.dtype != pair.b.dtype:
        return f"cast from {pair.a.dtype.name} to {pair.b.dtype.name}"
    return f"rounded to {pair.rounded_to.name}" if pair.rounded_to else None
