"""Measures the pairs and gives each its relation. Bytes are read again only where the first pass suggests a cause."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec import Struct

from tfdebug.analyzers.commands.compare.content_matching import similar_tensors
from tfdebug.analyzers.commands.compare.layouts import (
    FindPermutation,
    Layout,
    likely_rotaries,
    resembles,
    transpositions,
)
from tfdebug.analyzers.commands.compare.pairs import LOST_COSINE, MIN_VALUES_FOR_COSINE, NEW_LAYOUT, SAME_VALUES, Pair
from tfdebug.analyzers.commands.compare.report import ChangedElement
from tfdebug.analyzers.compute.kernels.difference import DIFFERENCE, EXAMPLES
from tfdebug.analyzers.compute.measure.differences import (
    Closeness,
    Differences,
    measure_differences,
    rounding_that_holds,
)
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.compute.tasks import Workspace
from tfdebug.analyzers.core.casts import float_range, precision_of
from tfdebug.analyzers.core.wording import counted, listed, percent, position
from tfdebug.analyzers.model.roles import MATRICES, Role
from tfdebug.loaders.tensors import views
from tfdebug.loaders.tensors.dtypes import Array, Record, to_float64
from tfdebug.loaders.tensors.tensor import Tensor

_SAME_MATRIX_COSINE = 0.9
"""The cosine from which a transposed view is taken for the same matrix, even if it was also trained."""
_IN_ORDER_COSINE = 0.99
"""A cosine that no matrix keeps with most of its rows out of place."""
_MIN_SCALE_TOLERANCE = 1e-5
"""The least tolerance within which B counts as a multiple of A.

Weight decay alone rounds at every step, so a float32 tensor ends this close to an exact multiple.
"""
_MAX_LISTED_ROWS = 4096


def measure_and_explain(pairs: Sequence[Pair], pool: Pool, closeness: Closeness | None) -> Differences:
    """Returns the differences of all pairs, and sets each pair's relation and explanation."""
    layouts = [_align(pair, pool) for pair in pairs]
    measured = [index for index, pair in enumerate(pairs) if pair.operands]
    differences = measure_differences([pair.operands for pair in pairs if pair.operands], pool, closeness)
    result = Differences(np.zeros(len(pairs), DIFFERENCE), np.ones(len(pairs)))
    result.records[measured], result.scales[measured] = differences.records, differences.scales
    del differences

    changed = result.records["changed"].tolist()
    for index in measured:
        _set_relation(pairs[index], layouts[index], result.records[index] if changed[index] else None)
    suspects = [(pairs[index], result.records[index]) for index in _kept_norm_or_direction(pairs, result)]
    _find_reorderings([pair for pair, record in suspects if _has_same_norm(pair, record)], pool)
    for pair, record in suspects:
        if pair.relation == "changed":
            _find_scale(pair, record, pool)
    _undo_rotary_permutations(pairs, result, pool)
    _find_rearrangements(pairs, result, pool)
    _describe_few_changes(pairs, result, pool)
    _find_pruning(pairs, result)
    for pair in pairs:
        if pair.matched_by == "similarity" and pair.relation in SAME_VALUES | NEW_LAYOUT:
            pair.matched_by = "content"  # every element has borne the guess out
    return result


def _align(pair: Pair, pool: Pool) -> str | None:
    """Sets the operands, or the relation if there are none. Returns the transposition that it took, if any."""
    a, b = pair.a, pair.b
    if a is None or b is None:
        pair.relation = "added" if a is None else "removed"
    elif reason := a.unreadable or b.unreadable:
        pair.explain(reason)
    elif a.shape == b.shape:
        pair.operands = a, b
    elif a.count == b.count and (layout := _best_layout(a, b, pool)):
        pair.operands = a, layout.b
        return layout.description
    else:
        pair.relation = "resized"
        if len(a.shape) == len(b.shape):
            shared = tuple(map(min, a.shape, b.shape))
            pair.operands = views.window(a, shared), views.window(b, shared)
    return None


