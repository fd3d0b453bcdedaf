"""Measures a device's memory from a snapshot: its blocks as they were, and its history replayed up to them."""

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
"""Matches torch's own files, except its optimizers: they hold much and say what it is, so they count as sites."""
_BACKWARD = re.compile(r"autograd::generated::(\w+)::apply")
_MAX_FRAMES = 12

_ALLOCATED_SIGN = {"alloc": 1, "free_completed": -1, "free": -1}
"""How each action changes the allocated bytes. A block cannot be reused until its release is complete."""
_RESERVED_SIGN = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}
"""How each action changes the reserved bytes."""


class Origins:
    """A cache of the origin of each stack. It is keyed by identity, so the snapshot must outlive it."""

    def __init__(self) -> None:
        self._known: dict[int, Origin] = {}

    def of(self, frames: Frames) -> Origin:
        if id(frames) not in self._known:
            self._known[id(frames)] = _origin(list(frames_of(frames)))
        return self._known[id(frames)]


def _origin(frames: list[Frame]) -> Origin:
    """Returns where a stack allocated: its innermost Python line outside torch, or else the backward pass."""
    python = [Frame(f.filename.replace("\\", "/"), f.line, f.name) for f in frames if _PYTHON.search(f.filename)]
    if python:
        outside_torch = [frame for frame in python if not _TORCH.search(frame.filename)] or python
        return Origin(
            _frame_text(outside_torch[0], is_brief=True), [_frame_text(frame) for frame in outside_torch[:_MAX_FRAMES]]
        )
    # On a GPU the backward pass has a thread of its own, where no Python runs.
    for frame in frames:
        if node := _BACKWARD.search(frame.name):
            return Origin(f"(backward pass: {node[1]})", [])
    return Origin("(backward pass)" if any("autograd::Engine" in f.name for f in frames) else "(no stack)", [])


def _frame_text(frame: Frame, *, is_brief: bool = False) -> str:
    """Formats a frame as `path:line in function`.

    An installed file is named from its package on. With `is_brief`, any other has only its folder and its name.
    """
    _, is_installed, path = frame.filename.rpartition("-packages/")
    if is_brief and not is_installed:
        path = "/".join(path.split("/")[-2:])
    return valid_text(f"{path}:{frame.line} in {frame.name}")


def measure_snapshot(number: int, snapshot: DeviceSnapshot, file: str) -> DeviceMemory:
    """Measures one device of a snapshot.

    A result with `events` but no `peak_bytes` means that the history does not lead to the blocks.
    """
    segments = snapshot.segments
    origins = Origins()
    device = DeviceMemory(
        device=f"cuda:{number}",
        file=file,
        allocated_bytes=sum(block.requested for each in segments for block in each.blocks if block.is_allocated),
        reserved_bytes=sum(segment.total_size for segment in segments),
        blocks=_block_stats(segments),
        events=sum(entry.action in _ALLOCATED_SIGN for entry in snapshot.entries),
    )
    live = {entry.addr: entry for entry in _live_blocks(segments)}
    inherited = _live_before(snapshot.entries, live)
    if inherited is not None and device.events:
        add_history(device, _build_history(inherited, snapshot, origins))
    elif live:
        live_only = _build_history(list(live.values()), DeviceSnapshot(segments), origins)
        device.holders = live_only.holders(len(live) - 1)
    at_start = None if inherited is None else sum(entry.size for entry in inherited)
    device.out_of_memory = list(_out_of_memory_events(snapshot, origins, at_start))
    return device


def _block_stats(segments: Sequence[Segment]) -> Blocks:
    blocks = [block for segment in segments for block in segment.blocks]
    free = [block.size for block in blocks if block.is_free]
    reserved = sum(block.size for block in blocks)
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
    """Yields an `alloc` entry for each block that is not free."""
    for segment in segments:
        address = segment.address
        for block in segment.blocks:
            if not block.is_free:
                yield Entry("alloc", block.requested, address, frames=block.frames)
            address += block.size


