"""The times of a trace, or of a folder's traces together."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from msgspec import structs

from tfdebug.analyzers.commands.profile.operators import Totals
from tfdebug.analyzers.commands.profile.report import GpuTimes, StepTimes
from tfdebug.analyzers.commands.profile.steps import NANOSECONDS, Cover, step_times
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.wording import valid_text
from tfdebug.loaders.errors import DamagedFileError, TfdebugError
from tfdebug.loaders.formats.probe import defect_from_error
from tfdebug.loaders.io import fs
from tfdebug.loaders.tensors.checkpoint import Checkpoint, StoredFile
from tfdebug.loaders.training.traces.spans import having_name
from tfdebug.loaders.training.traces.trace import FORMAT, CutTraceError, Kind, Trace, load_trace, traces_in

_COMMUNICATION = re.compile(r"(void )?(nccl|rccl|msccl)\w*Kernel.*")

_FOLDER_DEPTH = 2


def gpu_times(trace: Trace, file: str) -> Iterator[GpuTimes]:
    streams = defaultdict(list)
    for lane in sorted(set(trace.gpu["lane"].tolist())):
        streams[trace.lanes[lane]].append(lane)
    is_copy = np.array([label.kind is Kind.COPY for label in trace.labels], np.bool_)[trace.gpu["label"]]
    is_communication = having_name(trace, trace.gpu, _COMMUNICATION) & ~is_copy
    for device in sorted(streams, key=lambda name: (len(name), name)):
        is_own = np.isin(trace.gpu["lane"], streams[device])
        if not (window := int(trace.gpu["end"][is_own].max() - trace.gpu["start"][is_own].min())):
            continue
        busy, kernels, compute, communication, copy = (
            Cover(trace.gpu[is_own & chosen]).total
            for chosen in (is_own, ~is_copy, ~is_copy & ~is_communication, is_communication, is_copy)
        )
        seconds = (time / NANOSECONDS for time in (window, busy, compute, communication, copy))
        shares = (time / window for time in (compute, kernels - compute, busy - kernels, window - busy))
        yield GpuTimes(device, file, *seconds, *shares)


@dataclass
class Timing:
    opened: Checkpoint = field(default_factory=Checkpoint)
    """The files, and the damage to them."""
    steps: list[StepTimes] = field(default_factory=list)
    gpus: list[GpuTimes] = field(default_factory=list)
    totals: Totals = field(default_factory=Totals)
    unread: Counter[str] = field(default_factory=Counter)
    is_cut: bool = False
    """Whether the figures are of the start of a trace that was cut short."""


def time_traces(path: str, pool: Pool) -> Timing:
    """A trace that was cut short is timed only if it stands alone, since its part would skew the others' sums."""
    paths = traces_in(path, _FOLDER_DEPTH) if fs.is_folder(path) else [path]
    if not paths:
        raise TfdebugError(f"{path}: holds no *trace.json or *trace.json.gz, as tensorboard_trace_handler writes")
    timing = Timing(Checkpoint(files=[StoredFile(fs.file(each), FORMAT) for each in paths]))
    pool.expect(sum(stored.file.size for stored in timing.opened.files))
    for each in paths:
        try:
            _add(timing, load_trace(each, pool.advance), each)
        except DamagedFileError as error:
            timing.opened.defects.append(defect_from_error(each, error))
            if isinstance(error, CutTraceError) and len(paths) == 1:
                _add_part(timing, error.part, each)
    return timing


def _add(timing: Timing, trace: Trace, path: str) -> None:
    if not trace.labels:
        raise TfdebugError(f"{path}: holds no operator or kernel; was the profiler ever in its active phase?")
    timing.steps += step_times(trace, valid_text(path))
    timing.gpus += gpu_times(trace, valid_text(path))
    timing.totals.add(trace)
    timing.unread += trace.unread


def _add_part(timing: Timing, part: Trace, path: str) -> None:
    """torch writes each thread's spans in order of their start, and then the GPUs' work in no order.

    So the spans that were open at the cut lack some of their children, and a part of the GPUs' work says nothing.
    """
    if not len(host := part.host):
        return
    is_open = (host["lane"] == host["lane"][-1]) & (host["end"] > host["start"][-1])
    closed = structs.replace(part, host=host[~is_open], gpu=part.gpu[:0])
    timing.steps += (structs.replace(step, data_stall_seconds=None) for step in step_times(closed, valid_text(path)))
    timing.totals.add(closed)
    timing.is_cut = True
