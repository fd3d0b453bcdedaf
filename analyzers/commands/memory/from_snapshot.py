"""A device's figures from a snapshot: its blocks as they were, and its history replayed up to them."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from tfdebug.analyzers.commands.memory.history import (
    BEFORE_RECORDING,
    OPTIMIZER_STEP,
    History,
    Origin,
    Step,
    add_history,
)
from tfdebug.analyzers.commands.memory.report import Blocks, DeviceMemory, OutOfMemory
from tfdebug.analyzers.core.wording import valid_text
from tfdebug.loaders.training.memory_snapshot import (
    Annotation,
    DeviceSnapshot,
    Entry,
    Frame,
    Frames,
    Segment,
    frames_of,
)
from tfdebug.loaders.training.traces.spans import STEP

_PYTHON = re.compile(r"\.py$|^<.*>$")
_TORCH = re.compile(r"(^|/)torch/(?!optim/)")
"""Its optimizers are a site of their own, as they hold much and say what it is."""
_BACKWARD = re.compile(r"autograd::generated::(\w+)::apply")
_FRAMES_KEPT = 12

_LIVE = {"alloc": 1, "free_completed": -1, "free": -1}
"""A block is of no use to another until its release is complete."""
_RESERVED = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}


class Origins:
    """Reads each stack once. The snapshot must outlive it."""

    def __init__(self) -> None:
        self._known: dict[int, Origin] = {}

    def of(self, frames: Frames) -> Origin:
        if id(frames) not in self._known:
            self._known[id(frames)] = _origin(list(frames_of(frames)))
        return self._known[id(frames)]


def _origin(frames: list[Frame]) -> Origin:
    python = [Frame(f.filename.replace("\\", "/"), f.line, f.name) for f in frames if _PYTHON.search(f.filename)]
    if python:
        own = [frame for frame in python if not _TORCH.search(frame.filename)] or python
        return Origin(_text(own[0], is_brief=True), [_text(frame) for frame in own[:_FRAMES_KEPT]])
    # On a GPU the backward pass has a thread of its own, where no Python runs.
    if node := next(filter(None, (_BACKWARD.search(frame.name) for frame in frames)), None):
        return Origin(f"(backward pass: {node[1]})", [])
    return Origin("(backward pass)" if any("autograd::Engine" in f.name for f in frames) else "(no stack)", [])


def _text(frame: Frame, *, is_brief: bool = False) -> str:
    """An installed file is named from its package on. Any other is, in brief, its folder and its name."""
    _, is_installed, path = frame.filename.rpartition("-packages/")
    if is_brief and not is_installed:
        path = "/".join(path.split("/")[-2:])
    return valid_text(f"{path}:{frame.line} in {frame.name}")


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
