"""Times a trace, or a folder's traces together, and compares one such timing with another."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from msgspec import structs

from tfdebug.analyzers.commands.profile.operators import OperatorTotals
from tfdebug.analyzers.commands.profile.report import GpuTimes, OperatorChange, ProfileComparison, StepTimes
from tfdebug.analyzers.commands.profile.steps import NANOSECONDS_PER_SECOND, IntervalUnion, percentiles, step_times
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.wording import valid_text
from tfdebug.loaders.errors import DamagedFileError, TfdebugError
from tfdebug.loaders.formats.probe import defect_from_error, reject_dangling_link
from tfdebug.loaders.io import fs
from tfdebug.loaders.tensors.checkpoint import Checkpoint, StoredFile
from tfdebug.loaders.training.traces.recognition import sort_files
from tfdebug.loaders.training.traces.spans import having_name, marked_steps
from tfdebug.loaders.training.traces.trace import FORMAT, CutTraceError, Kind, Trace, load_trace

_COMMUNICATION = re.compile(r"(void )?(nccl|rccl|msccl)\w*Kernel.*")

_MAX_FOLDER_DEPTH = 2

MIN_STEPS = 3
"""The fewest steps with which a trace can be compared. With fewer, their spread is unknown."""


def gpu_times(trace: Trace, file: str) -> Iterator[GpuTimes]:
    """Yields how each GPU of a trace divided its time among computing, communicating, copying and idling."""
    if not len(trace.gpu) or not trace.shows_all_gpu_work or not (window := _profiled_time(trace)):
        return
    streams = defaultdict(list)
    for lane in sorted(set(trace.gpu["lane"].tolist())):
        streams[trace.lanes[lane]].append(lane)
    is_copy = np.array([label.kind is Kind.COPY for label in trace.labels], np.bool_)[trace.gpu["label"]]
    is_communication = having_name(trace, trace.gpu, _COMMUNICATION) & ~is_copy
    for device in sorted(streams, key=lambda name: (len(name), name)):
        on_device = np.isin(trace.gpu["lane"], streams[device])
        busy = IntervalUnion(trace.gpu[on_device]).total
        kernels = IntervalUnion(trace.gpu[on_device & ~is_copy]).total
        compute = IntervalUnion(trace.gpu[on_device & ~is_copy & ~is_communication]).total
        communication = IntervalUnion(trace.gpu[on_device & is_communication]).total
        copy = IntervalUnion(trace.gpu[on_device & is_copy]).total
        yield GpuTimes(
            device=device,
            file=file,
            seconds=window / NANOSECONDS_PER_SECOND,
            busy_seconds=busy / NANOSECONDS_PER_SECOND,
            compute_seconds=compute / NANOSECONDS_PER_SECOND,
            communication_seconds=communication / NANOSECONDS_PER_SECOND,
            copy_seconds=copy / NANOSECONDS_PER_SECOND,
            compute_share=compute / window,
            communication_share=(kernels - compute) / window,
            copy_share=(busy - kernels) / window,
            idle_share=(window - busy) / window,
        )


def _profiled_time(trace: Trace) -> int:
    """Returns the nanoseconds that the steps cover, or all the host's spans if no step is marked.

    A GPU runs behind the host, so the time is widened to hold all its work.
    """
    steps = marked_steps(trace)[1]
    parts = [spans for spans in (steps if len(steps) else trace.host, trace.gpu) if len(spans)]
    return int(max(spans["end"].max() for spans in parts) - min(spans["start"].min() for spans in parts))


class _EmptyTraceError(TfdebugError):
    """A sound trace with nothing in it."""


@dataclass
class Timing:
    """The times of one trace, or of a folder's traces together."""

    opened: Checkpoint = field(default_factory=Checkpoint)
    """The files that were read, and their defects."""
    steps: list[StepTimes] = field(default_factory=list)
    gpus: list[GpuTimes] = field(default_factory=list)
    totals: OperatorTotals = field(default_factory=OperatorTotals)
    unread: Counter[str] = field(default_factory=Counter)
    """How many spans there were of each unknown kind."""
    is_truncated: bool = False
    """Whether the times cover only the start of a trace that was cut short."""
    shows_all_gpu_work: bool = True
    passed_over: list[str] = field(default_factory=list)
    """The names of a folder's JSON files that are no traces, or empty ones."""
    failures: list[str] = field(default_factory=list)
    """Why each of a folder's traces that is not damaged could still not be read."""


