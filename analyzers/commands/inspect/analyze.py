"""Reads, measures and judges one set of weights."""

import os
from collections.abc import Mapping, Sequence
from functools import partial

from msgspec import structs

from tfdebug.analyzers.commands.inspect import summary
from tfdebug.analyzers.commands.inspect.detail import measure_detail
from tfdebug.analyzers.commands.inspect.fitness import LOAD_RULE, Fitness, InspectedModel, check_fitness
from tfdebug.analyzers.commands.inspect.fix_advice import can_be_exported, offer_fix
from tfdebug.analyzers.commands.inspect.options import InspectOptions
from tfdebug.analyzers.commands.inspect.report import CastLosses, InspectReport, OtherTensor
from tfdebug.analyzers.commands.inspect.rules import RULES
from tfdebug.analyzers.commands.inspect.rules.values import non_finite
from tfdebug.analyzers.commands.inspect.second_models import second_models
from tfdebug.analyzers.common.beside_model import measure_beside_model
from tfdebug.analyzers.common.measured_model import MeasuredModel
from tfdebug.analyzers.common.rules.files import FILE_RULES
from tfdebug.analyzers.common.slices import find_stacks, measure_slices, row_groups
from tfdebug.analyzers.common.tensor_stats import tensor_records
from tfdebug.analyzers.compute import checksums
from tfdebug.analyzers.compute.measure.scan import measure
from tfdebug.analyzers.compute.measure.tasks import Settings
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core import globs
from tfdebug.analyzers.core.casts import float_range
from tfdebug.analyzers.core.columns import LazyRows
from tfdebug.analyzers.core.gate import Gate, count_findings
from tfdebug.analyzers.core.inputs import Inputs
from tfdebug.analyzers.core.report import Report, Skipped
from tfdebug.analyzers.core.wording import counted
from tfdebug.analyzers.model.anatomy import NOT_DECODED, Anatomy
from tfdebug.loaders.checkpoints.load import load_checkpoint
from tfdebug.loaders.checkpoints.side_files import load_side_files
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.tensors.checkpoint import Checkpoint, SavedOptimizer
from tfdebug.loaders.tensors.dtypes import DTYPES, Record
from tfdebug.loaders.tensors.tensor import Tensor

__all__ = ["LOAD_RULE", "analyze", "analyze_checkpoint", "analyze_side_files", "measure_detail"]


def analyze(options: InspectOptions, gate: Gate, pool: Pool) -> InspectReport:
    gate = structs.replace(gate, policy=structs.replace(gate.policy, load=options.load or gate.policy.load))
    checkpoint = load_checkpoint(
        options.source, variant=options.variant, key=options.key, headers_only=options.headers_only
    )
    if gate.on_fixable is None and can_be_exported(checkpoint):
        gate = structs.replace(gate, on_fixable=partial(offer_fix, options))
    side_files = None
    if not isinstance(options.source, Mapping):
        side_files = load_side_files(os.fspath(options.source), checkpoint, is_variant=options.variant is not None)
    return analyze_checkpoint(
        checkpoint, options, gate, pool, side_files, check_fitness(checkpoint, options, gate.policy)
    )


def analyze_side_files(
    side_files: Checkpoint, options: InspectOptions, gate: Gate, pool: Pool, *, is_save: bool
) -> Report:
    """Checks what `load_side_files` found for damage, NaN and Inf, and the values of a save's further models."""
    inputs = Inputs(options.labels, gate)
    inputs.add(side_files)
    weights = _measure_other_weights(inputs, side_files.other_weights, options, pool)
    report = Report(inputs=inputs.labels)
    nothing = MeasuredModel(Checkpoint(), Anatomy([]), measure([], pool), pool, weights, side_files)
    inputs.finish(
        report, (*FILE_RULES, non_finite), nothing, *(second_models(side_files, weights, pool) if is_save else ())
    )
    return report