def _best_layout(a: Tensor, b: Tensor, pool: Pool) -> Layout | None:
    """Returns the view of B in A's shape that is nearest to A, or None if none fits.

    A probe cannot choose between the views of a sparse tensor, so those are measured.
    """
    flat = Layout(views.reshaped(b, a.shape), "")
    layouts = [
        each for each in (flat, *transpositions(a, b)) if resembles(a, each.b, pool.workspace, _SAME_MATRIX_COSINE)
    ]
    if len(layouts) > 1:
        return layouts[measure_differences([(a, each.b) for each in layouts], pool).records["dd"].argmin()]
    if layouts:
        return layouts[0]
    return flat if [size for size in a.shape if size != 1] == [size for size in b.shape if size != 1] else None


def _set_relation(pair: Pair, transposition: str | None, record: Record | None) -> None:
    """Sets a measured pair's relation from the first pass. `record` is None if no element differs."""
    assert pair.a is not None and pair.b is not None  # noqa: PT018
    rounding = None if record is None else rounding_that_holds(pair.a.dtype, pair.b.dtype, record)
    same = record is None or rounding is not None
    if pair.relation == "resized":
        if pair.a.count and pair.b.count:
            pair.explain("the shared part is the same" if same else "the shared part changed too")
    elif pair.a.shape != pair.b.shape:
        how = transposition or "B is A reshaped"
        if same:
            pair.relation = "transposed" if transposition else "reshaped"
            pair.explain(how)
        else:
            pair.relation = "changed"
            pair.undone = "transposed" if transposition and pair.is_quantized else None
            pair.explain(f"{how}, and then changed")
    elif not same:
        pair.relation = "changed"
    elif record is None and pair.a.dtype == pair.b.dtype:
        pair.relation = "identical"
    else:
        pair.relation = "cast"
    if record is not None and rounding is not None:
        losses = [
            f"{record[key]:,} {text}"
            for key, text in (("overflowed", "overflowed"), ("flushed", "flushed to zero"))
            if record[key]
        ]
        pair.rounded_to = rounding.dtype
        subject = "A is B" if rounding.backward else "B is A"
        pair.explain(f"{subject} rounded to {rounding.dtype.name}" + (f" ({listed(losses)})" if losses else ""))


def _kept_norm_or_direction(pairs: Sequence[Pair], result: Differences) -> Iterator[int]:
    """Yields the indices of changed pairs that about kept their norm or direction. Training keeps neither exactly."""
    records = result.records
    with np.errstate(all="ignore"):
        loose = (np.abs(records["bb"] / records["aa"] - 1) < 0.15) | (np.abs(result.cosine) > 0.99)
    for index in np.flatnonzero(loose & (records["changed"] > 1)).tolist():
        pair = pairs[index]
        if pair.relation == "changed" and pair.a and pair.b and pair.a.shape == pair.b.shape:
            yield index


def _precision(pair: Pair) -> float:
    assert pair.operands is not None
    return max(precision_of(tensor.dtype) for tensor in pair.operands)


def _has_same_norm(pair: Pair, record: Record) -> bool:
    """Returns whether B has A's norm, as it would after a reordering.

    After a cast the norms agree only to its precision, so the change must also be far more than rounding.
    """
    assert pair.operands is not None
    aa, bb, dd = float(record["aa"]), float(record["bb"]), float(record["dd"])
    if pair.operands[0].dtype == pair.operands[1].dtype:
        has_non_finite = record["nan_a"] + record["inf_a"] > 0  # the sums then leave out different values
        return abs(bb - aa) <= 1e-12 * aa or (has_non_finite and dd > 0.01 * aa)
    return abs(bb - aa) <= _precision(pair) * aa and dd > (8 * _precision(pair)) ** 2 * aa


def _find_reorderings(pairs: list[Pair], pool: Pool) -> None:
    """Marks the pairs in which B is exactly A, transposed or permuted."""
    for pair in pairs:
        assert pair.operands is not None
        a, b = pair.operands
        for layout in (each for each in transpositions(a, b) if resembles(a, each.b, pool.workspace, 0.99)):
            (record,) = measure_differences([(a, layout.b)], pool).records
            if not record["changed"] or rounding_that_holds(a.dtype, b.dtype, record):
                pair.relation = "transposed"
                pair.explain(layout.description)
                break
    remaining = [
        (pair, FindPermutation(*pair.operands)) for pair in pairs if pair.relation == "changed" and pair.operands
    ]
    pool.expect(sum(task.nbytes for _, task in remaining))
    results = pool.map((task for _, task in remaining), lambda task: task.result_bytes)
    for (pair, _), found in zip(remaining, results, strict=True):
        if found:
            pair.relation = "permuted"
            pair.rotary_head_size = found.rotary_head_size
            pair.explain(found.description)


