"""The work on one matrix, and how much memory it takes."""

import math
from collections.abc import Iterator

import numpy as np
from msgspec import Struct, structs

from tfdebug.analyzers.commands.spectrum import estimate
from tfdebug.analyzers.commands.spectrum.matrix import BLOCK, Matrix, read_rows
from tfdebug.analyzers.commands.spectrum.report import MatrixStats, Spectrum, UpdateStats
from tfdebug.analyzers.commands.spectrum.stats import count_traps, fill_ranks, fit_power_law
from tfdebug.analyzers.compute.kernels.rounding import add_rounding_errors
from tfdebug.analyzers.compute.read_ahead import Reads, whole
from tfdebug.analyzers.compute.tasks import Workspace
from tfdebug.analyzers.core.casts import precision_of
from tfdebug.loaders.tensors.dtypes import Array
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Tensor

_OUT_OF_RANGE = "its squares overflow float64"

_ROUNDING_NOISE = 0.6
"""Rounding errors have an RMS of up to 0.58 of their bound, and a matrix of them has a spectral norm near the norms
of its longest row and its longest column together."""


class _Sums:
    """What one pass over a matrix's rows gives, beside its eigenvalues."""

    def __init__(self, width: int) -> None:
        self.non_finite, self.longest_row, self.columns = 0, 0.0, np.zeros(width)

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
        precision = max(precision_of(tensor.dtype) for tensor in tensors)
        return _ROUNDING_NOISE * precision * (math.sqrt(self.longest_row) + math.sqrt(self.columns.max()))


def _sums_of(matrix: Matrix, reader: Reader) -> _Sums:
    sums = _Sums(matrix.shape[1])
    for span in matrix.row_ranges(BLOCK):
        sums.add(matrix.rows(reader, *span))
    return sums


class Decompose(Struct, frozen=True):
    """Finds the eigenvalues of the Gram matrix on the short side, which is several times faster than an SVD."""

    stats: MatrixStats | UpdateStats
    matrix: Matrix
    probes: int = 0
    """If not 0, the eigenvalues are estimated with so many."""
    traps: bool = False

    def variants(self) -> Iterator["Decompose"]:
        """The ways to do it, from the best to the smallest."""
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
        return whole([self.matrix.tensor, self.matrix.less])

    @property
    def _block(self) -> int:
        """Adding to a large Gram matrix is slow unless the block is large too."""
        return BLOCK if self.probes else max(BLOCK, min(self.matrix.shape) ** 2 // 8)

    @property
    def working_bytes(self) -> int:
        shape, count = self.matrix.shape, self.matrix.tensor.count
        blocks = 3 * min(max(self._block, shape[1]), count) + 3 * shape[1] + count * self.traps
        return 8 * (blocks + (estimate.working_values(shape, self.probes) if self.probes else 2 * min(shape) ** 2))

    def run(self, workspace: Workspace) -> Spectrum:
        with np.errstate(all="ignore"):
            return self._measure(workspace.reader)

    def _measure(self, reader: Reader) -> Spectrum:
        stats, matrix = structs.replace(self.stats, approximate=bool(self.probes)), self.matrix
        sums, errors, gram = self._scan(reader)
        if not math.isfinite(sums.squares):
            stats.non_finite, stats.unread = sums.non_finite, None if sums.non_finite else _OUT_OF_RANGE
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
        elif matrix.less:
            base = _sums_of(Matrix(matrix.less), reader)
            noise = math.hypot(base.noise(matrix.tensor, matrix.less), sums.noise(matrix.tensor))
            fill_ranks(stats, eigenvalues, sums.squares, noise)
            stats.relative_l2 = _ratio(sums.squares, base.squares)
        return stats

    def _scan(self, reader: Reader) -> tuple[_Sums, Array, Array | None]:
        """One pass over the rows: the sums, the rounding errors, and the Gram matrix if rows can give it."""
        height, width = self.matrix.shape
        sums, errors, gram = _Sums(width), np.zeros(2), None
        for span in self.matrix.row_ranges(self._block):
            sums.add(rows := self.matrix.rows(reader, *span))
            if not self.matrix.less:
                add_rounding_errors(rows.reshape(-1), width, errors)
            if not self.probes and (height >= width or len(rows) == height):
                gram = _add_gram(gram, rows if height >= width else rows.T)
        return sums, errors, gram

    def _gram_of_columns(self, reader: Reader) -> Array:
        gram = np.zeros((self.matrix.shape[0],) * 2)
        for band in self.matrix.column_bands(reader, self._block):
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


def _ratio(squares: float, base_squares: float) -> float | None:
    return math.sqrt(squares / base_squares) if 0 < base_squares < math.inf else None


class Multiply(Struct, frozen=True):
    """The singular values of a LoRA's product, from its factors alone."""

    stats: UpdateStats
    left: Tensor
    right: Tensor
    scale: float
    base: Matrix | None = None

    def variants(self) -> Iterator["Multiply"]:
        yield self

    @property
    def nbytes(self) -> int:
        return self.left.nbytes + self.right.nbytes + (self.base.nbytes if self.base else 0)

    @property
    def working_bytes(self) -> int:
        base = 2 * min(max(BLOCK, self.base.shape[1]), self.base.tensor.count) if self.base else 0
        return 8 * (4 * (self.left.count + self.right.count) + base)

    def run(self, workspace: Workspace) -> Spectrum:
        stats, reader = structs.replace(self.stats), workspace.reader
        left, right = (read_rows(reader, factor, 0, factor.shape[0]) for factor in (self.left, self.right))
        with np.errstate(all="ignore"):
            core = self.scale * np.linalg.qr(left).R @ np.linalg.qr(right.T).R.T
            if not math.isfinite(squares := float(np.square(core).sum())):
                stats.non_finite = sum(int(np.count_nonzero(~np.isfinite(factor))) for factor in (left, right))
                stats.unread = None if stats.non_finite else "its scale or its product is not finite"
                return stats
            singular = np.linalg.svd(core, compute_uv=False)[::-1]
            precision = max(precision_of(self.left.dtype), precision_of(self.right.dtype))
            fill_ranks(stats, singular**2, squares, precision * singular[-1])
            stats.relative_l2 = _ratio(squares, _sums_of(self.base, reader).squares) if self.base else None
        return stats


Job = Decompose | Multiply
"""Its `stats` say which matrix it is about, and `run` returns a copy of them that is filled in."""