def analyze_checkpoint(
    checkpoint: Checkpoint,
    options: InspectOptions,
    gate: Gate,
    pool: Pool,
    side_files: Checkpoint | None = None,
    fitness: Fitness | None = None,
    anatomy: Anatomy | None = None,
) -> InspectReport:
    """Judges a checkpoint that the caller has already loaded from `options.source`, and the files beside it."""
    side_files, fitness = side_files or Checkpoint(), fitness or Fitness()
    if options.headers_only and not fitness.unchecked:  # which excuses unread values, and no check that was asked for
        gate = structs.replace(gate, policy=structs.replace(gate.policy, allow_incomplete=True))
    inputs = Inputs(options.labels, gate)
    inputs.add(checkpoint)
    anatomy = anatomy or Anatomy(checkpoint.tensors, checkpoint.components)
    selected = _select(inputs, checkpoint, anatomy, options)
    inputs.add(side_files)
    for reason in fitness.unchecked:
        inputs.mark_unread(reason)
    inputs.set_aside_unselected(anatomy.tensors, selected)
    _mark_undecoded_codes(anatomy)
    unverified = checksums.verify(checkpoint, pool) if options.verify else []
    stacks = find_stacks(anatomy)
    measurements = measure(
        anatomy.tensors,
        pool,
        () if options.headers_only else selected,
        keep_row_norms=dict.fromkeys(anatomy.token_tables) | row_groups(stacks),
        settings=_measure_settings(options),
    )
    inputs.record_failures(anatomy.tensors, measurements.failures)
    anatomy.recognise_masks(measurements.stats)
    other_weights = _measure_other_weights(inputs, checkpoint.other_weights + side_files.other_weights, options, pool)
    model = InspectedModel(
        checkpoint=checkpoint,
        anatomy=anatomy,
        measurements=measurements,
        pool=pool,
        other_weights=other_weights,
        side_files=side_files,
        headers_only=options.headers_only,
        cast=options.cast,
        slices=measure_slices(stacks, measurements, pool),
        fitness=fitness,
    )

    report = InspectReport(
        inputs=inputs.labels,
        summary=summary.summarise(anatomy, measurements, selected, model.slices),
        other_tensors=[OtherTensor(tensor.name, tensor.shape) for tensor in checkpoint.other_tensors],
        tensors=LazyRows(selected, partial(tensor_records, anatomy, measurements)),
    )
    report.summary.cast = _cast_losses(model)
    if options.tensor is not None and selected and measurements.measured[selected[0]]:
        index = selected[0]
        report.detail = measure_detail(anatomy.tensors[index], measurements.stats[index], pool)

    unread = [anatomy.tensors[index] for index in selected if not measurements.measured[index]]
    inputs.mark_tensors_unread(unread)
    inputs.mark_judged([anatomy.tensors[index] for index in selected if measurements.measured[index]])
    report.skipped += [*unverified, *_skipped_optimizer(checkpoint.optimizer or side_files.optimizer)]
    inputs.finish(report, RULES, model, *second_models(side_files, other_weights, pool))
    report.skipped.sort(key=lambda each: each.reason not in fitness.unchecked)  # what was asked for comes first
    report.summary.headline = _headline(report, len(unread), options, fitness)
    return report


def _select(inputs: Inputs, checkpoint: Checkpoint, anatomy: Anatomy, options: InspectOptions) -> list[int]:
    """Returns the indices of the tensors that the options ask for."""
    label = inputs.labels[0]
    names = [tensor.name for tensor in anatomy.tensors]
    selected = inputs.select(names, options)
    if options.tensor is not None:
        try:
            return [selected[globs.find_tensor(label, [names[index] for index in selected], options.tensor)]]
        except TfdebugError:
            if not inputs.may_have_lost_tensors:  # else it may lie in the damaged file, which the report will name
                raise
            return []
    if checkpoint.is_empty and not any(component.is_adapter for component in checkpoint.components):
        raise TfdebugError(f"{label}: holds no tensors")
    return selected


def _mark_undecoded_codes(anatomy: Anatomy) -> None:
    """Marks quantized codes as unreadable, since their statistics would say nothing of the weights."""
    for index in anatomy.undecoded_codes:
        if not (tensor := anatomy.tensors[index]).unreadable:
            anatomy.tensors[index] = structs.replace(tensor, unreadable=NOT_DECODED)


def _measure_other_weights(
    inputs: Inputs, weights: Sequence[Tensor], options: InspectOptions, pool: Pool
) -> list[tuple[Tensor, Record]]:
    """Measures those that the options ask for of the weights beside the model, such as its EMA copy."""
    is_left_out = options.headers_only or options.tensor is not None
    selected = [] if is_left_out else globs.select([each.name for each in weights], options.include, options.exclude)
    inputs.set_aside_unselected(weights, selected)
    return measure_beside_model(inputs, [weights[index] for index in selected], pool)


def _measure_settings(options: InspectOptions) -> Settings:
    if options.cast is None:
        return Settings()
    target = float_range(DTYPES[options.cast])
    return Settings(overflow_above=target.overflow_above, flush_up_to=target.flush_up_to)


def _cast_losses(model: MeasuredModel) -> CastLosses | None:
    if model.cast is None or model.headers_only:
        return None
    cast = model.where(model.would_be_cast)
    return CastLosses(
        dtype=model.cast,
        overflow=int(model.stats["overflow"][cast].sum()),
        flushed=int(model.stats["flushed"][cast].sum()),
    )


def _skipped_optimizer(optimizer: SavedOptimizer | None) -> list[Skipped]:
    if optimizer is None:
        return []
    key = optimizer.key
    reason = "`tfdebug optimizer` checks it" if key is None else f"`--key {key}` reads it"
    return [Skipped("optimizer-state", reason)]


def _headline(report: InspectReport, unread: int, options: InspectOptions, fitness: Fitness) -> str:
    total, selected = report.summary.tensors, len(report.tensors)
    scope = counted(total, "tensor") if selected == total else f"{selected:,} of {total:,} tensors"
    findings = count_findings(report).capitalize()
    if options.headers_only:
        sentence = f"{findings} in the headers of {scope}; no value was checked."
    elif not total:
        sentence = f"{findings}; no tensor could be checked."
    elif len(report.unread) > len(fitness.unchecked) and not unread:
        sentence = f"{findings} in the {scope} that could be read."
    else:
        sentence = f"{findings} in {scope}{f'; {unread:,} of them could not be checked' if unread else ''}."
    return " ".join([sentence, *fitness.conclusions(report)])