def _find_scale(pair: Pair, record: Record, pool: Pool) -> None:
    """Marks a pair as scaled if every element of B is the same multiple of A's."""
    assert pair.operands is not None
    aa, bb, ab = float(record["aa"]), float(record["bb"]), float(record["ab"])
    tolerance = max(2 * _precision(pair), _MIN_SCALE_TOLERANCE)
    if not aa or not bb:
        return
    scale = ab / aa
    squared_sine = 1 - scale * (ab / bb)
    if abs(scale - 1) <= 2 * tolerance or squared_sine > tolerance**2:
        return
    b = pair.operands[1]
    smallest_step = 2 * float_range(b.dtype).flush_up_to if b.dtype.kind == "float" else 0.0
    (check,) = measure_differences([pair.operands], pool, Closeness(tolerance, smallest_step, scale)).records
    if not check["not_close"]:
        pair.relation = "scaled"
        pair.scale = scale
        digits = max(round(-math.log10(tolerance)) + 1, 3)
        pair.explain(f"B is A times {scale:.{digits}g}")


def _undo_rotary_permutations(pairs: Sequence[Pair], result: Differences, pool: Pool) -> None:
    """Measures again, with the permutation undone, the matrices that were permuted for rotary and also changed.

    A converter permutes queries and keys and then quantizes them, so that no row is left exactly as it was.
    """
    cosines = result.cosine
    for index in np.flatnonzero(cosines < _IN_ORDER_COSINE).tolist():
        pair = pairs[index]
        if pair.relation != "changed" or not (pair.is_quantized or pair.is_renamed) or not pair.operands:
            continue
        a, b = pair.operands
        rotaries = list(likely_rotaries(a, b, pool.workspace)) if len(a.shape) == 2 else []
        if not rotaries:
            continue
        again = measure_differences([(a, rotary.undo(b)) for rotary in rotaries], pool)
        best = int(np.nan_to_num(again.cosine).argmax())
        if again.cosine[best] >= max(_SAME_MATRIX_COSINE, (1 + cosines[index]) / 2):
            result.records[index], result.scales[index] = again.records[best], again.scales[best]
            pair.operands = a, rotaries[best].undo(b)
            pair.undone = "permuted"
            pair.rotary_head_size = rotaries[best].head_size
            pair.explain(f"{rotaries[best].describe('rows')}; the statistics are computed with that undone")


def _find_rearrangements(pairs: Sequence[Pair], result: Differences, pool: Pool) -> None:
    """Looks for the old values of the matrices that are nothing like their old selves, before they are called new."""
    records = result.records
    is_lost = (np.abs(result.cosine) < LOST_COSINE) & (records["count"] >= MIN_VALUES_FOR_COSINE)
    lost: dict[int, Tensor] = {}
    for index in np.flatnonzero(is_lost).tolist():
        pair = pairs[index]
        if pair.relation != "changed" or pair.group.role not in MATRICES or not pair.operands:
            continue
        a, b = pair.operands
        is_square = a.shape == a.shape[::-1] and len(a.shape) == 2
        if is_square and resembles(a, flipped := views.transposed(b), pool.workspace, _SAME_MATRIX_COSINE):
            again = measure_differences([(a, flipped)], pool)
            if again.cosine[0] >= _SAME_MATRIX_COSINE:
                records[index], result.scales[index] = again.records[0], again.scales[0]
                pair.operands = a, flipped
                pair.is_rearranged = not pair.is_quantized
                pair.undone = "transposed" if pair.is_quantized else None
                pair.explain("B is A transposed, and then changed")
                continue
        lost[index] = b
    if lost:
        _trace_lost_values(pairs, lost, records, pool)


def _trace_lost_values(pairs: Sequence[Pair], lost: dict[int, Tensor], records: Array, pool: Pool) -> None:
    """Marks as rearranged the lost matrices whose values lie under another name, or else that kept their norm.

    `lost` holds B's side of each pair to trace.
    """
    olds = {i: pair.a for i, pair in enumerate(pairs) if pair.a and (i in lost or pair.b is None)}
    news = lost | {i: pair.b for i, pair in enumerate(pairs) if pair.b and pair.a is None}
    for old, new in similar_tensors(olds, news, pool.workspace.reader):
        if old != new and new in lost:
            pairs[new].is_rearranged = True
            pairs[new].explain(f"B's values resemble those of {olds[old].name} in A")
        elif old != new and old in lost:
            pairs[old].is_rearranged = True
            pairs[old].explain(f"A's values resemble those of {news[new].name} in B")
    for index in lost:
        aa, bb = records["aa"][index], records["bb"][index]
        if not pairs[index].is_rearranged and abs(bb - aa) <= 1e-12 * aa:
            pairs[index].is_rearranged = True
            pairs[index].explain("B has exactly A's norm, so it is probably A in another order or with other signs")