def time_traces(path: str, pool: Pool) -> Timing:
    """Times the trace at a path, or all the traces in a folder.

    A trace that was cut short is timed only if it is the only one, since its part would skew the others' sums.
    """
    paths, others = sort_files(list(fs.files_below(path, _MAX_FOLDER_DEPTH))) if fs.is_folder(path) else ([path], [])
    if not paths:
        raise TfdebugError(f"{path}: holds no Chrome trace, as torch.profiler's tensorboard_trace_handler writes")
    timing = Timing(passed_over=[os.path.basename(each) for each in others])
    pool.expect(sum(fs.status(each).size for each in paths if fs.is_file(each)))
    errors: list[TfdebugError] = []
    for each in paths:
        try:
            reject_dangling_link(each)
            timing.opened.files.append(StoredFile(fs.file(each), FORMAT))
            _add_trace(timing, load_trace(each, pool.advance), each)
        except DamagedFileError as error:
            timing.opened.defects.append(defect_from_error(each, error))
            if isinstance(error, CutTraceError) and len(paths) == 1:
                _add_truncated_trace(timing, error.part, each)
        except _EmptyTraceError as error:
            errors.append(error)
            timing.passed_over.append(os.path.basename(each))
        except TfdebugError as error:
            errors.append(error)
            timing.failures.append(str(error))
    if len(errors) == len(paths):
        raise errors[0]
    return timing


def _add_trace(timing: Timing, trace: Trace, path: str) -> None:
    if not trace.labels:
        kind = TfdebugError if trace.unread else _EmptyTraceError
        raise kind(f"{path}: holds no operator or kernel; was the profiler ever in its active phase?")
    timing.steps += step_times(trace, valid_text(path))
    timing.gpus += gpu_times(trace, valid_text(path))
    timing.totals.add(trace)
    timing.unread += trace.unread
    timing.shows_all_gpu_work &= trace.shows_all_gpu_work


def _add_truncated_trace(timing: Timing, part: Trace, path: str) -> None:
    """Adds the host's spans that had ended before a trace was cut short.

    torch writes each thread's spans in order of their start, and then the GPUs' work in no order. So the spans that
    were open at the cut lack some of their children, and a part of the GPUs' work says nothing.
    """
    host = part.host
    if not len(host):
        return
    is_open = (host["lane"] == host["lane"][-1]) & (host["end"] > host["start"][-1])
    closed = structs.replace(part, host=host[~is_open], gpu=part.gpu[:0])
    timing.steps += (structs.replace(step, data_stall_seconds=None) for step in step_times(closed, valid_text(path)))
    timing.totals.add(closed)
    timing.is_truncated = True


def has_enough_steps(timing: Timing) -> bool:
    """Returns whether a timing has enough steps to compare. The same step on several ranks counts once."""
    return len({step.step for step in timing.steps}) >= MIN_STEPS


def compare_timings(ours: Timing, theirs: Timing) -> ProfileComparison:
    """Compares the steps and the operators of two traces. Operators' times are per step if both have steps."""
    steps, other_steps = percentiles(ours.steps), percentiles(theirs.steps)
    is_per_step = bool(steps and other_steps)
    times = _seconds_by_operator(ours, len(ours.steps) if is_per_step else 1)
    other_times = _seconds_by_operator(theirs, len(theirs.steps) if is_per_step else 1)
    changes = []
    for name in times | other_times:
        host, gpu = times.get(name, (0.0, 0.0))
        other_host, other_gpu = other_times.get(name, (0.0, 0.0))
        changes.append(
            OperatorChange(
                name, self_seconds=host, other_self_seconds=other_host, gpu_seconds=gpu, other_gpu_seconds=other_gpu
            )
        )
    changes.sort(key=lambda change: -abs(added_seconds(change)))
    relative = steps.p50 / other_steps.p50 - 1 if steps and other_steps and other_steps.p50 else None
    return ProfileComparison(
        other_step_seconds=other_steps, relative_change=relative, is_per_step=is_per_step, operators=changes
    )


def added_seconds(change: OperatorChange) -> float:
    """Returns the time that an operator gained on the host or on the GPU, whichever changed more.

    The two run side by side, so their sum would mean nothing.
    """
    return max(change.self_seconds - change.other_self_seconds, change.gpu_seconds - change.other_gpu_seconds, key=abs)


def _seconds_by_operator(timing: Timing, steps: int) -> dict[str, tuple[float, float]]:
    """Returns each operator's self time and GPU time, divided by `steps`."""
    return {row.name: (row.self_seconds / steps, row.gpu_seconds / steps) for row in timing.totals.operators}
