"""Estimates a matrix's eigenvalues from a few passes over it, where its Gram matrix would not fit in memory.

Block Lanczos from seeded vectors finds the largest eigenvalues. The same basis is a quadrature rule for how the
others are distributed, and they are read off that distribution.
"""

import numpy as np

from tfdebug.analyzers.commands.spectrum.matrix import CHUNK_VALUES, Matrix
from tfdebug.loaders.tensors.dtypes import Array
from tfdebug.loaders.tensors.reader import Reader

STEPS = 12
PROBES = (64, 32, 16, 8)
"""The choices for the number of vectors in each Lanczos step. The first that fits in memory is used."""

_MAX_RESIDUAL = 1e-2  # a residual, over its eigenvalue


def working_values(shape: tuple[int, int], probes: int) -> int:
    """Returns how many float64 values an estimate holds in memory."""
    basis = STEPS * probes
    return min(shape) * (basis + 6 * probes) + 2 * shape[1] * probes + 5 * basis**2


def estimate_eigenvalues(matrix: Matrix, reader: Reader, probes: int) -> Array:
    """Returns an estimate of every eigenvalue of the matrix's Gram matrix, in ascending order."""
    size = min(matrix.shape)
    basis = np.empty((STEPS * probes, size))
    projected = np.zeros((STEPS * probes, STEPS * probes))
    vectors = np.random.default_rng(0).standard_normal((probes, size))
    for step in range(STEPS):
        done = basis[: step * probes]
        end = (step + 1) * probes
        for _ in range(3):  # once a matrix of low rank is exhausted, what is left is noise within the old basis
            vectors = np.linalg.qr((vectors - vectors @ done.T @ done).T).Q.T
        basis[len(done) : end] = vectors
        vectors = _times_gram(matrix, reader, vectors)
        projected[len(done) : end, :end] = vectors @ basis[:end].T
    nodes, directions = np.linalg.eigh(projected)
    remainder = vectors - projected[-probes:] @ basis
    last = directions[-probes:]
    residuals = np.sqrt(np.abs(np.einsum("ij,ij->j", last, remainder @ remainder.T @ last)))
    counts = np.square(directions[:probes]).sum(axis=0) * size / probes
    return _expand_nodes(nodes[::-1], counts[::-1], (residuals < _MAX_RESIDUAL * nodes)[::-1], size)


def _expand_nodes(nodes: Array, counts: Array, converged: Array, size: int) -> Array:
    """Expands the quadrature's descending nodes into `size` eigenvalues.

    Each node stands for `counts` eigenvalues, but the leading ones that converged are one apiece.
    """
    is_single = converged & (counts < 3) & (counts > 0.1)
    known = min(int(np.argmin(is_single)), len(nodes) - 1)
    counts = counts[known:] * (size - known) / counts[known:].sum()
    others = np.interp(np.arange(size - known) + 0.5, np.cumsum(counts) - counts / 2, nodes[known:])
    return np.sort(np.concatenate([nodes[:known], others]))


def _times_gram(matrix: Matrix, reader: Reader, vectors: Array) -> Array:
    """Multiplies vectors by the Gram matrix without forming it.

    It reads whole rows only, so a wide matrix takes two passes.
    """
    height, width = matrix.shape
    product = np.zeros((len(vectors), width))
    for first, last in matrix.row_ranges(CHUNK_VALUES):
        rows = matrix.rows(reader, first, last)
        product += (vectors @ rows.T if height >= width else vectors[:, first:last]) @ rows
    if height >= width:
        return product
    return np.hstack([product @ matrix.rows(reader, *span).T for span in matrix.row_ranges(CHUNK_VALUES)])