def _live_before(entries: Sequence[Entry], at_end: dict[int, Entry]) -> list[Entry] | None:
    """Returns the allocations that were live when the history began, by undoing it from its end.

    The history may have lost its start. The result is None if it contradicts itself or the blocks.
    """
    live = dict(at_end)
    for entry in reversed(entries):
        sign = _ALLOCATED_SIGN.get(entry.action)
        if sign == 1:
            if entry.addr not in live or live.pop(entry.addr).size != entry.size:
                return None
        elif sign == -1:
            if entry.addr in live:
                return None
            live[entry.addr] = Entry("alloc", entry.size, entry.addr)  # its frames may be those of the release
    return list(live.values())


def _reserved_before(snapshot: DeviceSnapshot) -> int:
    """Returns the bytes that were reserved when the history began."""
    change = sum(_RESERVED_SIGN.get(entry.action, 0) * entry.size for entry in snapshot.entries)
    return sum(segment.total_size for segment in snapshot.segments) - change


def _build_history(inherited: list[Entry], snapshot: DeviceSnapshot, origins: Origins) -> History:
    """Returns a snapshot's allocations and releases in order, after the `inherited` ones that were live before."""
    reserved_bytes = _reserved_before(snapshot)
    events = list(inherited)
    reserved = [reserved_bytes] * len(inherited)
    for entry in snapshot.entries:
        reserved_bytes += _RESERVED_SIGN.get(entry.action, 0) * entry.size
        if entry.action in _ALLOCATED_SIGN:
            events.append(entry)
            reserved.append(reserved_bytes)

    def origin_of(event: int) -> Origin:
        frames = events[event].frames
        return origins.of(frames) if frames or event >= len(inherited) else Origin(BEFORE_RECORDING, [])

    sizes = np.array([_ALLOCATED_SIGN[event.action] * event.size for event in events], np.int64)
    addresses = np.array([event.addr for event in events], np.int64)
    return History(
        addresses=addresses,
        sizes=sizes,
        allocated=np.cumsum(sizes),
        reserved=np.array(reserved, np.int64),
        origin_of=origin_of,
        steps=_steps(events, len(inherited), snapshot.annotations),
        inherited=len(inherited),
    )


def _steps(events: list[Entry], inherited: int, annotations: Sequence[Annotation]) -> list[Step]:
    """Divides the events into steps.

    Each ends with a step of the profiler or, without those, of the optimizer that steps most.
    """
    optimizer_steps = Counter(each.name for each in annotations if OPTIMIZER_STEP.fullmatch(each.name))
    marks = [each for each in annotations if STEP.fullmatch(each.name)]
    if not marks and optimizer_steps:
        [(commonest, _)] = optimizer_steps.most_common(1)
        marks = [each for each in annotations if each.name == commonest]
    ends = []
    depth = 0
    for mark in marks:  # a subclass's step may call its parent's under the same name
        depth = max(depth + (1 if mark.stage == "START" else -1), 0)
        if not depth:
            ends.append(mark)
    times = [event.time_us or 0 for event in events[inherited:]]
    boundaries = [inherited, *(inherited + bisect_right(times, end.time_us) for end in ends)]
    steps = []
    for count, (end, (start, stop)) in enumerate(zip(ends, pairwise(boundaries), strict=True), 1):
        numbered = STEP.fullmatch(end.name)
        steps.append(Step(int(numbered[1]) if numbered else count, start, stop))
    return steps


def _out_of_memory_events(snapshot: DeviceSnapshot, origins: Origins, allocated: int | None) -> Iterator[OutOfMemory]:
    """Yields each allocation that failed. `allocated` is what was live when the history began, if that is known."""
    entries = snapshot.entries
    reserved = _reserved_before(snapshot)
    event = 0
    last_success = max((index for index, entry in enumerate(entries) if entry.action == "alloc"), default=-1)
    for index, entry in enumerate(entries):
        reserved += _RESERVED_SIGN.get(entry.action, 0) * entry.size
        if entry.action in _ALLOCATED_SIGN:
            event += 1
            allocated = None if allocated is None else allocated + _ALLOCATED_SIGN[entry.action] * entry.size
        elif entry.action == "oom":
            yield OutOfMemory(
                event=event,
                requested_bytes=entry.size,
                allocated_bytes=allocated,
                reserved_bytes=reserved,
                device_free_bytes=entry.device_free,
                site=origins.of(entry.frames).site,
                is_last=index > last_success,
            )
