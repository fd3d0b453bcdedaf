"""Finds the peak, its holders and the growth in a device's allocations, whether from a snapshot or a trace."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, repeat
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfdebug.analyzers.commands.memory.report import DeviceMemory, Growth, Holder, Point, StepMemory

Integers = NDArray[np.int64]

BEFORE_RECORDING = "(allocated before the recording)"
OPTIMIZER_STEP = re.compile(r"Optimizer\.step#.*")
_MAX_CURVE_POINTS = 240
"""As many points as a chart can show."""


class Origin(NamedTuple):
    """Where an allocation was made: the site that it is listed under, and the stack, innermost first."""

    site: str
    stack: list[str]


class Step(NamedTuple):
    """One training step, as a range of indices among the events."""

    number: int
    start: int
    stop: int


@dataclass
class History:
    """A device's allocations and releases in order. Each array has one entry for each event."""

    addresses: Integers
    sizes: Integers
    """The bytes of each event, negative for a release."""
    allocated: Integers
    """The total of allocated bytes after each event."""
    reserved: Integers | None
    """The total of reserved bytes after each event. None for the CPU."""
    origin_of: Callable[[int], Origin]
    steps: Sequence[Step]
    inherited: int = 0
    """How many of the first events stand for what was live before the recording began."""

    @cached_property
    def _next_at_address(self) -> Integers:
        """The index of the next event at each event's address, or the number of events if there is none."""
        order = np.argsort(self.addresses, kind="stable")
        following = np.full(len(self.sizes), len(self.sizes))
        is_reused = self.addresses[order[:-1]] == self.addresses[order[1:]]
        following[order[:-1][is_reused]] = order[1:][is_reused]
        return following

    def holders(self, at_event: int) -> list[Holder]:
        """Returns the allocations that are live after an event, grouped by site, with the largest first."""
        live = np.flatnonzero((self.sizes[: at_event + 1] > 0) & (self._next_at_address[: at_event + 1] > at_event))
        by_site: dict[str, Holder] = {}
        for event in live[np.argsort(-self.sizes[live], kind="stable")].tolist():
            site, stack = self.origin_of(event)
            holder = by_site.setdefault(site, Holder(site, 0, 0, stack))
            holder.bytes += int(self.sizes[event])
            holder.allocations = (holder.allocations or 0) + 1
        unseen = int(self.allocated[at_event]) - sum(each.bytes for each in by_site.values())
        if unseen > 0:
            by_site[BEFORE_RECORDING] = Holder(BEFORE_RECORDING, unseen, None, [])
        return _largest_first(list(by_site.values()))


def add_history(device: DeviceMemory, history: History) -> None:
    """Fills in a device's peak, holders, steps, growth and curve from its history."""
    first = max(history.inherited - 1, 0)
    peak = first + int(np.argmax(history.allocated[first:]))
    device.events = len(history.sizes) - history.inherited
    device.peak_bytes = int(history.allocated[peak])
    device.holders = history.holders(peak)
    if history.reserved is not None:
        device.peak_reserved_bytes = int(history.reserved[first:].max())
    steps = [step for step in history.steps if step.stop > step.start]
    lows = [step.start + int(np.argmin(history.allocated[step.start : step.stop])) for step in steps]
    device.steps = [
        StepMemory(step.number, int(history.allocated[low]), int(history.allocated[step.start : step.stop].max()))
        for step, low in zip(steps, lows, strict=True)
    ]
    device.growth = _growth(history, lows[1:])
    device.curve = _curve(history)


def _growth(history: History, lows: list[int]) -> Growth | None:
    """Measures the growth from the first to the last of `lows`, the events at which each step held least."""
    if len(lows) < 2:
        return None
    levels: list[int] = history.allocated[lows].tolist()
    before = {each.site: each for each in history.holders(lows[0])}
    gains = history.holders(lows[-1])
    for holder in gains:
        if earlier := before.get(holder.site):
            holder.bytes -= earlier.bytes
            if holder.allocations:
                holder.allocations -= earlier.allocations or 0
    return Growth(
        bytes_per_step=(levels[-1] - levels[0]) / (len(levels) - 1),
        is_steady=all(a < b for a, b in pairwise(levels)),
        holders=_largest_first([holder for holder in gains if holder.bytes > 0]),
    )


def _curve(history: History) -> list[Point]:
    """Downsamples the history for a chart. Each point is the maximum over a run of events."""
    events_per_point = math.ceil((len(history.sizes) - history.inherited) / _MAX_CURVE_POINTS)
    starts = np.arange(history.inherited, len(history.sizes), events_per_point)
    allocated = np.maximum.reduceat(history.allocated, starts).tolist()
    reserved = repeat(None) if history.reserved is None else np.maximum.reduceat(history.reserved, starts).tolist()
    return list(map(Point, (starts - history.inherited).tolist(), allocated, reserved))


def _largest_first(holders: list[Holder]) -> list[Holder]:
    return sorted(holders, key=lambda holder: (-holder.bytes, holder.site))
