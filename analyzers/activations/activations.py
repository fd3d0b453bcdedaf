"""Reads, measures and judges a dump of activations, and compares it with a second."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tfdebug.analyzers import globs
from tfdebug.analyzers.activations.dump import Dump, open_dump
from tfdebug.analyzers.activations.figures import measured_rows, streams, summarised_row
from tfdebug.analyzers.activations.parting import find_parting
from tfdebug.analyzers.activations.records import ActivationsReport, ActivationsSummary
from tfdebug.analyzers.activations.rules import RULES, Activations
from tfdebug.analyzers.comparison.names import parse_renames
from tfdebug.analyzers.coverage import loses_tensors, record_failures, source_files, unread_reasons
from tfdebug.analyzers.gate import Gate, count_findings, valid_text
from tfdebug.analyzers.measure.scan import Measurements, measure
from tfdebug.analyzers.pool import Pool
from tfdebug.analyzers.wording import counted
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.load import Weights, label_of
from tfdebug.loaders.tensor import Tensor


@dataclass(frozen=True)
class ActivationsOptions:
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    variant: str | None = None
    key: str | None = None
    step: int | None = None
    channel_axis: int | None = None
    rename: Sequence[str] = ()
    rtol: float | None = None


def analyse_activations(
    source: Weights, other: Weights | None, options: ActivationsOptions, gate: Gate, pool: Pool
) -> ActivationsReport:
    if options.rtol is not None and not 0 <= options.rtol < math.inf:
        raise TfdebugError(f"--rtol is {options.rtol}, and must be zero or more")
    if other is None and (options.rename or options.rtol is not None):
        raise TfdebugError("--rename and --rtol need a second dump")
    label, dump = label_of(source), open_dump(source, options.step, options.variant, options.key)
    if options.step is not None and dump.step is None:
        raise TfdebugError(f"{label}: --step chooses within a recording, and this is none")
    report = ActivationsReport(inputs=[valid_text(label_of(each)) for each in (source, other) if each is not None])
    tensors, found, unread = _read(dump, options, report, pool)
    rows = measured_rows(tensors, found, options.channel_axis, pool)
    if summaries := dump.summaries:
        chosen = globs.select([each.name for each in summaries], options.include, options.exclude)
        rows = [summarised_row(summaries[index]) for index in chosen]
    if not rows and not unread and not dump.checkpoint.is_damaged:
        raise TfdebugError(f"{label}: none of its activations is selected")
    summary = ActivationsSummary(step=dump.step, order=dump.order, streams=list(streams(rows)))
    checkpoints, parting, outcome = [dump.checkpoint], None, ""
    if other is not None:
        second = open_dump(other, dump.step, options.variant, options.key)
        if dump.summaries or second.summaries:
            raise TfdebugError(f"{label}: comparing needs dumps of the values, and this step has only summaries")
        checkpoints.append(second.checkpoint)
        others, _, more = _read(second, ActivationsOptions(), report, pool)
        unread += more
        parting = find_parting(rows, tensors, others, parse_renames(options.rename), options.rtol, pool)
        if not parting.compared and not unread and not any(each.is_damaged for each in checkpoints):
            raise TfdebugError(f"{label_of(other)}: shares no name with {label}; pair them with --rename")
        summary.compared, summary.parts_at = parting.compared, parting.name
        outcome = (
            f"; the dumps part at {parting.name}" if parting.name else f"; the dumps agree on {parting.compared:,}"
        )
    report.summary, report.tensors = summary, rows
    subject = Activations(rows, summary, parting, dump.fault, checkpoints, pool)
    gate.judge(report, RULES, subject, complete=not unread and not any(map(loses_tensors, checkpoints)))
    summary.headline = f"{count_findings(report).capitalize()} in {counted(len(rows), 'activation')}{outcome}."
    for checkpoint in checkpoints:
        checkpoint.check_unchanged()
    return report


def _read(
    dump: Dump, options: ActivationsOptions, report: ActivationsReport, pool: Pool
) -> tuple[list[Tensor], Measurements, int]:
    """The selected tensors that could be read, their figures, and how many could not."""
    checkpoint = dump.checkpoint
    chosen = globs.select([tensor.name for tensor in checkpoint.tensors], options.include, options.exclude)
    tensors = [checkpoint.tensors[index] for index in chosen if checkpoint.tensors[index].count]
    found = measure(tensors, pool)
    record_failures(checkpoint, tensors, found.failures)
    unread = [tensor for tensor in tensors if tensor.unreadable]
    report.sources += source_files(checkpoint)
    report.skipped += unread_reasons(checkpoint, unread)
    found.figures, found.measured = found.figures[found.measured], found.measured[found.measured]
    return [tensor for tensor in tensors if not tensor.unreadable], found, len(unread)
