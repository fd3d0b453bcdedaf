"""The view of `profile`: the steps, the GPUs' shares, and the costliest operators and kernels or what changed."""

import os
from collections.abc import Iterator
from operator import attrgetter

from tfdebug.analyzers.commands.profile.report import ProfileComparison, ProfileReport, StepPercentiles
from tfdebug.analyzers.core.wording import counted, duration, percent
from tfdebug.cli.options import Listing
from tfdebug.cli.views import Presentation, ranking
from tfdebug.cli.views.ranking import note_on_rest
from tfdebug.cli.views.sections import Cell, Column, Facts, Page, Section, Share, Table

SORT_KEYS: ranking.SortKeys = {
    key: attrgetter(key) for key in ("self_seconds", "total_seconds", "gpu_seconds", "calls")
}
_TOP_OPERATORS = 8
_TOP_KERNELS = 4
_KERNEL_NAME_LENGTH = 56


def page(report: ProfileReport, presentation: Presentation) -> Page:
    if not report.operators and not report.kernels:
        return Page([], [])
    subtitle = []
    if len(report.sources) > len(report.inputs):
        subtitle.append(counted(len(report.sources), "trace"))
    if report.steps:
        subtitle.append(counted(len(report.steps), "step"))
    return Page(subtitle, list(_sections(report, presentation)))


def _sections(report: ProfileReport, presentation: Presentation) -> Iterator[Section]:
    listing, summary, against = presentation.listing, report.summary, report.against
    is_full = presentation.spacious or ranking.is_asked_for(listing)

    def limit(usually: int) -> int | None:
        return ranking.row_limit(listing, ranking.MAX_ROWS_UNASKED if is_full else usually)

    if summary.step_seconds:
        facts = _percentiles(summary.step_seconds)
        if summary.data_wait_share is not None:
            facts.append(("waiting for data", percent(summary.data_wait_share)))
        yield Facts("Step time", facts)
    if against and against.other_step_seconds:
        yield Facts("Step time in the other trace", _percentiles(against.other_step_seconds))
    if report.gpus:
        yield _gpus(report)
    if against:
        yield _changes(against, limit(_TOP_OPERATORS))
    if is_full or not against:
        if report.operators:
            yield _operators(report, listing.sort, limit(_TOP_OPERATORS))
        if report.kernels:
            yield _kernels(report, limit(_TOP_KERNELS), _KERNEL_NAME_LENGTH * (2 if is_full else 1))


def _percentiles(steps: StepPercentiles) -> list[tuple[str, Cell]]:
    return [(key, duration(getattr(steps, key))) for key in ("min", "p50", "p90", "p99", "max")]


def _time(seconds: float) -> Cell:
    return duration(seconds) if seconds else None


def _gpus(report: ProfileReport) -> Table:
    has_files = len({gpu.file for gpu in report.gpus}) > 1
    rows: list[list[Cell]] = [
        [
            f"{gpu.device} in {os.path.basename(gpu.file)}" if has_files else gpu.device,
            duration(gpu.seconds),
            *map(Share, (gpu.compute_share, gpu.communication_share, gpu.copy_share, gpu.idle_share)),
        ]
        for gpu in report.gpus
    ]
    columns = list(map(Column, ("GPU", "Duration", "Compute", "Communication", "Copies", "Idle")))
    return Table("GPUs", columns, rows, "Communication and copies count only when they do not overlap with compute.")


def _operators(report: ProfileReport, sort: str | None, limit: int | None) -> Table:
    by_name = sorted(report.operators, key=attrgetter("name"))
    default = "gpu_seconds" if any(row.gpu_seconds for row in by_name) else "self_seconds"
    order, note = ranking.ranked(by_name, Listing(all=True, sort=sort or default, top=limit), SORT_KEYS, default)
    rows: list[list[Cell]] = [
        [row.name, _time(row.gpu_seconds), duration(row.self_seconds), duration(row.total_seconds), row.calls]
        for row in map(by_name.__getitem__, order)
    ]
    return Table("Operators", list(map(Column, ("Operator", "GPU", "Self", "Total", "Calls"))), rows, note)


def _kernels(report: ProfileReport, limit: int | None, name_length: int) -> Table:
    """Returns the table of the costliest kernels, with their names cut.

    A kernel's name spells out its templates, and can fill a screen. The JSON has it whole.
    """
    rows: list[list[Cell]] = []
    for row in report.kernels[:limit]:
        name = row.name.removeprefix("void ")
        name = f"{name[: name_length - 3]}..." if len(name) > name_length else name
        rows.append([name, duration(row.seconds), row.calls])
    columns = list(map(Column, ("Kernel", "GPU", "Calls")))
    return Table("Kernels", columns, rows, note_on_rest(len(rows), len(report.kernels)))


def _changes(against: ProfileComparison, limit: int | None) -> Table:
    rows: list[list[Cell]] = [
        [row.name, *map(_time, (row.gpu_seconds, row.other_gpu_seconds, row.self_seconds, row.other_self_seconds))]
        for row in against.operators[:limit]
    ]
    columns = list(map(Column, ("Operator", "GPU", "Other GPU", "Self", "Other self")))
    scope = "a step" if against.is_per_step else "of the whole traces"
    note = f"Times {scope}, the largest change first. {note_on_rest(len(rows), len(against.operators))}"
    return Table("Changes", columns, rows, note.strip())
