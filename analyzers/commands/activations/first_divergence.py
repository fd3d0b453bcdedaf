"""Finds where two dumps of the same input first differ by more than rounding explains."""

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

_ROUNDING_ERROR = {"float64": 1e-4, "float32": 1e-4, "float16": 2e-2}
"""The relative error that rounding may build up through a model, by dtype.

Five published models reach 0.0064 in float16 and 0.063 in bfloat16, and 2e-6 in float32 with another attention kernel.
"""
_COARSE_ROUNDING_ERROR = 1e-1
"""The rounding error allowed for bfloat16 and every coarser float."""
_JUMP_RATIO = 5
"""An error this many times the largest before it is a module's own doing. In those models rounding gives 2.6."""
_ONE_MODULE_SHARE = 1 / 20
"""The share of the limit that one module's rounding may give, so that a rise from no error is not a jump."""


class _Difference(Struct):
    """How one activation differs between the two dumps."""

    name: str
    error: float = 0
    """The relative L2 error."""
    mismatch: str = ""
    """Describes a difference that no rounding explains, if there is one."""


class FirstDivergence(Struct):
    """The result of comparing two dumps."""

    compared: int
    unpaired: tuple[int, int]
    """How many tensors only the first dump has, and how many only the second."""
    non_finite_in_second: list[str]
    """The tensors that hold NaN or Inf in the second dump alone."""
    is_expected_equal: bool
    """Whether the user set the limit, with `rtol`."""
    name: str | None = None
    """The tensor at which the dumps diverge. None if they agree."""
    reason: str = ""
    last_agreeing: str | None = None
    is_gradual: bool = False
    """Whether the error passed the limit without a jump, as rounding does."""


def find_first_divergence(
    rows: Sequence[ActivationStats],
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    rename: Renamer | None,
    rtol: float | None,
    pool: Pool,
) -> FirstDivergence:
    """Compares dump `a` with dump `b` in order, and fills in the `relative_l2` of each of `a`'s rows.

    Masks are skipped, since the value that they mask with depends on the dtype.
    """
    matching = match_names(a, b, rename)
    pairs = {i: (a[i], b[j]) for i, (j, _) in sorted(matching.pairs.items()) if not rows[i].is_mask}
    # Every pair starts as a mismatch of shapes. Those that can be compared are replaced below.
    differences = {
        index: _Difference(x.name, mismatch=f"its shape is {list(x.shape)} in one and {list(y.shape)} in the other")
        for index, (x, y) in pairs.items()
    }
    comparable = [index for index, (x, y) in pairs.items() if _squeezed_shape(x) == _squeezed_shape(y)]
    measured = measure_differences([pairs[index] for index in comparable], pool)
    result = FirstDivergence(
        compared=len(pairs),
        unpaired=(len(matching.free[0]), len(matching.free[1])),
        non_finite_in_second=[],
        is_expected_equal=rtol is not None,
    )
    for index, record, error in zip(comparable, measured.records, measured.relative_l2.tolist(), strict=True):
        rows[index].relative_l2 = error if math.isfinite(error) else None
        differences[index] = _Difference(a[index].name, error, _describe_mismatch(a[index], record))
        if record["nan_b"] + record["inf_b"] and not record["nan_a"] + record["inf_a"]:
            result.non_finite_in_second.append(a[index].name)
    dtypes = [tensor.dtype.name for pair in pairs.values() for tensor in pair if tensor.dtype.kind == "float"]
    rounding = max((_ROUNDING_ERROR.get(name, _COARSE_ROUNDING_ERROR) for name in dtypes), default=0)
    limit = rounding if rtol is None else rtol
    _locate_divergence(result, list(differences.values()), limit, noise=rounding * _ONE_MODULE_SHARE)
    return result


def _squeezed_shape(tensor: Tensor) -> list[int]:
    return [size for size in tensor.shape if size != 1]


def _describe_mismatch(tensor: Tensor, record: Record) -> str:
    """Describes a difference that no rounding explains, or returns an empty string."""
    if record["new_non_finite"] or (record["nan_a"], record["inf_a"]) != (record["nan_b"], record["inf_b"]):
        return "its NaN or Inf values are not the same in both"
    if tensor.dtype.kind != "float" and record["changed"]:
        return f"{record['changed']:,} of its values differ"
    return ""


def _locate_divergence(result: FirstDivergence, differences: Sequence[_Difference], limit: float, noise: float) -> None:
    """Fills in the tensor at which the dumps diverge, if they do.

    A small fault passes the limit only some modules later, so the last jump in the error before that is the one named.
    """
    largest_error = noise
    last_jump = None
    for index, difference in enumerate(differences):
        if difference.mismatch or difference.error > _JUMP_RATIO * largest_error:
            last_jump = index
        if difference.mismatch or difference.error > limit:
            start = index if last_jump is None else last_jump
            result.name = differences[start].name
            result.last_agreeing = differences[start - 1].name if start else None
            result.is_gradual = last_jump is None and not result.is_expected_equal
            passing = "above the limit of" if start == index else f"and by {difference.name} it exceeds the limit of"
            error = f"its relative error is {number(differences[start].error)}, {passing} {number(limit)}"
            result.reason = difference.mismatch or error
            return
        largest_error = max(largest_error, difference.error)
