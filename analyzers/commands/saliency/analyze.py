"""Reads, measures and judges weights with their gradients, input gradients, and the vocabulary."""

from tfdebug.analyzers.commands.saliency import importance, vocabulary
from tfdebug.analyzers.commands.saliency.attribution import Attribute, spell
from tfdebug.analyzers.commands.saliency.dumps import (
    NAME_THE_MODEL,
    WeightsAndDumps,
    from_recording,
    gradients_of,
    with_dumps,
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
    inputs = Inputs(options.labels, gate)
    source, label = options.source, inputs.labels[0]
    given = _load(source, options)
    weights, gradients, input_gradients = given.weights, given.gradients, given.inputs
    dumps = [checkpoint for dump in (gradients, input_gradients) if dump for checkpoint in dump.checkpoints]
    inputs.add(weights, *dumps)
    anatomy = Anatomy(weights.tensors, weights.components)
    selected = inputs.select([tensor.name for tensor in anatomy.tensors], options)
    tables = [index for index in anatomy.token_tables if len(anatomy.tensors[index].shape) == 2]
    tables = [index for index in tables if min(anatomy.tensors[index].shape) > 1]
    chosen = sorted(set(selected) & set(tables))
    if not (chosen or weights.is_damaged) and (options.token or not (gradients or input_gradients)):
        lack = "--include and --exclude select no token table" if tables else "no token table"
        remedy = f"; {NAME_THE_MODEL}" if recording_at(source) else ""
        raise TfdebugError(f"{label}: {lack}{f' for --token{remedy}' if options.token else f', and {_NO_GRADIENTS}'}")

    report = SaliencyReport(inputs=[label])
    scanned = [*chosen, *(set(selected) & set(anatomy.heads) if chosen else ())]
    measurements = measure(anatomy.tensors, pool, scanned, keep_row_norms=set(chosen))
    subject = Saliency(weights, anatomy, measurements, pool, report=report, inputs=inputs)
    table = max(chosen or tables, key=lambda index: anatomy.tensors[index].shape[0], default=None)
    spellings = _spellings(subject, table)
    if chosen and table is not None:
        _describe_vocabulary(label, subject, table, spellings, options)
    else:
        report.skipped.append(Skipped("untrained-tokens", "no token table was read"))
    if gradients:
        _weigh(subject, gradients, selected, options)
    else:
        report.skipped.append(Skipped("importance", given.why_no_gradients))
    if input_gradients:
        _attribute(subject, input_gradients, spellings)
    else:
        report.skipped.append(Skipped("attribution", "no input gradients were given; --input-gradients takes them"))

    inputs.finish(report, RULES, subject)
    report.summary.headline = _headline(report)
    return report


def _load(source: Weights, options: SaliencyOptions) -> WeightsAndDumps:
    if not recording_at(source):
        weights = load_checkpoint(source, options.variant, options.key)
        return with_dumps(weights, options.gradients, options.input_gradients, options.step)
    if options.gradients is not None:
        raise TfdebugError(f"{label_of(source)}: with --gradients, name the weights here, not a recording")
    return from_recording(source, options.input_gradients, options.step)


def _spellings(subject: Saliency, table: int | None) -> dict[int, str]:
    component = subject.anatomy.components[0] if table is None else subject.anatomy.group_of(table).component
    if isinstance(tokenizer := subject.tokenizer(component), str):
        if table is not None:
            subject.report.skipped.append(Skipped("token-strings", tokenizer))
        return {}
    return {token: valid_text(text) for token, text in tokenizer.tokens.items()}


def _describe_vocabulary(
    label: str, subject: Saliency, index: int, spellings: dict[int, str], options: SaliencyOptions
) -> None:
    table = subject.tensors[index]
    asked = tuple(vocabulary.find_token(label, wanted, spellings, table.shape[0]) for wanted in options.token)
    work = [(vocabulary.MeasureRows(table, asked), [table])]
    for geometry in run_readable(work, subject.inputs, subject.pool).values():
        subject.report.vocabulary = vocabulary.describe(table, geometry, asked, spellings)


def _pair(subject: Saliency, dump: StepDump, selected: list[int]) -> dict[int, Tensor]:
    """The gradients of the selected weights. What is left over on either side goes into the report."""
    anatomy, report = subject.anatomy, subject.report
    pairs = gradients_of(anatomy.tensors, dump.tensors)
    pairs = {index: each for index, each in pairs.items() if anatomy.group_of(index).role is not Role.QUANTIZED}
    partners = {index: pairs[index] for index in selected if index in pairs}
    if not partners and not any(each.is_damaged for each in subject.checkpoints):
        raise TfdebugError(
            f"{dump.label}: none of its tensors has the name and shape of a selected weight; {_RECORD_WEIGHTS}"
        )
    used = {gradient.name for gradient in pairs.values()}
    if strays := [tensor.name for tensor in dump.tensors if tensor.name not in used]:
        reason = f"no weight has the name and shape of {counted(len(strays), 'gradient')}, such as {strays[0]}"
        report.skipped.append(Skipped("importance", f"{reason}; {_RECORD_WEIGHTS}"))
    unpaired = (anatomy.tensors[i] for i in selected if i not in pairs and anatomy.group_of(i).role in LEARNED)
    if left_out := [tensor.name for tensor in unpaired if not is_shaped_like_a_mask(tensor)]:
        reason = f"the dump has no gradient for {counted(len(left_out), 'weight')}, such as {left_out[0]}"
        report.skipped.append(Skipped("importance", f"{reason}, so shares are of the rest"))
    return partners


def _weigh(subject: Saliency, dump: StepDump, selected: list[int], options: SaliencyOptions) -> None:
    anatomy, report, partners = subject.anatomy, subject.report, _pair(subject, dump, selected)
    layers = locate_heads(subject.checkpoint, anatomy, options, subject.pool)
    report.skipped += [Skipped("importance-by-head", reason) for reason in layers.reasons]
    cut = {part.tensor.name: part for layer in layers.known for part in (layer.q, layer.k, layer.v, layer.o)}
    tasks = [
        importance.Multiply(part.tensor, gradient, part.axis)
        if (part := cut.get(anatomy.tensors[index].name))
        else importance.Multiply(anatomy.tensors[index], gradient)
        for index, gradient in partners.items()
    ]
    work = [(task, [task.weight, task.gradient]) for task in tasks]
    results, indices = run_readable(work, subject.inputs, subject.pool), list(partners)
    products = {indices[place]: each for place, each in results.items()}
    lines = {anatomy.tensors[index].name: each.lines for index, each in products.items() if each.lines is not None}
    report.tensors = importance.by_tensor(anatomy, products)
    report.blocks = importance.by_block(anatomy, products)
    report.heads = importance.by_head(layers.known, lines)
    report.summary.step = dump.step
    if all(tensor.importance is not None for tensor in report.tensors):
        report.summary.importance = sum(tensor.importance or 0 for tensor in report.tensors)


def _attribute(subject: Saliency, dump: StepDump, spellings: dict[int, str]) -> None:
    report = subject.report
    if not dump.tensors and dump.checkpoints[-1].is_damaged:
        return
    task = Attribute.of(dump)
    width, widths = task.embeddings.shape[-1], {subject.tensors[i].shape[-1] for i in subject.anatomy.token_tables}
    if spellings and widths and width not in widths:
        reason = f"no token table is {width:,} wide, as the embeddings are, so they may be another model's"
        report.skipped.append(Skipped("token-strings", reason))
        spellings = {}
    for tokens in run_readable([(task, task.tensors)], subject.inputs, subject.pool).values():
        spell(tokens, spellings)
        report.tokens, report.summary.input_step = tokens, dump.step
    if task.sequences_read < task.sequences:
        reason = f"only the first {task.sequences_read:,} of {task.sequences:,} sequences are listed"
        report.skipped.append(Skipped("attribution", reason))


def _headline(report: SaliencyReport) -> str:
    findings, table = count_findings(report).capitalize(), report.vocabulary
    scopes = [f"the importance of {counted(len(report.tensors), 'tensor')}"] * bool(report.tensors)
    scopes += [f"the attribution to {counted(len(report.tokens), 'token')}"] * bool(report.tokens)
    if scopes:
        return f"{findings} in {listed([*scopes, f'a vocabulary of {table.rows:,}'] if table else scopes)}."
    if table:
        scope = f"the vocabulary alone ({counted(table.rows, 'row')})"
        return f"{findings} in {scope}; importance and attribution were not checked."
    return f"{findings}; nothing could be measured."
