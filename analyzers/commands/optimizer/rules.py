"""The rules of `optimizer`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Struct, structs

from tfdebug.analyzers.commands.optimizer.formulas import Recipe
from tfdebug.analyzers.commands.optimizer.report import ParameterStats
from tfdebug.analyzers.common.beside_model import has_unexplained_non_finite, non_finite_hit
from tfdebug.analyzers.common.rules.files import FILE_RULES
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.rule import Hit, RunTraits, Skip, Stage, rule
from tfdebug.analyzers.core.wording import counted, listed, number, percent, position
from tfdebug.analyzers.model.roles import Role
from tfdebug.loaders.checkpoints.optimizers.state import OptimizerState, ParameterState, StoredOptimizer
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.dtypes import Record
from tfdebug.loaders.tensors.tensor import Tensor
from tfdebug.loaders.types import IN_MEMORY

_SQUARES = (
    "exp_avg_sq",
    "max_exp_avg_sq",
    "square_avg",
    "row_var",
    "col_var",
    "variance",
    "exp_avg_sq_row",
    "exp_avg_sq_col",
)
"""The slots that hold squares, and so cannot be negative."""
_RESTORE = (
    "Resume from an earlier checkpoint. If the weights are finite, you can instead keep them, with a fresh optimizer "
    "and a short warm-up."
)
_ROLL_BACK = "Resume from an earlier checkpoint. The weights hold NaN or Inf, so a fresh optimizer would not help."
_MODEL_CHANGED = "The model or its set of trainable parameters changed. Restore it, or start a fresh optimizer."

_ANNEALED = 0.05
"""The share of its initial rate under which a schedule is starting or ending, and updates are meant to be tiny."""
_SETTLED_STEP = 10
"""The step before which Adam moves every element by about the whole rate."""
_SCALER_SKIPS = 20
"""The steps that a loss scaler may skip while it finds its scale. After that it skips about one in 2,000."""


class Parameter(Struct):
    """One parameter's optimizer state, with its weight and what was measured on them."""

    state: ParameterState
    stats: ParameterStats
    optimizer: StoredOptimizer
    weight: Tensor | None = None
    role: Role | None = None
    recipe: Recipe | None = None
    update: Record = None
    other_slots: Sequence[tuple[str, Record]] = ()
    """The statistics of the slots that the recipe does not cover."""

    @property
    def is_matrix(self) -> bool:
        return self.role is Role.MATRIX if self.role else sum(size > 1 for size in self.stats.shape or ()) > 1

    @property
    def is_annealed(self) -> bool:
        peak = max(self.state.setting(key) or 0 for key in ("initial_lr", "max_lr"))
        return (self.stats.lr or 0) <= _ANNEALED * peak

    def hit(self, predicate: str, advice: str, plural: str, **more: Any) -> Hit:
        """Returns a hit on this parameter. `predicate` follows its name, and `more` are the other fields of `Hit`."""
        label = self.stats.label
        files = [path for path in dict.fromkeys(slot.path for slot in self.state.slots.values()) if path != IN_MEMORY]
        return Hit(message=f"{label} {predicate}.", advice=advice, tensors=[label], files=files, plural=plural, **more)


@dataclass(frozen=True)
class Optimizer:
    """The saved state and its measured parameters: the subject of the rules."""

    saved: OptimizerState
    parameters: list[Parameter]
    pool: Pool
    loose_state: Sequence[tuple[Tensor, Record]] = ()
    """The tensors of the state that are no parameter's slot, each with its statistics."""
    broken_weights: Sequence[tuple[Tensor, Record]] = ()
    """The weights that hold NaN or Inf, each with its statistics."""

    @property
    def remedy(self) -> str:
        """The advice for state that cannot be used."""
        return _ROLL_BACK if self.broken_weights else _RESTORE

    @property
    def checkpoints(self) -> list[Checkpoint]:
        return self.saved.checkpoints

    @property
    def step(self) -> int | None:
        return max((each.stats.step for each in self.parameters if each.stats.step is not None), default=None)


def needs_weights(optimizer: Optimizer) -> str | None:
    """Returns the reason to skip a rule that needs the model's weights, or None."""
    if not optimizer.saved.models:
        if any(slot.path == IN_MEMORY for each in optimizer.parameters for slot in each.state.slots.values()):
            return "no weights were given; pass weights=model"
        return "no weights are saved next to the state; pass them to `optimizer --weights`"
    return None if any(each.weight for each in optimizer.parameters) else "no parameter could be matched to its weight"


