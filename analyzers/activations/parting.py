"""Where two dumps of the same input first differ by more than rounding explains."""

import math
from collections.abc import Sequence

from msgspec import Struct

from tfdebug.analyzers.activations.records import ActivationFigures
from tfdebug.analyzers.comparison.differences import measure_differences
from tfdebug.analyzers.comparison.names import Respelling, match_names
from tfdebug.analyzers.pool import Pool
from tfdebug.analyzers.wording import number
from tfdebug.loaders.tensor import Tensor

_ROUNDING = {"float64": 1e-3, "float32": 1e-3, "float16": 2e-2}
_COARSE_ROUNDING = 1e-1
"""The relative error that rounding may build up to through a model: above, by dtype, and here for coarser floats."""


class Parting(Struct):
    compared: int = 0
    unpaired: int = 0
    name: str | None = None
    how: str = ""
    last_agreeing: str | None = None
    is_expected_equal: bool = False


def find_parting(
    rows: Sequence[ActivationFigures],
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    rename: Respelling | None,
    rtol: float | None,
    pool: Pool,
) -> Parting:
    """Also fills in each row's `relative_l2`. Masks are passed over, since their depth depends on the dtype."""
    matching = match_names(a, b, rename)
    pairs = {i: (a[i], b[j]) for i, (j, _) in sorted(matching.pairs.items()) if not rows[i].is_mask}
    alike = [i for i, (x, y) in pairs.items() if [n for n in x.shape if n != 1] == [n for n in y.shape if n != 1]]
    found = measure_differences([pairs[index] for index in alike], pool)
    measured = dict(zip(alike, zip(found.records, found.relative_l2.tolist(), strict=True), strict=True))
    floats = [t.dtype.name for pair in pairs.values() for t in pair if t.dtype.kind == "float"]
    limit = max((_ROUNDING.get(name, _COARSE_ROUNDING) for name in floats), default=0) if rtol is None else rtol
    result = Parting(len(pairs), sum(map(len, matching.free)), is_expected_equal=rtol is not None)
    for index, (x, y) in pairs.items():
        how = f"its shape is {list(x.shape)} in one and {list(y.shape)} in the other"
        if index in measured:
            record, relative = measured[index]
            rows[index].relative_l2 = relative if math.isfinite(relative) else None
            if record["new_non_finite"] or (record["nan_a"], record["inf_a"]) != (record["nan_b"], record["inf_b"]):
                how = "their NaN and Inf differ"
            elif x.dtype.kind != "float":
                how = f"{record['changed']:,} of its values differ" * bool(record["changed"])
            else:
                how = f"its relative error is {number(relative)}, past {number(limit)}" * (relative > limit)
        if result.name is None:
            result.name, result.how, result.last_agreeing = (
                (x.name, how, result.last_agreeing) if how else (None, "", x.name)
            )
    return result
