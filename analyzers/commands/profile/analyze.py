"""Reads, measures and judges a profiler's trace."""

from tfdebug.analyzers.commands.profile.options import ProfileOptions
from tfdebug.analyzers.commands.profile.report import ProfileReport, ProfileSummary, StepTimes
from tfdebug.analyzers.commands.profile.rules import RULES, Profiled
from tfdebug.analyzers.commands.profile.steps import percentiles
from tfdebug.analyzers.commands.profile.timing import MIN_STEPS, compare_timings, has_enough_steps, time_traces
from tfdebug.analyzers.common.rules.files import damaged_file
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.gate import Gate, count_findings
from tfdebug.analyzers.core.inputs import Inputs
from tfdebug.analyzers.core.report import Skipped
from tfdebug.analyzers.core.wording import counted, duration, listed, percent


def analyze(options: ProfileOptions, gate: Gate, pool: Pool) -> ProfileReport:
    """Times a trace's steps, operators and GPUs, compares it with a second if one is given, and runs the rules."""
    inputs = Inputs(options.labels, gate)
    timings = [time_traces(path, pool) for path in options.judged]
    timing, *others = timings
    inputs.add(*(each.opened for each in timings))
    for failure in (failure for each in timings for failure in each.failures):
        inputs.mark_unread(failure)
    report = ProfileReport(
        inputs=inputs.labels,
        summary=_summary(timing.steps),
        steps=timing.steps,
        gpus=timing.gpus,
        operators=timing.totals.operators,
        kernels=timing.totals.kernels,
    )
    if timing.unread:
        reason = f"{counted(timing.unread.total(), 'span')} of an unknown kind: {listed(list(timing.unread))}"
        report.skipped.append(Skipped("other-spans", reason))
    if names := [name for each in timings for name in each.passed_over]:
        report.skipped.append(Skipped("other-files", f"no trace events were found in {listed(names)}"))
    has_times = bool(report.operators or report.kernels)
    if timing.is_truncated and has_times:
        report.skipped.append(
            Skipped("rest-of-trace", "the file is cut short, so whole threads may be missing; GPU work is left out")
        )
    is_undamaged = not any(each.opened.defects or each.failures for each in timings)
    is_comparable = is_undamaged and all(map(has_enough_steps, timings))
    if others and is_undamaged:
        report.against = compare_timings(timing, others[0])
        if not is_comparable:
            inputs.mark_unread(f"--against needs {MIN_STEPS} marked steps in each trace")
    profiled = Profiled(
        report=report,
        is_comparable=is_comparable,
        shows_all_gpu_work=timing.shows_all_gpu_work,
        checkpoints=inputs.checkpoints,
        pool=pool,
    )
    rules = RULES if has_times and not timing.is_truncated else [damaged_file]
    inputs.finish(report, rules, profiled)
    report.summary.headline = (
        _headline(report, is_truncated=timing.is_truncated) if has_times else "The trace could not be read."
    )
    return report


def _summary(steps: list[StepTimes]) -> ProfileSummary:
    summary = ProfileSummary(step_seconds=percentiles(steps))
    loading = [step for step in steps if step.data_wait_seconds is not None]
    if seconds := sum(step.seconds for step in loading):
        summary.data_wait_share = sum(step.data_wait_seconds or 0 for step in loading) / seconds
        stalls = [step.data_stall_seconds for step in loading if step.data_stall_seconds is not None]
        summary.data_stall_share = sum(stalls) / seconds if stalls else None
    return summary


def _headline(report: ProfileReport, *, is_truncated: bool) -> str:
    steps, gpus = report.summary.step_seconds, report.gpus
    parts = [f"the median step takes {duration(steps.p50)}"] if steps else []
    if gpus:
        busy = sum(gpu.busy_seconds for gpu in gpus) / sum(gpu.seconds for gpu in gpus)
        subject = "the GPU is" if len(gpus) == 1 else "the GPUs are"
        parts.append(f"{subject} busy {percent(busy)} of the time")
    stats = ", and ".join(parts) or f"{counted(len(report.operators), 'operator')} timed"
    scope = "in the part that was read, " if is_truncated else ""
    return f"{count_findings(report).capitalize()}; {scope}{stats}."
