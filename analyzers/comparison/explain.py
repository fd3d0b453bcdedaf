"""Measures the pairs and gives each its relation. Bytes are read again only where the first pass gives grounds."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec import Struct

from tfdebug.analyzers.casts import float_range, precision_of
from tfdebug.analyzers.comparison.differences import Closeness, Differences, measure_differences, rounding_that_holds
from tfdebug.analyzers.comparison.layouts import FindPermutation, resembles, transpositions
from tfdebug.analyzers.comparison.pairs import Pair
from tfdebug.analyzers.comparison.records import ChangedElement
from tfdebug.analyzers.kernels.difference import DIFFERENCE, EXAMPLES
from tfdebug.analyzers.kernels.jit import Record
from tfdebug.analyzers.pool import Pool, Workspace
from tfdebug.analyzers.roles import Role
from tfdebug.analyzers.wording import counted, listed, position
from tfdebug.loaders import views
from tfdebug.loaders.dtypes import to_float64
from tfdebug.loaders.tensor import Tensor

_SAME_MATRIX = 0.9
"""The cosine from which a transposed view is taken for the same matrix, even if it was also trained."""
_LOOSEST_SCALE_FIT = 1e-5
"""Weight decay alone rounds at every step, so a float32 tensor ends this close to an exact multiple."""
_MOST_ROWS = 4096


def measure_and_explain(pairs: Sequence[Pair], pool: Pool, closeness: Closeness | None) -> Differences:
    layouts = [_align(pair, pool.workspace) for pair in pairs]
    measured = [index for index, pair in enumerate(pairs) if pair.operands]
    partial = measure_differences([pair.operands for pair in pairs if pair.operands], pool, closeness)
    result = Differences(np.zeros(len(pairs), DIFFERENCE), np.ones(len(pairs)))
    result.records[measured], result.scales[measured] = partial.records, partial.scales
    del partial

    changed = result.records["changed"].tolist()
    for index in measured:
        _settle(pairs[index], layouts[index], result.records[index] if changed[index] else None)
    suspects = [(pairs[index], result.records[index]) for index in _with_grounds(pairs, result)]
    _find_reorderings([pair for pair, record in suspects if _has_same_norm(pair, record)], pool)
    for pair, record in suspects:
        if pair.relation == "changed":
            _find_scale(pair, record, pool)
    _describe_few_changes(pairs, result, pool)
    return result


def _align(pair: Pair, workspace: Workspace) -> str | None:
    """Sets the operands, or the relation if there are none. Returns the transposition that it took, if any."""
    a, b = pair.a, pair.b
    if a is None or b is None:
        pair.relation = "added" if a is None else "removed"
    elif reason := a.unreadable or b.unreadable:
        pair.explain(reason)
    elif a.shape == b.shape:
        pair.operands = a, b
    else:
        if a.count == b.count:
            if resembles(a, flat := views.reshaped(b, a.shape), workspace, _SAME_MATRIX):
                pair.operands = a, flat
                return None
            for layout in transpositions(a, b):
                if resembles(a, layout.b, workspace, _SAME_MATRIX):
                    pair.operands = a, layout.b
                    return layout.description
        pair.relation = "resized"
        if len(a.shape) == len(b.shape):
            shared = tuple(map(min, a.shape, b.shape))
            pair.operands = views.window(a, shared), views.window(b, shared)
    return None


def _settle(pair: Pair, transposition: str | None, record: Record | None) -> None:
    """`record` is None if no element differs."""
    assert pair.a is not None and pair.b is not None  # noqa: PT018
    rounding = None if record is None else rounding_that_holds(pair.a.dtype, pair.b.dtype, record)
    same = record is None or rounding is not None
    if pair.relation == "resized":
        pair.explain("the shared part is the same" if same else "the shared part changed too")
    elif pair.a.shape != pair.b.shape:
        pair.relation = "changed" if not same else "transposed" if transposition else "reshaped"
        pair.explain((transposition or "B is A reshaped") + ("" if same else ", and then changed"))
    else:
        pair.relation = (
            "changed" if not same else "identical" if record is None and pair.a.dtype == pair.b.dtype else "cast"
        )
    if record is not None and rounding is not None:
        losses = [
            f"{record[key]:,} {text}"
            for key, text in (("overflowed", "overflowed"), ("flushed", "flushed to zero"))
            if record[key]
        ]
        subject = "A is B" if rounding.backward else "B is A"
        pair.explain(f"{subject} rounded to {rounding.dtype.name}" + (f" ({listed(losses)})" if losses else ""))


def _with_grounds(pairs: Sequence[Pair], result: Differences) -> Iterator[int]:
    """Changed pairs that kept their norm or their direction. Training does neither exactly."""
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
    """After a cast the norms agree only to its precision, so the change must also be far more than rounding."""
    assert pair.operands is not None
    aa, bb, dd = float(record["aa"]), float(record["bb"]), float(record["dd"])
    if pair.operands[0].dtype == pair.operands[1].dtype:
        has_holes = record["nan_a"] + record["inf_a"] > 0  # the sums then leave out different values
        return abs(bb - aa) <= 1e-12 * aa or (has_holes and dd > 0.01 * aa)
    return abs(bb - aa) <= _precision(pair) * aa and dd > (8 * _precision(pair)) ** 2 * aa


def _find_reorderings(pairs: list[Pair], pool: Pool) -> None:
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
            pair.relation, pair.rotary_head_size = "permuted", found.rotary_head_size
            pair.explain(found.description)


def _find_scale(pair: Pair, record: Record, pool: Pool) -> None:
    assert pair.operands is not None
    aa, bb, ab = float(record["aa"]), float(record["bb"]), float(record["ab"])
    tolerance = max(2 * _precision(pair), _LOOSEST_SCALE_FIT)
    if not aa or not bb or abs(ab / aa - 1) <= 2 * tolerance or 1 - ab / aa * (ab / bb) > tolerance**2:
        return
    b = pair.operands[1]
    smallest_step = 2 * float_range(b.dtype).flush_up_to if b.dtype.kind == "float" else 0.0
    (check,) = measure_differences([pair.operands], pool, Closeness(tolerance, smallest_step, ab / aa)).records
    if not check["not_close"]:
        pair.relation, pair.scale = "scaled", ab / aa
        pair.explain(f"B is A times {ab / aa:.{max(round(-math.log10(tolerance)) + 1, 3)}g}")


def _describe_few_changes(pairs: Sequence[Pair], result: Differences, pool: Pool) -> None:
    records = result.records
    for index in np.flatnonzero((records["changed"] > 0) & (4 * records["changed"] <= records["count"])).tolist():
        pair, record = pairs[index], records[index]
        if pair.relation not in ("changed", "resized") or pair.operands is None:
            continue
        a, b = pair.operands
        if record["changed"] <= EXAMPLES:
            pair.elements = [
                _element(a, b, flat, pool.workspace) for flat in record["examples"][: record["changed"]].tolist()
            ]
            flips = sum(element.flipped_bit is not None for element in pair.elements)
            pair.explain(
                f"{counted(len(pair.elements), 'element')} changed" + (f", {flips} by a single bit" if flips else "")
            )
        elif (
            pair.group.role in (Role.EMBEDDING, Role.HEAD)
            and len(a.shape) == 2
            and record["changed"] <= _MOST_ROWS * a.shape[1]
        ):
            (pair.rows,) = pool.map([_ChangedRows(a, b)])
            if pair.rows:
                pair.explain(f"only {counted(len(pair.rows), 'row')} changed")


def _element(a: Tensor, b: Tensor, flat_index: int, workspace: Workspace) -> ChangedElement:
    stored = [workspace.reader.read(tensor, flat_index, flat_index + 1).copy() for tensor in (a, b)]
    values = [float(to_float64(each, tensor.dtype)[0]) for each, tensor in zip(stored, (a, b), strict=True)]
    flipped = int.from_bytes(stored[0].tobytes(), "little") ^ int.from_bytes(stored[1].tobytes(), "little")
    bit = flipped.bit_length() - 1 if a.dtype == b.dtype and flipped.bit_count() == 1 else None
    old, new = (value if math.isfinite(value) else None for value in values)
    return ChangedElement(position(flat_index, a.shape), old, new, bit)


class _ChangedRows(Struct, frozen=True):
    a: Tensor
    b: Tensor

    @property
    def nbytes(self) -> int:
        return self.a.nbytes + self.b.nbytes

    def run(self, workspace: Workspace) -> list[int] | None:
        """None if they turn out to be many."""
        rows: set[int] = set()
        for start, stored_a, stored_b in workspace.paired_blocks(self.a, self.b):
            if self.a.dtype != self.b.dtype or stored_a.tobytes() != stored_b.tobytes():
                x, y = to_float64(stored_a, self.a.dtype), to_float64(stored_b, self.b.dtype)
                places = np.flatnonzero((x != y) & ~(np.isnan(x) & np.isnan(y)))
                rows.update(((start + places) // self.a.shape[1]).tolist())
                if len(rows) > min(_MOST_ROWS, self.a.shape[0] // 2):
                    return None
        return sorted(rows)
