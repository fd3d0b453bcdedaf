"""What each GPU did with its time."""

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from tfdebug.analyzers.profile.intervals import Cover
from tfdebug.analyzers.profile.records import GpuTimes
from tfdebug.analyzers.profile.steps import NANOSECONDS, having_name
from tfdebug.loaders.traces.trace import Kind, Trace

_COMMUNICATION = re.compile(r"(void )?(nccl|rccl|msccl)\w*Kernel.*")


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