@rule("error")
def non_finite(optimizer: Optimizer) -> Iterator[Hit]:
    """The optimizer's state, or a weight of its model, holds NaN or Inf.

    A moment never recovers, so a resumed run breaks at its first step even if the weights are still finite.

    Remedy: resume from an earlier checkpoint. If the weights are finite, a fresh optimizer also works.
    """
    for tensor, stats in optimizer.broken_weights:
        yield structs.replace(non_finite_hit(tensor, stats, _ROLL_BACK), plural="weights hold NaN or Inf")
    for each in optimizer.parameters:
        found = [
            (key, stats["nan"] + stats["inf"], stats["first_non_finite"], each.state.slots[key].shape)
            for key, stats in each.other_slots
        ]
        if each.recipe:
            moments = ("moments", each.update["non_finite"], each.update["first_non_finite"], each.recipe.lead.shape)
            found.insert(0, moments)
        for key, count, first, shape in found:
            if count:
                predicate = f"has {count:,} NaN or Inf in its {key}, the first at {position(first, shape)}"
                plural = "parameters have state that is not finite"
                yield each.hit(predicate, optimizer.remedy, plural, evidence={"count": int(count)})
                break
    for tensor, stats in optimizer.loose_state:
        if has_unexplained_non_finite(tensor, stats):
            yield non_finite_hit(tensor, stats, optimizer.remedy)


@rule(
    "error",
    unless=["non-finite"],
    in_run=RunTraits(stage=Stage.CONSEQUENCE, follows={"dead-adapter": "same checkpoint"}, spoils="faulty"),
)
def invalid_optimizer_state(optimizer: Optimizer) -> Iterator[Hit]:
    """The state could not have come from training this model.

    That is a negative second moment, a first moment larger than its second allows, or shapes that disagree with each
    other or with the model. For Adam, |m| is at most √v·(1 − β₁)/√((1 − β₂)(1 − β₁²/β₂)). The slots of an unknown
    algorithm are not checked for this, since they may mean something else.

    Remedy: resume from an earlier checkpoint. If the trainable parameters changed, start a fresh optimizer.
    """
    for each in optimizer.parameters:
        if problem := _impossibility(each):
            yield each.hit(problem, optimizer.remedy, "parameters have impossible state")
    if orphans := optimizer.saved.orphans:
        yield Hit(message=f"State is stored for ids that no group lists: {listed(orphans)}.", advice=_MODEL_CHANGED)
    for each, problem in _misfits(optimizer):
        yield each.hit(problem, _MODEL_CHANGED, "parameters do not fit the model")


def _misfits(optimizer: Optimizer) -> Iterator[tuple[Parameter, str]]:
    """Finds the parameters whose state has a shape that does not fit the model, each with the reason."""
    models = [each.checkpoint for each in optimizer.saved.models if not each.is_part]
    if not models or any(model.is_damaged or model.part_of for model in models):
        return
    if any(each.is_partition for each in optimizer.checkpoints):
        return
    # Flat buffers and stacked experts are saved in other shapes than they are trained in, so only matrices are
    # looked for. Those may be saved transposed, or a fused one in two or three parts.
    matrices = {t.shape for model in models for t in (*model.tensors, *model.other_weights) if len(t.shape) == 2}
    possible = {(parts * a, b) for shape in matrices for a, b in (shape, shape[::-1]) for parts in (1, 2, 3)}
    for each in optimizer.parameters:
        is_exempt = each.stats.algorithm == "unknown" or each.state.is_flattened or each.optimizer.may_lack_model
        if (shape := each.stats.shape) is None or is_exempt:
            continue
        if each.weight and each.weight.shape != shape:
            yield each, f"has state of shape {list(shape)}, and a weight of {list(each.weight.shape)}"
        elif len(shape) == 2 and shape not in possible:
            yield each, f"has state of shape {list(shape)}, which no weight has"


