"""Reads, measures and judges gradient dumps."""

import os
from collections.abc import Mapping
from functools import partial
from itertools import pairwise

import numpy as np
from msgspec import structs

from tfdebug.analyzers.commands.gradients.flow import Depths
from tfdebug.analyzers.commands.gradients.options import GradientsOptions
from tfdebug.analyzers.commands.gradients.recorded import recorded_gradients
from tfdebug.analyzers.commands.gradients.report import (
    DumpSummary,
    FlowEdge,
    FlowNode,
    GradientsReport,
    GradientsSummary,
    GradientStats,
    NodeState,
    Slope,
)
from tfdebug.analyzers.commands.gradients.rules import RULES
from tfdebug.analyzers.commands.gradients.series import Column, GradientSeries, measure_series
from tfdebug.analyzers.common.tensor_stats import tensor_records
from tfdebug.analyzers.compute.measure.scan import Measurements, measure
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.columns import MOST_GROUPS, LazyRows, to_optional_list
from tfdebug.analyzers.core.gate import Gate, count_findings
from tfdebug.analyzers.core.inputs import Inputs
from tfdebug.analyzers.core.statistics import median
from tfdebug.analyzers.core.wording import counted, number, valid_text
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.matching import match_live_names
from tfdebug.analyzers.model.roles import LEARNED
from tfdebug.loaders.checkpoints.dumps import load_dumps
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.types import Weights, label_of

_STATES: dict[str, NodeState] = {
    "no-gradient": "stopped",
    "vanishing-gradients": "vanishing",
    "exploding-gradients": "exploding",
    "non-finite": "non-finite",
}


def analyze(options: GradientsOptions, gate: Gate, pool: Pool) -> GradientsReport:
    inputs = Inputs(options.labels, gate)
    # torch leaves None where no gradient arrived.
    sources = [{k: v for k, v in s.items() if v is not None} if isinstance(s, Mapping) else s for s in options.dumps]
    recorded = recorded_gradients(sources, options.loss_scale)
    dumps, checkpoints = recorded.load() if recorded else load_dumps(sources, options.variant, options.key)
    if not recorded and options.key is None:
        _refuse_weights(dumps[-1].label, checkpoints[-1])
    anatomy = Anatomy(list({tensor.name: tensor for dump in dumps for tensor in dump.tensors}.values()))
    inputs.add(*checkpoints)
    selected = inputs.select([tensor.name for tensor in anatomy.tensors], options)
    measure_all = recorded.measure if recorded else measure_series
    snapshots, measurements = measure_all(dumps, anatomy, selected, inputs, pool)
    scale = options.loss_scale or 1.0
    _unscale(measurements, scale)
    for snapshot in snapshots:
        snapshot.norms /= scale

    weight_norms, without_gradient = np.full(len(anatomy.tensors), np.nan), list[str]()
    if options.weights is not None:
        without_gradient = _measure_weights(inputs, options.weights, anatomy, selected, weight_norms, pool)
    series = GradientSeries(
        anatomy, snapshots, pool, inputs.checkpoints, options.threshold, scale != 1, without_gradient
    )
    inputs.mark_tensors_unread(tensor for snapshot in snapshots for tensor in snapshot.unread)
    in_last = {tensor.name for tensor in dumps[-1].tensors}
    listed_rows = [index for index in selected if anatomy.tensors[index].name in in_last]
    report = GradientsReport(
        inputs=inputs.labels,
        tensors=LazyRows(listed_rows, partial(_records, series, measurements, weight_norms)),
    )
    report.skipped += recorded.skipped if recorded else []
    judge_series(report, series, inputs)
    report.summary.loss_scale = scale
    return report


