"""Reads, pairs, measures and judges two sets of weights."""

import dataclasses
from collections.abc import Mapping
from functools import partial

import numpy as np

from tfdebug.analyzers.commands.compare import auxiliary_weights, content_matching, mlx_experts, quantization, summary
from tfdebug.analyzers.commands.compare.conversion.check import (
    Layout,
    check_conversion,
    conversion_layout,
    why_undecided,
)
from tfdebug.analyzers.commands.compare.detail import measure_detail
from tfdebug.analyzers.commands.compare.options import CompareOptions
from tfdebug.analyzers.commands.compare.pairs import (
    ComparedModel,
    Comparison,
    Pair,
    closeness_of,
    mark_codes_unread,
    pair_of,
)
from tfdebug.analyzers.commands.compare.relations import measure_and_explain
from tfdebug.analyzers.commands.compare.report import CompareReport
from tfdebug.analyzers.commands.compare.rules import RULES, expectations
from tfdebug.analyzers.commands.compare.rules.conversions import conversion_error
from tfdebug.analyzers.compute.measure.scan import measure
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core import globs
from tfdebug.analyzers.core.columns import LazyRows
from tfdebug.analyzers.core.gate import Gate
from tfdebug.analyzers.core.inputs import Inputs, loses_tensors
from tfdebug.analyzers.core.wording import valid_text
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.matching import Renamer, match_names, parse_renames
from tfdebug.analyzers.model.roles import Role, leaf_of
from tfdebug.loaders.checkpoints.load import archive_as_folder, finish_loading, load_checkpoint, load_stored
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.natural_order import natural_key
from tfdebug.loaders.io.sources import UnreadableDataError
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.nested import apply_key
from tfdebug.loaders.types import Weights, label_of

_BothModels = tuple[ComparedModel, ComparedModel]


def analyze(options: CompareOptions, gate: Gate, pool: Pool) -> CompareReport:
    renamer = parse_renames(options.rename) if options.rename else None
    with archive_as_folder(options.a), archive_as_folder(options.b):
        sides = _open_both(options)
    others = auxiliary_weights.other_weights(sides[0], options), auxiliary_weights.other_weights(sides[1], options)
    inputs = Inputs(options.labels, gate)
    inputs.add(*(side.checkpoint for side in sides))
    try:
        return _compare(inputs, sides, others, renamer, options, gate, pool)
    except UnreadableDataError:  # rare, and met in many places: find all of the damage, and start again
        inputs = Inputs(options.labels, gate)
        inputs.add(*(side.checkpoint for side in sides))
        for side in (*sides, *others):
            inputs.record_failures(side.anatomy.tensors, measure(side.anatomy.tensors, pool).failures)
        return _compare(inputs, sides, others, renamer, options, gate, pool)


def _compare(
    inputs: Inputs,
    sides: _BothModels,
    others: _BothModels,
    renamer: Renamer | None,
    options: CompareOptions,
    gate: Gate,
    pool: Pool,
) -> CompareReport:
    """Compares the two models, and their auxiliary weights in `others`, and builds the report."""
    a, b = sides
    for side in sides:
        _recognise_masks(side.anatomy, pool)
    adapter = None if options.adapter is None else _compared_model(options.adapter, inputs.open(options.adapter))
    layout = None if options.weights_only else conversion_layout(sides, pool.workspace)
    conversion = layout.conversion if layout else None
    pairs = _pair_up(sides, renamer, layout, pool)
    for side in sides:  # each is now in a pair, or in the note on weights that only one side has
        inputs.set_aside(side.checkpoint.tensors + side.checkpoint.other_weights)
    mark_codes_unread(sides, pairs)
    pairs = _select(inputs, pairs, options)
    differences = measure_and_explain(pairs, pool, closeness_of(options))
    comparison = Comparison(
        a=a, b=b, pairs=pairs, differences=differences, options=options, pool=pool, conversion=conversion
    )
    if not options.weights_only:
        quantization.estimate_errors(comparison)
    if conversion is not None and conversion.is_known and not comparison.is_unrelated:
        check_conversion(conversion, comparison)
    if gate.policy.runs(conversion_error.name) and (reason := why_undecided(comparison)):
        inputs.mark_unread(reason)
    if adapter is not None:
        from tfdebug.analyzers.commands.compare.adapter_merge import why_unchecked, with_merges

        inputs.mark_judged(adapter.anatomy.tensors)
        comparison = with_merges(comparison, adapter)
        for reason in why_unchecked(comparison.merges or []):
            inputs.mark_unread(reason)
    comparison = dataclasses.replace(comparison, beside=auxiliary_weights.compare_shared(*others, options, pool))
    if not options.weights_only and options.tensor is None and not comparison.is_unrelated:
        from tfdebug.analyzers.commands.compare.settings.collect import compare_settings

        comparison = dataclasses.replace(comparison, settings=compare_settings(a, b, conversion))

    unread = []
    for part in comparison.parts:
        for pair in part.pairs:
            if pair.a and pair.a.unreadable:
                unread.append(pair.a)
            elif pair.b and pair.b.unreadable:
                unread.append(pair.b)
    inputs.mark_tensors_unread(unread)
    report = CompareReport(
        inputs=inputs.labels,
        skipped=auxiliary_weights.unpaired_notes(*others),
        summary=summary.summarise(comparison),
        settings=comparison.settings.changes,
        tensors=LazyRows(range(len(pairs)), partial(summary.tensor_records, comparison)),
    )
    if options.key:
        report.summary.keys = [valid_text(side.checkpoint.wrapper.rstrip("./")) for side in sides]
    if comparison.beside:
        report.other_tensors = summary.tensor_records(comparison.beside, list(range(len(comparison.beside.pairs))))
    if options.tensor is not None and pairs and pairs[0].operands:
        report.detail = measure_detail(pairs[0].operands, float(comparison.differences.records["largest"][0]), pool)
    inputs.finish(report, RULES, comparison)
    return report