def _impossibility(each: Parameter) -> str | None:
    """Returns what no training could have left in a parameter's state, as words to follow its name, or None."""
    slots, update = each.state.slots, each.update
    if each.stats.algorithm in ("adam", "radam") and len({slot.shape for slot in slots.values()}) > 1:
        return f"has moments of different shapes, {listed([list(slot.shape) for slot in slots.values()])}"
    if isinstance(rate := each.state.settings.get("lr"), float) and not math.isfinite(rate):
        return f"has a learning rate of {rate}"
    if each.stats.algorithm == "unknown":
        return None
    if (each.state.step or 0) < 0:
        return f"has taken {each.state.step} steps"
    for key, stats in each.other_slots:
        if key in _SQUARES and stats["min"] < 0:
            return f"has a negative {key}, {number(stats['min'])} at {position(stats['min_at'], slots[key].shape)}"
    if each.recipe and update["negative"]:
        first = position(update["first_negative"], each.recipe.lead.shape)
        return f"has a negative second moment in {counted(update['negative'], 'value')}, the first at {first}"
    if each.recipe and update["past_bound"]:
        places = f"{int(update['past_bound']):,} of {update['count']:,} values"
        return f"has a first moment that is too large for its second moment in {places}"
    return None


@rule(
    "warning",
    in_run=RunTraits(
        stage=Stage.CAUSE,
        order=1,
        headline="the optimizer was reset{at_step}",
        recurs="by checkpoint",
        shows_no_gradient=True,
        is_undone_by_rollback=True,
    ),
)
def optimizer_reset(
    optimizer: Optimizer,
    *,
    lag: Annotated[float, "The share of the trainer's steps by which a count may trail it."] = 0.01,
) -> Iterator[Hit | Skip]:
    """The optimizer or the scheduler has counted fewer steps than the trainer, or all moments are zero.

    It was reset when the job resumed, so the learning rate warms up again and the first updates are too large. Steps
    that a loss scaler skips are allowed for, and so is a scheduler that steps once for each process.

    Remedy: resume from before that step, with the optimizer's and the scheduler's state.
    """
    measured = [each for each in optimizer.parameters if each.recipe]
    if (
        measured
        and (optimizer.step or 0) > 1
        and not any(e.update["active"] or e.update["non_finite"] or e.update["negative"] for e in measured)
    ):
        yield Hit(
            message=f"Every moment is zero, although the optimizer has taken {optimizer.step:,} steps.",
            advice="Either every gradient was zero, as when all labels are masked, or the moments were not saved. "
            "Look at the logged gradient norm.",
        )
    saved = optimizer.saved
    scaler_skips = _SCALER_SKIPS if saved.has_scaler else 0
    if saved.trainer_step is not None:
        counts = {"optimizer": optimizer.step, "scheduler": saved.scheduler_step or None}
        yield from _trailing("trainer", saved.trainer_step, counts, lag, scaler_skips)
        return
    scheduled = [each for each in saved.optimizers if each.scheduler_step is not None]
    if not scheduled:
        yield Skip("no trainer or scheduler state gives a step count")
    for each in scheduled:
        if each.scheduler_step and each.step and each.scheduler_step % each.step != 0:
            counts = {"optimizer": each.step, "scheduler": each.scheduler_step}
            yield from _trailing("scheduler", each.scheduler_step, counts, lag, scaler_skips)


def _trailing(leader: str, reference: int, counts: dict[str, int | None], lag: float, skips: int) -> Iterator[Hit]:
    """Yields a hit if any of the counts trails the leader's by more than its share `lag` and the skipped steps."""
    least = reference - (1 + lag * reference + skips)
    if behind := {name: count for name, count in counts.items() if count is not None and count < least}:
        began = reference - min(behind.values()) + 1
        yield Hit(
            message=f"The {leader} is at step {reference:,}, but "
            f"{listed([f'the {name} is at {count:,}' for name, count in behind.items()])}. "
            f"That points to a reset at about step {began:,}.",
            advice="Resume from before the reset, and restore the optimizer"
            + (" and the scheduler." if counts["scheduler"] else "."),
            step=began,
            evidence={"reference": reference, **behind},
        )


