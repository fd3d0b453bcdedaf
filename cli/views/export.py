"""The view of `export`: what was changed, and the files of the target."""

from tfdebug.analyzers.common.export.report import Change, WriteReport
from tfdebug.analyzers.core.wording import byte_size, counted, listed
from tfdebug.cli.views import Presentation
from tfdebug.cli.views.sections import Page, Section, Sentences, Table, ranked_columns

_MAX_FILES = 8


def page(report: WriteReport, presentation: Presentation) -> Page:
    is_full = presentation.spacious or presentation.listing.all
    is_made = report.written or (report.dry_run and report.verdict != "fail")
    sections: list[Section] = []
    if report.changes:
        lines = [(change.rule or change.action, change.message) for change in report.changes]
        sections.append(Sentences("Changes" if report.written else "Changes planned", lines))
    if is_full and (changed := [[name, _cause(change)] for change in report.changes for name in change.tensors]):
        sections.append(Table("Changed tensors", ranked_columns("Tensor", "Change"), changed))
    if is_made:
        sections.append(_files(report, is_full=is_full))
    summary = report.summary
    return Page([f"{byte_size(summary.bytes)} in {counted(len(report.files), 'file')}"] if is_made else [], sections)


def _cause(change: Change) -> str:
    return f"{change.action} ({change.rule})" if change.rule else change.action


def _files(report: WriteReport, *, is_full: bool) -> Table:
    files = report.files if is_full else report.files[:_MAX_FILES]
    notes = []
    if rest := [file.path for file in report.files[len(files) :]]:
        notes.append(f"Also {listed(rest)}.")
    if report.left_behind:
        notes.append(f"Not copied: {listed(report.left_behind, most=len(report.left_behind) if is_full else 6)}.")
    rows = [[file.path, byte_size(file.bytes), file.tensors or None] for file in files]
    return Table("Files", ranked_columns("File", "Size", "Tensors"), rows, " ".join(notes))
