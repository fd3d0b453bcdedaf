"""The tasks that find one matrix's or one LoRA's singular values, and how much memory each takes."""

import math
from collections.abc import Iterator

import numpy as np
from msgspec import Struct, structs

from tfdebug.analyzers.commands.spectrum import estimate
from tfdebug.analyzers.commands.spectrum.matrix import CHUNK_VALUES, DoraUpdate, Matrix
from tfdebug.analyzers.commands.spectrum.report import MatrixStats, Spectrum, UpdateStats
from tfdebug.analyzers.commands.spectrum.stats import count_traps, fill_ranks, fit_power_law
from tfdebug.analyzers.compute.kernels.rounding import add_rounding_errors
from tfdebug.analyzers.compute.read_ahead import Reads, whole_reads
from tfdebug.analyzers.compute.tasks import Workspace
from tfdebug.analyzers.core.casts import precision_of
from tfdebug.analyzers.model.adapter_updates import Product, read_whole
from tfdebug.loaders.tensors.dtypes import Array
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Tensor

_OUT_OF_RANGE = "its squares overflow float64"

_NORM_ERROR = 1e-5
"""The relative error of a norm that was summed in float32."""

_ROUNDING_NOISE = 0.6
"""The factor in the estimate of the largest singular value that rounding alone can make.

Rounding errors have an RMS of up to 0.58 of their bound, and a matrix of them has a spectral norm near the norms of its
longest row and its longest column together.
"""


class _Sums:
    """The sums of squares, and the count of NaN and Inf, from one pass over a matrix's rows."""

    def __init__(self, width: int) -> None:
        self.non_finite = 0
        self.longest_row = 0.0
        """The largest squared norm of a row."""
        self.columns = np.zeros(width)
        """The squared norm of each column."""

    def add(self, rows: Array) -> None:
        squares = np.einsum("ij,ij->i", rows, rows)
        if not np.isfinite(squares).all():
            self.non_finite += int(np.count_nonzero(~np.isfinite(rows)))
        self.longest_row = max(self.longest_row, float(squares.max()))
        self.columns += np.einsum("ij,ij->j", rows, rows)

    @property
    def squares(self) -> float:
        return float(self.columns.sum())

    def noise(self, *tensors: Tensor) -> float:
        """Returns the largest singular value that rounding to the coarsest of these tensors' dtypes explains."""
        precision = max(precision_of(tensor.dtype) for tensor in tensors)
        return _ROUNDING_NOISE * precision * (math.sqrt(self.longest_row) + math.sqrt(self.columns.max()))


def _sums_of(matrix: Matrix, reader: Reader) -> _Sums:
    sums = _Sums(matrix.shape[1])
    for span in matrix.row_ranges(CHUNK_VALUES):
        sums.add(matrix.rows(reader, *span))
    return sums


