"""A trace as columns of numbers, which take a small part of the room that its events would."""

import math
import re
from array import array
from collections import Counter
from collections.abc import Callable, Hashable
from enum import IntEnum
from typing import Any, TypeVar

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tfdebug.loaders import limits
from tfdebug.loaders.errors import DamagedFileError, DefectKind, TfdebugError
from tfdebug.loaders.io import fs
from tfdebug.loaders.training.traces.events import Arguments, Event, read_events

Key = TypeVar("Key", bound=Hashable)

FORMAT = "chrome trace"

SPAN = np.dtype([("label", "i4"), ("lane", "i4"), ("start", "i8"), ("end", "i8"), ("correlation", "i8")])
"""Times are nanoseconds from the first span in the file. A launch and its GPU work share a correlation; else 0."""
ALLOCATION = np.dtype(
    [(name, "i8") for name in ("lane", "time", "failed", "device_type", "device_id")]
    + [(name, "i8") for name in ("address", "bytes", "allocated", "reserved")]
)
"""`bytes` is negative for a release. `allocated` and `reserved` are the device's totals afterwards."""


class Kind(IntEnum):
    OPERATOR = 0
    ANNOTATION = 1
    RUNTIME = 2
    """A call into CUDA or its like."""
    KERNEL = 3
    COPY = 4


_KINDS = {
    **dict.fromkeys(("cpu_op", "operator", ""), Kind.OPERATOR),
    "user_annotation": Kind.ANNOTATION,
    **dict.fromkeys(("runtime", "cuda_runtime", "cuda_driver", "xpu_runtime", "mtia_runtime"), Kind.RUNTIME),
    "kernel": Kind.KERNEL,
    **dict.fromkeys(("gpu_memcpy", "gpu_memset", "memcpy", "memset"), Kind.COPY),
}
_NO_WORK = {"trace", "python_function", "gpu_user_annotation", "cuda_sync", "overhead", "cuda_profiler_range"}
"""Categories that describe other spans, or the profiler itself."""
_HIDDEN = re.compile(r"profiler::_record_function_(enter|enter_new|exit)|aten::(is_leaf|output_nr|_version)")
"""torch leaves these out of its tables."""
_FAILED = {"[memory]": 0, "[OutOfMemory]": 1}
_LONGEST_MICROSECONDS = 2**53 // 1000
"""104 days, within which nanoseconds are exact in a float64."""
_FILE_NAME = re.compile(r"trace\.json(\.gz|\.tmp)?$")
"""A job that is killed while it writes leaves the last of these."""


class Label(Struct, frozen=True):
    name: str
    kind: Kind


class Trace(Struct):
    labels: list[Label]
    lanes: list[str]
    """For each thread or stream, its process or device."""
    host: NDArray[np.void]
    gpu: NDArray[np.void]
    allocations: NDArray[np.void]
    slack: int
    """The nanoseconds by which a time may be off, where timestamps are too large for a float64."""
    unread: Counter[str]
    """Spans of unknown categories."""


class CutTraceError(DamagedFileError):
    """The file ends early. `part` has the events before the cut."""

    def __init__(self, message: str, part: Trace) -> None:
        super().__init__(message, DefectKind.TRUNCATED)
        self.part = part


def is_trace(name: str, head: bytes) -> bool:
    """For a command that also takes checkpoints, whose only JSON files are indexes."""
    is_json = name.endswith((".json", ".json.gz")) and not name.endswith((".index.json", ".weights.json"))
    return is_json or bool(re.match(rb'(?s)\s*\{\s*".*(schemaVersion|traceEvents)"', head))


def traces_in(folder: str, depth: int) -> list[str]:
    return [path for path in fs.files_below(folder, depth) if _FILE_NAME.search(path)]


def load_trace(path: str, advance: Callable[[int], None] = lambda _: None, *, with_allocations: bool = False) -> Trace:
    columns, count = _Columns(path), 0
    try:
        for events in read_events(path, advance):
            if (count := count + len(events)) > limits.MAX_EVENTS:
                raise TfdebugError(f"{path}: it is past the limit of {limits.MAX_EVENTS:,} events")
            columns.add_spans(events)
            if with_allocations:
                columns.add_allocations([event for event in events if event.name in _FAILED])
    except DamagedFileError as error:
        if error.flaw is DefectKind.TRUNCATED:
            raise CutTraceError(str(error), columns.finish()) from error
        raise
    return columns.finish()


