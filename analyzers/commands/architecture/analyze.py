"""Describes a model from its headers, and checks that against its config."""

from collections import defaultdict
from collections.abc import Iterable

from tfdebug.analyzers.commands.architecture.module_tree import modules_of
from tfdebug.analyzers.commands.architecture.options import ArchitectureOptions
from tfdebug.analyzers.commands.architecture.report import ArchitectureReport
from tfdebug.analyzers.commands.architecture.rules import RULES
from tfdebug.analyzers.common.measured_model import MeasuredModel, needs_unpartitioned, needs_whole_model
from tfdebug.analyzers.compute.measure.scan import measure
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.gate import Gate, count_findings
from tfdebug.analyzers.core.inputs import Inputs
from tfdebug.analyzers.core.report import Skipped
from tfdebug.analyzers.core.wording import counted, quantity
from tfdebug.analyzers.model import config_checks
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.config import ModelConfig
from tfdebug.analyzers.model.parameters import ParameterCounts, Size
from tfdebug.analyzers.model.parts import Part
from tfdebug.loaders.checkpoints.load import reject_optimizer_state
from tfdebug.loaders.errors import TfdebugError


def analyze(options: ArchitectureOptions, gate: Gate, pool: Pool) -> ArchitectureReport:
    inputs = Inputs(options.labels, gate)
    checkpoint = inputs.open(options.source, options, headers_only=True)
    reject_optimizer_state(checkpoint, inputs.labels[0], "a model")
    if checkpoint.is_empty and not any(component.is_adapter for component in checkpoint.components):
        raise TfdebugError(f"{inputs.labels[0]}: holds no tensors")
    anatomy = Anatomy(checkpoint.tensors, checkpoint.components)
    counts = ParameterCounts(anatomy)
    report = ArchitectureReport(
        inputs=inputs.labels,
        modules=modules_of(counts),
        ties=counts.ties,
    )
    for component in anatomy.components:
        report.stacks += config_checks.stacks_of(counts, component)
        report.vocabularies += config_checks.vocabularies_of(counts, component)
        report.config_checks += config_checks.config_checks(anatomy, component)
    model = MeasuredModel(checkpoint, anatomy, measure(anatomy.tensors, pool, ()), pool, headers_only=True)
    _add_sizes(report, counts)
    _add_cost_per_token(report, counts, model)
    inputs.finish(report, RULES, model)
    report.summary.headline = _headline(report, is_whole=not (needs_whole_model(model) or needs_unpartitioned(model)))
    return report


def _sizes_by(counts: ParameterCounts, keys: Iterable[str]) -> dict[str, Size]:
    """Sums the sizes of the tensors that share a key, largest first. `keys` has one for each tensor."""
    members: dict[str, list[int]] = defaultdict(list)
    for index, key in enumerate(keys):
        members[key].append(index)
    sizes = {key: counts.size_of(indices) for key, indices in members.items()}
    return dict(sorted(sizes.items(), key=lambda item: -item[1].bytes))


def _add_sizes(report: ArchitectureReport, counts: ParameterCounts) -> None:
    summary = report.summary
    tensors = counts.anatomy.tensors
    summary.tensors = len(tensors)
    summary.bytes = sum(counts.bytes)
    summary.by_component = _sizes_by(counts, (part.value for part in counts.parts))
    summary.by_dtype = _sizes_by(counts, (tensor.encoding or tensor.dtype.name for tensor in tensors))
    if codes := summary.by_component.get(Part.UNDECODED):
        reason = f"{counted(codes.tensors, 'quantized tensor')} could not be decoded"
        report.skipped.append(Skipped("parameters", reason))
    else:
        summary.parameters = sum(counts.parameters)
    if unknown := sum(tensor.dtype.kind == "unknown" for tensor in tensors):
        report.skipped.append(Skipped("bytes", f"the dtype of {counted(unknown, 'tensor')} has no known size"))
    if counts.routed:
        summary.experts, summary.experts_per_token = max(counts.routed, key=counts.routed.__getitem__)


def _add_cost_per_token(report: ArchitectureReport, counts: ParameterCounts, model: MeasuredModel) -> None:
    """Adds the active parameters and the FLOPs for one token, or the reason why they are unknown."""
    summary = report.summary
    idle = counts.idle_parameters
    if summary.parameters is None:
        return
    if idle is None:
        reason = "no config says how many experts a token uses"
        report.skipped += [Skipped("active-parameters", reason), Skipped("flops", reason)]
        return
    summary.active_parameters = summary.parameters - idle
    linear = counts.linear_values()
    if why_not := _why_no_flops(report, model, linear):
        report.skipped.append(Skipped("flops", why_not))
    else:
        summary.estimated_flops_per_token = 2 * (linear - idle)


def _why_no_flops(report: ArchitectureReport, model: MeasuredModel, linear: int) -> str | None:
    components = model.anatomy.components
    parts = report.summary.by_component
    if not parts:
        return needs_whole_model(model) or "it holds no tensors"
    if any(component.is_adapter for component in components) or set(parts) <= {Part.ADAPTER, Part.BUFFERS}:
        return "an adapter is not a whole model"
    if len(components) > 1:
        return "the models of a pipeline work on different inputs"
    if ModelConfig(components[0].config).shares_layers:
        return "its layers are used more than once"
    if ModelConfig(components[0].config).stage_depths:
        return "its stages see different numbers of tokens"
    if 2 * parts.get(Part.CONVOLUTION, Size()).parameters >= linear:
        return "the work of convolutions depends on the size of the input" if linear else "it has no linear layer"
    return needs_whole_model(model) or needs_unpartitioned(model)


def _headline(report: ArchitectureReport, *, is_whole: bool) -> str:
    summary = report.summary
    if not summary.tensors:
        return f"{count_findings(report).capitalize()} in the headers; no tensor could be counted."
    if summary.parameters is None:
        size = counted(summary.tensors, "tensor")
    else:
        size = f"{quantity(summary.parameters)} parameters"
        if summary.active_parameters not in (None, summary.parameters):
            size += f", {quantity(summary.active_parameters or 0)} active"
    scope = "" if is_whole else " in this part of a model"
    return f"{size}{scope}; {count_findings(report)} in the headers."
