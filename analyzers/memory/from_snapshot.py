"""A device's figures from a snapshot: its blocks as they were, and its history replayed up to them."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from tfdebug.analyzers.memory.history import BEFORE_RECORDING, OPTIMIZER_STEP, History, Origin, Step, add_history
from tfdebug.analyzers.memory.records import Blocks, DeviceMemory, OutOfMemory
from tfdebug.analyzers.memory.stacks import Origins
from tfdebug.analyzers.profile.steps import STEP
from tfdebug.loaders.snapshot import Annotation, DeviceSnapshot, Entry, Segment

_LIVE = {"alloc": 1, "free_completed": -1, "free": -1}
"""A block is of no use to another until its release is complete."""
_RESERVED = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}


def snapshot_device(number: int, snapshot: DeviceSnapshot, file: str) -> DeviceMemory:
    """`events` without a `peak_bytes` means that the history does not lead to the blocks."""
    segments, origins = snapshot.segments, Origins()
    device = DeviceMemory(
        device=f"cuda:{number}",
        file=file,
        allocated_bytes=sum(block.requested for each in segments for block in each.blocks if block.is_allocated),
        reserved_bytes=sum(segment.total_size for segment in segments),
        blocks=_blocks(segments),
        events=sum(entry.action in _LIVE for entry in snapshot.entries),
    )
    live = {entry.addr: entry for entry in _live_blocks(segments)}
    inherited = _live_before(snapshot.entries, live)
    if inherited is not None and device.events:
        add_history(device, _history(inherited, snapshot, origins))
    elif live:
        device.holders = _history(list(live.values()), DeviceSnapshot(segments), origins).holders(len(live) - 1)
    at_start = None if inherited is None else sum(entry.size for entry in inherited)
    device.out_of_memory = list(_failures(snapshot, origins, at_start))
    return device


def _blocks(segments: Sequence[Segment]) -> Blocks:
    blocks = [block for segment in segments for block in segment.blocks]
    free, reserved = [block.size for block in blocks if block.is_free], sum(block.size for block in blocks)
    # An expandable segment can give back its free pages, wherever they lie.
    pinned = [s for s in segments if not s.is_expandable and not all(block.is_free for block in s.blocks)]
    split = sum(block.size for segment in pinned for block in segment.blocks if block.is_free)
    return Blocks(
        rounding_bytes=sum(block.size - block.requested for block in blocks if block.is_allocated),
        awaiting_free_bytes=sum(block.size for block in blocks if not block.is_allocated and not block.is_free),
        free_bytes=sum(free),
        split_bytes=split,
        largest_free_bytes=max(free, default=0),
        fragmentation=split / reserved if reserved else 0.0,
    )


def _live_blocks(segments: Sequence[Segment]) -> Iterator[Entry]:
    for segment in segments:
        address = segment.address
        for block in segment.blocks:
            if not block.is_free:
                yield Entry("alloc", block.requested, address, frames=block.frames)
            address += block.size


def _live_before(entries: Sequence[Entry], at_end: dict[int, Entry]) -> list[Entry] | None:
    """Undoes the history, which may have lost its start. None if it contradicts itself or the blocks."""
    live = dict(at_end)
    for entry in reversed(entries):
        if (sign := _LIVE.get(entry.action)) == 1:
            if entry.addr not in live or live.pop(entry.addr).size != entry.size:
                return None
        elif sign == -1:
            if entry.addr in live:
                return None
            live[entry.addr] = Entry("alloc", entry.size, entry.addr)  # its frames may be those of the release
    return list(live.values())


def _reserved_before(snapshot: DeviceSnapshot) -> int:
    change = sum(_RESERVED.get(entry.action, 0) * entry.size for entry in snapshot.entries)
    return sum(segment.total_size for segment in snapshot.segments) - change


def _history(inherited: list[Entry], snapshot: DeviceSnapshot, origins: Origins) -> History:
    held = _reserved_before(snapshot)
    events, reserved = list(inherited), [held] * len(inherited)
    for entry in snapshot.entries:
        held += _RESERVED.get(entry.action, 0) * entry.size
        if entry.action in _LIVE:
            events.append(entry)
            reserved.append(held)

    def origin_of(event: int) -> Origin:
        frames = events[event].frames
        return origins.of(frames) if frames or event >= len(inherited) else Origin(BEFORE_RECORDING, [])

    sizes = np.array([_LIVE[event.action] * event.size for event in events], np.int64)
    addresses = np.array([event.addr for event in events], np.int64)
    steps = _steps(events, len(inherited), snapshot.annotations)
    return History(addresses, sizes, np.cumsum(sizes), np.array(reserved, np.int64), origin_of, steps, len(inherited))


def _steps(events: list[Entry], inherited: int, annotations: Sequence[Annotation]) -> list[Step]:
    """Each lasts until the profiler's step ends, or else the step of the optimizer that steps most."""
    names = Counter(each.name for each in annotations if OPTIMIZER_STEP.fullmatch(each.name))
    marks = [each for each in annotations if STEP.fullmatch(each.name)]
    marks = marks or [each for name, _ in names.most_common(1) for each in annotations if each.name == name]
    ends, depth = [], 0
    for mark in marks:  # a subclass's step may call its parent's under the same name
        depth = max(depth + (1 if mark.stage == "START" else -1), 0)
        ends += [mark] * (not depth)
    times = [event.time_us or 0 for event in events[inherited:]]
    places = [inherited, *(inherited + bisect_right(times, end.time_us) for end in ends)]
    numbers = (int(found[1]) if (found := STEP.fullmatch(end.name)) else count for count, end in enumerate(ends, 1))
    return [Step(number, *span) for number, span in zip(numbers, pairwise(places), strict=True)]


def _failures(snapshot: DeviceSnapshot, origins: Origins, allocated: int | None) -> Iterator[OutOfMemory]:
    """`allocated` is what was live when the history began, if that is known."""
    entries, reserved, event = snapshot.entries, _reserved_before(snapshot), 0
    last_success = max((place for place, entry in enumerate(entries) if entry.action == "alloc"), default=-1)
    for place, entry in enumerate(entries):
        reserved += _RESERVED.get(entry.action, 0) * entry.size
        if entry.action in _LIVE:
            event += 1
            allocated = None if allocated is None else allocated + _LIVE[entry.action] * entry.size
        elif entry.action == "oom":
            site = origins.of(entry.frames).site
            yield OutOfMemory(event, entry.size, allocated, reserved, entry.device_free, site, place > last_success)
