"""A CUDA memory snapshot, as `torch.cuda.memory._dump_snapshot` writes it. The pickle is never run."""

import io
import pickletools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import IO, Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct, field

from tfdebug.loaders import limits
from tfdebug.loaders.errors import DamagedFileError, TfdebugError
from tfdebug.loaders.formats.pickles.machine import REFERENCES, Machine, Operation
from tfdebug.loaders.formats.probe import HEAD_BYTES, reject_placeholder_file
from tfdebug.loaders.io.sources import File, read_bytes

T = TypeVar("T")
Size = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Frames = Any
"""A stack trace as the pickle's own list, innermost first.

Many entries share one, so it is converted only when `frames_of` is asked.
"""

FORMAT = "cuda memory snapshot"
_SIGNATURE = re.compile(rb"(?s)\x80[\x02-\x05].*(\x08(\0\0\0)?segments|\x0a(\0\0\0)?total_size)")
_MAX_STACK_DEPTH = 1000
"""The frames that are read of a stack. This is Python's own limit on recursion."""
_PROGRESS_BYTES = 2**18


class Frame(Struct):
    filename: str = ""
    line: int = 0
    name: str = ""


class Block(Struct):
    """A part of a segment, allocated or free."""

    size: Size
    state: str
    requested_size: Size | None = None
    frames: Frames = None

    @property
    def is_allocated(self) -> bool:
        return self.state == "active_allocated"

    @property
    def is_free(self) -> bool:
        return self.state == "inactive"

    @property
    def requested(self) -> int:
        return self.size if self.requested_size is None else self.requested_size


class Segment(Struct):
    """Memory that the caching allocator has reserved from CUDA."""

    address: Size
    total_size: Size
    blocks: Any
    """Once loaded, a list of `Block` in order of address."""
    device: Size = 0
    is_expandable: bool = False


class Entry(Struct, gc=False):
    """One action of the allocator. The size of an allocation is as it was requested."""

    action: str
    size: Size = 0
    addr: Size = 0
    device_free: Size | None = None
    time_us: int | None = None
    frames: Frames = None


class Annotation(Struct):
    """The start or end of a `record_function`, which recent versions of torch note."""

    name: str = ""
    stage: str = ""
    device: int = 0
    time_us: int = 0


class DeviceSnapshot(Struct):
    """The segments and the history of one device."""

    segments: list[Segment] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    annotations: list[Annotation] = field(default_factory=list)


class SnapshotMachine(Machine):
    """The pickle reader for snapshots, which reports its progress.

    Most of a snapshot's opcodes refer to a frame or a key seen before. They make no object, and are not counted.
    """

    def __init__(self, path: str, advance: Callable[[int], None]) -> None:
        """`advance` is told how many more bytes were read."""
        super().__init__(path)
        self._most_opcodes = limits.MAX_SNAPSHOT_OPCODES
        self._advance = advance

    def _operations(self, file: IO[bytes]) -> Iterator[Operation]:
        push, memo = self._stack.append, self._memo
        reported = 0
        for operation in pickletools.genops(file):
            opcode, argument, position = operation
            if opcode.name in REFERENCES:
                push(memo[argument])  # type: ignore[index]
                continue
            if position and position - reported > _PROGRESS_BYTES:
                self._advance(position - reported)
                reported = position
            yield operation


def is_snapshot(name: str, head: bytes) -> bool:
    """Whether a file is a snapshot. One that has a snapshot's suffix and is no pickle at all is a damaged one."""
    return bool(_SIGNATURE.match(head)) or (name.endswith(".pickle") and not head.startswith((b"\x80", b"PK")))


def load_snapshot(file: File, machine: SnapshotMachine) -> dict[int, DeviceSnapshot]:
    """Returns the snapshot of each device that was used."""
    if file.size > limits.MAX_PICKLE_BYTES:
        raise TfdebugError(
            f"{file.path}: it is past the limit of {limits.MAX_PICKLE_BYTES:,} bytes for a pickle; "
            "give _record_memory_history a smaller max_entries"
        )
    reject_placeholder_file(read_bytes(file, 0, min(file.size, HEAD_BYTES)))
    top = machine.load(io.BytesIO(read_bytes(file, 0, file.size)))
    top = {"segments": top} if isinstance(top, list) else top  # as `memory_snapshot()` returns it
    if not isinstance(top, dict) or "segments" not in top:
        raise DamagedFileError("it holds no segments")
    lists = _ListConverter(file.path)
    devices: dict[int, DeviceSnapshot] = defaultdict(DeviceSnapshot)
    for segment in lists.typed(top["segments"], list[Segment]):
        segment.blocks = lists.typed(segment.blocks, list[Block])
        if sum(block.size for block in segment.blocks) != segment.total_size:
            raise DamagedFileError(f"the blocks of the segment at {segment.address:#x} do not add up to its size")
        devices[segment.device].segments.append(segment)
    for device, entries in enumerate(lists.typed(top.get("device_traces", []), list[Any])):
        if entries:
            devices[device].entries = lists.typed(entries, list[Entry])
    for annotation in lists.typed(top.get("external_annotations", []), list[Annotation]):
        if annotation.device in devices:
            annotation.name = annotation.name[: limits.MAX_NAME_LENGTH]
            devices[annotation.device].annotations.append(annotation)
    for each in devices.values():
        held = sum(s.total_size + sum(block.requested for block in s.blocks) for s in each.segments)
        moved = sum(entry.size for entry in each.entries if entry.action != "oom")
        if held + moved + max((segment.address for segment in each.segments), default=0) >= 2**63:
            raise DamagedFileError("its sizes are impossible")
    return dict(sorted(devices.items()))


def frames_of(frames: Frames) -> Iterator[Frame]:
    """Yields the frames of a stack trace, innermost first."""
    if isinstance(frames, list):
        frames = frames[:_MAX_STACK_DEPTH]
    for frame in _typed(frames or [], list[Frame]):
        yield Frame(frame.filename[-limits.MAX_NAME_LENGTH :], frame.line, frame.name[: limits.MAX_NAME_LENGTH])


class _ListConverter:
    """Converts a snapshot's lists to typed ones, up to a limit on their items.

    A small pickle can name one long list any number of times.
    """

    def __init__(self, path: str) -> None:
        self._path, self._count = path, 0

    def typed(self, items: Any, kind: type[list[T]]) -> list[T]:
        self._count += len(items) if isinstance(items, list | tuple) else 0
        if self._count > limits.MAX_NODES:
            raise TfdebugError(f"{self._path}: it is past the limit of {limits.MAX_NODES:,} blocks and entries")
        return _typed(items, kind)


def _typed(items: Any, kind: type[list[T]]) -> list[T]:
    try:
        return msgspec.convert(items, kind)
    except ValueError as error:
        raise DamagedFileError(f"it is not laid out as a snapshot is ({str(error)[:100]})") from error
