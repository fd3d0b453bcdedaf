"""Reads, measures and judges attention heads."""

from collections.abc import Mapping, Sequence
from typing import get_args

from tfdebug.analyzers.commands.attention.head_weights import IsFinite, MeasureHeads
from tfdebug.analyzers.commands.attention.maps import MeasuredMaps, MeasureMaps, may_be_maps, without_copies
from tfdebug.analyzers.commands.attention.options import AttentionOptions
from tfdebug.analyzers.commands.attention.report import AttentionLayer, AttentionReport, HeadStats, LargestLogitScale
from tfdebug.analyzers.commands.attention.rules import RULES, Attention, count_patterns
from tfdebug.analyzers.common.dump_steps import StepDump, how_to_record, load_step, recording_at
from tfdebug.analyzers.common.qkv_order import Layers, locate_heads
from tfdebug.analyzers.compute.matrix_tasks import attempt_all, run_readable
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core import globs
from tfdebug.analyzers.core.gate import Gate, count_findings
from tfdebug.analyzers.core.inputs import Inputs
from tfdebug.analyzers.core.options import FusedOrder, HeadOptions
from tfdebug.analyzers.core.report import Skipped
from tfdebug.analyzers.core.wording import counted
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.heads.layout import Layer
from tfdebug.loaders.checkpoints.load import load_checkpoint
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io.natural_order import natural_key
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.tensor import Tensor

_SAMPLED_LAYERS = 2
_NO_MAPS = (
    "no attention maps (sequences × heads × queries × keys, in rows that sum to 1); save the outputs of "
    f"output_attentions=True by name, or use {how_to_record('attention')}"
)


def analyze(options: AttentionOptions, gate: Gate, pool: Pool) -> AttentionReport:
    """Measures the heads' weights, their attention maps or both, and runs the rules on them."""
    inputs = Inputs(options.labels, gate)
    source = options.source
    maps_source = options.maps
    label = inputs.labels[0]
    report = AttentionReport(inputs=[label])
    layers: list[tuple[Layer, list[HeadStats]]] = []
    if maps_source is not None and recording_at(source):
        raise TfdebugError(f"{label}: with --maps, PATH must be the weights and not a recording")
    weights = None if recording_at(source) else load_checkpoint(source, variant=options.variant, key=options.key)
    found = None
    if weights:
        found = locate_heads(
            weights, Anatomy(weights.tensors, weights.components), options, pool, with_shared_rows=True
        )
    if weights and found and (found.known or found.unknown or weights.is_damaged):
        inputs.consult(weights)
        layers = _measure_weights(inputs, weights, found, options, report, pool)
    elif maps_source is None and (weights is None or any(map(may_be_maps, weights.tensors))):
        maps_source = source
    else:
        raise _no_attention_error(label, weights)

    maps: list[MeasuredMaps] = []
    if maps_source is not None:
        dump = load_step(maps_source, "attention", options.step)
        inputs.consult(*dump.checkpoints)
        maps = _measure_maps(inputs, dump, options, report, pool)
        is_damaged = any(each.is_damaged for each in dump.checkpoints)
        if not maps and not report.skipped and inputs.is_complete and not is_damaged:
            if weights and maps_source is source:
                raise _no_attention_error(label, weights)
            raise TfdebugError(f"{dump.label}: {_NO_MAPS}")
    elif options.step is not None:
        raise TfdebugError("--step chooses among attention maps; give them with --maps")

    unsplit = [tensor for layer, _ in layers for tensor in layer.unsplit]
    are_finite = run_readable([(IsFinite(tensor), [tensor]) for tensor in unsplit], inputs, pool)
    subject = Attention(
        checkpoints=inputs.checkpoints,
        pool=pool,
        layers=layers,
        maps=maps,
        step=report.summary.step,
        non_finite_matrices=[unsplit[index].name for index, is_finite in are_finite.items() if not is_finite],
    )
    inputs.finish(report, RULES, subject)
    report.summary.headline = _headline(report, subject)
    return report


def largest_logit_scale(
    weights: Checkpoint, anatomy: Anatomy, sizes: Mapping[str, float], pool: Pool
) -> LargestLogitScale | None:
    """Returns the largest logit scale in the layers whose Q and K have the largest RMS, which `sizes` gives by name.

    That is cheap enough for each checkpoint of a run. None if no layer's logits are bounded by its weights. If the
    order of a fused Q, K and V is unknown, it is the scale that every order reaches.
    """
    found = locate_heads(weights, anatomy, HeadOptions(), pool, with_shared_rows=True)
    if found.known or not found.unknown:
        return _largest_of(found, sizes, pool)
    ordered = (
        locate_heads(weights, anatomy, HeadOptions(qkv_order=order), pool, with_shared_rows=True)
        for order in get_args(FusedOrder)
    )
    return min((_largest_of(each, sizes, pool) for each in ordered), key=lambda each: each.scale if each else 0)


