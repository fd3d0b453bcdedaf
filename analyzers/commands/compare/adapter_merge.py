"""Checks a merge for `--adapter`: whether model B equals model A with all that the adapter does to it."""

import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Iterator

from tfdebug.analyzers.commands.compare.merge_fit import Fit
from tfdebug.analyzers.commands.compare.merge_plan import Expectation, MergePlan
from tfdebug.analyzers.commands.compare.pairs import SAME_VALUES, ComparedModel, Comparison, Merge, Pair
from tfdebug.analyzers.compute.blas import one_blas_thread
from tfdebug.analyzers.compute.measure.equality import same_values
from tfdebug.analyzers.compute.tasks import Workspace
from tfdebug.analyzers.core.casts import precision_of
from tfdebug.analyzers.core.wording import counted
from tfdebug.analyzers.model.adapter_updates import Update, alpha_assumption, find_updates
from tfdebug.analyzers.model.roles import Role
from tfdebug.loaders.errors import TfdebugError

_TIEABLE = (Role.EMBEDDING, Role.HEAD)
_LYCORIS = re.compile(r"\.(hada|lokr|oft)_")
_NEARER = 10
"""How many times nearer B must be to a merge without DoRA's magnitudes, in squared distance, to be taken for one."""


def with_merges(comparison: Comparison, adapter: ComparedModel) -> Comparison:
    """Returns the comparison with what became of each weight that the adapter changes."""
    pairs, workspace = comparison.pairs, comparison.pool.workspace
    updates = _updates_of(adapter)
    merges = _check_merges(comparison, adapter, updates)
    right = [merge for merge in merges if merge.outcome == "merged"]
    verified = {merge.pair.name for merge in right if merge.pair} | _tied_to(pairs, right, workspace)
    may_move = _tied_to(pairs, merges, workspace)
    return dataclasses.replace(
        comparison, merges=merges, may_move=may_move, verified=frozenset(verified), assumption=alpha_assumption(updates)
    )


def why_unchecked(merges: list[Merge]) -> Iterator[str]:
    """Yields a sentence for each reason that kept a part of the merge from being checked."""
    names = defaultdict(list)
    for merge in merges:
        if merge.outcome == "not checked":
            names[merge.why].append(merge.module)
    for why, own in names.items():
        yield f"the merge is not checked in {counted(len(own), 'tensor')}, such as {own[0]}: {why}"


def _updates_of(adapter: ComparedModel) -> list[Update]:
    anatomy = adapter.anatomy
    if defect := next((each for each in adapter.checkpoint.defects if each.kind.may_lose_tensors), None):
        raise TfdebugError(f"{adapter.label}: {defect.detail}")
    component = anatomy.components[0]
    updates = find_updates(anatomy, component, adapter.checkpoint.metadata)
    is_other_method = component.config.get("peft_type") not in (None, "LORA")
    if not (updates or is_other_method or any(_LYCORIS.search(tensor.name) for tensor in anatomy.tensors)):
        raise TfdebugError(f"{adapter.label}: holds no LoRA factors")
    return updates


def _check_merges(comparison: Comparison, adapter: ComparedModel, updates: list[Update]) -> list[Merge]:
    pool = comparison.pool
    plan = MergePlan(adapter, comparison)
    plan.add(updates)
    expectations = [each for each in plan.expectations.values() if each.pair.relation != "unread"]
    passed_through = max((precision_of(pair.rounded_to) for pair in comparison.pairs if pair.rounded_to), default=0.0)
    tasks = [(each.pair.name, task) for each in expectations for task in each.tasks(passed_through)]
    pool.expect(sum(task.nbytes for _, task in tasks))
    fits: dict[str, Fit] = defaultdict(Fit)
    with one_blas_thread():
        for (name, _), fit in zip(tasks, pool.map(task for _, task in tasks), strict=True):
            fits[name].add(fit)
    merges = [_judge(each, fits.get(each.pair.name)) for each in expectations]
    return plan.unplaced + [merge for merge in merges if merge]


def _judge(expectation: Expectation, fit: Fit | None) -> Merge | None:
    """Says what became of a weight; None if the adapter holds a mere copy of A's, which says nothing of a merge."""
    pair = expectation.pair
    merge = Merge(pair.name, pair, "different", has_factors=bool(expectation.placements))
    if fit is not None:
        is_copy = not (merge.has_factors or expectation.biases or expectation.tokens or fit.update_squares)
        if is_copy and pair.a and pair.b and pair.a.shape == pair.b.shape:
            return None
        _set_outcome(merge, fit)
    doubt = expectation.doubt or _doubt_in_storage(pair, merge)
    if merge.outcome != "merged" and doubt:
        return Merge(pair.name, pair, "not checked", why=doubt)
    return merge


def _doubt_in_storage(pair: Pair, merge: Merge) -> str | None:
    """Returns why the way in which a weight is stored may make a right merge look wrong, if it may."""
    if merge.outcome == "not applied":
        return None
    if any(tensor and tensor.quantization for tensor in (pair.a, pair.b)) or pair.group.role is Role.QUANTIZED:
        return "the weight is quantized, and the quantization error hides the update"
    return "a conversion rearranged the weight" if pair.convention else None


def _set_outcome(merge: Merge, fit: Fit) -> None:
    assert merge.pair is not None
    has_update = fit.norm_noise_squares < fit.update_squares < math.inf
    merge.applied = fit.overlap / fit.update_squares if has_update else None
    is_right = not fit.beyond_rounding and (not has_update or _has_right_size(fit))
    is_lora = merge.has_factors and not fit.norm_noise_squares
    if merge.pair.relation in SAME_VALUES and fit.update_squares and (is_lora or not is_right):
        merge.outcome = "not applied"
    elif has_update and _NEARER * fit.plain_miss + fit.norm_noise_squares < min(fit.miss, fit.coarse_miss):
        merge.outcome = "no magnitudes"
    elif not fit.beyond_rounding:
        merge.outcome = "merged" if is_right else "misscaled"
    elif fit.overlap**2 > 0.9 * fit.update_squares * fit.change_squares and abs((merge.applied or 1) - 1) > 0.02:
        merge.outcome = "misscaled"


def _has_right_size(fit: Fit) -> bool:
    """Returns whether the update was applied once, as far as rounding lets that show.

    A small update merged twice stays within each element's rounding, and shows only in the sum over them.
    """
    applied = fit.overlap / fit.update_squares
    surviving = [1, fit.rounded_overlap / fit.update_squares, fit.coarse_overlap / fit.update_squares]
    noise = 6 * math.sqrt(max(fit.change_squares - applied * fit.overlap, 0) / fit.samples / fit.update_squares)
    return 0.8 * min(surviving) - noise <= applied <= 1.2 * max(surviving) + noise


def _tied_to(pairs: list[Pair], merges: list[Merge], workspace: Workspace) -> frozenset[str]:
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
