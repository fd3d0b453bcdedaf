"""Sums the calls and times of operators and kernels by name, with the conventions of torch's `key_averages()`."""

from collections import defaultdict

import numpy as np

from tfdebug.analyzers.commands.profile.report import KernelTimes, OperatorTimes
from tfdebug.analyzers.commands.profile.steps import NANOSECONDS_PER_SECOND
from tfdebug.loaders.tensors.dtypes import Floats
from tfdebug.loaders.training.traces.spans import NO_PARENT, STEP, Integers, parents_of
from tfdebug.loaders.training.traces.trace import Kind, Trace


class OperatorTotals:
    """The calls and times of each operator and kernel, summed over the traces that were added."""

    def __init__(self) -> None:
        self._operators: dict[str, Floats] = defaultdict(lambda: np.zeros(4))
        self._kernels: dict[str, Floats] = defaultdict(lambda: np.zeros(2))

    def add(self, trace: Trace) -> None:
        gpu = trace.gpu
        count = len(trace.labels)
        kernel_calls = np.bincount(gpu["label"], minlength=count)
        kernel_time = np.bincount(gpu["label"], gpu["end"] - gpu["start"], count)
        on_gpu = np.transpose([kernel_calls, kernel_time])
        for label, host, kernel in zip(trace.labels, _host_times(trace), on_gpu, strict=True):
            if not host[0] and not kernel[0]:  # no span of it is left in a trace that was cut short
                continue
            if label.kind >= Kind.KERNEL:
                self._kernels[label.name] += kernel
            else:
                self._operators["ProfilerStep*" if STEP.fullmatch(label.name) else label.name] += host

    @property
    def operators(self) -> list[OperatorTimes]:
        rows = (
            OperatorTimes(name, int(sums[0]), *(sums[1:] / NANOSECONDS_PER_SECOND).tolist())
            for name, sums in self._operators.items()
        )
        return sorted(rows, key=lambda row: (-row.self_seconds, row.name))

    @property
    def kernels(self) -> list[KernelTimes]:
        rows = (
            KernelTimes(name, int(calls), float(time / NANOSECONDS_PER_SECOND))
            for name, (calls, time) in self._kernels.items()
        )
        return sorted(rows, key=lambda row: (-row.seconds, row.name))


def _host_times(trace: Trace) -> Floats:
    """Returns a row for each label: its calls, and its self, total and GPU time in nanoseconds."""
    parents = parents_of(trace.host, trace.slack)
    labels = trace.host["label"]
    times = trace.host["end"] - trace.host["start"]
    count = len(trace.labels)
    is_child = parents != NO_PARENT
    in_children = np.bincount(labels[parents[is_child]], times[is_child], count)
    self_time = np.maximum(np.bincount(labels, times, count) - in_children, 0)
    # An operator that only hands over to another of its name is one call.
    is_only_child = is_child & (np.bincount(parents[is_child], minlength=len(parents))[parents] == 1)
    is_call = ~(is_only_child & (labels == labels[parents]))
    calls = np.bincount(labels[is_call], minlength=count)
    total_time = np.bincount(labels[is_call], times[is_call], count)
    return np.transpose([calls, self_time, total_time, _launched_gpu_time(trace, parents)])


def _launched_gpu_time(trace: Trace, parents: Integers) -> Floats:
    """Returns the GPU time that each label launched.

    GPU work counts for the span around the call that launched it, or for that call if no span encloses it.
    """
    host, gpu = trace.host, trace.gpu
    launches = np.flatnonzero(host["correlation"])
    if not len(launches):
        return np.zeros(len(trace.labels))
    launches = launches[np.argsort(host["correlation"][launches], kind="stable")]
    positions = np.searchsorted(host["correlation"][launches], gpu["correlation"])
    launch = launches[np.minimum(positions, len(launches) - 1)]
    is_found = host["correlation"][launch] == gpu["correlation"]
    owners = np.where(parents[launch] == NO_PARENT, launch, parents[launch])[is_found]
    return np.bincount(host["label"][owners], (gpu["end"] - gpu["start"])[is_found], len(trace.labels)).astype(float)
