"""Measures each device's memory from the `[memory]` events of a trace."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from tfdebug.analyzers.commands.memory.history import OPTIMIZER_STEP, History, Integers, Origin, Step, add_history
from tfdebug.analyzers.commands.memory.report import DeviceMemory, OutOfMemory
from tfdebug.loaders.training.traces.spans import NO_PARENT, STEP, having_name, marked_steps, parents_of
from tfdebug.loaders.training.traces.trace import SPAN, Kind, Trace

CPU = "cpu"
_DEVICE_TYPES = {0: CPU, 1: "cuda", 6: "hip", 12: "xpu", 13: "mps", 19: "mtia"}
"""The names of device types, by the numbers that torch's c10 gives them."""
_MAX_NESTING = 200


def measure_trace(trace: Trace, file: str) -> Iterator[DeviceMemory]:
    """Yields the memory of each device that has events in a trace."""
    events = trace.allocations
    origins = _Origins(trace)
    order = np.argsort(events["time"], kind="stable")
    devices = set(events[["device_type", "device_id"]].tolist())
    for kind, number in sorted(devices, key=lambda device: (device[0] == 0, device)):  # the CPU comes last
        indices = order[((events["device_type"] == kind) & (events["device_id"] == number))[order]]
        name = _DEVICE_TYPES.get(kind, f"device type {kind}")
        if number >= 0 and name != CPU:
            name += f":{number}"
        yield _measure_device(name, file, trace, indices, origins)


class _Origins:
    """Finds the operators within which each allocation of a trace was made."""

    def __init__(self, trace: Trace) -> None:
        instants = np.zeros(len(trace.allocations), SPAN)
        instants["lane"] = trace.allocations["lane"]
        instants["start"] = instants["end"] = trace.allocations["time"]
        self._trace = trace
        self._parents = parents_of(np.concatenate((trace.host, instants)), trace.slack)

    def of(self, allocation: int) -> Origin:
        """Returns an allocation's origin, whose site is the outermost operator.

        That is the one that the program called. The innermost is mostly `aten::empty`.
        """
        enclosing: list[int] = []
        span = self._parents[len(self._trace.host) + allocation]
        while span != NO_PARENT and len(enclosing) < _MAX_NESTING:
            enclosing.append(self._trace.host["label"][span])
            span = self._parents[span]
        labels = [label for label in map(self._trace.labels.__getitem__, enclosing) if not STEP.fullmatch(label.name)]
        named = [label for label in labels if label.kind is Kind.OPERATOR] or labels[:1]
        site = named[-1].name.removeprefix("autograd::engine::evaluate_function: ") if named else "(no operator)"
        return Origin(site, [label.name for label in labels])


def _measure_device(name: str, file: str, trace: Trace, indices: Integers, origins: _Origins) -> DeviceMemory:
    """Measures one device, whose events are at these indices of `trace.allocations`, in order of time."""
    events: NDArray[np.void] = trace.allocations[indices]
    has_failed = events["failed"] != 0
    reserves = name != CPU
    done, done_indices = events[~has_failed], indices[~has_failed]
    device = DeviceMemory(
        device=name,
        file=file,
        allocated_bytes=int(events["allocated"][-1]),
        reserved_bytes=int(events["reserved"][-1]) if reserves else None,
    )
    if len(done):
        history = History(
            addresses=done["address"],
            sizes=done["bytes"],
            allocated=done["allocated"],
            reserved=done["reserved"] if reserves else None,
            origin_of=lambda event: origins.of(done_indices[event]),
            steps=_steps(trace, done["time"]),
        )
        add_history(device, history)
    last_success = np.flatnonzero(~has_failed & (events["bytes"] > 0)).max(initial=-1)
    for earlier_failures, position in enumerate(np.flatnonzero(has_failed).tolist()):
        failure = OutOfMemory(
            event=position - earlier_failures,
            requested_bytes=int(events["bytes"][position]),
            allocated_bytes=int(events["allocated"][position]),
            reserved_bytes=int(events["reserved"][position]) if reserves else None,
            device_free_bytes=None,
            site=origins.of(indices[position]).site,
            is_last=bool(position > last_success),
        )
        device.out_of_memory.append(failure)
    return device


def _steps(trace: Trace, times: Integers) -> list[Step]:
    """Divides the events at these times into steps.

    They are the profiler's or else, as in a snapshot, each ends with a step of the optimizer that steps most.
    """
    numbers, spans = marked_steps(trace)
    if numbers:
        starts = np.searchsorted(times, spans["start"]).tolist()
        stops = np.searchsorted(times, spans["end"]).tolist()
        return list(map(Step, numbers, starts, stops))
    spans = trace.host[having_name(trace, trace.host, OPTIMIZER_STEP)]
    if not len(spans):
        return []
    spans = spans[spans["label"] == np.bincount(spans["label"]).argmax()]
    ends = np.sort(spans["end"][parents_of(spans, trace.slack) == NO_PARENT])
    boundaries = [0, *np.searchsorted(times, ends).tolist()]
    return [Step(number, *span) for number, span in enumerate(pairwise(boundaries), 1)]