class MatrixTask(Struct, frozen=True):
    """Finds the eigenvalues of the Gram matrix on the short side, which is several times faster than an SVD."""

    stats: MatrixStats | UpdateStats
    matrix: Matrix
    probes: int = 0
    """The number of Lanczos vectors with which to estimate the eigenvalues; 0 to find them exactly."""
    traps: bool = False

    def variants(self) -> Iterator["MatrixTask"]:
        """Yields the ways to run this task, from the most complete to the one that needs least memory."""
        yield self
        yield structs.replace(self, traps=False)
        for probes in estimate.PROBES:
            if estimate.STEPS * probes < min(self.matrix.shape):
                yield structs.replace(self, traps=False, probes=probes)

    @property
    def nbytes(self) -> int:
        return self.matrix.nbytes

    @property
    def reads(self) -> Reads:
        return whole_reads([self.matrix.tensor, self.matrix.base])

    @property
    def _chunk(self) -> int:
        """The values to read at a time. Adding to a large Gram matrix is slow unless the chunk is large too."""
        return CHUNK_VALUES if self.probes else max(CHUNK_VALUES, min(self.matrix.shape) ** 2 // 8)

    @property
    def working_bytes(self) -> int:
        shape = self.matrix.shape
        count = self.matrix.tensor.count
        chunks = 3 * min(max(self._chunk, shape[1]), count) + 3 * shape[1]
        shuffled = count if self.traps else 0
        solver = estimate.working_values(shape, self.probes) if self.probes else 2 * min(shape) ** 2
        return 8 * (chunks + shuffled + solver)

    def run(self, workspace: Workspace) -> Spectrum:
        with np.errstate(all="ignore"):
            return self._measure(workspace.reader)

    def _measure(self, reader: Reader) -> Spectrum:
        stats = structs.replace(self.stats, approximate=bool(self.probes))
        matrix = self.matrix
        sums, errors, gram = self._scan(reader)
        if not math.isfinite(sums.squares):
            stats.non_finite = sums.non_finite
            stats.unread = None if sums.non_finite else _OUT_OF_RANGE
            return stats
        if not sums.squares:
            eigenvalues = np.zeros(1)
        elif self.probes:
            eigenvalues = estimate.estimate_eigenvalues(matrix, reader, self.probes)
        else:
            eigenvalues = np.linalg.eigvalsh(self._gram_of_columns(reader) if gram is None else gram)
        del gram
        if isinstance(stats, MatrixStats):
            fill_ranks(stats, eigenvalues, sums.squares, sums.noise(matrix.tensor))
            stats.power_law = fit_power_law(eigenvalues)
            stats.int8_error, stats.int4_error = np.sqrt(errors / (sums.squares or 1)).tolist()
            stats.traps = self._count_traps(reader) if self.traps else None
        elif matrix.base:
            base = _sums_of(Matrix(matrix.base), reader)
            noise = math.hypot(base.noise(matrix.tensor, matrix.base), sums.noise(matrix.tensor))
            fill_ranks(stats, eigenvalues, sums.squares, noise)
            stats.relative_l2 = _norm_ratio(sums.squares, base.squares)
        return stats

    def _scan(self, reader: Reader) -> tuple[_Sums, Array, Array | None]:
        """Reads the rows once, and returns the sums, the rounding errors, and the Gram matrix if rows can give it."""
        height, width = self.matrix.shape
        sums = _Sums(width)
        errors = np.zeros(2)
        gram = None
        for span in self.matrix.row_ranges(self._chunk):
            rows = self.matrix.rows(reader, *span)
            sums.add(rows)
            if not self.matrix.base:
                add_rounding_errors(rows.reshape(-1), width, errors)
            if not self.probes and (height >= width or len(rows) == height):
                gram = _add_gram(gram, rows if height >= width else rows.T)
        return sums, errors, gram

    def _gram_of_columns(self, reader: Reader) -> Array:
        gram = np.zeros((self.matrix.shape[0],) * 2)
        for band in self.matrix.column_bands(reader, self._chunk):
            _add_gram(gram, band.T)
        return gram

    def _count_traps(self, reader: Reader) -> int:
        values = self.matrix.rows(reader, 0, self.matrix.shape[0]).reshape(-1)
        values -= values.mean()
        np.random.default_rng(0).shuffle(values)
        shuffled = values.reshape(max(self.matrix.shape), -1)
        return count_traps(np.linalg.eigvalsh(shuffled.T @ shuffled), len(shuffled))


def _add_gram(gram: Array | None, block: Array) -> Array:
    return block.T @ block if gram is None else np.add(gram, block.T @ block, out=gram)


def _norm_ratio(squares: float, base_squares: float) -> float | None:
    return math.sqrt(squares / base_squares) if 0 < base_squares < math.inf else None


class AdapterTask(Struct, frozen=True):
    """Finds the singular values of a LoRA's product from its factors, without forming it."""

    stats: UpdateStats
    product: Product
    base: list[Matrix] = []
    """The blocks of the base that the product is added to, if there is a base."""

    def variants(self) -> Iterator["AdapterTask"]:
        yield self

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.product.tensors) + sum(each.nbytes for each in self.base)

    @property
    def working_bytes(self) -> int:
        base = 2 * max((min(max(CHUNK_VALUES, each.shape[1]), each.tensor.count) for each in self.base), default=0)
        return 8 * (4 * (self.product.left.count + self.product.right.count) + base)

    def run(self, workspace: Workspace) -> Spectrum:
        stats = structs.replace(self.stats)
        reader, product = workspace.reader, self.product
        with np.errstate(all="ignore"):
            core = np.linalg.qr(read_whole(reader, product.left)).R @ np.linalg.qr(product.read_right(reader).T).R.T
            squares = float(np.square(core).sum())
            if not math.isfinite(squares):
                stats.non_finite = _count_non_finite(product, reader)
                stats.unread = None if stats.non_finite else "its scale or its product is not finite"
                return stats
            singular = np.linalg.svd(core, compute_uv=False)[::-1]
            precision = max(precision_of(product.left.dtype), precision_of(product.right.dtype))
            fill_ranks(stats, singular**2, squares, precision * singular[-1])
            stats.relative_l2 = _norm_ratio(squares, sum(_sums_of(each, reader).squares for each in self.base))
        return stats


def _count_non_finite(product: Product, reader: Reader) -> int:
    factors = (tensor for tensor in product.tensors if tensor is not product.alpha)
    return sum(int(np.count_nonzero(~np.isfinite(read_whole(reader, factor)))) for factor in factors)


class DoraTask(Struct, frozen=True):
    """Finds the singular values of DoRA's whole update, which depends on the weight and has no low rank."""

    of_weight: MatrixTask
    """The task for the weight's difference from itself, which is run on the update instead."""
    product: Product

    @property
    def stats(self) -> MatrixStats | UpdateStats:
        return self.of_weight.stats

    def variants(self) -> Iterator["DoraTask"]:
        return (DoraTask(task, self.product) for task in self.of_weight.variants())

    @property
    def nbytes(self) -> int:
        return self.of_weight.nbytes

    @property
    def working_bytes(self) -> int:
        return self.of_weight.working_bytes + 16 * sum(tensor.count for tensor in self.product.tensors)

    def run(self, workspace: Workspace) -> Spectrum:
        reader, product, weight = workspace.reader, self.product, self.of_weight.matrix.tensor
        assert product.magnitude is not None
        with np.errstate(all="ignore"):
            gains = read_whole(reader, product.magnitude).ravel() / product.read_norms(reader, weight)
            left, right = read_whole(reader, product.left), product.read_right(reader)
        rounding = max(precision_of(weight.dtype), precision_of(product.magnitude.dtype), _NORM_ERROR)
        if not (left.any() and right.any()) and np.allclose(gains, 1, rtol=2 * rounding):
            gains = np.ones_like(gains)  # it is untrained, and the magnitudes are the norms as PEFT rounded them
        update = DoraUpdate(weight, weight, left=left, right=right, gains=product.spread(gains))
        return structs.replace(self.of_weight, matrix=update).run(workspace)


Job = MatrixTask | AdapterTask | DoraTask
"""A task for one row. Its `stats` say which matrix it is about, and `run` returns a filled-in copy of them."""
