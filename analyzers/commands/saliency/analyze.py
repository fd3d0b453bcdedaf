"""Reads, measures and judges weights with their gradients, input gradients, and the vocabulary."""

from tfdebug.analyzers.commands.saliency import importance, vocabulary
from tfdebug.analyzers.commands.saliency.attribution import MeasureAttribution, add_token_strings
from tfdebug.analyzers.commands.saliency.dumps import (
    NAME_THE_MODEL,
    WeightsAndDumps,
    gradients_of,
    load_dumps_for,
    load_recording,
)
from tfdebug.analyzers.commands.saliency.options import SaliencyOptions
from tfdebug.analyzers.commands.saliency.report import SaliencyReport
from tfdebug.analyzers.commands.saliency.rules import RULES, Saliency
from tfdebug.analyzers.common.dump_steps import StepDump, how_to_record, recording_at
from tfdebug.analyzers.common.qkv_order import locate_heads
from tfdebug.analyzers.compute.matrix_tasks import run_readable
from tfdebug.analyzers.compute.measure.scan import measure
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.gate import Gate, count_findings
from tfdebug.analyzers.core.inputs import Inputs
from tfdebug.analyzers.core.report import Skipped
from tfdebug.analyzers.core.wording import counted, listed, valid_text
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.roles import LEARNED, Role, is_shaped_like_a_mask
from tfdebug.loaders.checkpoints.load import load_checkpoint
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.tensors.tensor import Tensor
from tfdebug.loaders.types import Weights, label_of

_NO_GRADIENTS = f"no gradients; give --gradients a dump of them by name, or use {how_to_record('gradients')}"
_RECORD_WEIGHTS = "if saving renames them, record the weights too, and give the recording alone"


def analyze(options: SaliencyOptions, gate: Gate, pool: Pool) -> SaliencyReport:
    """Measures what the input allows, of the vocabulary, importance and attribution, and runs the rules."""
    inputs = Inputs(options.labels, gate)
    source = options.source
    label = inputs.labels[0]
    loaded = _load(source, options)
    weights, gradients, input_gradients = loaded.weights, loaded.gradients, loaded.input_gradients
    dumps = [checkpoint for dump in (gradients, input_gradients) if dump for checkpoint in dump.checkpoints]
    inputs.consult(weights, *dumps)
    anatomy = Anatomy(weights.tensors, weights.components)
    selected = inputs.select([tensor.name for tensor in anatomy.tensors], options)
    tables = [index for index in anatomy.token_tables if len(anatomy.tensors[index].shape) == 2]
    tables = [index for index in tables if min(anatomy.tensors[index].shape) > 1]
    selected_tables = sorted(set(selected) & set(tables))
    needs_table = options.token or not (gradients or input_gradients)
    if needs_table and not selected_tables and not weights.is_damaged:
        problem = "--include and --exclude select no token embedding" if tables else "no token embedding"
        if not options.token:
            raise TfdebugError(f"{label}: {problem}, and {_NO_GRADIENTS}")
        remedy = f"; {NAME_THE_MODEL}" if recording_at(source) else ""
        raise TfdebugError(f"{label}: {problem} for --token{remedy}")

    report = SaliencyReport(inputs=[label])
    output_heads = set(selected) & set(anatomy.heads) if selected_tables else set()
    scanned = [*selected_tables, *output_heads]
    measurements = measure(anatomy.tensors, pool, scanned, keep_row_norms=dict.fromkeys(selected_tables))
    subject = Saliency(weights, anatomy, measurements, pool, report=report, inputs=inputs)
    table = max(selected_tables or tables, key=lambda index: anatomy.tensors[index].shape[0], default=None)
    token_strings = _token_strings(subject, table)
    if selected_tables and table is not None:
        _describe_vocabulary(label, subject, table, token_strings, options)
    else:
        report.skipped.append(Skipped("untrained-tokens", "no token embedding was read"))
    if gradients:
        _measure_importance(subject, gradients, selected, options)
    else:
        report.skipped.append(Skipped("importance", loaded.why_no_gradients))
    if input_gradients:
        _measure_attribution(subject, input_gradients, token_strings)
    else:
        report.skipped.append(Skipped("attribution", "no input gradients were given; pass them with --input-gradients"))

    inputs.finish(report, RULES, subject)
    report.summary.headline = _headline(report)
    return report


def _load(source: Weights, options: SaliencyOptions) -> WeightsAndDumps:
    if not recording_at(source):
        weights = load_checkpoint(source, variant=options.variant, key=options.key)
        return load_dumps_for(weights, options.gradients, options.input_gradients, options.step)
    if options.gradients is not None:
        raise TfdebugError(f"{label_of(source)}: with --gradients, PATH must be the weights and not a recording")
    return load_recording(source, options.input_gradients, options.step)


def _token_strings(subject: Saliency, table: int | None) -> dict[int, str]:
    """Returns the text of each token id of a table, or nothing if no tokenizer can be read."""
    component = subject.anatomy.components[0] if table is None else subject.anatomy.group_of(table).component
    tokenizer = subject.tokenizer(component)
    if isinstance(tokenizer, str):  # the reason why there is none
        if table is not None:
            subject.report.skipped.append(Skipped("token-strings", tokenizer))
        return {}
    return {token: valid_text(text) for token, text in tokenizer.tokens.items()}


