"""Works out each parameter's update from its saved state."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

import numpy as np
from msgspec import Struct, structs

from tfdebug.analyzers.commands.optimizer.report import Algorithm
from tfdebug.analyzers.compute.kernels import decode
from tfdebug.analyzers.compute.kernels.records import SMALL_TENSOR, TILE
from tfdebug.analyzers.compute.kernels.update import ADAPTIVE, LINEAR, SIGN, UPDATE, UPDATE_PLAN, measure_updates
from tfdebug.analyzers.compute.measure.dtype_dispatch import kernel_dtype
from tfdebug.analyzers.compute.measure.scan import in_batches
from tfdebug.analyzers.compute.measure.tasks import spans_of
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.compute.read_ahead import Reads, whole_reads
from tfdebug.analyzers.compute.tasks import Attempt, Workspace
from tfdebug.analyzers.core.casts import float_range
from tfdebug.loaders.checkpoints.optimizers import ParameterState
from tfdebug.loaders.io.sources import UnreadableDataError
from tfdebug.loaders.tensors.dtypes import Array, to_float64
from tfdebug.loaders.tensors.tensor import Tensor

_ADAM_SLOTS = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"}
_LOOK_ALIKES = {"clip_exp", "update_proj_gap"}
"""Settings that give away ADOPT and GaLore, which keep other things under the names of Adam's slots."""
_BOUND_SLACK = 1.5
"""How far the first moment may exceed the bound that the second sets.

Healthy moments come within 3% of it; rounding in 16 bits and a schedule on β₁ need more room.
"""


class Recipe(Struct, frozen=True):
    """The tensors and constants from which the kernel computes one parameter's update."""

    first: Tensor | None
    """The first moment, or the momentum buffer."""
    second: Tensor | None
    """The second moment."""
    weight: Tensor | None = None
    form: int = ADAPTIVE
    rate: float | None = None
    """The learning rate with the first moment's bias correction; None if the state does not determine the update."""
    correction: float = 1.0
    """The second moment's bias correction, as a factor."""
    eps: float = 0.0
    bound: float = math.inf
    """The largest m² / v that moments of the same gradients can have, with slack."""
    tests_rounding: bool = False
    """Whether to count the updates that the weight's dtype rounds away."""

    @property
    def tensors(self) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        return self.first, self.second, self.weight

    @property
    def lead(self) -> Tensor:
        """The moment whose shape the other tensors must have."""
        lead = self.first or self.second
        assert lead is not None
        return lead

    def plan(self) -> tuple[float, ...]:
        """Returns the kernel's arguments, as a row of `UPDATE_PLAN`."""
        weight = float_range(self.weight.dtype) if self.weight and self.tests_rounding else None
        mantissa_bits, smallest_normal = (weight.mantissa_bits, weight.smallest_normal) if weight else (0, 0.0)
        underflow = 1e3 * float_range(self.second.dtype).smallest_normal if self.second else 1.0
        return (
            self.lead.count,
            self.form,
            mantissa_bits,
            self.rate or 0,
            self.correction,
            self.eps,
            smallest_normal,
            self.bound,
            underflow,
        )


def setting(state: ParameterState, key: str) -> float | None:
    """Returns a hyperparameter if it is a finite number, or else None."""
    value = state.settings.get(key)
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None


def _betas(state: ParameterState) -> tuple[float, float] | None:
    match state.settings.get("betas"):
        case [float(first) | int(first), float(second) | int(second)] if 0 <= first < 1 and 0 <= second < 1:
            return first, second
    return None


def algorithm_of(state: ParameterState) -> Algorithm | None:
    """Infers the optimizer from a parameter's slots and settings, since torch does not save its class."""
    slots = state.slots.keys()
    if slots and _LOOK_ALIKES & state.settings.keys():
        return "unknown"
    if slots & {"row_var", "variance", "exp_avg_sq_row"} or (slots and "clip_threshold" in state.settings):
        return "adafactor"
    if slots >= {"exp_avg", "exp_avg_sq"} and slots <= _ADAM_SLOTS and _betas(state):
        return "adam"
    if "square_avg" in slots and "alpha" in state.settings:
        return "rmsprop"
    if slots == {"momentum_buffer"}:
        return "muon" if any("ns_" in key or "muon" in key for key in state.settings) else "sgd"
    if slots == {"exp_avg"} and (betas := _betas(state)) and betas[1] and not setting(state, "alpha"):
        return "lion"
    return "unknown" if slots else None


def recipe_for(state: ParameterState, weight: Tensor | None) -> Recipe | None:
    """Returns how to compute a parameter's update; None if the state gives neither an update nor a denominator."""
    slots = state.slots
    lr = setting(state, "lr")
    eps = setting(state, "eps") or 0.0
    buffer = slots.get("momentum_buffer")
    buffer_rate = 1.0 if state.settings.get("buffer_holds_rate") else lr
    match algorithm_of(state):
        case "adam":
            recipe = _adam(state, lr, eps)
        case "rmsprop":
            recipe = Recipe(buffer, slots["square_avg"], form=LINEAR, rate=buffer_rate if buffer else None, eps=eps)
        case "sgd":
            recipe = Recipe(buffer, None, form=LINEAR, rate=buffer_rate)
        case "lion":
            recipe = Recipe(slots["exp_avg"], None, form=SIGN, rate=lr)
        case _:
            return None
    lead = recipe.lead
    if not all(_is_measurable(moment, lead) for moment in recipe.tensors if moment):
        return None
    if weight is None or not _is_measurable(weight, lead):
        return recipe
    # Moments take their parameter's dtype. If they are wider than the saved weight, a master copy took the updates.
    return structs.replace(recipe, weight=weight, tests_rounding=lead.dtype.bits <= weight.dtype.bits < 64)


def _adam(state: ParameterState, lr: float | None, eps: float) -> Recipe:
    beta1, beta2 = _betas(state) or (0, 0)
    step = state.step or 0
    settings = state.settings
    is_corrected = settings.get("correct_bias", settings.get("bias_correction", True)) and step > 0
    corrections = (1 - beta1**step, 1 - beta2**step) if is_corrected else (1.0, 1.0)
    second = state.slots.get("max_exp_avg_sq", state.slots["exp_avg_sq"])
    bound = math.inf
    if beta1**2 < beta2 and not second.encoding and not settings.get("is_assumed"):
        # By Cauchy-Schwarz, over the gradients that both moments average.
        bound = (_BOUND_SLACK * (1 - beta1)) ** 2 / ((1 - beta2) * (1 - beta1**2 / beta2))
    rate = None if lr is None or state.step is None else lr / corrections[0]
    return Recipe(state.slots["exp_avg"], second, rate=rate, correction=1 / corrections[1], eps=eps, bound=bound)


def _is_measurable(tensor: Tensor, lead: Tensor) -> bool:
    return tensor.shape == lead.shape and tensor.count > 0 and tensor.dtype.kind == "float" and not tensor.unreadable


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
