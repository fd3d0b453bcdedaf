"""Turns a comparison into the report's records."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import TypeVar

import numpy as np

from tfdebug.analyzers.commands.compare.headline import headline
from tfdebug.analyzers.commands.compare.pairs import MOVED, SAME_VALUES, Comparison
from tfdebug.analyzers.commands.compare.quantization import errors_by_type
from tfdebug.analyzers.commands.compare.report import (
    CompareSummary,
    ConversionSummary,
    GroupChange,
    PooledChange,
    TensorChange,
)
from tfdebug.analyzers.core.columns import MAX_GROUPS, to_optional_list
from tfdebug.analyzers.core.statistics import median_low
from tfdebug.analyzers.core.wording import valid_text

Key = TypeVar("Key", bound=Hashable)


def tensor_records(comparison: Comparison, indices: list[int]) -> list[TensorChange]:
    """Returns the report's row for each of these pairs."""
    pairs = [comparison.pairs[index] for index in indices]
    records = comparison.differences.records[indices]
    measured = np.array([pair.operands is not None for pair in pairs], np.bool_)
    is_real = np.array([all(t.dtype.kind != "complex" for t in pair.operands or ()) for pair in pairs], np.bool_)
    relative_l2 = np.array([comparison.relative_l2[index] for index in indices])
    cosine = np.array([comparison.cosine[index] for index in indices])
    stats = zip(
        to_optional_list(records["count"], measured),
        to_optional_list(records["changed"], measured),
        to_optional_list(np.where(measured, records["largest"], np.nan)),
        to_optional_list(np.where(measured, relative_l2, np.nan)),
        to_optional_list(np.where(is_real, cosine, np.nan)),
        strict=True,
    )
    return [
        TensorChange(
            pair.name,
            pair.b.name if pair.b else None,
            pair.reported_relation,
            pair.matched_by,
            pair.group.role,
            pair.group.pattern,
            pair.numbers[0] if pair.numbers else None,
            a.dtype.name if a else None,
            b.dtype.name if b else None,
            a.shape if a else None,
            b.shape if b else None,
            *own,
            pair.scale,
            pair.explanation,
            pair.elements,
            pair.rows,
            pair.convention.name if pair.convention else None,
            a.quantization if a else None,
            b.quantization if b else None,
            pair.expected_error,
        )
        for pair, own in zip(pairs, stats, strict=True)
        for a, b in [pair.stored or (pair.a, pair.b)]
    ]


def _pooled_by(comparison: Comparison, keys: Sequence[Key | None]) -> dict[Key, PooledChange]:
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
    labels = labels[kept]
    records = comparison.differences.records
    scales = comparison.differences.scales[kept]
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
        relative_l2 = np.where(dd == 0, 0, np.sqrt(dd / aa))
        cosine = np.clip(ab / np.sqrt(aa) / np.sqrt(bb), -1, 1)
    columns = [to_optional_list(column) for column in (*counts, largest, relative_l2, cosine)]
    return dict(zip(places, map(PooledChange, *columns), strict=True))


def summarise(comparison: Comparison) -> CompareSummary:
    """Pools the differences over the model, and by role, block and group, and adds the headline."""
    pairs = comparison.pairs
    sizes = np.array([comparison.relative_l2[index] for index in comparison.having(*MOVED)])
    by_cell = _pooled_by(
        comparison, [(pair.group.pattern, pair.numbers[0]) if pair.numbers else None for pair in pairs]
    )
    cells: dict[str, dict[int, float | None]] = {}
    for (pattern, block), pooled in by_cell.items():
        cells.setdefault(pattern, {})[block] = pooled.relative_l2
    roles = {pair.group.pattern: pair.group.role for pair in pairs}
    listed_groups = set(roles)
    if len(roles) > MAX_GROUPS:
        counts = Counter({pair.group.pattern: pair.tensor.count for pair in pairs})
        listed_groups = {pattern for pattern, _ in counts.most_common(MAX_GROUPS)}
    groups = _pooled_by(
        comparison, [pair.group.pattern if pair.group.pattern in listed_groups else None for pair in pairs]
    )
    blocks = [
        f"{pair.group.stack[:-1]}{pair.numbers[0]}" if pair.is_learned and pair.numbers and pair.group.stack else None
        for pair in pairs
    ]
    summary = CompareSummary(
        relations=dict(Counter(pair.reported_relation for pair in pairs).most_common()),
        matched_by=dict(Counter(pair.matched_by for pair in pairs if pair.matched_by).most_common()),
        median_relative_l2=median_low(sizes[np.isfinite(sizes)]) if np.isfinite(sizes).any() else None,
        model=_pooled_by(comparison, [pair.is_learned or None for pair in pairs]).get(True),
        by_role=_pooled_by(comparison, [pair.group.role.value for pair in pairs]),
        by_block=_pooled_by(comparison, blocks) if len(set(blocks)) <= MAX_GROUPS else {},
        groups=[
            GroupChange(
                group=pattern,
                role=roles[pattern],
                pooled=pooled,
                blocks=list(cells.get(pattern, {})),
                block_relative_l2=list(cells.get(pattern, {}).values()),
            )
            for pattern, pooled in groups.items()
        ],
        quantization=errors_by_type(comparison),
        conversion=_summarise_conversion(comparison),
    )
    summary.headline = headline(comparison, summary)
    return summary


def _summarise_conversion(comparison: Comparison) -> ConversionSummary | None:
    if (conversion := comparison.conversion) is None or comparison.is_unrelated:
        return None
    return ConversionSummary(
        format=conversion.format,
        source="B" if conversion.source_side else "A",
        architecture=conversion.architecture,
        not_checked=[valid_text(reason) for reason in conversion.not_checked],
        conventions=dict(Counter(pair.convention.name for pair in comparison.pairs if pair.convention)),
        faults=[valid_text(fault.cause) for fault in conversion.faults],
    )
