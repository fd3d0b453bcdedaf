"""Turns a comparison into the report's records, and its opening sentence."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import TypeVar

import numpy as np

from tfdebug.analyzers.comparison.pairs import MOVED, NEW_LAYOUT, SAME_VALUES, Comparison
from tfdebug.analyzers.comparison.records import CompareSummary, GroupChange, PooledChange, TensorChange
from tfdebug.analyzers.robust import median
from tfdebug.analyzers.weights.tabulate import MOST_GROUPS, optional
from tfdebug.analyzers.wording import counted, listed, percent, ranges

Key = TypeVar("Key", bound=Hashable)

_MANY = 0.2
"""When this share of the tensors has moved, the model was trained; fewer are an edit or damage."""


def tensor_records(comparison: Comparison, indices: list[int]) -> list[TensorChange]:
    pairs, records = [comparison.pairs[index] for index in indices], comparison.differences.records[indices]
    measured = np.array([pair.operands is not None for pair in pairs], np.bool_)
    is_real = np.array([all(t.dtype.kind != "complex" for t in pair.operands or ()) for pair in pairs], np.bool_)
    relative_l2, cosine = (
        np.array([column[i] for i in indices]) for column in (comparison.relative_l2, comparison.cosine)
    )
    figures = zip(
        optional(records["count"], measured),
        optional(records["changed"], measured),
        optional(np.where(measured, records["largest"], np.nan)),
        optional(np.where(measured, relative_l2, np.nan)),
        optional(np.where(is_real, cosine, np.nan)),
        strict=True,
    )
    return [
        TensorChange(
            pair.name,
            pair.b.name if pair.b else None,
            pair.relation,
            pair.matched_by,
            pair.group.role,
            pair.group.pattern,
            pair.numbers[0] if pair.numbers else None,
            pair.a.dtype.name if pair.a else None,
            pair.b.dtype.name if pair.b else None,
            pair.a.shape if pair.a else None,
            pair.b.shape if pair.b else None,
            *own,
            pair.scale,
            pair.explanation,
            pair.elements,
            pair.rows,
        )
        for pair, own in zip(pairs, figures, strict=True)
    ]


def _pool(comparison: Comparison, keys: Sequence[Key | None]) -> dict[Key, PooledChange]:
    """Pools the measured pairs by key, leaving out None."""
    places: dict[Key, int] = {}
    pairs = comparison.pairs
    labels = np.array(
        [
            -1 if key is None or pair.operands is None else places.setdefault(key, len(places))
            for key, pair in zip(keys, pairs, strict=True)
        ],
        np.intp,
    )
    kept = labels >= 0
    labels, records, scales = labels[kept], comparison.differences.records, comparison.differences.scales[kept]
    unit = np.full(len(places), np.inf)
    np.minimum.at(unit, labels, scales)
    weights = (unit[labels] / scales) ** 2
    aa, bb, ab, dd = (
        np.bincount(labels, records[name][kept] * weights, len(places)) for name in ("aa", "bb", "ab", "dd")
    )
    moved = np.array([pair.relation not in SAME_VALUES for pair in pairs], np.bool_)
    counts = [
        np.bincount(labels, column[kept], len(places)).astype(np.int64)
        for column in (kept, moved, records["count"], records["changed"])
    ]
    largest = np.zeros(len(places))
    np.maximum.at(largest, labels, records["largest"][kept])
    with np.errstate(all="ignore"):
        figures = (largest, np.where(dd == 0, 0, np.sqrt(dd / aa)), np.clip(ab / np.sqrt(aa) / np.sqrt(bb), -1, 1))
    return dict(zip(places, map(PooledChange, *map(optional, (*counts, *figures))), strict=True))


def summarise(comparison: Comparison) -> CompareSummary:
    pairs = comparison.pairs
    sizes = np.array([comparison.relative_l2[index] for index in comparison.having(*MOVED)])
    by_cell = _pool(comparison, [(pair.group.pattern, pair.numbers[0]) if pair.numbers else None for pair in pairs])
    cells: dict[str, dict[int, float | None]] = {}
    for (pattern, block), pooled in by_cell.items():
        cells.setdefault(pattern, {})[block] = pooled.relative_l2
    roles = {pair.group.pattern: pair.group.role for pair in pairs}
    largest = Counter(
        {pair.group.pattern: pair.tensor.count for pair in pairs} if len(roles) > MOST_GROUPS else roles.keys()
    )
    listed_groups = dict(largest.most_common(MOST_GROUPS))
    groups = _pool(comparison, [pair.group.pattern if pair.group.pattern in listed_groups else None for pair in pairs])
    blocks = [
        f"{pair.group.stack[:-1]}{pair.numbers[0]}" if pair.is_learned and pair.numbers and pair.group.stack else None
        for pair in pairs
    ]
    summary = CompareSummary(
        relations=dict(Counter(pair.relation for pair in pairs).most_common()),
        matched_by=dict(Counter(pair.matched_by for pair in pairs if pair.matched_by).most_common()),
        median_relative_l2=median(sizes[np.isfinite(sizes)]) if np.isfinite(sizes).any() else None,
        model=_pool(comparison, [pair.is_learned or None for pair in pairs]).get(True),
        by_role=_pool(comparison, [pair.group.role.value for pair in pairs]),
        by_block=_pool(comparison, blocks) if len(set(blocks)) <= MOST_GROUPS else {},
        groups=[
            GroupChange(pattern, roles[pattern], pooled, [*cells.get(pattern, {})], [*cells.get(pattern, {}).values()])
            for pattern, pooled in groups.items()
        ],
    )
    summary.headline = _headline(comparison, summary)
    return summary


def _headline(comparison: Comparison, summary: CompareSummary) -> str:
    if comparison.is_unrelated:
        return "Unrelated models: they have no weights in common."
    relations = Counter(summary.relations)
    compared = sum(relations[relation] for relation in SAME_VALUES | NEW_LAYOUT | MOVED)
    rest = [f"{relations[relation]:,} {relation}" for relation in ("transposed", "permuted", "reshaped", "resized")]
    rest += [
        f"{relations['removed']:,} only in A",
        f"{relations['added']:,} only in B",
        f"{relations['unread']:,} not read",
    ]
    rest = [phrase for phrase in rest if not phrase.startswith("0 ")]
    if not compared:
        return f"No tensor could be compared{f': {listed(rest, most=7)}' if rest else ''}."
    is_partial = bool(relations["unread"]) or comparison.a.may_hide_tensors or comparison.b.may_hide_tensors
    opening = _change(comparison, summary, compared) or _sameness(comparison, summary, compared, is_partial)
    return f"{opening}{f'; {listed(rest, most=7)}' if rest else ''}."


def _change(comparison: Comparison, summary: CompareSummary, compared: int) -> str | None:
    moved, merges = comparison.having(*MOVED), comparison.merges or []
    if merges and all(merge.outcome == "merged" for merge in merges):
        return f"Merged: B is A plus the adapter in {counted(len(merges), 'weight')}"
    if merges and not moved:
        return "The merge applied nothing: B has A's weights"
    if not moved:
        return None
    size = "" if summary.median_relative_l2 is None else f", by {percent(summary.median_relative_l2)}"
    size += " at the median" * (bool(size) and len(moved) > 1)
    schemes = Counter(b.encoding for index in moved if (b := comparison.pairs[index].b) and b.encoding)
    if 2 * schemes.total() > len(moved) and not any(pair.a and pair.a.encoding for pair in comparison.pairs):
        return f"Quantized to {listed(list(schemes))}: {len(moved):,} of {compared:,} tensors are off{size}"
    is_dense = sum(comparison.pairs[i].relation == "changed" and comparison.pairs[i].elements is None for i in moved)
    if is_dense < max(2, _MANY * compared):
        if len(moved) == 1:
            pair = comparison.pairs[moved[0]]
            how = f" ({pair.explanation})" if pair.explanation else size
            return f"One of {counted(compared, 'tensor')} differs: {pair.name}{how}"
        return f"{len(moved):,} of {compared:,} tensors differ{size}"
    return f"Fine-tuned: {len(moved):,} of {compared:,} tensors moved{size}{_still_blocks(summary)}"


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


def _sameness(comparison: Comparison, summary: CompareSummary, compared: int, is_partial: bool) -> str:
    same = [comparison.pairs[index] for index in comparison.having(*SAME_VALUES)]
    renamed = 2 * summary.matched_by.get("name", 0) < compared
    opening = f"Same weights{' under other names' * renamed}{' where they could be read' * is_partial}"
    casts = Counter(
        (p.a.dtype.name, p.b.dtype.name, p.explanation or "") for p in same if p.relation == "cast" and p.a and p.b
    )
    if casts:
        old, new, explanation = casts.most_common(1)[0][0]
        how = f"cast from {old} to {new}" if old != new else explanation.removeprefix("B is A ").partition(" (")[0]
        return f"{opening}, {how}" + (
            f" in {casts.total():,} of {compared:,} tensors" if 2 * casts.total() < compared else ""
        )
    floats = sum(pair.tensor.dtype.kind == "float" for pair in same)
    kinds = (
        f"{counted(floats, 'float tensor')} and {len(same) - floats:,} more"
        if 0 < floats < len(same)
        else counted(len(same), "tensor")
    )
    return f"{opening}: {kinds} {'is' if len(same) == 1 else 'are'} identical"
