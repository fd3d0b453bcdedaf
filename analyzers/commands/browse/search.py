"""Finds the first checkpoint in which a condition holds. Only the tensors that it asks about are read."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tfdebug.analyzers.commands.browse.condition import CHANGE_STATS, QUANTILES, Condition
from tfdebug.analyzers.commands.browse.open_checkpoint import OpenCheckpoint
from tfdebug.analyzers.commands.browse.report import BrowseReport, Match, SearchedCheckpoint
from tfdebug.analyzers.commands.browse.rules import RULES, Search
from tfdebug.analyzers.commands.compare.report import TensorChange
from tfdebug.analyzers.common.tensor_stats import TensorStats, tensor_records
from tfdebug.analyzers.compute.measure.scan import measure
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core import globs
from tfdebug.analyzers.core.columns import LazyRows
from tfdebug.analyzers.core.gate import Gate
from tfdebug.analyzers.core.inputs import Inputs
from tfdebug.analyzers.core.wording import counted, valid_text
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.training.runs.saved_checkpoint import SavedCheckpoint


def find_first(
    path: str,
    saves: Sequence[SavedCheckpoint],
    visit: Callable[[int], OpenCheckpoint],
    condition: Condition,
    gate: Gate,
    pool: Pool,
) -> BrowseReport:
    """A condition may hold and then stop holding, so no checkpoint before the answer can be left out."""
    if condition.needs_change and len(saves) == 1:
        raise TfdebugError(f"{path}: the condition asks for a change, and this is one checkpoint; give a run's folder")
    inputs = Inputs([path], gate)
    report = BrowseReport(inputs=inputs.labels, condition=valid_text(condition.text))
    search = Search(report, [], pool)
    for number, save in enumerate(saves):
        searched = SearchedCheckpoint(valid_text(save.name), valid_text(save.path), save.step)
        report.checkpoints.append(searched)
        try:
            _search_one(inputs, visit(number), condition, searched, search)
        except TfdebugError as error:  # one that was rotated away, say, must not stop the rest
            inputs.mark_unread(str(error))
        if report.tensors:
            report.first_checkpoint = searched.name
            break
    if inputs.is_complete and not any(each.holds or each.fails or each.undefined for each in report.checkpoints):
        raise TfdebugError(f"{path}: {condition.scope!r} matches no tensor")
    inputs.finish(report, RULES, search)
    report.summary.headline = _headline(report, condition)
    return report


def _search_one(
    inputs: Inputs, visit: OpenCheckpoint, condition: Condition, searched: SearchedCheckpoint, search: Search
) -> None:
    checkpoint, report, pool = visit.whole(), search.report, search.pool
    is_wanted = globs.matcher(condition.globs or ["*"])
    anatomy = Anatomy([each for each in checkpoint.tensors if each.name in visit.tensors and is_wanted(each.name)])
    measurements = measure(anatomy.tensors, pool)
    own = visit.inputs_of(checkpoint)  # kept apart, so that a search holds one checkpoint at a time
    own.record_failures(anatomy.tensors, measurements.failures)
    own.mark_tensors_unread(tensor for tensor in anatomy.tensors if tensor.unreadable)
    searched.step = visit.step
    inputs.sources += own.sources
    search.checkpoints += [checkpoint] if checkpoint.defects else []
    if own.may_have_lost_tensors:
        own.mark_unread("a file is damaged or missing")

    changes: dict[str | None, TensorChange] = {}
    if condition.needs_change and visit.before and anatomy.tensors:
        compared = visit.compare(pool, condition.globs).report
        changes = {row.name_b: row for row in compared.tensors}
        if not compared.complete:
            own.mark_unread("its change could not be measured in full")
    own.check_unchanged()

    blinded: list[str] = []
    for row in LazyRows(range(len(anatomy.tensors)), partial(tensor_records, anatomy, measurements)):
        stats = dict(_figures(condition, row, changes.get(row.name)))
        if row.unread:
            searched.unread += 1
        elif (truth := condition.test(stats)) is None:
            searched.undefined += 1
            blinded += [row.name] if row.nan or row.inf else []
        elif truth:
            searched.holds += 1
            report.tensors.append(Match(row.name, stats))
        else:
            searched.fails += 1
    for gap in own.unread:
        inputs.mark_unread(f"in {searched.name}, {gap.reason}")
    searched.complete = not own.unread
    if blinded and search.blinded is None:
        search.blinded = searched, blinded


def _figures(condition: Condition, row: TensorStats, change: TensorChange | None) -> Iterator[tuple[str, float | None]]:
    for figure in condition.stats:
        holder = change if figure in CHANGE_STATS else row.quantiles if figure in QUANTILES else row
        yield figure, None if holder is None else getattr(holder, figure)


def _headline(report: BrowseReport, condition: Condition) -> str:
    searched, text = report.checkpoints, f"`{report.condition}`"
    if report.first_checkpoint is not None:
        searched, sentences = searched[:-1], [f"{text} first holds in {report.first_checkpoint}."]
    else:
        scope = counted(len(searched), "checkpoint")
        sentences = [f"{text} holds for no tensor {'of' if report.complete else 'that was read of'} {scope}."]
    if gaps := [each.name for each in searched if not each.complete]:
        sentences.append(f"{gaps[0]}{f' and {len(gaps) - 1:,} more' * (len(gaps) > 1)} could not be read in full.")
    with_figures = searched[1:] if condition.needs_change else searched  # the first has no change
    if lacking := next((each for each in with_figures if each.undefined), None):
        sentences.append(f"It is undefined for {counted(lacking.undefined, 'tensor')} in {lacking.name}.")
    return " ".join(sentences)
