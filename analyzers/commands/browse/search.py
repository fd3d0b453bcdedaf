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
    checkpoints: Sequence[SavedCheckpoint],
    open_at: Callable[[int], OpenCheckpoint],
    condition: Condition,
    gate: Gate,
    pool: Pool,
) -> BrowseReport:
    """Searches the checkpoints in order, until the condition holds in one.

    A condition may hold and then stop holding, so no checkpoint before the answer can be left out.
    """
    if condition.needs_change and len(checkpoints) == 1:
        raise TfdebugError(f"{path}: the condition asks for a change, and this is one checkpoint; give a run's folder")
    inputs = Inputs([path], gate)
    report = BrowseReport(inputs=inputs.labels, condition=valid_text(condition.text))
    search = Search(report=report, checkpoints=[], pool=pool)
    for position, saved in enumerate(checkpoints):
        searched = SearchedCheckpoint(name=valid_text(saved.name), path=valid_text(saved.path), step=saved.step)
        report.checkpoints.append(searched)
        try:
            _search_one(inputs, open_at(position), condition, searched, search)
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
    inputs: Inputs, opened: OpenCheckpoint, condition: Condition, searched: SearchedCheckpoint, search: Search
) -> None:
    """Tests the condition on each tensor in its scope, and records the outcome in `searched` and `search`."""
    report, pool = search.report, search.pool
    checkpoint = opened.copy_for_measuring()
    is_wanted = globs.matcher(condition.globs or ["*"])
    anatomy = Anatomy([each for each in checkpoint.tensors if each.name in opened.tensors and is_wanted(each.name)])
    measurements = measure(anatomy.tensors, pool)
    own = opened.inputs_of(checkpoint)  # kept apart, so that a search holds one checkpoint at a time
    own.record_failures(anatomy.tensors, measurements.failures)
    own.mark_tensors_unread(tensor for tensor in anatomy.tensors if tensor.unreadable)
    searched.step = opened.step
    inputs.sources += own.sources
    if checkpoint.defects:
        search.checkpoints.append(checkpoint)

    changes: dict[str | None, TensorChange] = {}
    if condition.needs_change and opened.previous and anatomy.tensors:
        compared = opened.compare(pool, condition.globs).report
        changes = {row.name_b: row for row in compared.tensors}
        if not compared.complete:
            own.mark_unread("its change could not be measured in full")
    own.check_unchanged()

    non_finite: list[str] = []
    for row in LazyRows(range(len(anatomy.tensors)), partial(tensor_records, anatomy, measurements)):
        stats = dict(_named_stats(condition, row, changes.get(row.name)))
        if row.unread:
            searched.unread += 1
        elif (truth := condition.test(stats)) is None:
            searched.undefined += 1
            if row.nan or row.inf:
                non_finite.append(row.name)
        elif truth:
            searched.holds += 1
            report.tensors.append(Match(row.name, stats))
        else:
            searched.fails += 1
    for gap in own.unread:
        inputs.mark_unread(f"in {searched.name}, {gap.reason}")
    searched.complete = not own.unread
    if non_finite and search.first_undefined is None:
        search.first_undefined = searched, non_finite


def _named_stats(
    condition: Condition, row: TensorStats, change: TensorChange | None
) -> Iterator[tuple[str, float | None]]:
    """Yields the name and the value of each statistic that the condition names."""
    for stat in condition.stats:
        holder: object = row
        if stat in CHANGE_STATS:
            holder = change
        elif stat in QUANTILES:
            holder = row.quantiles
        yield stat, None if holder is None else getattr(holder, stat)


def _headline(report: BrowseReport, condition: Condition) -> str:
    searched = report.checkpoints
    text = f"`{report.condition}`"
    if report.first_checkpoint is not None:
        searched = searched[:-1]
        sentences = [f"{text} first holds in {report.first_checkpoint}."]
    else:
        scope = counted(len(searched), "checkpoint")
        sentences = [f"{text} holds for no tensor {'of' if report.complete else 'that was read of'} {scope}."]
    if gaps := [each.name for each in searched if not each.complete]:
        more = f" and {len(gaps) - 1:,} more" if len(gaps) > 1 else ""
        sentences.append(f"{gaps[0]}{more} could not be read in full.")
    with_stats = searched[1:] if condition.needs_change else searched  # the first has no change
    if lacking := next((each for each in with_stats if each.undefined), None):
        sentences.append(f"It is undefined for {counted(lacking.undefined, 'tensor')} in {lacking.name}.")
    return " ".join(sentences)