@rule(
    "warning",
    "info",
    unless=["non-finite", "invalid-optimizer-state"],
    in_run=RunTraits(stage=Stage.CONSEQUENCE, follows={"vanishing-gradients": "same tensors"}, shows_no_gradient=True),
)
def epsilon_dominated(
    optimizer: Optimizer, *, share: Annotated[float, "The share of a matrix's elements that have had a gradient."] = 0.5
) -> Iterator[Hit]:
    """Gradients are so small that epsilon, and not their size, sets the denominator.

    Updates then shrink with the gradient, and those layers stop learning. Biases and embeddings are not checked, and a
    few matrices that are only partly affected get a note.

    Remedy: lower epsilon, or find why the gradients are so small.
    """
    matrices = [each for each in optimizer.parameters if each.is_matrix and each.stats.epsilon_share is not None]
    dominated = [each for each in matrices if (each.stats.epsilon_share or 0) >= share]
    is_serious = 4 * len(dominated) > len(matrices) or any((each.stats.epsilon_share or 0) > 0.99 for each in dominated)
    for each in dominated:
        yield each.hit(
            f"has the root of its second moment below epsilon ({each.state.setting('eps'):g}) in "
            f"{percent(each.stats.epsilon_share or 0)} of its elements",
            "Lower epsilon (to 1e-15, say), or find why the gradients are so small.",
            "matrices have updates that are damped by epsilon",
            severity="warning" if is_serious else "info",
            evidence={"share": each.stats.epsilon_share},
        )


@rule(
    "warning",
    needs=[needs_weights],
    unless=["non-finite", "invalid-optimizer-state", "epsilon-dominated"],
    in_run=RunTraits(
        stage=Stage.CONSEQUENCE, order=2, follows={"lr-zero": "any time after"}, headline="updates are lost to rounding"
    ),
)
def lost_updates(
    optimizer: Optimizer, *, share: Annotated[float, "The share of a parameter's elements that get an update."] = 0.9
) -> Iterator[Hit]:
    """Updates are too small to change the weights in their dtype.

    Near 1.0, bfloat16 rounds away any step under 0.002. The rule is silent where wider moments show that a master
    copy takes the updates, and near the start or the end of a schedule. Files cannot show stochastic rounding.

    Remedy: train with float32 master weights, or with compensated or stochastic rounding.
    """
    for each in optimizer.parameters:
        is_judged = each.weight and not each.is_annealed and (each.is_matrix or each.role is Role.NORM_GAIN)
        if is_judged and each.weight and (lost := each.stats.lost_share or 0) >= share:
            yield each.hit(
                f"loses {percent(lost)} of its updates to rounding in {each.weight.dtype.name}",
                "Train with float32 master weights, or with compensated or stochastic rounding."
                if each.weight.dtype.bits < 32
                else "The learning rate is far too low. Raise it.",
                "parameters lose their updates",
                evidence={"share": lost},
            )


@rule(
    "warning",
    needs=[needs_weights],
    unless=["non-finite", "invalid-optimizer-state", "epsilon-dominated", "lost-updates"],
    in_run=RunTraits(
        stage=Stage.CONSEQUENCE, follows={"lr-discontinuity": "any time after", "lr-zero": "any time after"}
    ),
)
def update_ratio(
    optimizer: Optimizer,
    *,
    above: Annotated[float, "The rule of thumb is 0.001, and small healthy runs reach 0.05."] = 0.2,
    below: Annotated[float, "About where float32 starts to round updates away."] = 1e-7,
) -> Iterator[Hit]:
    """One step changes a matrix by a large part of its norm, or by next to nothing.

    The first steps, the ends of a schedule, vectors and adapter factors are not checked.

    Remedy: change the learning rate.
    """
    for each in optimizer.parameters:
        ratio = each.stats.update_ratio
        is_settled = each.state.step is None or each.state.step >= _SETTLED_STEP
        if ratio and each.is_matrix and is_settled and (ratio > above or (ratio < below and not each.is_annealed)):
            yield each.hit(
                f"changes by {number(ratio)} of its norm in one step, at a learning rate of "
                f"{number(each.stats.lr or 0)}",
                "Lower the learning rate." if ratio > above else "Raise the learning rate.",
                f"matrices take {'huge' if ratio > above else 'tiny'} steps",
                evidence={"ratio": ratio},
            )


RULES = (
    *FILE_RULES,
    non_finite,
    invalid_optimizer_state,
    optimizer_reset,
    epsilon_dominated,
    lost_updates,
    update_ratio,
)
