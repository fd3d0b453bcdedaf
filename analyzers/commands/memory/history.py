"""A device's allocations in order, whether from a snapshot or a trace: the peak, its holders, and growth."""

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
_POINTS = 240
"""As many as a chart can show."""


class Origin(NamedTuple):
    site: str
    stack: list[str]


class Step(NamedTuple):
    number: int
    start: int
    stop: int
    """Places among the events."""


@dataclass
class History:
    addresses: Integers
    sizes: Integers
    """Negative for a release."""
    allocated: Integers
    reserved: Integers | None
    """The totals after each event."""
    origin_of: Callable[[int], Origin]
    steps: Sequence[Step]
    inherited: int = 0
    """How many of the first events stand for what was live before the recording began."""

    @cached_property
    def _ends(self) -> Integers:
        """For each event, the next one at its address."""
        order, ends = np.argsort(self.addresses, kind="stable"), np.full(len(self.sizes), len(self.sizes))
        is_reused = self.addresses[order[:-1]] == self.addresses[order[1:]]
        ends[order[:-1][is_reused]] = order[1:][is_reused]
        return ends

    def holders(self, moment: int) -> list[Holder]:
        live = np.flatnonzero((self.sizes[: moment + 1] > 0) & (self._ends[: moment + 1] > moment))
        by_site: dict[str, Holder] = {}
        for event in live[np.argsort(-self.sizes[live], kind="stable")].tolist():
            site, stack = self.origin_of(event)
            holder = by_site.setdefault(site, Holder(site, 0, 0, stack))
            holder.bytes += int(self.sizes[event])
            holder.allocations = (holder.allocations or 0) + 1
        if (unseen := int(self.allocated[moment]) - sum(each.bytes for each in by_site.values())) > 0:
            by_site[BEFORE_RECORDING] = Holder(BEFORE_RECORDING, unseen, None, [])
        return _largest_first(list(by_site.values()))


def add_history(device: DeviceMemory, history: History) -> None:
    first = max(history.inherited - 1, 0)
    peak = first + int(np.argmax(history.allocated[first:]))
    device.events = len(history.sizes) - history.inherited
    device.peak_bytes, device.holders = int(history.allocated[peak]), history.holders(peak)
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
    if len(lows) < 2:
        return None
    levels: list[int] = history.allocated[lows].tolist()
    before, gains = {each.site: each for each in history.holders(lows[0])}, history.holders(lows[-1])
    for holder in gains:
        if earlier := before.get(holder.site):
            holder.bytes -= earlier.bytes
            holder.allocations = holder.allocations and holder.allocations - (earlier.allocations or 0)
    return Growth(
        bytes_per_step=(levels[-1] - levels[0]) / (len(levels) - 1),
        is_steady=all(a < b for a, b in pairwise(levels)),
        holders=_largest_first([holder for holder in gains if holder.bytes > 0]),
    )


def _curve(history: History) -> list[Point]:
    starts = np.arange(history.inherited, len(history.sizes), -(-(len(history.sizes) - history.inherited) // _POINTS))
    allocated = np.maximum.reduceat(history.allocated, starts).tolist()
    reserved = repeat(None) if history.reserved is None else np.maximum.reduceat(history.reserved, starts).tolist()
    return list(map(Point, (starts - history.inherited).tolist(), allocated, reserved))


def _largest_first(holders: list[Holder]) -> list[Holder]:
    return sorted(holders, key=lambda holder: (-holder.bytes, holder.site))
