"""Reads, measures and judges an optimizer's state."""

import math
from dataclasses import replace

import numpy as np
from msgspec import structs

from tfdebug.analyzers.commands.optimizer.algorithms import algorithm_of, assumption_about
from tfdebug.analyzers.commands.optimizer.estimates import estimate_for, run_estimates
from tfdebug.analyzers.commands.optimizer.formulas import is_measurable, recipe_for
from tfdebug.analyzers.commands.optimizer.options import OptimizerOptions
from tfdebug.analyzers.commands.optimizer.report import OptimizerReport, OptimizerSummary, ParameterStats, with_state
from tfdebug.analyzers.commands.optimizer.rules import RULES, Optimizer, Parameter
from tfdebug.analyzers.commands.optimizer.updates import measure_recipes
from tfdebug.analyzers.commands.optimizer.weights import find_weights
from tfdebug.analyzers.common.beside_model import measure_beside_model
from tfdebug.analyzers.compute.measure.scan import measure
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.gate import Gate, count_findings
from tfdebug.analyzers.core.inputs import Inputs
from tfdebug.analyzers.core.report import Skipped
from tfdebug.analyzers.core.statistics import median
from tfdebug.analyzers.core.wording import counted, listed, number
from tfdebug.loaders.checkpoints.optimizers import load_optimizer
from tfdebug.loaders.checkpoints.optimizers.state import ParameterState, StoredOptimizer
from tfdebug.loaders.tensors.dtypes import Record
from tfdebug.loaders.tensors.tensor import Shape, Tensor

_FULL_SIZE_SLOTS = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "variance", "slot")
_DISPLAY_NAMES = {
    "adam": "Adam",
    "radam": "RAdam",
    "sgd": "SGD",
    "rmsprop": "RMSprop",
    "adafactor": "Adafactor",
    "lion": "Lion",
    "muon": "Muon",
}


def analyze(options: OptimizerOptions, gate: Gate, pool: Pool) -> OptimizerReport:
    inputs = Inputs(options.labels, gate)
    saved = load_optimizer(options.source, weights=options.weights, variant=options.variant)
    inputs.consult(*saved.checkpoints)
    parameters = [_parameter_of(state, owner) for owner in saved.optimizers for state in owner.parameters]
    find_weights(parameters, saved.models)
    selected = inputs.select([each.stats.label for each in parameters], options, "parameter")
    loose = [] if options.is_filtered else measure_beside_model(inputs, saved.loose_tensors, pool)
    optimizer = Optimizer(saved, [parameters[index] for index in selected], pool, loose)
    _measure(inputs, optimizer)
    if options.checks_weights:
        optimizer = replace(optimizer, broken_weights=_broken_weights(inputs, optimizer, options))

    rows = [each.stats for each in optimizer.parameters]
    unread = [slot for each in optimizer.parameters for slot in each.state.slots.values() if slot.unreadable]
    ratios = np.array([each.stats.update_ratio for each in optimizer.parameters if each.stats.update_ratio is not None])
    report = OptimizerReport(
        inputs=inputs.labels,
        summary=OptimizerSummary(
            algorithms=list(dict.fromkeys(row.algorithm for row in rows if row.algorithm)),
            step=optimizer.step,
            trainer_step=saved.trainer_step,
            scheduler_step=saved.scheduler_step,
            median_update_ratio=median(ratios) if len(ratios) else None,
        ),
        parameters=rows,
    )
    report.skipped += _gaps(optimizer.parameters)
    inputs.mark_tensors_unread(unread)
    inputs.finish(report, RULES, optimizer)
    report.summary.headline = _headline(report, len(optimizer.broken_weights))
    return report


