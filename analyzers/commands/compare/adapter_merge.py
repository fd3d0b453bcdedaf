"""Checks a merge for `--adapter`: whether model B equals model A plus the adapter's scaled product of factors."""

import math

import numpy as np
from msgspec import Struct

from tfdebug.analyzers.commands.compare.pairs import SAME_VALUES, ComparedModel, Merge, Pair
from tfdebug.analyzers.compute.blas import one_blas_thread
from tfdebug.analyzers.compute.measure.equality import same_values
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.compute.read_ahead import Reads, whole_reads
from tfdebug.analyzers.compute.tasks import Workspace
from tfdebug.analyzers.core.casts import precision_of
from tfdebug.analyzers.model.adapter_targets import BaseModel, find_targets
from tfdebug.analyzers.model.adapters import (
    Strengths,
    adapts_experts,
    find_pairs,
    is_embedding_factor,
    left_and_right,
    ranks_of,
)
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.matching import match_names
from tfdebug.analyzers.model.roles import ADAPTER_FACTORS, Role
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.tensors import views
from tfdebug.loaders.tensors.dtypes import Array
from tfdebug.loaders.tensors.tensor import Tensor

MAX_ROUNDED_AWAY = 0.25
"""The share of an update that a merge may lose to rounding.

In real merges into bfloat16, losing 14% took 2% off the adapter's effect on the logits. Losing 39% took 7%, and losing
69% took 26%.
"""

_CHUNK_VALUES = 2**17
_TIEABLE = (Role.EMBEDDING, Role.HEAD)
_MORE_THAN_FACTORS = ("lora_bias", "trainable_token_indices", "kasa_config", "use_bdlora", "use_qalora")
"""PEFT's settings under which a merge is not just the product of two factors."""
_ROUNDINGS = 3
"""How often a merge in low precision rounds: the product, its scaling and the sum."""


class _Fit(Struct):
    """Sums over one weight that show how well its change, B − A, fits the adapter's update."""

    beyond_rounding: int = 0
    """How many elements differ from the update by more than rounding explains."""
    update_squares: float = 0.0
    change_squares: float = 0.0
    overlap: float = 0.0
    """The dot product of the change and the update."""
    rounded_overlap: float = 0.0
    """What `overlap` would be after a right merge in the weights' dtype, which rounds small updates away."""


class _Update(Struct, frozen=True):
    """What an adapter adds to one weight: `scale` times the product of the factors."""

    left: Tensor
    right: Tensor
    scale: float
    is_transposed: bool
    """Whether the adapter says that the weight is inputs by outputs, as GPT-2's Conv1D is."""


