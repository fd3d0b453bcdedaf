"""Where two dumps of the same input first differ by more than rounding explains."""

import math
from collections.abc import Sequence

from msgspec import Struct

from tfdebug.analyzers.commands.activations.report import ActivationStats
from tfdebug.analyzers.compute.measure.differences import measure_differences
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.wording import number
from tfdebug.analyzers.model.matching import Renamer, match_names
from tfdebug.loaders.tensors.dtypes import Record
from tfdebug.loaders.tensors.tensor import Tensor

_ROUNDING = {"float64": 1e-4, "float32": 1e-4, "float16": 2e-2}
_COARSE_ROUNDING = 1e-1
"""The relative error that rounding may build up to through a model: above, by dtype, and here for coarser floats.

Five published models reach 0.0064 in float16 and 0.063 in bfloat16, and 2e-6 in float32 with another attention kernel.
"""
_LEAP = 5
"""An error this many times the largest before it is a module's own doing. In those models rounding gives 2.6."""
_ONE_MODULE = 1 / 20
"""The share of the limit that one module's rounding may give, so that a step up from none is no leap."""


class _Pair(Struct):
    name: str
    error: float = 0
    mismatch: str = ""
    """A difference that no rounding explains."""


class FirstDivergence(Struct):
    compared: int
    unpaired: tuple[int, int]
    """How many tensors only the first dump has, and only the second."""
    spoilt: list[str]
    """Those that hold NaN or Inf in the second dump alone."""
    is_expected_equal: bool
    name: str | None = None
    how: str = ""
    last_agreeing: str | None = None
    is_gradual: bool = False


def find_first_divergence(
    rows: Sequence[ActivationStats],
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    rename: Renamer | None,
    rtol: float | None,
    pool: Pool,
) -> FirstDivergence:
    """Also fills in each row's `relative_l2`. Masks are passed over, since their depth depends on the dtype."""
    matching = match_names(a, b, rename)
    operands = {i: (a[i], b[j]) for i, (j, _) in sorted(matching.pairs.items()) if not rows[i].is_mask}
    pairs = {
        index: _Pair(x.name, mismatch=f"its shape is {list(x.shape)} in one and {list(y.shape)} in the other")
        for index, (x, y) in operands.items()
    }
    alike = [i for i, (x, y) in operands.items() if [n for n in x.shape if n != 1] == [n for n in y.shape if n != 1]]
    found = measure_differences([operands[index] for index in alike], pool)
    result = FirstDivergence(len(pairs), (len(matching.free[0]), len(matching.free[1])), [], rtol is not None)
    for index, record, error in zip(alike, found.records, found.relative_l2.tolist(), strict=True):
        rows[index].relative_l2 = error if math.isfinite(error) else None
        pairs[index] = _Pair(a[index].name, error, _mismatch(a[index], record))
        if record["nan_b"] + record["inf_b"] and not record["nan_a"] + record["inf_a"]:
            result.spoilt.append(a[index].name)
    floats = [tensor.dtype.name for pair in operands.values() for tensor in pair if tensor.dtype.kind == "float"]
    rounding = max((_ROUNDING.get(name, _COARSE_ROUNDING) for name in floats), default=0)
    _locate(result, list(pairs.values()), rounding if rtol is None else rtol, rounding * _ONE_MODULE)
    return result


def _mismatch(tensor: Tensor, record: Record) -> str:
    if record["new_non_finite"] or (record["nan_a"], record["inf_a"]) != (record["nan_b"], record["inf_b"]):
        return "their NaN and Inf differ"
    return f"{record['changed']:,} of its values differ" if tensor.dtype.kind != "float" and record["changed"] else ""


def _locate(result: FirstDivergence, pairs: Sequence[_Pair], limit: float, noise: float) -> None:
    """A small fault passes the limit only some modules later, so the last leap before that is the one named."""
    largest, leap = noise, None
    for place, pair in enumerate(pairs):
        if pair.mismatch or pair.error > _LEAP * largest:
            leap = place
        if pair.mismatch or pair.error > limit:
            start = place if leap is None else leap
            result.name, result.last_agreeing = pairs[start].name, pairs[start - 1].name if start else None
            result.is_gradual = leap is None and not result.is_expected_equal
            passing = "past" if start == place else f"and at {pair.name} it passes"
            error = f"its relative error is {number(pairs[start].error)}, {passing} {number(limit)}"
            result.how = pair.mismatch or error
            return
        largest = max(largest, pair.error)
