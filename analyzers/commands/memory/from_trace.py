"""Each device's figures from the `[memory]` events of a trace."""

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
"""c10's numbers."""
_DEEPEST_NESTING = 200


def trace_devices(trace: Trace, file: str) -> Iterator[DeviceMemory]:
    events, origins = trace.allocations, _Origins(trace)
    order = np.argsort(events["time"], kind="stable")
    for kind, number in sorted(set(events[["device_type", "device_id"]].tolist()), key=lambda d: (d[0] == 0, d)):
        own = order[((events["device_type"] == kind) & (events["device_id"] == number))[order]]
        name = _DEVICE_TYPES.get(kind, f"device type {kind}") + f":{number}" * (number >= 0 and kind != 0)
        yield _device(name, file, trace, own, origins)


class _Origins:
    def __init__(self, trace: Trace) -> None:
        instants = np.zeros(len(trace.allocations), SPAN)
        instants["lane"] = trace.allocations["lane"]
        instants["start"] = instants["end"] = trace.allocations["time"]
        self._trace, self._parents = trace, parents_of(np.concatenate((trace.host, instants)), trace.slack)

    def of(self, allocation: int) -> Origin:
        """The outermost operator is the one that the program called; the innermost is mostly `aten::empty`."""
        span, around = len(self._trace.host) + allocation, list[int]()
        while (span := self._parents[span]) != NO_PARENT and len(around) < _DEEPEST_NESTING:
            around.append(self._trace.host["label"][span])
        labels = [label for label in map(self._trace.labels.__getitem__, around) if not STEP.fullmatch(label.name)]
        named = [label for label in labels if label.kind is Kind.OPERATOR] or labels[:1]
        site = named[-1].name.removeprefix("autograd::engine::evaluate_function: ") if named else "(no operator)"
        return Origin(site, [label.name for label in labels])


def _device(name: str, file: str, trace: Trace, own: Integers, origins: _Origins) -> DeviceMemory:
    events: NDArray[np.void] = trace.allocations[own]
    has_failed, reserves = events["failed"] != 0, name != CPU
    done, places = events[~has_failed], own[~has_failed]
    device = DeviceMemory(
        device=name,
        file=file,
        allocated_bytes=int(events["allocated"][-1]),
        reserved_bytes=int(events["reserved"][-1]) if reserves else None,
    )
    if len(done):
        steps = _steps(trace, done["time"])
        totals = done["allocated"], done["reserved"] if reserves else None
        add_history(device, History(done["address"], done["bytes"], *totals, lambda e: origins.of(places[e]), steps))
    last_success = np.flatnonzero(~has_failed & (events["bytes"] > 0)).max(initial=-1)
    for earlier, place in enumerate(np.flatnonzero(has_failed).tolist()):
        size, allocated, reserved = (int(events[key][place]) for key in ("bytes", "allocated", "reserved"))
        site, is_last = origins.of(own[place]).site, bool(place > last_success)
        failure = OutOfMemory(place - earlier, size, allocated, reserved if reserves else None, None, site, is_last)
        device.out_of_memory.append(failure)
    return device


def _steps(trace: Trace, times: Integers) -> list[Step]:
    """The profiler's; or else, as in a snapshot, each lasts until a step of the optimizer that steps most ends."""
    numbers, spans = marked_steps(trace)
    if numbers:
        return list(map(Step, numbers, *(np.searchsorted(times, spans[edge]).tolist() for edge in ("start", "end"))))
    spans = trace.host[having_name(trace, trace.host, OPTIMIZER_STEP)]
    if not len(spans):
        return []
    spans = spans[spans["label"] == np.bincount(spans["label"]).argmax()]
    ends = np.sort(spans["end"][parents_of(spans, trace.slack) == NO_PARENT])
    places = [0, *np.searchsorted(times, ends).tolist()]
    return [Step(number, *span) for number, span in enumerate(pairwise(places), 1)]
