"""Calls and times by name, summed over traces, with the conventions of torch's `key_averages()`."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from tfdebug.analyzers.commands.profile.report import KernelTimes, OperatorTimes
from tfdebug.analyzers.commands.profile.steps import NANOSECONDS
from tfdebug.loaders.training.traces.spans import NO_PARENT, STEP, Integers, parents_of
from tfdebug.loaders.training.traces.trace import Kind, Trace

Floats = NDArray[np.float64]


class Totals:
    def __init__(self) -> None:
        self._operators: dict[str, Floats] = defaultdict(lambda: np.zeros(4))
        self._kernels: dict[str, Floats] = defaultdict(lambda: np.zeros(2))

    def add(self, trace: Trace) -> None:
        gpu, count = trace.gpu, len(trace.labels)
        on_gpu = [np.bincount(gpu["label"], weights, count) for weights in (None, gpu["end"] - gpu["start"])]
        for label, host, kernel in zip(trace.labels, _on_host(trace), np.transpose(on_gpu), strict=True):
            if not host[0] and not kernel[0]:  # no span of it is left in a trace that was cut short
                continue
            if label.kind >= Kind.KERNEL:
                self._kernels[label.name] += kernel
            else:
                self._operators["ProfilerStep*" if STEP.fullmatch(label.name) else label.name] += host

    @property
    def operators(self) -> list[OperatorTimes]:
        rows = (
            OperatorTimes(name, int(sums[0]), *(sums[1:] / NANOSECONDS).tolist())
            for name, sums in self._operators.items()
        )
        return sorted(rows, key=lambda row: (-row.self_seconds, row.name))

    @property
    def kernels(self) -> list[KernelTimes]:
        rows = (
            KernelTimes(name, int(calls), float(time / NANOSECONDS)) for name, (calls, time) in self._kernels.items()
        )
        return sorted(rows, key=lambda row: (-row.seconds, row.name))


def _on_host(trace: Trace) -> Floats:
    """For each label: its calls, and its self, total and GPU time."""
    parents = parents_of(trace.host, trace.slack)
    labels, times, count = trace.host["label"], trace.host["end"] - trace.host["start"], len(trace.labels)
    is_child = parents != NO_PARENT
    in_children = np.bincount(labels[parents[is_child]], times[is_child], count)
    own = np.maximum(np.bincount(labels, times, count) - in_children, 0)
    # An operator that only hands over to another of its name is one call.
    is_only_child = is_child & (np.bincount(parents[is_child], minlength=len(parents))[parents] == 1)
    is_call = ~(is_only_child & (labels == labels[parents]))
    calls, total = (np.bincount(labels[is_call], weights, count) for weights in (None, times[is_call]))
    return np.transpose([calls, own, total, _launched(trace, parents)])


def _launched(trace: Trace, parents: Integers) -> Floats:
    """GPU work goes to the span around the call that launched it, or to that call if it stands alone."""
    host, gpu = trace.host, trace.gpu
    launches = np.flatnonzero(host["correlation"])
    if not len(launches):
        return np.zeros(len(trace.labels))
    launches = launches[np.argsort(host["correlation"][launches], kind="stable")]
    places = np.searchsorted(host["correlation"][launches], gpu["correlation"])
    launch = launches[np.minimum(places, len(launches) - 1)]
    is_found = host["correlation"][launch] == gpu["correlation"]
    owners = np.where(parents[launch] == NO_PARENT, launch, parents[launch])[is_found]
    return np.bincount(host["label"][owners], (gpu["end"] - gpu["start"])[is_found], len(trace.labels)).astype(float)
