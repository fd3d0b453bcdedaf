"""Turns a judged draft into the target, whole or not at all, and reports what became of it."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from tfdebug.analyzers.common.export.draft import Draft
from tfdebug.analyzers.common.export.layout import OutputFile, lay_out
from tfdebug.analyzers.common.export.options import WriteOptions
from tfdebug.analyzers.common.export.prepare import finish_draft
from tfdebug.analyzers.common.export.report import TargetFile, WriteReport
from tfdebug.analyzers.common.export.write import try_casts, write_files
from tfdebug.analyzers.compute.casting import CastOverflowError
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core import exit_codes
from tfdebug.analyzers.core.casts import float_range
from tfdebug.analyzers.core.gate import Gate, count_findings, set_verdict
from tfdebug.analyzers.core.inputs import Inputs, loses_tensors
from tfdebug.analyzers.core.report import Report
from tfdebug.analyzers.core.rule import Hit, rule
from tfdebug.analyzers.core.wording import byte_size, counted, number, position, valid_text
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.atomic import atomic_folder, nearest_folder
from tfdebug.loaders.io.urls import is_url

SomeReport = TypeVar("SomeReport", bound=WriteReport)

Verify = Callable[[str, Report], Report]
"""Is given the written folder, still hidden, and the draft's report. Returns the report that takes its place."""


class _RefusedError(Exception):
    """Leaves the block that would publish the folder."""


def check_target(options: WriteOptions) -> None:
    """Raises unless the target is a new folder on this machine, outside every input."""
    target = options.target
    if is_url(target) or not target:
        raise TfdebugError(f"{target!r}: the target must be a folder on this machine")
    if os.path.lexists(os.path.abspath(target)):
        raise TfdebugError(f"{target}: exists already; name a new folder")
    for source in (each for each in options.judged if isinstance(each, str)):
        if Path(os.path.realpath(target)).is_relative_to(fs.real(source)):
            raise TfdebugError(f"{target}: lies inside {source}, which is never written to")
    if not (parent := nearest_folder(Path(os.path.abspath(target)))).is_dir() or not os.access(parent, os.W_OK):
        raise TfdebugError(f"{target}: cannot be made, since {parent} is no folder that you can write to")


def write_target(
    report_type: type[SomeReport],
    draft: Draft,
    judged: Report,
    options: WriteOptions,
    pool: Pool,
    verify: Verify | None = None,
) -> SomeReport:
    """Writes the draft unless `judged`, its report, forbids that."""
    is_lossy = loses_tensors(draft.decoded()) or any(tensor.unreadable for tensor in draft.tensors.values())
    is_refused = not options.allow_errors and (_has_errors(judged) or (is_lossy and not judged.policy.allow_incomplete))
    finish_draft(draft, options, pool)
    is_refused |= not draft.tensors
    files = lay_out(draft, options.shard_bytes)
    report = _describe(report_type, draft, files, options)
    try:
        if is_refused:
            raise _RefusedError
        if options.dry_run:
            _check_space(files, options.target)
            try_casts(files, pool)
        else:
            with atomic_folder(options.target) as folder:
                _check_space(files, options.target)
                write_files(files, folder, pool)
                if verify is not None:
                    judged = verify(str(folder), judged)
                    if _has_errors(judged) and not options.allow_errors:
                        raise _RefusedError
                for file in (*(each.file for each in draft.source.files), *draft.side_files.copied.values()):
                    file.check_unchanged()
            report.written, report.summary.verified = True, verify is not None
    except _RefusedError:
        is_refused = True
    except CastOverflowError as error:
        is_refused = True
        overflow = Report(inputs=[])
        Inputs([], Gate()).finish(overflow, [cast_overflow], error)  # no policy makes Inf the right value
        judged.findings[:0] = overflow.findings
    except OSError as error:
        raise TfdebugError.from_os_error(options.target, error) from error
    report.findings, report.skipped, report.policy = judged.findings, judged.skipped, judged.policy
    report.sources = judged.sources
    set_verdict(report)
    if is_refused and report.exit_code == exit_codes.PASSED:
        report.exit_code = exit_codes.FAILED
    report.summary.headline = _outcome(report, draft, is_refused=is_refused, is_lossy=is_lossy)
    return report


def _has_errors(report: Report) -> bool:
    return any(finding.severity == "error" for finding in report.active_findings)


def _check_space(files: Sequence[OutputFile], target: str) -> None:
    needed = sum(file.size for file in files)
    if needed > (free := shutil.disk_usage(nearest_folder(Path(os.path.abspath(target)))).free):
        raise TfdebugError(f"{target}: needs {byte_size(needed)}, and its disk has {byte_size(free)} free")


def _describe(
    report_type: type[SomeReport], draft: Draft, files: Sequence[OutputFile], options: WriteOptions
) -> SomeReport:
    report = report_type(
        inputs=[valid_text(draft.label)],
        target=valid_text(options.target),
        dry_run=options.dry_run,
        changes=draft.changes,
        files=[TargetFile(valid_text(file.path), file.size, file.tensors) for file in files],
        left_behind=list(map(valid_text, draft.side_files.left_behind)),
    )
    original = {tensor.storage_key for tensor in draft.source.tensors if not tensor.quantization}
    report.summary.tensors, report.summary.bytes = len(draft.tensors), sum(file.size for file in files)
    report.summary.unchanged = sum(tensor.storage_key in original for tensor in draft.tensors.values())
    return report


def _outcome(report: WriteReport, draft: Draft, *, is_refused: bool, is_lossy: bool) -> str:
    """Returns the headline: what was or would be written, or why not."""
    summary = report.summary
    if is_refused:
        cause = f"of {count_findings(report)}" if _has_errors(report) else "some of the source cannot be read"
        can_force = draft.tensors and all(finding.rule != cast_overflow.name for finding in report.findings)
        escape = " --allow-errors writes the rest anyway." if can_force else ""
        return f"Nothing {'would be' if report.dry_run else 'was'} written because {cause}.{escape}"
    sentence = f"{'Wrote' if report.written else 'Would write'} {counted(summary.tensors, 'tensor')} to {report.target}"
    if report.verdict in ("fail", "warn"):
        sentence += f", with {count_findings(report)} left"
    if is_lossy:
        sentence += ", and without what could not be read"
    if not any(component.config or component.is_adapter for component in draft.components):
        return f"{sentence}. The source has no config.json, which transformers needs."
    return f"{sentence}."


@rule("error")
def cast_overflow(error: CastOverflowError) -> Iterator[Hit]:
    """With `--dtype`: a finite value would become Inf, so nothing is written.

    One such weight would spread to every output that it touches. No policy or flag allows it.

    Remedy: use a wider dtype, or leave the tensor out if it is a mask that the model builds for itself.
    """
    tensor, dtype = error.tensor, error.dtype
    place, largest = position(error.index, tensor.shape), float_range(dtype).largest
    yield Hit(
        message=f"{tensor.name} holds {number(error.value)}{f' at {place}' if place else ''}, beyond {dtype.name}'s "
        f"{number(largest)}.",
        advice="Choose a wider --dtype, or --exclude the tensor if it is a mask. `tfdebug inspect --cast` lists all "
        "that overflow.",
        tensors=[tensor.name],
        evidence={"index": place, "value": float(error.value), "limit": largest},
    )