def _find_pruning(pairs: Sequence[Pair], result: Differences) -> None:
    """Marks the pairs in which B only sets some of A's values to zero.

    Then A·B is B·B, and the rest of A·A is in the differences.
    """
    records = result.records
    with np.errstate(all="ignore"):
        fits = (np.abs(records["ab"] / records["bb"] - 1) < 1e-12) & (records["dd"] > 1e-6 * records["aa"])
    for index in np.flatnonzero(fits & (records["changed"] > EXAMPLES)).tolist():
        pair = pairs[index]
        if pair.relation == "changed" and pair.tensor.dtype.kind == "float":
            pair.is_pruned = True
            pair.explain(f"{percent(records['changed'][index] / records['count'][index])} of it was set to zero")


def _describe_few_changes(pairs: Sequence[Pair], result: Differences, pool: Pool) -> None:
    """Lists the changed elements of a pair, or the changed rows of an embedding or head, where they are few."""
    records = result.records
    for index in np.flatnonzero((records["changed"] > 0) & (4 * records["changed"] <= records["count"])).tolist():
        pair, record = pairs[index], records[index]
        if pair.relation not in ("changed", "resized") or pair.operands is None:
            continue
        a, b = pair.operands
        if record["changed"] <= EXAMPLES:
            pair.elements = [
                _changed_element(a, b, flat, pool.workspace)
                for flat in record["examples"][: record["changed"]].tolist()
            ]
            flips = sum(element.flipped_bit is not None for element in pair.elements)
            by_one_bit = f", {flips} by a single bit" if flips else ""
            pair.explain(f"{counted(len(pair.elements), 'element')} changed{by_one_bit}")
        elif (
            pair.group.role in (Role.EMBEDDING, Role.HEAD)
            and len(a.shape) == 2
            and record["changed"] <= _MAX_LISTED_ROWS * a.shape[1]
        ):
            (pair.rows,) = pool.map([_ChangedRows(a, b)])
            if pair.rows:
                pair.explain(f"only {counted(len(pair.rows), 'row')} changed")


def _changed_element(a: Tensor, b: Tensor, flat_index: int, workspace: Workspace) -> ChangedElement:
    stored = [workspace.reader.read(tensor, flat_index, flat_index + 1).copy() for tensor in (a, b)]
    values = [float(to_float64(each, tensor.dtype)[0]) for each, tensor in zip(stored, (a, b), strict=True)]
    flipped = int.from_bytes(stored[0].tobytes(), "little") ^ int.from_bytes(stored[1].tobytes(), "little")
    bit = flipped.bit_length() - 1 if a.dtype == b.dtype and flipped.bit_count() == 1 else None
    old, new = (value if math.isfinite(value) else None for value in values)
    return ChangedElement(position(flat_index, a.shape), old, new, bit)


class _ChangedRows(Struct, frozen=True):
    """A task that finds the rows in which two matrices differ."""

    a: Tensor
    b: Tensor

    @property
    def nbytes(self) -> int:
        return self.a.nbytes + self.b.nbytes

    def run(self, workspace: Workspace) -> list[int] | None:
        """Returns the changed rows, or None if they turn out to be many."""
        rows: set[int] = set()
        for start, stored_a, stored_b in workspace.paired_blocks(self.a, self.b):
            if self.a.dtype != self.b.dtype or stored_a.tobytes() != stored_b.tobytes():
                x, y = to_float64(stored_a, self.a.dtype), to_float64(stored_b, self.b.dtype)
                places = np.flatnonzero((x != y) & ~(np.isnan(x) & np.isnan(y)))
                rows.update(((start + places) // self.a.shape[1]).tolist())
                if len(rows) > min(_MAX_LISTED_ROWS, self.a.shape[0] // 2):
                    return None
        return sorted(rows)