class _Columns:
    def __init__(self, path: str) -> None:
        self._path = path
        self._origin: int | None = None
        self._labels: dict[Label, int] = {}
        self._known: dict[tuple[str, str], tuple[int, bool]] = {}
        """For a category and a name: the label, and whether it ran on a GPU."""
        self._lanes: dict[tuple[object, object], int] = {}
        self._host, self._gpu, self._allocations = bytearray(), bytearray(), array("q")
        self._unread: Counter[str] = Counter()

    def add_spans(self, events: list[Event]) -> None:
        rows: tuple[list[Any], list[Any]] = [], []
        for event in events:
            if event.ph == "X":
                if known := self._known.get((event.cat, event.name)) or self._learn(event):
                    correlation = event.args.correlation if event.args else None
                    if type(correlation) is not int or not 0 < correlation < 2**63:
                        correlation = 0
                    rows[known[1]].append((known[0], self._lane(event), event.ts, event.dur, correlation))
            elif event.ph == "B":
                self._unread["begin and end pairs"] += 1
        self._host += self._packed(rows[False])
        self._gpu += self._packed(rows[True])

    def add_allocations(self, events: list[Event]) -> None:
        for event, time in zip(events, self._since_origin([event.ts for event in events]).tolist(), strict=True):
            said = event.args or Arguments()
            stats = said.device_type, said.device_id, said.address, said.bytes, said.allocated, said.reserved
            if not all(type(figure) is int and abs(figure) < 2**63 for figure in stats):
                raise DamagedFileError(f"a {event.name} event lacks its figures")
            self._allocations.extend((self._lane(event), time, _FAILED[event.name], *stats))

    def finish(self) -> Trace:
        return Trace(
            labels=list(self._labels),
            lanes=[_text(str(process)) for process, _ in self._lanes],
            host=np.frombuffer(self._host, SPAN),
            gpu=np.frombuffer(self._gpu, SPAN),
            allocations=np.frombuffer(self._allocations, ALLOCATION),
            slack=int(1000 * math.ulp(self._origin or 0)),
            unread=self._unread,
        )

    def _learn(self, event: Event) -> tuple[int, bool] | None:
        category = event.cat.lower()
        if category in _NO_WORK or _HIDDEN.fullmatch(event.name):
            return None
        if (kind := _KINDS.get(category)) is None:
            self._unread[_text(category[:40])] += 1
            self._check_count(self._unread)
            return None
        known = self._labels.setdefault(Label(_text(event.name), kind), len(self._labels)), kind >= Kind.KERNEL
        if len(event.name) <= limits.MAX_NAME_LENGTH:
            self._known[event.cat, event.name] = known
        self._check_count(self._labels)
        return known

    def _lane(self, event: Event) -> int:
        if (lane := self._lanes.get((event.pid, event.tid))) is None:
            if len(f"{event.pid}{event.tid}") > limits.MAX_NAME_LENGTH:
                raise DamagedFileError("a thread's name is impossibly long")
            lane = self._lanes[event.pid, event.tid] = len(self._lanes)
            self._check_count(self._lanes)
        return lane

    def _check_count(self, names: dict[Key, int]) -> None:
        if len(names) > limits.MAX_TRACE_NAMES:
            raise TfdebugError(f"{self._path}: it is past the limit of {limits.MAX_TRACE_NAMES:,} names or threads")

    def _packed(self, rows: list[Any]) -> bytes:
        if not rows:
            return b""
        spans = np.empty(len(rows), SPAN)
        spans["label"], spans["lane"], starts, durations, spans["correlation"] = zip(*rows, strict=True)
        spans["start"] = self._since_origin(starts)
        # Kineto gives a negative duration to some spans that had not ended when it stopped.
        spans["end"] = spans["start"] + _nanoseconds(np.maximum(np.array(durations, np.float64), 0))
        return spans.tobytes()

    def _since_origin(self, times: Any) -> NDArray[np.int64]:
        microseconds = np.array(times, np.float64)
        if self._origin is None and len(times) and abs(microseconds[0]) < 2**63:
            self._origin = int(microseconds[0])
        return _nanoseconds(microseconds - (self._origin or 0))


def _nanoseconds(microseconds: NDArray[np.float64]) -> NDArray[np.int64]:
    if not (np.abs(microseconds) < _LONGEST_MICROSECONDS).all():
        raise DamagedFileError("an event's time is missing or impossible")
    return np.rint(microseconds * 1000).astype(np.int64)


def _text(name: str) -> str:
    return name[: limits.MAX_NAME_LENGTH].encode(errors="backslashreplace").decode()
