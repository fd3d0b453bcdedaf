"""Reads, pairs, measures and judges two sets of weights."""

import dataclasses
import math
from collections.abc import Mapping
from functools import partial

import numpy as np

from tfdebug.analyzers.commands.compare import auxiliary_weights, content_matching, summary
from tfdebug.analyzers.commands.compare.adapter_merge import check_merges, stored_whole, tied_to_adapted
from tfdebug.analyzers.commands.compare.detail import measure_detail
from tfdebug.analyzers.commands.compare.options import CompareOptions
from tfdebug.analyzers.commands.compare.pairs import ComparedModel, Comparison, Pair, pair_of, set_aside_codes
from tfdebug.analyzers.commands.compare.relations import measure_and_explain
from tfdebug.analyzers.commands.compare.report import CompareReport
from tfdebug.analyzers.commands.compare.rules import RULES, expectations
from tfdebug.analyzers.compute.measure.scan import measure
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core import globs
from tfdebug.analyzers.core.columns import LazyRows
from tfdebug.analyzers.core.coverage import loses_tensors, record_failures, source_files, unread_reasons
from tfdebug.analyzers.core.gate import Gate
from tfdebug.analyzers.core.wording import valid_text
from tfdebug.analyzers.model.anatomy import Anatomy, natural_key
from tfdebug.analyzers.model.matching import match_names, parse_renames
from tfdebug.analyzers.model.roles import Role, leaf_of
from tfdebug.loaders.checkpoints.load import finish_loading, load_checkpoint, load_stored
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.sources import UnreadableDataError
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.nested import apply_key
from tfdebug.loaders.types import Weights, label_of


def compare_weights(first: Weights, second: Weights, options: CompareOptions, gate: Gate, pool: Pool) -> CompareReport:
    _check_options(options)
    sides = _open_both(first, second, options)
    others = auxiliary_weights.other_weights(sides[0], options), auxiliary_weights.other_weights(sides[1], options)
    try:
        return _compare(sides, others, options, gate, pool)
    except UnreadableDataError:  # rare, and met in many places: find all of the damage, and start again
        for side in (*sides, *others):
            record_failures(side.checkpoint, side.anatomy.tensors, measure(side.anatomy.tensors, pool).failures)
        return _compare(sides, others, options, gate, pool)


def _compare(
    sides: tuple[ComparedModel, ComparedModel],
    others: tuple[ComparedModel, ComparedModel],
    options: CompareOptions,
    gate: Gate,
    pool: Pool,
) -> CompareReport:
    a, b = sides
    for side in sides:
        _recognise_masks(side.anatomy, pool)
    adapter = None if options.adapter is None else _side(options.adapter, load_checkpoint(options.adapter))
    pairs = _pair_up(sides, options, pool)
    set_aside_codes(sides, pairs)
    pairs = _select(pairs, sides, options)
    comparison = Comparison(a, b, pairs, measure_and_explain(pairs, pool, options.closeness), options, pool)
    if adapter is not None:
        merges = check_merges(adapter, pairs, a.anatomy.tensors, pool)
        may_move = stored_whole(adapter, a.anatomy.tensors) | tied_to_adapted(pairs, merges, pool.workspace)
        comparison = dataclasses.replace(comparison, merges=merges, may_move=may_move)
    comparison = dataclasses.replace(comparison, beside=auxiliary_weights.compare_beside(*others, options, pool))

    every_pair = (pair for part in comparison.parts for pair in part.pairs)
    unread = [
        tensor for pair in every_pair if (tensor := next((t for t in (pair.a, pair.b) if t and t.unreadable), None))
    ]
    report = CompareReport(
        inputs=[valid_text(side.label) for side in sides],
        sources=[file for side in sides for file in source_files(side.checkpoint)],
        skipped=[
            *unread_reasons(a.checkpoint, unread),
            *unread_reasons(b.checkpoint, []),
            *auxiliary_weights.unpaired(*others),
        ],
        summary=summary.summarise(comparison),
        tensors=LazyRows(range(len(pairs)), partial(summary.tensor_records, comparison)),
    )
    report.summary.other_weights = [valid_text(path) for side in sides for path in side.checkpoint.passed_over]
    if options.keys:
        report.summary.keys = [valid_text(side.checkpoint.wrapper.rstrip("./")) for side in sides]
    if comparison.beside:
        report.other_tensors = summary.tensor_records(comparison.beside, [*range(len(comparison.beside.pairs))])
    if options.tensor is not None and pairs and pairs[0].operands:
        report.detail = measure_detail(pairs[0].operands, float(comparison.differences.records["largest"][0]), pool)
    gate.judge(report, RULES, comparison, complete=not unread and not (a.may_hide_tensors or b.may_hide_tensors))
    for checkpoint in comparison.checkpoints:
        checkpoint.check_unchanged()
    return report