def _open_both(options: CompareOptions) -> _BothModels:
    """Loads A and B. A variant chooses within folders and a single key within nested files, so either may suit one."""
    sources = options.a, options.b
    variants = [options.variant if not isinstance(each, Mapping) and fs.is_folder(each) else None for each in sources]
    if len(options.key) == 1:
        stored = list(map(load_stored, sources, variants))
        labels = list(map(label_of, sources))
        has_key = [apply_key(checkpoint, options.key[0]) for checkpoint in stored]
        if not any(has_key):
            raise TfdebugError(f"{' and '.join(labels)}: there is no tensor under the key {options.key[0]!r}")
        a, b = map(finish_loading, stored, labels)
    else:
        a, b = map(load_checkpoint, sources, variants, options.key or (None, None))
    return _compared_model(options.a, a), _compared_model(options.b, b)


def _compared_model(source: Weights, checkpoint: Checkpoint) -> ComparedModel:
    if checkpoint.is_empty:
        raise TfdebugError(f"{label_of(source)}: holds no tensors")
    return ComparedModel(
        label=label_of(source),
        checkpoint=checkpoint,
        anatomy=Anatomy(checkpoint.tensors, checkpoint.components),
        may_hide_tensors=loses_tensors(checkpoint),
    )


def _recognise_masks(anatomy: Anatomy, pool: Pool) -> None:
    """Measures the biases that are matrices, since only its values tell GPT-2's causal `attn.bias` from a weight."""
    groups = (group for group in anatomy.groups if group.role is Role.MATRIX and leaf_of(group.pattern) == "bias")
    if suspects := [index for group in groups for index in group.members]:
        measured = measure([anatomy.tensors[index] for index in suspects], pool).stats
        stats = np.zeros(len(anatomy.tensors), measured.dtype)
        stats[suspects] = measured
        anatomy.recognise_masks(stats)


def _pair_up(sides: _BothModels, renamer: Renamer | None, layout: Layout | None, pool: Pool) -> list[Pair]:
    """Pairs the tensors by name and then by content. One with no counterpart gets a pair of its own."""
    a, b = (side.anatomy.tensors for side in sides)
    matching = match_names(a, b, renamer)
    extra = layout.pair_parts(matching) if layout else list(mlx_experts.expert_pairs(sides[0], matching))
    if layout is None or layout.pairs_by_content:
        if all(matching.free):
            content_matching.match_by_stats(matching, pool)
        extra += content_matching.fused_pairs(sides, matching, pool.workspace.reader)
        content_matching.match_by_resemblance(matching, pool.workspace.reader)
    extra += content_matching.tied_pairs(sides, matching, pool)
    extra += (pair_of(sides[0], index, a[index], None) for index in matching.free[0])
    extra += (pair_of(sides[1], index, None, b[index]) for index in matching.free[1])
    pairs = [
        pair_of(sides[0], index, a[index], b[other], how) for index, (other, how) in sorted(matching.pairs.items())
    ]
    if layout:
        layout.apply_conventions(pairs + extra)
    return sorted(pairs + extra, key=lambda pair: natural_key(pair.name)) if extra else pairs


def _select(inputs: Inputs, pairs: list[Pair], options: CompareOptions) -> list[Pair]:
    """Returns the pairs that the options ask for. A pair answers to its name on either side."""
    label = " and ".join(inputs.labels)
    is_damaged = inputs.may_have_lost_tensors
    if options.is_filtered:
        included = set(expectations.matching(pairs, options.include or ["*"]))
        included -= set(expectations.matching(pairs, options.exclude))
        if not included:
            inputs.reject_empty_selection("none of their tensors", label)
        pairs = [pairs[index] for index in sorted(included)]
    if options.tensor is not None and pairs:
        named = [pair for pair in pairs if options.tensor in pair.names]
        pairs = named[:1] or [pairs[globs.find_tensor(label, [pair.name for pair in pairs], options.tensor)]]
    for flag, patterns in (("--expect-frozen", options.expect_frozen), ("--expect-changed", options.expect_changed)):
        for glob in patterns:
            if not expectations.matching(pairs, [glob]) and not is_damaged:
                raise TfdebugError(f"{label}: {flag} {glob!r} matches no tensor")
    return pairs
