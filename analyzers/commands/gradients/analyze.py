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
from tfdebug.analyzers.commands.gradients.series import Column, GradientSeries, Snapshot, measure_series
from tfdebug.analyzers.common.tensor_stats import tensor_records
from tfdebug.analyzers.compute.measure.scan import Measurements, measure
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.columns import MAX_GROUPS, LazyRows, to_optional_list
from tfdebug.analyzers.core.gate import Gate, count_findings
from tfdebug.analyzers.core.inputs import Inputs
from tfdebug.analyzers.core.statistics import median_low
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
"""The state that each rule's finding gives a block, from the mildest to the worst."""


def analyze(options: GradientsOptions, gate: Gate, pool: Pool) -> GradientsReport:
    inputs = Inputs(options.labels, gate)
    sources = [_without_nones(source) for source in options.dumps]
    recorded = recorded_gradients(sources, options.loss_scale)
    dumps, checkpoints = recorded.load() if recorded else load_dumps(sources, variant=options.variant, key=options.key)
    if not recorded and options.key is None:
        _reject_weights(dumps[-1].label, checkpoints[-1])
    anatomy = Anatomy(list({tensor.name: tensor for dump in dumps for tensor in dump.tensors}.values()))
    inputs.add(*checkpoints)
    selected = inputs.select([tensor.name for tensor in anatomy.tensors], options)
    measure_all = recorded.measure if recorded else measure_series
    snapshots, measurements = measure_all(dumps, anatomy, selected, inputs, pool)
    scale = options.loss_scale or 1.0
    _unscale(measurements, scale)
    for snapshot in snapshots:
        snapshot.norms /= scale

    weight_norms = np.full(len(anatomy.tensors), np.nan)
    without_gradient: list[str] = []
    if options.weights is not None:
        without_gradient = _measure_weights(inputs, options.weights, anatomy, selected, weight_norms, pool)
    series = GradientSeries(
        anatomy=anatomy,
        snapshots=snapshots,
        pool=pool,
        checkpoints=inputs.checkpoints,
        threshold=options.threshold,
        is_scaled=scale != 1,
        without_gradient=without_gradient,
    )
    in_last = {tensor.name for tensor in dumps[-1].tensors}
    listed_rows = [index for index in selected if anatomy.tensors[index].name in in_last]
    report = GradientsReport(
        inputs=inputs.labels,
        tensors=LazyRows(listed_rows, partial(_gradient_records, series, measurements, weight_norms)),
    )
    if recorded:
        report.skipped += recorded.skipped
    judge_series(report, series, inputs)
    report.summary.loss_scale = scale
    return report


def judge_series(report: GradientsReport, series: GradientSeries, inputs: Inputs) -> None:
    """Fills in the report's summary and findings."""
    depths = Depths(series)
    last = series.snapshots[-1]
    slopes = [
        Slope(
            group=each.group.pattern,
            blocks=each.blocks,
            block_rms=to_optional_list(each.rms),
            decades=each.decades,
            r_squared=each.r_squared,
        )
        for each in depths.profiles(last)
    ]
    report.summary = GradientsSummary(
        global_norm=last.global_norm,
        dumps=[_summarise_dump(snapshot, depths) for snapshot in series.snapshots],
        slopes=slopes[:MAX_GROUPS],
    )
    inputs.finish(report, RULES, series)
    _add_flow_graph(report, series, depths)
    report.summary.headline = _headline(report, last)


def _summarise_dump(snapshot: Snapshot, depths: Depths) -> DumpSummary:
    cosines = snapshot.cosines[~np.isnan(snapshot.cosines)]
    return DumpSummary(
        path=valid_text(snapshot.label),
        step=snapshot.step,
        global_norm=snapshot.global_norm,
        non_finite=len(snapshot.non_finite),
        median_cosine=median_low(cosines) if len(cosines) else None,
        node_rms=depths.block_rms(snapshot),
    )