def _largest_of(found: Layers, sizes: Mapping[str, float], pool: Pool) -> LargestLogitScale | None:
    layers = [each for each in found.known if not (each.normalises_qk or any(t.unreadable for t in each.all_tensors))]
    layers.sort(key=lambda each: sizes.get(each.q.tensor.name, 0) * sizes.get(each.k.tensor.name, 0))
    measured = attempt_all([MeasureHeads(layer) for layer in layers[-_SAMPLED_LAYERS:]], pool)
    heads = [head for each in measured if isinstance(each, list) for head in each if head.logit_scale]
    if largest := max(heads, key=lambda head: head.logit_scale or 0, default=None):
        return LargestLogitScale(largest.logit_scale or 0, largest.layer)
    return LargestLogitScale(failure=found.reasons[0].partition(";")[0]) if found.reasons else None


def _is_selected(options: AttentionOptions, tensors: Sequence[Tensor]) -> bool:
    """Returns whether a layer is read: any of its tensors is included, and none is excluded."""
    names = [tensor.name for tensor in tensors]
    return bool(globs.select(names, options.include, ())) and not any(map(globs.matcher(options.exclude), names))


def _no_attention_error(label: str, weights: Checkpoint | None) -> TfdebugError:
    """Returns the error for an input that holds neither attention weights nor maps."""
    if weights and any(component.is_adapter for component in weights.components):
        return TfdebugError(f"{label}: an adapter has no heads of its own; merge it into its base model first")
    return TfdebugError(
        f"{label}: holds no attention weights (such as q_proj, query, c_attn, qkv or in_proj_weight), and {_NO_MAPS}"
    )


def _measure_weights(
    inputs: Inputs, weights: Checkpoint, found: Layers, options: AttentionOptions, report: AttentionReport, pool: Pool
) -> list[tuple[Layer, list[HeadStats]]]:
    """Measures the heads of the selected layers, adds them to the report, and returns them by layer."""
    found.known = [layer for layer in found.known if _is_selected(options, layer.all_tensors)]
    found.unknown = [layer for layer in found.unknown if _is_selected(options, layer.tensors)]
    if not found.known and not weights.is_damaged:
        if found.reasons:
            raise TfdebugError(f"{inputs.labels[0]}: {found.reasons[0]}")
        inputs.reject_empty_selection("no attention layer")
    for reason in found.reasons:
        inputs.mark_unread(reason)
    if any(".linear_attn." in tensor.name for tensor in weights.tensors):
        report.skipped.append(Skipped("linear-attention", "only layers of softmax attention are split into heads"))
    work = [(MeasureHeads(layer), layer.all_tensors) for layer in found.known]
    measured = [(found.known[index], heads) for index, heads in run_readable(work, inputs, pool).items()]
    report.heads = [head for _, heads in measured for head in heads]
    report.summary.layers = [
        AttentionLayer(
            name=layer.name,
            stack=layer.stack,
            tensors=[tensor.name for tensor in layer.all_tensors],
            heads=layer.heads,
            kv_heads=len(layer.k.starts),
            head_size=layer.q.size,
            layout=layer.layout or "separate",
            layout_is_inferred=layer.name in found.inferred,
            gain=layer.gain.name if layer.gain else None,
        )
        for layer, _ in measured
    ]
    return measured


def _measure_maps(
    inputs: Inputs, dump: StepDump, options: AttentionOptions, report: AttentionReport, pool: Pool
) -> list[MeasuredMaps]:
    """Measures the selected attention maps of a dump, adds them to the report, and returns them."""
    mask = next((t for t in dump.tensors if t.name.endswith("attention_mask") and not t.unreadable), None)
    candidates = sorted(filter(may_be_maps, dump.tensors), key=lambda tensor: natural_key(tensor.name))
    work = [(MeasureMaps(tensor, mask), [tensor]) for tensor in candidates if _is_selected(options, [tensor])]
    if candidates and not work:
        inputs.reject_empty_selection("no attention maps", dump.label)
    outcomes = run_readable(work, inputs, pool)
    maps = without_copies([measured for measured in outcomes.values() if measured])
    not_maps = [work[index][0].tensor.name for index, measured in outcomes.items() if not measured]
    if maps and not_maps:
        reason = f"{counted(len(not_maps), 'tensor')}, such as {not_maps[0]}, did not hold rows that sum to 1"
        report.skipped.append(Skipped("maps", reason))
    if any(each.has_dropout for each in maps):
        reason = "rows were rescaled to sum to 1; dropout makes the entropy too low, so record in eval mode"
        report.skipped.append(Skipped("exact-maps", reason))
    report.maps = [head for each in maps for head in each.heads]
    report.summary.step = dump.step
    report.summary.sequences = max((each.tensor.shape[0] for each in maps), default=None)
    return maps


def _headline(report: AttentionReport, subject: Attention) -> str:
    scopes = []
    if report.heads:
        scopes.append(f"the weights of {counted(len(report.heads), 'head')}")
    if report.maps:
        patterns = count_patterns(subject)
        scope = f"the maps of {counted(len(report.maps), 'head')}"
        scopes.append(f"{scope} ({patterns})" if patterns else scope)
    findings = count_findings(report).capitalize()
    return f"{findings} in {' and '.join(scopes)}." if scopes else f"{findings}; no head could be checked."
