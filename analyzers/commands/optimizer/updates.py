"""Measures element-wise updates, by running the kernel over each parameter's recipe."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

import numpy as np
from msgspec import Struct

from tfdebug.analyzers.commands.optimizer.formulas import Recipe
from tfdebug.analyzers.compute.kernels import decode
from tfdebug.analyzers.compute.kernels.records import SMALL_TENSOR, TILE
from tfdebug.analyzers.compute.kernels.update import UPDATE, UPDATE_PLAN, measure_updates
from tfdebug.analyzers.compute.measure.dtype_dispatch import kernel_dtype
from tfdebug.analyzers.compute.measure.scan import in_batches
from tfdebug.analyzers.compute.measure.tasks import spans_of
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.compute.read_ahead import Reads, whole_reads
from tfdebug.analyzers.compute.tasks import Attempt, Workspace
from tfdebug.loaders.io.sources import UnreadableDataError
from tfdebug.loaders.tensors.dtypes import Array, to_float64


def _run_kernel(recipe: Recipe, plans: Array, results: Array, stored: Sequence[Array | None]) -> None:
    """Runs the kernel on the stored moments and weight: as they are if it decodes their dtypes, or else as float64."""
    dtypes = [kernel_dtype(tensor.dtype) if tensor else None for tensor in recipe.tensors]
    is_native = all(dtype is None or decode.TABLE < dtype.encoding < decode.FLOAT64 for dtype in dtypes)
    arrays: list[Array | None] = []
    for dtype, values in zip(dtypes, stored, strict=True):
        if dtype is None or values is None:
            arrays.append(None)
        elif is_native:
            arrays.append(dtype.bits(values))
        else:
            arrays.append(to_float64(values, dtype.dtype).view(np.uint64))
    empty = next(array for array in arrays if array is not None)[:0]
    first, second, weight = (empty if array is None else array for array in arrays)
    encodings = np.array([dtype.encoding if dtype and is_native else decode.FLOAT64 for dtype in dtypes], np.int64)
    tile = np.empty(3 * TILE, np.float32 if is_native else np.float64)
    measure_updates(encodings, np.empty(0), tile, plans, results, first, second, weight)


class _Batch(Struct, frozen=True):
    """A task that measures the updates of many small parameters with the same dtypes."""

    recipes: Sequence[Recipe]
    nbytes: int

    @property
    def reads(self) -> Reads:
        return whole_reads(tensor for recipe in self.recipes for tensor in recipe.tensors)

    def run(self, workspace: Workspace) -> Array:
        results = np.zeros(len(self.recipes), UPDATE)
        columns = [
            [tensor for tensor in column if tensor] for column in zip(*(r.tensors for r in self.recipes), strict=True)
        ]
        stored = [workspace.reader.read_together(column).copy() if column else None for column in columns]
        _run_kernel(self.recipes[0], np.array([recipe.plan() for recipe in self.recipes], UPDATE_PLAN), results, stored)
        return results


class _Piece(Struct, frozen=True):
    """A task that measures the update of one span of a large parameter."""

    recipe: Recipe
    start: int
    stop: int

    @property
    def nbytes(self) -> int:
        return sum((self.stop - self.start) * tensor.dtype.itemsize for tensor in self.recipe.tensors if tensor)

    @property
    def reads(self) -> Reads:
        return [(tensor, self.start, self.stop) for tensor in self.recipe.tensors if tensor]

    def run(self, workspace: Workspace) -> Array:
        result = np.zeros(1, UPDATE)
        plan = np.array([self.recipe.plan()], UPDATE_PLAN)
        readers = (workspace.reader, workspace.second_reader, workspace.third_reader)
        step = max(workspace.reader.block_count(tensor) for tensor in self.recipe.tensors if tensor)
        for at in range(self.start, self.stop, step):
            stop = min(at + step, self.stop)
            stored = [
                reader.read(t, at, stop) if t else None for reader, t in zip(readers, self.recipe.tensors, strict=True)
            ]
            _run_kernel(self.recipe, plan, result, stored)
        return result


def measure_recipes(recipes: Sequence[Recipe], pool: Pool) -> tuple[Array, set[int]]:
    """Returns an `UPDATE` record for each parameter, and the indices of those that could not be measured.

    One fails if its own data, or that of another in its batch, cannot be decoded.
    """
    results = np.zeros(len(recipes), UPDATE)
    leads = [recipe.lead for recipe in recipes]
    small: dict[object, list[int]] = defaultdict(list)
    pieces: dict[int, list[_Piece]] = {}
    for index, recipe in enumerate(recipes):
        if leads[index].count <= SMALL_TENSOR:
            small[tuple(tensor and tensor.dtype for tensor in recipe.tensors)].append(index)
        else:
            pieces[index] = [_Piece(recipe, *span) for span in spans_of(*filter(None, recipe.tensors))]
    batches = [
        (own, _Batch([recipes[i] for i in own], 2 * size))
        for each in small.values()
        for own, size in in_batches(leads, each)
    ]
    pool.expect(sum(batch.nbytes for _, batch in batches) + sum(task.nbytes for own in pieces.values() for task in own))
    failed: set[int] = set()
    for (indices, _), records in zip(batches, pool.map(Attempt(batch) for _, batch in batches), strict=True):
        if isinstance(records, UnreadableDataError):
            failed.update(indices)
        else:
            results[indices] = records
    outcomes = pool.map(Attempt(task) for own in pieces.values() for task in own)
    for index, own in pieces.items():
        for outcome in islice(outcomes, len(own)):
            if isinstance(outcome, UnreadableDataError):
                failed.add(index)
            else:
                _merge(results[index], outcome[0])
    return results, failed


def _merge(total: np.void, piece: np.void) -> None:
    """Adds the record of a parameter's next span to its total."""
    for kind in ("non_finite", "negative"):
        if not total[kind]:
            total[f"first_{kind}"] = total["count"] + piece[f"first_{kind}"]
    for name in UPDATE.names or ():
        if not name.startswith("first_"):
            total[name] += piece[name]