class _CheckMerge(Struct, frozen=True):
    """A task that compares one weight's change with the adapter's update, a few rows at a time."""

    before: Tensor
    after: Tensor
    left: Tensor
    right: Tensor
    scale: float
    passed_through: float
    """The precision of a dtype that the model was held in on its way from A to B, or 0."""

    @property
    def nbytes(self) -> int:
        return self.before.nbytes + self.after.nbytes

    @property
    def reads(self) -> Reads:
        return whole_reads([self.before, self.after, self.left, self.right])

    def run(self, workspace: Workspace) -> _Fit:
        def rows_of(tensor: Tensor, first: int, last: int) -> Array:
            width = tensor.count // tensor.shape[0]
            return workspace.reader.values(tensor, first * width, last * width).reshape(-1, width)

        fit = _Fit()
        right = rows_of(self.right, 0, self.right.shape[0]) * self.scale
        coarsest = max(precision_of(self.before.dtype), precision_of(self.after.dtype), self.passed_through)
        precision = _ROUNDINGS * max(coarsest, precision_of(self.left.dtype))
        rows = self.before.shape[0]
        step = max(_CHUNK_VALUES // right.shape[1], 1)
        for first in range(0, rows, step):
            last = min(first + step, rows)
            before, after, left = (rows_of(tensor, first, last) for tensor in (self.before, self.after, self.left))
            with np.errstate(all="ignore"):
                update, change = left @ right, after - before
                slack = (
                    precision * (np.abs(before) + np.abs(left) @ np.abs(right))
                    + np.finfo(np.float16).smallest_subnormal
                )
                fit.beyond_rounding += int(np.count_nonzero(~(np.abs(change - update) <= slack)))
                fit.update_squares += float(np.vdot(update, update))
                fit.change_squares += float(np.vdot(change, change))
                fit.overlap += float(np.vdot(change, update))
                rounded = _rounded(_rounded(before, coarsest) + update, coarsest)
                fit.rounded_overlap += float(np.vdot(rounded - before, update))
        return fit


def _rounded(values: Array, precision: float) -> Array:
    """Rounds the values' mantissas to multiples of `precision`; 0 leaves them alone."""
    if not precision:
        return values
    mantissas, exponents = np.frexp(values)
    return np.asarray(np.ldexp(np.rint(mantissas / precision) * precision, exponents))


def saved_in_full(adapter: ComparedModel, bases: list[Tensor]) -> frozenset[str]:
    """Returns the names among `bases` of the weights that the adapter saves in full."""
    groups = (group for group in adapter.anatomy.groups if group.role not in ADAPTER_FACTORS)
    full_weights = [adapter.anatomy.tensors[index] for group in groups for index in group.members]
    return frozenset(bases[base].name for base, _ in match_names(full_weights, bases).pairs.values())


def tied_to_adapted(pairs: list[Pair], merges: list[Merge], workspace: Workspace) -> frozenset[str]:
    """Returns the names of the weights that equal an adapted embedding or head in both models.

    A head that is stored beside the embedding it is tied to moves when either of them is adapted.
    """
    adapted = [m.pair.operands for m in merges if m.pair and m.pair.operands and m.pair.group.role in _TIEABLE]
    return frozenset(
        pair.name
        for pair in pairs
        if pair.operands and pair.group.role in _TIEABLE
        for a, b in adapted
        if same_values(pair.operands[0], a, workspace) and same_values(pair.operands[1], b, workspace)
    )


def verified_weights(pairs: list[Pair], merges: list[Merge], workspace: Workspace) -> frozenset[str]:
    """Returns the names of the weights that were merged rightly, and of those that are tied to them."""
    right = [merge for merge in merges if merge.outcome == "merged"]
    return frozenset(merge.pair.name for merge in right if merge.pair) | tied_to_adapted(pairs, right, workspace)


def check_merges(adapter: ComparedModel, pairs: list[Pair], base: Anatomy, pool: Pool) -> list[Merge]:
    """Returns what became of each weight that the adapter changes.

    `base` is all of A, so that a tensor which was only left out of the selection is not called absent.
    """
    updates = _updates(adapter, pool)
    selected = {pair.name: pair for pair in pairs}
    passed_through = max((precision_of(pair.rounded_to) for pair in pairs if pair.rounded_to), default=0.0)
    targets = find_targets(adapter.anatomy, find_pairs(adapter.anatomy, adapter.anatomy.components[0]), BaseModel(base))
    merges = [Merge(f"{module}.weight") for module in updates if module not in targets]
    checks = []
    for module, update in updates.items():
        pair = selected.get(base.tensors[targets[module].weights[0]].name) if module in targets else None
        if pair is None or pair.relation == "unread":
            continue
        merge = Merge(f"{module}.weight", pair, "different")
        merges.append(merge)
        if pair.operands and (factors := _orient(update, pair.operands[0])):
            checks.append((merge, _CheckMerge(*pair.operands, *factors, update.scale, passed_through)))
    pool.expect(sum(check.nbytes for _, check in checks))
    with one_blas_thread():
        fits = list(pool.map(check for _, check in checks))
    for (merge, _), fit in zip(checks, fits, strict=True):
        _set_outcome(merge, fit)
    return merges


def rounded_away(merges: list[Merge]) -> float:
    """Returns the share of the update that rounding took, on average over the weights that were merged rightly."""
    kept = [merge.applied for merge in merges if merge.outcome == "merged" and merge.applied is not None]
    return max(1 - sum(kept) / len(kept), 0.0) if kept else 0.0


def _updates(adapter: ComparedModel, pool: Pool) -> dict[str, _Update]:
    """Returns the adapter's updates, by module."""
    anatomy = adapter.anatomy
    component = anatomy.components[0]
    if defect := next((each for each in adapter.checkpoint.defects if each.kind.may_lose_tensors), None):
        raise TfdebugError(f"{adapter.label}: {defect.detail}")
    if component.config.get("use_dora"):
        raise TfdebugError(
            f"{adapter.label}: this is a DoRA, which also rescales its weights; only LoRA merges are checked"
        )
    if any(map(component.config.get, _MORE_THAN_FACTORS)) or component.config.get("peft_type") == "ADALORA":
        raise TfdebugError(f"{adapter.label}: its update is more than B·A; only plain LoRA merges are checked")
    updates = {}
    strengths = Strengths(anatomy, component, adapter.checkpoint.metadata)
    for factors in find_pairs(anatomy, component):
        if adapts_experts(factors.module):
            raise TfdebugError(f"{adapter.label}: it adapts stacks of experts, and such a merge is not checked")
        ranks = list(ranks_of(anatomy, factors))
        if factors.a is None or factors.b is None or len(ranks) != 2 or ranks[0] != ranks[1] or not ranks[0]:
            raise TfdebugError(f"{adapter.label}: the factors of {factors.module} do not fit; inspect the adapter")
        a, b = anatomy.tensors[factors.a], anatomy.tensors[factors.b]
        if reason := a.unreadable or b.unreadable:
            raise TfdebugError(f"{adapter.label}: {factors.module}: {reason}")
        scale = strengths.scale(factors.module, ranks[0], pool.workspace.reader)
        is_transposed = bool(component.config.get("fan_in_fan_out")) and not is_embedding_factor(a.name)
        updates[factors.module] = _Update(*left_and_right(a, b), scale, is_transposed)
    if not updates:
        raise TfdebugError(f"{adapter.label}: holds no LoRA factors")
    return updates


def _orient(update: _Update, weight: Tensor) -> tuple[Tensor, Tensor] | None:
    """Returns the factors, transposed if need be, whose product has the weight's shape; None if it cannot."""
    left, right = update.left, update.right
    is_transposed = update.is_transposed or weight.shape[:1] != left.shape[:1]
    if is_transposed and len(right.shape) == 2 and weight.shape == (right.shape[1], left.shape[0]):
        return views.transposed(right), views.transposed(left)
    fits = (
        weight.count
        and weight.shape == (left.shape[0], *right.shape[1:])
        and left.count == left.shape[0] * right.shape[0]
    )
    return (left, right) if fits else None


def _has_right_size(fit: _Fit, count: int) -> bool:
    """Returns whether the update was applied once, as far as rounding lets that show.

    A small update merged twice stays within each element's rounding, and shows only in the sum over them.
    """
    if not 0 < fit.update_squares < math.inf:
        return True
    applied, surviving = fit.overlap / fit.update_squares, fit.rounded_overlap / fit.update_squares
    noise = 6 * math.sqrt(max(fit.change_squares - applied * fit.overlap, 0) / count / fit.update_squares)
    return 0.8 * min(surviving, 1) - noise <= applied <= 1.2 * max(surviving, 1) + noise


def _set_outcome(merge: Merge, fit: _Fit) -> None:
    """Sets a merge's outcome from the fit."""
    assert merge.pair is not None
    merge.applied = fit.overlap / fit.update_squares if 0 < fit.update_squares < math.inf else None
    if merge.pair.relation in SAME_VALUES and fit.update_squares:
        merge.outcome = "not applied"
    elif not fit.beyond_rounding:
        merge.outcome = "merged" if _has_right_size(fit, merge.pair.tensor.count) else "misscaled"
    elif fit.overlap**2 > 0.9 * fit.update_squares * fit.change_squares and abs((merge.applied or 1) - 1) > 0.02:
        merge.outcome = "misscaled"