def _add_flow_graph(report: GradientsReport, series: GradientSeries, depths: Depths) -> None:
    """Adds a node for each block, in the worst state that the findings give its tensors, and the edges between."""
    summary = report.summary
    faults = [finding for rule in _STATES for finding in report.active_findings if finding.rule == rule]
    states = {
        name: _STATES[finding.rule] for finding in faults if finding.severity != "info" for name in finding.tensors
    }
    for ((stack, block), members), rms in zip(depths.blocks.items(), summary.dumps[-1].node_rms, strict=True):
        found = {states.get(name) for name in series.names(members)}
        state: NodeState = next((state for state in reversed(_STATES.values()) if state in found), "flowing")
        summary.nodes.append(
            FlowNode(name=f"{stack[:-1]}{block}", stack=stack, block=block, tensors=len(members), rms=rms, state=state)
        )
    for earlier, later in pairwise(summary.nodes):
        if earlier.stack == later.stack:
            ratio = earlier.rms / later.rms if earlier.rms is not None and later.rms else None
            summary.edges.append(FlowEdge(source=later.name, target=earlier.name, ratio=ratio))


def _headline(report: GradientsReport, last: Snapshot) -> str:
    gradients = counted(int(np.count_nonzero(~np.isnan(last.norms))) + len(last.non_finite), "gradient")
    dumps = len(report.summary.dumps)
    over_dumps = f" over {dumps:,} dumps" if dumps > 1 else ""
    norm = "" if last.global_norm is None else f"; the global norm is {number(last.global_norm)}{last.when}"
    return f"{count_findings(report).capitalize()} in {gradients}{over_dumps}{norm}."


def _without_nones(source: Weights) -> Weights:
    """Drops from a mapping the None that torch leaves where no gradient arrived."""
    if not isinstance(source, Mapping):
        return source
    return {name: gradient for name, gradient in source.items() if gradient is not None}


def _reject_weights(label: str, checkpoint: Checkpoint) -> None:
    """Raises if a dump seems to hold weights and not gradients.

    Gradients have their weights' names and shapes, so only a config or an optimizer's state gives weights away.
    """
    if not checkpoint.optimizer and not any(component.config for component in checkpoint.components):
        return
    files = [name for each in checkpoint.files for name in each.file.path.split(os.sep)[-2:]]
    if not any("grad" in name.lower() for name in (*files, checkpoint.wrapper, *(t.name for t in checkpoint.tensors))):
        beside = "an optimizer's state" if checkpoint.optimizer else "a config"
        raise TfdebugError(
            f"{label}: looks like weights, since it is saved with {beside}; use `tfdebug inspect` for weights. If it "
            "holds gradients, select them with --key, or put `grad` in the file's name"
        )


def _unscale(measurements: Measurements, scale: float) -> None:
    """Divides the statistics by the loss scale, in place."""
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
    tensors = [anatomy.tensors[partners[index]] for index in chosen]
    measurements = measure(tensors, pool)
    inputs.record_failures(tensors, measurements.failures)
    norms[chosen] = measurements.stats["l2"]
    trained = {anatomy.group_of(index).pattern for index in partners.values()}
    without_gradient = []
    for index in sorted(set(range(len(anatomy.tensors))) - set(pairs.values())):
        group = anatomy.group_of(index)
        if group.role in LEARNED and group.pattern in trained and len(anatomy.numbers[index]) == 1:
            without_gradient.append(anatomy.tensors[index].name)
    return without_gradient


def _gradient_records(
    series: GradientSeries, measurements: Measurements, weight_norms: Column, indices: list[int]
) -> list[GradientStats]:
    last = series.snapshots[-1]
    with np.errstate(all="ignore"):
        shares = to_optional_list((last.norms[indices] / (last.global_norm or np.nan)) ** 2)
        ratios = to_optional_list(last.norms[indices] / weight_norms[indices])
    if len(series.snapshots) > 1:
        norms = to_optional_list(np.array([each.norms[indices] for each in series.snapshots]).T)
        cosines = to_optional_list(np.array([each.cosines[indices] for each in series.snapshots]).T)
    else:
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