def _describe_vocabulary(
    label: str, subject: Saliency, index: int, token_strings: dict[int, str], options: SaliencyOptions
) -> None:
    """Adds to the report a table's least trained tokens, and the neighbours of those that were asked about."""
    table = subject.tensors[index]
    asked = tuple(vocabulary.find_token(label, wanted, token_strings, table.shape[0]) for wanted in options.token)
    work = [(vocabulary.MeasureRows(table, asked), [table])]
    for geometry in run_readable(work, subject.inputs, subject.pool).values():
        subject.report.vocabulary = vocabulary.describe(table, geometry, asked, token_strings)


def _pair_gradients(subject: Saliency, dump: StepDump, selected: list[int]) -> dict[int, Tensor]:
    """Returns the gradient of each selected weight, by its index. The report notes what is left without a partner."""
    anatomy, report = subject.anatomy, subject.report
    pairs = gradients_of(anatomy.tensors, dump.tensors)
    pairs = {index: each for index, each in pairs.items() if anatomy.group_of(index).role is not Role.QUANTIZED}
    partners = {index: pairs[index] for index in selected if index in pairs}
    if not partners and not any(each.is_damaged for each in subject.checkpoints):
        raise TfdebugError(
            f"{dump.label}: none of its tensors has the name and shape of a selected weight; {_RECORD_WEIGHTS}"
        )
    used = {gradient.name for gradient in pairs.values()}
    if unmatched := [tensor.name for tensor in dump.tensors if tensor.name not in used]:
        reason = f"no weight has the name and shape of {counted(len(unmatched), 'gradient')}, such as {unmatched[0]}"
        report.skipped.append(Skipped("importance", f"{reason}; {_RECORD_WEIGHTS}"))
    unpaired = (anatomy.tensors[i] for i in selected if i not in pairs and anatomy.group_of(i).role in LEARNED)
    if left_out := [tensor.name for tensor in unpaired if not is_shaped_like_a_mask(tensor)]:
        reason = f"the dump has no gradient for {counted(len(left_out), 'weight')}, such as {left_out[0]}"
        report.skipped.append(Skipped("importance", f"{reason}, so the shares cover only the other weights"))
    return partners


def _measure_importance(subject: Saliency, dump: StepDump, selected: list[int], options: SaliencyOptions) -> None:
    """Adds to the report the importance of each tensor, block and head."""
    anatomy, report = subject.anatomy, subject.report
    partners = _pair_gradients(subject, dump, selected)
    layers = locate_heads(subject.checkpoint, anatomy, options, subject.pool)
    report.skipped += [Skipped("importance-by-head", reason) for reason in layers.reasons]
    projections = {each.tensor.name: each for layer in layers.known for each in (layer.q, layer.k, layer.v, layer.o)}
    tasks = []
    for index, gradient in partners.items():
        weight = anatomy.tensors[index]
        if projection := projections.get(weight.name):
            tasks.append(importance.MeasureImportance(projection.tensor, gradient, projection.axis))
        else:
            tasks.append(importance.MeasureImportance(weight, gradient))
    work = [(task, [task.weight, task.gradient]) for task in tasks]
    results = run_readable(work, subject.inputs, subject.pool)
    indices = list(partners)
    sums = {indices[position]: each for position, each in results.items()}
    axis_sums = {anatomy.tensors[i].name: each.along_axis for i, each in sums.items() if each.along_axis is not None}
    report.tensors = importance.by_tensor(anatomy, sums)
    report.blocks = importance.by_block(anatomy, sums)
    report.heads = importance.by_head(layers.known, axis_sums)
    report.summary.step = dump.step
    if all(tensor.importance is not None for tensor in report.tensors):
        report.summary.importance = sum(tensor.importance or 0 for tensor in report.tensors)


def _measure_attribution(subject: Saliency, dump: StepDump, token_strings: dict[int, str]) -> None:
    """Adds to the report the attribution to each input token."""
    report = subject.report
    if not dump.tensors and dump.checkpoints[-1].is_damaged:
        return
    task = MeasureAttribution.from_dump(dump)
    width = task.embeddings.shape[-1]
    table_widths = {subject.tensors[i].shape[-1] for i in subject.anatomy.token_tables}
    if token_strings and table_widths and width not in table_widths:
        reason = f"no token embedding has the inputs' width of {width:,}, so they may come from another model"
        report.skipped.append(Skipped("token-strings", reason))
        token_strings = {}
    for tokens in run_readable([(task, task.tensors)], subject.inputs, subject.pool).values():
        add_token_strings(tokens, token_strings)
        report.tokens = tokens
        report.summary.input_step = dump.step
    if task.sequences_read < task.sequences:
        reason = f"only the first {task.sequences_read:,} of {task.sequences:,} sequences are listed"
        report.skipped.append(Skipped("attribution", reason))


def _headline(report: SaliencyReport) -> str:
    findings = count_findings(report).capitalize()
    table = report.vocabulary
    scopes = []
    if report.tensors:
        scopes.append(f"the importance of {counted(len(report.tensors), 'tensor')}")
    if report.tokens:
        scopes.append(f"the attribution to {counted(len(report.tokens), 'token')}")
    if scopes:
        if table:
            scopes.append(f"a vocabulary of {table.rows:,}")
        return f"{findings} in {listed(scopes)}."
    if table:
        scope = f"the vocabulary alone ({counted(table.rows, 'row')})"
        return f"{findings} in {scope}; importance and attribution were not checked."
    return f"{findings}; nothing could be measured."
