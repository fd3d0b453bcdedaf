"""Measures how well the change in a weight fits what an adapter does to it, a few rows at a time."""

import math

import numpy as np
from msgspec import Struct

from tfdebug.analyzers.compute.read_ahead import Reads, whole_reads
from tfdebug.analyzers.compute.tasks import Workspace
from tfdebug.analyzers.core.casts import precision_of
from tfdebug.analyzers.model.adapter_updates import Product, read_rows, read_whole, row_ranges
from tfdebug.loaders.tensors.dtypes import Array
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Tensor

_WEIGHT_ROUNDINGS = 3
"""How often a merge in low precision rounds the weight: on loading, in the sum, and on saving."""
_PRODUCT_ROUNDINGS = 5
"""How often it rounds the update: each factor, their product, its scaling and the sum."""
_DORA_ROUNDINGS = 4
"""How often DoRA rounds beyond that: the norm, the magnitude, their quotient and the rescaled weight."""
_FLOAT32 = 2.0**-24
_KEPT_HEAP_BYTES = 2**24


class Fit(Struct):
    """Sums over a weight that show how well its change, B − A, fits the adapter's update."""

    beyond_rounding: int = 0
    """How many elements differ from the update by more than rounding explains."""
    samples: int = 0
    """How many independent rounding errors there are: one for each element, or for each of DoRA's magnitudes."""
    update_squares: float = 0.0
    change_squares: float = 0.0
    overlap: float = 0.0
    """The dot product of the change and the update."""
    rounded_overlap: float = 0.0
    """What `overlap` would be after a right merge in the weights' dtype, which rounds small updates away."""
    coarse_overlap: float = 0.0
    """The same, if DoRA's norms and quotients were rounded to that dtype too."""
    norm_noise_squares: float = 0.0
    """The squared size of an update that is no more than the error of DoRA's norms in float32."""
    miss: float = 0.0
    """For DoRA: the squared distance from B to a right merge."""
    coarse_miss: float = 0.0
    """The same, with the norms and quotients rounded."""
    plain_miss: float = 0.0
    """The same, for a merge that leaves the magnitudes out."""

    def add(self, other: "Fit") -> None:
        for name in self.__struct_fields__:
            setattr(self, name, getattr(self, name) + getattr(other, name))


class TokenRows(Struct, frozen=True):
    """The rows that trainable tokens put into a table."""

    indices: list[int]
    values: Tensor


class MeasureFit(Struct, frozen=True):
    """A task that builds the merge of one matrix, or of a block of one, and holds B against it."""

    before: Tensor
    start: Tensor
    """What the update is added to: `before`, or the adapter's own copy. Both may lack the last rows of `after`."""
    after: Tensor
    passed_through: float
    """The precision of a dtype that the model was held in on its way from A to B, or 0."""
    products: list[Product] = []
    biases: list[tuple[Tensor, Product]] = []
    """The biases of B factors, each with the product whose scale it shares."""
    tokens: TokenRows | None = None

    @property
    def nbytes(self) -> int:
        return self.before.nbytes + self.after.nbytes

    @property
    def reads(self) -> Reads:
        return whole_reads([self.before, self.after])

    def run(self, workspace: Workspace) -> Fit:
        # Once glibc has freed a block this large, it keeps each chunk's arrays for the next. Otherwise it hands them
        # back to the system, and page faults take two thirds of the time.
        np.empty(_KEPT_HEAP_BYTES, np.uint8)
        with np.errstate(all="ignore"):
            return _Merger(self, workspace.reader).measure()