def _gaps(parameters: list[Parameter]) -> list[Skipped]:
    """Returns what was assumed, and what could not be worked out."""
    assumptions = dict.fromkeys(assumption_about(each.state, each.stats.algorithm) for each in parameters)
    gaps = [Skipped("settings", assumption) for assumption in assumptions if assumption]
    rows = [each.stats for each in parameters if each.stats.algorithm and not each.stats.unread]
    if unknown := sum(row.algorithm == "unknown" for row in rows):
        reason = f"the algorithm of {counted(unknown, 'parameter')} is not known, so only NaN and Inf were looked for"
        gaps.append(Skipped("updates", reason))
    if undetermined := sum(row.update_rms is None and row.algorithm != "unknown" for row in rows):
        gaps.append(
            Skipped("updates", f"the state of {counted(undetermined, 'parameter')} is not enough to compute an update")
        )
    if estimated := sum(row.update_is_estimated for row in rows):
        gaps.append(Skipped("updates", f"the update of {counted(estimated, 'parameter')} is an estimate, not exact"))
    unmatched = sum(each.weight is None for each in parameters if each.recipe or each.stats.update_rms)
    if unmatched and any(each.weight for each in parameters):
        reason = f"{counted(unmatched, 'parameter')} could not be matched to a weight with certainty"
        gaps += [Skipped(check, reason) for check in ("lost-updates", "update-ratio")]
    return gaps


def _shape_of(state: ParameterState) -> Shape | None:
    """Returns the parameter's shape as its slots show it, even where they are factored as Adafactor's are."""
    slots = state.slots
    if "row_var" in slots and "col_var" in slots:
        return (*slots["row_var"].shape[:-1], *slots["col_var"].shape[-1:])
    if "exp_avg_sq_row" in slots and "exp_avg_sq_col" in slots:
        return (*slots["exp_avg_sq_row"].shape, *slots["exp_avg_sq_col"].shape[-1:])
    return next((slots[key].shape for key in _FULL_SIZE_SLOTS if key in slots), None)


def _parameter_of(state: ParameterState, owner: StoredOptimizer) -> Parameter:
    stats = ParameterStats(
        id=state.id,
        name=state.name,
        name_is_inferred=False,
        group=state.group,
        algorithm=algorithm_of(state),
        shape=_shape_of(state),
        step=state.step,
        lr=state.setting("lr"),
    )
    return Parameter(state, stats, owner)


def _measure(inputs: Inputs, optimizer: Optimizer) -> None:
    """Measures each parameter's update, and then the slots that the update does not cover."""
    parameters = optimizer.parameters
    if suspects := _measure_updates(parameters, optimizer.pool):
        _mark_unreadable(inputs, suspects, optimizer.pool)
        _measure_updates(suspects, optimizer.pool)
    others = [
        (each, key, slot)
        for each in parameters
        for key, slot in each.state.slots.items()
        if not (slot.unreadable or (each.recipe and any(slot is tensor for tensor in each.recipe.tensors)))
    ]
    measurements = measure([slot for _, _, slot in others], optimizer.pool)
    _mark_unreadable(inputs, [others[index][0] for index in measurements.failures], optimizer.pool)
    for (each, key, _), stats in zip(others, measurements.stats, strict=True):
        each.other_slots = (*each.other_slots, (key, stats))
    for each in parameters:
        each.stats.unread = next((slot.unreadable for slot in each.state.slots.values() if slot.unreadable), None)
    _estimate_updates(inputs, parameters, optimizer.pool)


def _broken_weights(inputs: Inputs, optimizer: Optimizer, options: OptimizerOptions) -> list[tuple[Tensor, Record]]:
    """Returns the weights that hold NaN or Inf. One that has an update ratio is finite, and is not read again.

    A tensor that is no known parameter's weight may be a mask, so only a NaN counts in it.
    """
    matched = {(each.weight.path, each.weight.name) for each in optimizer.parameters if each.weight}
    suspects = [each.weight for each in optimizer.parameters if each.weight and each.stats.update_ratio is None]
    if not options.is_filtered:
        models = (model.checkpoint for model in optimizer.saved.models if not model.is_part)
        suspects += (t for model in models for t in model.tensors if (t.path, t.name) not in matched)
    readable = [tensor for tensor in suspects if tensor.dtype.kind == "float" and not tensor.unreadable]
    return [
        (tensor, stats)
        for tensor, stats in measure_beside_model(inputs, readable, optimizer.pool)
        if stats["nan"] or (stats["inf"] and (tensor.path, tensor.name) in matched)
    ]


