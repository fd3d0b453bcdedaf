"""Reads, measures and judges a dump of activations, and compares it with a second."""

from tfdebug.analyzers.commands.activations.dump import HOW_TO_DUMP, Dump, open_dump
from tfdebug.analyzers.commands.activations.first_divergence import find_first_divergence
from tfdebug.analyzers.commands.activations.options import ActivationsOptions
from tfdebug.analyzers.commands.activations.report import ActivationsReport, ActivationsSummary
from tfdebug.analyzers.commands.activations.rules import RULES, Activations
from tfdebug.analyzers.commands.activations.stats import measure_activations, residual_streams, stats_from_summary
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
    """Measures each activation of a dump, finds where a second dump diverges from it, and runs the rules."""
    inputs = Inputs(options.labels, gate)
    dumps = _open_dumps(options)
    dump = dumps[0]
    checkpoints = [each.checkpoint for each in dumps]
    inputs.add(*checkpoints)
    report = ActivationsReport(inputs=inputs.labels)
    tensors, measurements, unread = _measure_dump(inputs, dump, options, pool)
    rows = measure_activations(tensors, measurements, options.channel_axis, pool)
    if summaries := dump.summaries:
        chosen = globs.select([each.name for each in summaries], options.include, options.exclude)
        rows = [stats_from_summary(summaries[index]) for index in chosen]
    if not rows and not unread and not dump.checkpoint.is_damaged:
        raise TfdebugError(f"{dump.label}: none of its activations is selected")
    summary = ActivationsSummary(step=dump.step, order=dump.order, streams=list(residual_streams(rows)))
    divergence = None
    if options.other is not None:
        other_tensors, _, other_unread = _measure_dump(inputs, dumps[1], Selection(), pool)
        unread += other_unread
        renamer = parse_renames(options.rename)
        divergence = find_first_divergence(rows, tensors, other_tensors, renamer, options.rtol, pool)
        if not divergence.compared and not unread and not any(each.is_damaged for each in checkpoints):
            raise TfdebugError(f"{dumps[1].label}: shares no name with {dump.label}; pair them with --rename")
        summary.compared = divergence.compared
        summary.parts_at = divergence.name
    report.summary = summary
    report.tensors = rows
    subject = Activations(
        rows=rows,
        summary=summary,
        divergence=divergence,
        is_filtered=options.is_filtered,
        fault=dump.fault,
        checkpoints=checkpoints,
        pool=pool,
    )
    inputs.finish(report, RULES, subject)
    scope = counted(len(rows), "activation")
    summary.headline = f"{count_findings(report).capitalize()} in {scope}{_comparison_text(summary)}."
    return report


def _open_dumps(options: ActivationsOptions) -> list[Dump]:
    """Opens the one or two dumps. A second recording is read at the first one's step."""
    first = open_dump(options.dump, options.step, variant=options.variant, key=options.key)
    dumps = [first]
    if options.other is not None:
        step = options.step if first.step is None else first.step
        dumps.append(open_dump(options.other, step, variant=options.variant, key=options.key))
        if without_values := [each.label for each in dumps if each.summaries]:
            raise TfdebugError(
                f"{without_values[0]}: has only summaries, and comparing needs the values; {HOW_TO_DUMP}"
            )
    if options.step is not None and all(each.step is None for each in dumps):
        raise TfdebugError(f"{first.label}: is not a recording, so --step does not apply")
    return dumps


def _comparison_text(summary: ActivationsSummary) -> str:
    """Returns the end of the headline, which says whether two dumps agree."""
    if summary.parts_at is not None:
        return f"; the dumps first differ at {summary.parts_at}"
    return f"; the dumps agree on all {summary.compared:,} that were compared" if summary.compared else ""


def _measure_dump(inputs: Inputs, dump: Dump, options: Selection, pool: Pool) -> tuple[list[Tensor], Measurements, int]:
    """Returns the selected tensors that could be read, their statistics, and how many could not be read."""
    checkpoint = dump.checkpoint
    chosen = globs.select([tensor.name for tensor in checkpoint.tensors], options.include, options.exclude)
    chosen = [index for index in chosen if checkpoint.tensors[index].count]
    inputs.set_aside_unselected(checkpoint.tensors, chosen)
    tensors = [checkpoint.tensors[index] for index in chosen]
    measurements = measure(tensors, pool)
    inputs.record_failures(tensors, measurements.failures)
    unread = [tensor for tensor in tensors if tensor.unreadable]
    inputs.mark_judged(tensors)
    measurements.stats = measurements.stats[measurements.measured]
    measurements.measured = measurements.measured[measurements.measured]
    return [tensor for tensor in tensors if not tensor.unreadable], measurements, len(unread)