class _Merger:
    """The small tensors of a task, read once, and the arithmetic of its merge."""

    def __init__(self, task: MeasureFit, reader: Reader) -> None:
        self.task, self.reader = task, reader
        self.rights = [product.read_right(reader) for product in task.products]
        self.right_bounds = [np.abs(right) for right in self.rights]
        self.biases = [read_whole(reader, bias) * product.read_scale(reader) for bias, product in task.biases]
        self.stored = max(precision_of(task.after.dtype), task.passed_through)
        self.coarsest = max(self.stored, precision_of(task.before.dtype), precision_of(task.start.dtype))
        given = [product.left for product in task.products] + [bias for bias, _ in task.biases]
        given += [task.tokens.values] if task.tokens else []
        self.precision = max([self.coarsest, *(precision_of(tensor.dtype) for tensor in given)])
        self.dora = next((product for product in task.products if product.magnitude), None)
        if self.dora and self.dora.magnitude:
            magnitudes, norms = (
                read_whole(reader, self.dora.magnitude).ravel(),
                self.dora.read_norms(reader, task.start),
            )
            coarse = _rounded(magnitudes, self.precision) / _rounded(norms, self.precision)
            self.gains, self.coarse_gains = map(
                self.dora.spread, (magnitudes / norms, _rounded(coarse, self.precision))
            )
            self.norm_error = 2 * _FLOAT32 * math.sqrt(self.dora.shape[1 - self.dora.magnitude_axis])

    def measure(self) -> Fit:
        after = self.task.after
        fit = Fit(samples=self.dora.shape[self.dora.magnitude_axis] if self.dora else after.count)
        for first, last in row_ranges(after.shape):
            self._add_rows(fit, first, last)
        return fit

    def _add_rows(self, fit: Fit, first: int, last: int) -> None:
        task = self.task
        after = read_rows(self.reader, task.after, first, last)
        start = self._padded(task.start, first, after)
        before = start if task.before is task.start else self._padded(task.before, first, start)
        start = self._with_tokens(start, first)
        added, bound = np.zeros_like(after), np.zeros_like(after)
        for product, right, right_bound in zip(task.products, self.rights, self.right_bounds, strict=True):
            left = read_rows(self.reader, product.left, first, last)
            added += left @ right
            bound += np.abs(left) @ right_bound
        for bias in self.biases:
            added += bias[first:last]
            bound += np.abs(bias[first:last])
        expected = start + added
        slack = self.precision * (_WEIGHT_ROUNDINGS * np.abs(start) + _PRODUCT_ROUNDINGS * bound)
        summed = _rounded(start, self.coarsest) + added
        rounded = coarse = _rounded(summed, self.coarsest)
        if self.dora:
            gains = self.gains[first:last]
            expected *= gains
            slack = slack * np.abs(gains) + (_DORA_ROUNDINGS * self.precision + self.norm_error) * np.abs(expected)
            rounded = _rounded(summed * gains, self.coarsest)
            coarse = _rounded(coarse * self.coarse_gains[first:last], self.coarsest)
            fit.norm_noise_squares += self.norm_error**2 * _squares(expected)
            fit.miss += _squares(after - _rounded(expected, self.stored))
            fit.coarse_miss += _squares(after - coarse)
            fit.plain_miss += _squares(after - _rounded(summed, self.stored))
        update, change = expected - before, after - before
        is_close = np.abs(after - expected) <= slack + np.finfo(np.float16).smallest_subnormal
        fit.beyond_rounding += int(np.count_nonzero(~is_close & (after != expected)))
        fit.update_squares += _squares(update)
        fit.change_squares += _squares(change)
        fit.overlap += float(np.vdot(change, update))
        fit.rounded_overlap += float(np.vdot(rounded - before, update))
        fit.coarse_overlap += float(np.vdot(coarse - before, update))

    def _padded(self, tensor: Tensor, first: int, others: Array) -> Array:
        """Reads as many rows as `others` has, and takes from it those that a table lacked before it grew."""
        count = max(min(len(others), tensor.shape[0] - first), 0)
        rows = read_rows(self.reader, tensor, first, first + count) if count else others[:0]
        return rows if count == len(others) else np.concatenate([rows, others[count:]])

    def _with_tokens(self, rows: Array, first: int) -> Array:
        if tokens := self.task.tokens:
            rows = rows.copy()
            for place, index in enumerate(tokens.indices):
                if first <= index < first + len(rows):
                    rows[index - first] = read_rows(self.reader, tokens.values, place, place + 1)
        return rows


def _squares(values: Array) -> float:
    return float(np.vdot(values, values))


def _rounded(values: Array, precision: float) -> Array:
    """Rounds the values' mantissas to multiples of `precision`; 0 leaves them alone."""
    if not precision:
        return values
    spread = values * (precision * 2.0**53 + 1)  # Veltkamp's splitting, which is several times faster than frexp
    return np.asarray(spread - (spread - values))