def _estimate_updates(inputs: Inputs, parameters: list[Parameter], pool: Pool) -> None:
    """Fills in the updates of Muon and Adafactor, where their slots were found to be sound."""
    sound = [
        each
        for each in parameters
        if each.stats.algorithm in ("muon", "adafactor")
        and len(each.other_slots) == len(each.state.slots)
        and not each.stats.unread
        and not any(stats["nan"] or stats["inf"] for _, stats in each.other_slots)
    ]
    owners = [each for each in sound if each.weight and is_measurable(each.weight, each.stats.shape)]
    measured = measure([each.weight for each in owners if each.weight], pool)
    _mark_unreadable(inputs, [owners[index] for index in measured.failures], pool)
    sizes = {
        id(each): float(stats["rms"])
        for index, (each, stats) in enumerate(zip(owners, measured.stats, strict=True))
        if not (index in measured.failures or stats["nan"] or stats["inf"])
    }
    planned = []
    for each in sound:
        norms = {key: float(stats["l2"]) for key, stats in each.other_slots}
        if task := estimate_for(each.state, each.stats.algorithm, norms, sizes.get(id(each))):
            planned.append((each, task))
    for (each, task), rms in zip(planned, run_estimates([task for _, task in planned], pool), strict=True):
        if rms is not None:
            each.stats.update_rms, each.stats.update_is_estimated = rms, not task.is_exact
            each.stats.update_ratio = rms / size if (size := sizes.get(id(each))) else None


def _measure_updates(parameters: list[Parameter], pool: Pool) -> list[Parameter]:
    """Fills in the statistics of the updates. Returns the parameters left without one, since data was unreadable."""
    for each in parameters:
        each.recipe = recipe_for(each.state, each.stats.algorithm, each.weight)
    planned = [(each, each.recipe) for each in parameters if each.recipe]
    updates, failed = measure_recipes([recipe for _, recipe in planned], pool)
    for index, ((each, recipe), update) in enumerate(zip(planned, updates, strict=True)):
        if index in failed:
            each.recipe = None
            continue
        each.update = update
        stats = each.stats
        if recipe.second and recipe.eps and update["active"]:
            stats.epsilon_share = float(update["under_eps"] / update["active"])
        if recipe.rate is not None and not (update["non_finite"] or update["negative"]) and math.isfinite(update["uu"]):
            stats.update_rms = math.sqrt(update["uu"] / update["count"])
            stats.update_is_estimated = not recipe.is_exact
            if 0 < update["ww"] < math.inf:
                stats.update_ratio = math.sqrt(update["uu"] / update["ww"])
            if recipe.tests_rounding and update["moving"]:
                stats.lost_share = float(update["lost"] / update["moving"])
    return [planned[index][0] for index in sorted(failed)]


def _mark_unreadable(inputs: Inputs, suspects: list[Parameter], pool: Pool) -> None:
    """Reads each tensor of these parameters by itself. One that cannot be decoded is marked, and gets a defect."""
    places = [(each, key) for each in suspects for key in each.state.slots]
    owners = [each for each in suspects if each.weight]
    tensors = [structs.replace(each.state.slots[key], name=f"{key} of {each.stats.label}") for each, key in places]
    tensors += [each.weight for each in owners if each.weight]
    if failures := measure(tensors, pool).failures:
        inputs.record_failures(tensors, failures)
        for (each, key), slot in zip(places, tensors, strict=False):
            each.state.slots[key] = slot
        for each, weight in zip(owners, tensors[len(places) :], strict=True):
            each.weight = weight


def _headline(report: OptimizerReport, broken_weights: int) -> str:
    summary = report.summary
    algorithms = (
        listed([_DISPLAY_NAMES.get(each, "an unknown optimizer") for each in summary.algorithms]) or "the optimizer"
    )
    step = "" if summary.step is None else f" at step {summary.step:,}"
    ratio = summary.median_update_ratio
    trained = with_state(report.parameters)
    is_typical = 2 * sum(row.update_ratio is not None for row in trained) > len(trained)
    size = f" The median update-to-weight ratio is {number(ratio)}." if ratio and is_typical else ""
    if broken_weights:
        size = f" {counted(broken_weights, 'weight holds', 'weights hold')} NaN or Inf."
    parameters = counted(len(trained), "parameter")
    if idle := len(report.parameters) - len(trained):
        parameters += f" ({counted(idle, 'more has', 'more have')} no state)"
    return f"{count_findings(report).capitalize()} in the state of {algorithms}{step}, for {parameters}.{size}"