def _check_options(options: CompareOptions) -> None:
    for flag, value in (("--rtol", options.rtol), ("--atol", options.atol)):
        if value is not None and not 0 <= value < math.inf:
            raise TfdebugError(f"{flag} is {value}, and must be a number that is not negative")
        if value is not None and not (options.expect_equal or options.expect_frozen or options.expect_changed):
            raise TfdebugError(f"{flag} has no effect without --expect-equal, --expect-frozen or --expect-changed")
    parse_renames(options.rename)


def _open_both(first: Weights, second: Weights, options: CompareOptions) -> tuple[ComparedModel, ComparedModel]:
    """A variant chooses within folders and a single key within nested files, so either may suit just one side."""
    if len(options.keys) > 2:
        raise TfdebugError("--key is given more than twice")
    sources = first, second
    variants = [options.variant if not isinstance(each, Mapping) and fs.is_folder(each) else None for each in sources]
    if len(options.keys) == 1:
        stored, labels = list(map(load_stored, sources, variants)), list(map(label_of, sources))
        if not sum(apply_key(checkpoint, options.keys[0]) for checkpoint in stored):
            raise TfdebugError(f"{' and '.join(labels)}: no tensor lies under the key {options.keys[0]!r}")
        a, b = map(finish_loading, stored, labels)
    else:
        a, b = map(load_checkpoint, sources, variants, options.keys or (None, None))
    return _side(first, a), _side(second, b)


def _side(source: Weights, checkpoint: Checkpoint) -> ComparedModel:
    if checkpoint.is_empty:
        raise TfdebugError(f"{label_of(source)}: holds no tensors")
    return ComparedModel(
        label_of(source), checkpoint, Anatomy(checkpoint.tensors, checkpoint.components), loses_tensors(checkpoint)
    )


def _recognise_masks(anatomy: Anatomy, pool: Pool) -> None:
    """Only its values tell GPT-2's causal `attn.bias` from a weight."""
    groups = (group for group in anatomy.groups if group.role is Role.MATRIX and leaf_of(group.pattern) == "bias")
    if suspects := [index for group in groups for index in group.members]:
        measured = measure([anatomy.tensors[index] for index in suspects], pool).stats
        stats = np.zeros(len(anatomy.tensors), measured.dtype)
        stats[suspects] = measured
        anatomy.recognise_masks(stats)


def _pair_up(sides: tuple[ComparedModel, ComparedModel], options: CompareOptions, pool: Pool) -> list[Pair]:
    a, b = (side.anatomy.tensors for side in sides)
    matching = match_names(a, b, parse_renames(options.rename) if options.rename else None)
    if all(matching.free):
        content_matching.match_by_stats(matching, pool)
    extra = list(content_matching.fused_pairs(sides, matching, pool.workspace.reader))
    content_matching.match_by_resemblance(matching, pool.workspace.reader)
    extra += content_matching.tied_pairs(sides, matching, pool)
    extra += (pair_of(sides[0], index, a[index], None) for index in matching.free[0])
    extra += (pair_of(sides[1], index, None, b[index]) for index in matching.free[1])
    pairs = [
        pair_of(sides[0], index, a[index], b[other], how) for index, (other, how) in sorted(matching.pairs.items())
    ]
    return sorted(pairs + extra, key=lambda pair: natural_key(pair.name)) if extra else pairs


def _select(pairs: list[Pair], sides: tuple[ComparedModel, ComparedModel], options: CompareOptions) -> list[Pair]:
    """A pair answers to its name on either side."""
    label, is_damaged = f"{sides[0].label} and {sides[1].label}", any(side.may_hide_tensors for side in sides)
    if options.include or options.exclude:
        included = set(expectations.matching(pairs, options.include or ["*"])) - set(
            expectations.matching(pairs, options.exclude)
        )
        if not included and not is_damaged:
            raise TfdebugError(f"{label}: --include and --exclude select none of their tensors")
        pairs = [pairs[index] for index in sorted(included)]
    if options.tensor is not None and pairs:
        named = [pair for pair in pairs if options.tensor in pair.names]
        pairs = named[:1] or [pairs[globs.find_tensor(label, [pair.name for pair in pairs], options.tensor)]]
    for flag, patterns in (("--expect-frozen", options.expect_frozen), ("--expect-changed", options.expect_changed)):
        for glob in patterns:
            if not expectations.matching(pairs, [glob]) and not is_damaged:
                raise TfdebugError(f"{label}: {flag} {glob!r} matches no tensor")
    return pairs
