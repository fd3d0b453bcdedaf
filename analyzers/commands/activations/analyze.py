"""Reads, measures and judges a dump of activations, and compares it with a second."""

from tfdebug.analyzers.commands.activations.dump import HOW_TO_DUMP, Dump, open_dump
from tfdebug.analyzers.commands.activations.first_divergence import find_first_divergence
from tfdebug.analyzers.commands.activations.options import ActivationsOptions
from tfdebug.analyzers.commands.activations.report import ActivationsReport, ActivationsSummary
from tfdebug.analyzers.commands.activations.rules import RULES, Activations
from tfdebug.analyzers.commands.activations.stats import measured_rows, streams, summarised_row
from tfdebug.analyzers.compute.measure.scan import Measurements, measure
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core import globs
from tfdebug.analyzers.core.gate import Gate, count_findings
from tfdebug.analyzers.core.inputs import Inputs
from tfdebug.analyzers.core.options import Selection
from tfdebug.analyzers.core.wording import counted
from tfdebug.analyzers.model.matching import parse_renames
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.tensors.tensor import Tensor


def analyze(options: ActivationsOptions, gate: Gate, pool: Pool) -> ActivationsReport:
    inputs = Inputs(options.labels, gate)
    dumps = _open(options)
    dump, checkpoints = dumps[0], [each.checkpoint for each in dumps]
    inputs.add(*checkpoints)
    report = ActivationsReport(inputs=inputs.labels)
    tensors, found, unread = _read(inputs, dump, options, pool)
    rows = measured_rows(tensors, found, options.channel_axis, pool)
    if summaries := dump.summaries:
        chosen = globs.select([each.name for each in summaries], options.include, options.exclude)
        rows = [summarised_row(summaries[index]) for index in chosen]
    if not rows and not unread and not dump.checkpoint.is_damaged:
        raise TfdebugError(f"{dump.label}: none of its activations is selected")
    summary = ActivationsSummary(step=dump.step, order=dump.order, streams=list(streams(rows)))
    parting = None
    if options.other is not None:
        others, _, more = _read(inputs, dumps[1], Selection(), pool)
        unread += more
        parting = find_first_divergence(rows, tensors, others, parse_renames(options.rename), options.rtol, pool)
        if not parting.compared and not unread and not any(each.is_damaged for each in checkpoints):
            raise TfdebugError(f"{dumps[1].label}: shares no name with {dump.label}; pair them with --rename")
        summary.compared, summary.parts_at = parting.compared, parting.name
    report.summary, report.tensors = summary, rows
    subject = Activations(rows, summary, parting, options.is_filtered, dump.fault, checkpoints, pool)
    inputs.finish(report, RULES, subject)
    scope = counted(len(rows), "activation")
    summary.headline = f"{count_findings(report).capitalize()} in {scope}{_outcome(summary)}."
    return report


def _open(options: ActivationsOptions) -> list[Dump]:
    """Opens the one or two dumps. A second recording is read at the first one's step."""
    dumps = [first := open_dump(options.dump, options.step, options.variant, options.key)]
    if options.other is not None:
        dumps.append(
            open_dump(options.other, options.step if first.step is None else first.step, options.variant, options.key)
        )
        if lacking := [each.label for each in dumps if each.summaries]:
            raise TfdebugError(f"{lacking[0]}: has only summaries, and comparing needs the values; {HOW_TO_DUMP}")
    if options.step is not None and all(each.step is None for each in dumps):
        raise TfdebugError(f"{first.label}: --step chooses within a recording, and this is none")
    return dumps


def _outcome(summary: ActivationsSummary) -> str:
    if summary.parts_at is not None:
        return f"; the dumps part at {summary.parts_at}"
    return f"; the dumps agree on the {summary.compared:,} compared" if summary.compared else ""


def _read(inputs: Inputs, dump: Dump, options: Selection, pool: Pool) -> tuple[list[Tensor], Measurements, int]:
    """The selected tensors that could be read, their figures, and how many could not."""
    checkpoint = dump.checkpoint
    chosen = globs.select([tensor.name for tensor in checkpoint.tensors], options.include, options.exclude)
    tensors = [checkpoint.tensors[index] for index in chosen if checkpoint.tensors[index].count]
    found = measure(tensors, pool)
    inputs.record_failures(tensors, found.failures)
    unread = [tensor for tensor in tensors if tensor.unreadable]
    inputs.mark_tensors_unread(unread)
    found.stats, found.measured = found.stats[found.measured], found.measured[found.measured]
    return [tensor for tensor in tensors if not tensor.unreadable], found, len(unread)