def judge_series(report: GradientsReport, series: GradientSeries, inputs: Inputs) -> None:
    """Fills in the summary and the findings."""
    depths, last = Depths(series), series.snapshots[-1]
    dumps = []
    for each in series.snapshots:
        cosines = each.cosines[~np.isnan(each.cosines)]
        stats = (each.global_norm, len(each.non_finite), median(cosines) if len(cosines) else None)
        dumps.append(DumpSummary(valid_text(each.label), each.step, *stats, depths.block_rms(each)))
    slopes = [
        Slope(p.group.pattern, p.blocks, to_optional_list(p.rms), p.decades, p.r_squared) for p in depths.profiles(last)
    ]
    summary = report.summary = GradientsSummary(global_norm=last.global_norm, dumps=dumps, slopes=slopes[:MOST_GROUPS])
    inputs.finish(report, RULES, series)

    faults = [finding for rule in _STATES for finding in report.active_findings if finding.rule == rule]
    states = {
        name: _STATES[finding.rule] for finding in faults if finding.severity != "info" for name in finding.tensors
    }
    for ((stack, block), members), rms in zip(depths.blocks.items(), dumps[-1].node_rms, strict=True):
        found = {states.get(name) for name in series.names(members)}
        state: NodeState = next((state for state in reversed(_STATES.values()) if state in found), "flowing")
        summary.nodes.append(FlowNode(f"{stack[:-1]}{block}", stack, block, len(members), rms, state))
    summary.edges = [
        FlowEdge(later.name, earlier.name, earlier.rms / later.rms if earlier.rms is not None and later.rms else None)
        for earlier, later in pairwise(summary.nodes)
        if earlier.stack == later.stack
    ]
    tensors = counted(int(np.count_nonzero(~np.isnan(last.norms))) + len(last.non_finite), "gradient")
    norm = "" if last.global_norm is None else f"; the global norm is {number(last.global_norm)}{last.when}"
    summary.headline = (
        f"{count_findings(report).capitalize()} in {tensors}{f' over {len(dumps):,} dumps' * (len(dumps) > 1)}{norm}."
    )


def _refuse_weights(label: str, checkpoint: Checkpoint) -> None:
    """Gradients have their weights' names and shapes, so only what is saved with weights gives them away."""
    if not checkpoint.optimizer and not any(component.config for component in checkpoint.components):
        return
    files = [name for each in checkpoint.files for name in each.file.path.split(os.sep)[-2:]]
    if not any("grad" in name.lower() for name in (*files, checkpoint.wrapper, *(t.name for t in checkpoint.tensors))):
        beside = "an optimizer's state" if checkpoint.optimizer else "a config"
        raise TfdebugError(
            f"{label}: is saved with {beside}, like weights, for which there is `tfdebug inspect`; "
            "if it holds gradients, name their --key, or put `grad` in the file's name"
        )


def _unscale(measurements: Measurements, scale: float) -> None:
    stats = measurements.stats
    for name in ("min", "max", "mean", "std", "l2", "rms", "quantiles"):
        stats[name] /= scale
    for axis in ("rows", "columns"):
        stats[axis]["largest"] /= scale
        stats[axis]["typical"] /= scale


def _measure_weights(
    inputs: Inputs, source: Weights, gradients: Anatomy, selected: list[int], norms: Column, pool: Pool
) -> list[str]:
    """Fills in `norms`, and returns the weights that have no gradient although their peers do."""
    weights = inputs.open(source)
    anatomy = Anatomy(weights.tensors, weights.components)
    pairs = match_live_names(gradients.tensors, anatomy.tensors)
    partners = {i: j for i, j in pairs.items() if gradients.tensors[i].shape == anatomy.tensors[j].shape}
    if gradients.tensors and not partners and not weights.is_damaged:
        raise TfdebugError(f"{label_of(source)}: none of its weights has the name and shape of a gradient")
    chosen = [index for index in selected if index in partners]
    measurements = measure(tensors := [anatomy.tensors[partners[index]] for index in chosen], pool)
    inputs.record_failures(tensors, measurements.failures)
    norms[chosen] = measurements.stats["l2"]
    trained = {anatomy.group_of(index).pattern for index in partners.values()}
    return [
        anatomy.tensors[index].name
        for index in sorted(set(range(len(anatomy.tensors))) - set(pairs.values()))
        if (group := anatomy.group_of(index)).role in LEARNED
        and group.pattern in trained
        and len(anatomy.numbers[index]) == 1
    ]


def _records(
    series: GradientSeries, measurements: Measurements, weight_norms: Column, indices: list[int]
) -> list[GradientStats]:
    last, is_series = series.snapshots[-1], len(series.snapshots) > 1
    with np.errstate(all="ignore"):
        shares = to_optional_list((last.norms[indices] / (last.global_norm or np.nan)) ** 2)
        ratios = to_optional_list(last.norms[indices] / weight_norms[indices])
    norms, cosines = (
        to_optional_list(np.array([getattr(each, key)[indices] for each in series.snapshots]).T)
        for key in ("norms", "cosines")
    )
    if not is_series:
        norms = cosines = [None] * len(indices)
    return [
        GradientStats(
            **structs.asdict(row),
            share=shares[place],
            weight_ratio=ratios[place],
            norms=norms[place],
            cosines=cosines[place],
        )
        for place, row in enumerate(tensor_records(series.anatomy, measurements, indices))
    ]
