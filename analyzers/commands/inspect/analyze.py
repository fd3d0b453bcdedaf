"""Reads, measures and judges one set of weights."""

from functools import partial

from msgspec import structs

from tfdebug.analyzers.commands.inspect import summary
from tfdebug.analyzers.commands.inspect.detail import measure_detail
from tfdebug.analyzers.commands.inspect.options import InspectOptions
from tfdebug.analyzers.commands.inspect.report import CastLosses, InspectReport, OtherTensor
from tfdebug.analyzers.commands.inspect.rules import RULES
from tfdebug.analyzers.common.measured_model import MeasuredModel
from tfdebug.analyzers.common.tensor_stats import tensor_records
from tfdebug.analyzers.compute import checksums
from tfdebug.analyzers.compute.measure.scan import measure
from tfdebug.analyzers.compute.measure.tasks import Settings
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core import globs
from tfdebug.analyzers.core.casts import float_range
from tfdebug.analyzers.core.columns import LazyRows
from tfdebug.analyzers.core.coverage import loses_tensors, record_failures, source_files, unread_reasons
from tfdebug.analyzers.core.gate import Gate, count_findings
from tfdebug.analyzers.core.report import Skipped
from tfdebug.analyzers.core.wording import counted, valid_text
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.roles import Role
from tfdebug.loaders.checkpoints.load import load_checkpoint
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.dtypes import DTYPES, Record
from tfdebug.loaders.tensors.tensor import Tensor
from tfdebug.loaders.types import Weights, label_of


def inspect_weights(source: Weights, options: InspectOptions, gate: Gate, pool: Pool) -> InspectReport:
    checkpoint = load_checkpoint(source, options.variant, options.key, headers_only=options.headers_only)
    return inspect_checkpoint(label_of(source), checkpoint, options, gate, pool)


def inspect_checkpoint(
    label: str, checkpoint: Checkpoint, options: InspectOptions, gate: Gate, pool: Pool
) -> InspectReport:
    anatomy = Anatomy(checkpoint.tensors, checkpoint.components)
    selected = _select(label, checkpoint, anatomy, options)
    unverified = checksums.verify(checkpoint, pool) if options.verify else []
    measurements = measure(
        anatomy.tensors,
        pool,
        () if options.headers_only else selected,
        keep_row_norms=set(anatomy.token_tables),
        settings=_settings(options),
    )
    record_failures(checkpoint, anatomy.tensors, measurements.failures)
    anatomy.recognise_masks(measurements.stats)
    model = MeasuredModel(checkpoint, anatomy, measurements, options, pool, _other_weights(checkpoint, options, pool))

    report = InspectReport(
        inputs=[valid_text(label)],
        sources=source_files(checkpoint),
        summary=summary.summarise(anatomy, measurements, selected),
        other_tensors=[OtherTensor(tensor.name, tensor.shape) for tensor in checkpoint.other_tensors],
        tensors=LazyRows(selected, partial(tensor_records, anatomy, measurements)),
    )
    report.summary.other_weights = [valid_text(path) for path in checkpoint.passed_over]
    report.summary.cast = _cast_losses(model)
    if options.tensor is not None and selected and measurements.measured[index := selected[0]]:
        report.detail = measure_detail(anatomy.tensors[index], measurements.stats[index], pool)

    unread = [anatomy.tensors[index] for index in selected if not measurements.measured[index]]
    unread += [tensor for tensor, _ in model.other_weights if tensor.unreadable]
    report.skipped += [*unread_reasons(checkpoint, unread), *unverified, *_undecoded(model), *_optimizer(checkpoint)]
    if options.headers_only:
        gate = structs.replace(gate, policy=structs.replace(gate.policy, allow_incomplete=True))
    gate.judge(report, RULES, model, complete=not unread and not loses_tensors(checkpoint))
    report.summary.headline = _headline(report, len(unread), options)
    checkpoint.check_unchanged()
    return report


def _select(label: str, checkpoint: Checkpoint, anatomy: Anatomy, options: InspectOptions) -> list[int]:
    names = [tensor.name for tensor in anatomy.tensors]
    selected = globs.select(names, options.include, options.exclude)
    if options.tensor is not None:
        try:
            return [selected[globs.find_tensor(label, [names[index] for index in selected], options.tensor)]]
        except TfdebugError:
            if not loses_tensors(checkpoint):  # else it may lie in the damaged file, which the report will name
                raise
            return []
    is_adapter = any(component.is_adapter for component in checkpoint.components)
    if names and not selected and not loses_tensors(checkpoint):
        raise TfdebugError(f"{label}: --include and --exclude select none of its {counted(len(names), 'tensor')}")
    if checkpoint.is_empty and not is_adapter:
        raise TfdebugError(f"{label}: holds no tensors")
    return selected


def _other_weights(checkpoint: Checkpoint, options: InspectOptions, pool: Pool) -> list[tuple[Tensor, Record]]:
    """Measures the weights that lie beside the model, such as its EMA copy."""
    if options.headers_only or options.tensor is not None or not checkpoint.other_weights:
        return []
    names = [tensor.name for tensor in checkpoint.other_weights]
    tensors = [checkpoint.other_weights[index] for index in globs.select(names, options.include, options.exclude)]
    measurements = measure(tensors, pool)
    record_failures(checkpoint, tensors, measurements.failures)
    return list(zip(tensors, measurements.stats, strict=True))


def _settings(options: InspectOptions) -> Settings:
    if options.cast is None:
        return Settings()
    target = float_range(DTYPES[options.cast])
    return Settings(overflow_above=target.overflow_above, flush_up_to=target.flush_up_to)


def _cast_losses(model: MeasuredModel) -> CastLosses | None:
    if model.options.cast is None or model.options.headers_only:
        return None
    cast = model.where(model.would_be_cast)
    return CastLosses(model.options.cast, *(int(model.stats[name][cast].sum()) for name in ("overflow", "flushed")))


def _undecoded(model: MeasuredModel) -> list[Skipped]:
    codes = len(model.where(model.measurements.measured, Role.QUANTIZED))
    reason = f"{counted(codes, 'tensor')} of quantized codes {'was' if codes == 1 else 'were'} not decoded"
    return [Skipped("quantized-weights", reason)] if codes else []


def _optimizer(checkpoint: Checkpoint) -> list[Skipped]:
    if checkpoint.optimizer is None:
        return []
    key = checkpoint.optimizer.key
    reason = "`tfdebug optimizer` checks it" if key is None else valid_text(f"`--key {key}` reads it")
    return [Skipped("optimizer-state", reason)]


def _headline(report: InspectReport, unread: int, options: InspectOptions) -> str:
    total, selected = report.summary.tensors, len(report.tensors)
    scope = counted(total, "tensor") if selected == total else f"{selected:,} of {total:,} tensors"
    findings = count_findings(report).capitalize()
    if options.headers_only:
        return f"{findings} in the headers of {scope}; no value was checked."
    if not total:
        return f"{findings}; no tensor could be checked."
    if not report.complete and not unread:
        return f"{findings} in the {scope} that could be read."
    return f"{findings} in {scope}{f'; {unread:,} of them could not be checked' if unread else ''}."
