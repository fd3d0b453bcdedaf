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
from tfdebug.loaders.training.traces.events import Arguments, Event, read_events

Key = TypeVar("Key", bound=Hashable)

FORMAT = "chrome trace"

SPAN = np.dtype([("label", "i4"), ("lane", "i4"), ("start", "i8"), ("end", "i8"), ("correlation", "i8")])
"""One timed event.

Times are nanoseconds from the first span in the file. A launch and its GPU work share a correlation; else 0.
"""
ALLOCATION = np.dtype(
    [(name, "i8") for name in ("lane", "time", "failed", "device_type", "device_id")]
    + [(name, "i8") for name in ("address", "bytes", "allocated", "reserved")]
)
"""One memory event.

`bytes` is negative for a release. `allocated` and `reserved` are the device's totals afterwards.
"""


class Kind(IntEnum):
    """The kind of work that a span stands for."""

    OPERATOR = 0
    ANNOTATION = 1
    RUNTIME = 2
    """A call into CUDA or its like."""
    KERNEL = 3
    COPY = 4


_GAUDI = "hpu_op"
"""The one category in which Intel Gaudi puts both its calls on the host and a part of its device's work."""
_KINDS = {
    **dict.fromkeys(("cpu_op", "operator", ""), Kind.OPERATOR),
    "user_annotation": Kind.ANNOTATION,
    **dict.fromkeys(("runtime", "cuda_runtime", "xpu_runtime", "mtia_runtime", "glow_runtime"), Kind.RUNTIME),
    **dict.fromkeys(("cuda_driver", "xpu_driver", "privateuse1_runtime", "privateuse1_driver"), Kind.RUNTIME),
    **dict.fromkeys(("collective_comm", _GAUDI), Kind.RUNTIME),
    "kernel": Kind.KERNEL,
    **dict.fromkeys(("gpu_memcpy", "gpu_memset", "memcpy", "memset"), Kind.COPY),
}
_NO_WORK = {
    *("trace", "python_function", "gpu_user_annotation", "overhead", "external_correlation"),
    *("cuda_sync", "cuda_event", "cuda_profiler_range", "xpu_sync", "xpu_scope_profiler", "mtia_counters"),
}
"""Categories that describe other spans, or the profiler itself."""
_HIDDEN = re.compile(r"profiler::_record_function_(enter|enter_new|exit)|aten::(is_leaf|output_nr|_version)")
"""The operators that torch leaves out of its tables."""
_FAILED = {"[memory]": 0, "[OutOfMemory]": 1}
_MAX_MICROSECONDS = 2**53 // 1000
"""The longest time in a trace: 104 days, within which nanoseconds are exact in a float64."""


class Label(Struct, frozen=True):
    name: str
    kind: Kind


class Trace(Struct):
    """A trace's spans on the host and on GPUs, and its allocations."""

    labels: list[Label]
    lanes: list[str]
    """For each thread or stream, its process or device."""
    host: NDArray[np.void]
    gpu: NDArray[np.void]
    allocations: NDArray[np.void]
    slack: int
    """The nanoseconds by which a time may be off, where timestamps are too large for a float64."""
    unread: Counter[str]
    """The number of spans in each unknown category."""
    shows_all_gpu_work: bool
    """False if some of a device's work cannot be told from the host's, and so is among the host's spans."""


class CutTraceError(DamagedFileError):
    """The file ends early. `part` has the events before the cut."""

    def __init__(self, message: str, part: Trace) -> None:
        super().__init__(message, DefectKind.TRUNCATED)
        self.part = part


def is_trace(name: str, head: bytes) -> bool:
    """Whether a file is a trace, for a command that also takes checkpoints, whose only JSON files are indexes."""
    is_json = name.endswith((".json", ".json.gz")) and not name.endswith((".index.json", ".weights.json"))
    return is_json or bool(re.match(rb'(?s)\s*\{\s*".*(schemaVersion|traceEvents)"', head))


def load_trace(path: str, advance: Callable[[int], None] = lambda _: None, *, with_allocations: bool = False) -> Trace:
    """Reads a trace. Raises `CutTraceError` if it ends early. `advance` is told how many more bytes were read."""
    columns = _Columns(path)
    count = 0
    try:
        for events in read_events(path, advance):
            count += len(events)
            if count > limits.MAX_EVENTS:
                raise TfdebugError(f"{path}: it is past the limit of {limits.MAX_EVENTS:,} events")
            columns.add_spans(events)
            if with_allocations:
                columns.add_allocations([event for event in events if event.name in _FAILED])
    except DamagedFileError as error:
        if error.kind is DefectKind.TRUNCATED:
            raise CutTraceError(str(error), columns.finish()) from error
        raise
    return columns.finish()


class _Columns:
    """Builds a `Trace` from batches of events."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._origin: int | None = None
        self._labels: dict[Label, int] = {}
        self._known: dict[tuple[str, str], tuple[int, bool]] = {}
        """For a category and a name: the label, and whether it ran on a GPU."""
        self._lanes: dict[tuple[object, object], int] = {}
        self._host, self._gpu, self._allocations = bytearray(), bytearray(), array("q")
        self._unread: Counter[str] = Counter()
        self._shows_all_gpu_work = True

    def add_spans(self, events: list[Event]) -> None:
        host_rows: list[Any] = []
        gpu_rows: list[Any] = []
        for event in events:
            if event.ph == "X":
                if known := self._known.get((event.cat, event.name)) or self._add_label(event):
                    correlation = event.args.correlation if event.args else None
                    if type(correlation) is not int or not 0 < correlation < 2**63:
                        correlation = 0
                    label, is_on_gpu = known
                    rows = gpu_rows if is_on_gpu else host_rows
                    rows.append((label, self._lane(event), event.ts, event.dur, correlation))
            elif event.ph == "B":
                self._unread["begin and end pairs"] += 1
        self._host += self._packed(host_rows)
        self._gpu += self._packed(gpu_rows)

    def add_allocations(self, events: list[Event]) -> None:
        for event, time in zip(events, self._since_origin([event.ts for event in events]).tolist(), strict=True):
            args = event.args or Arguments()
            stats = args.device_type, args.device_id, args.address, args.bytes, args.allocated, args.reserved
            if not all(type(value) is int and abs(value) < 2**63 for value in stats):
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
            shows_all_gpu_work=self._shows_all_gpu_work,
        )

    def _add_label(self, event: Event) -> tuple[int, bool] | None:
        """Returns a new name's label and whether it ran on a GPU, or None for an event that is left out."""
        category = event.cat.lower()
        if category in _NO_WORK or _HIDDEN.fullmatch(event.name):
            return None
        if (kind := _KINDS.get(category)) is None:
            self._unread[_text(category[:40])] += 1
            self._check_count(self._unread)
            return None
        self._shows_all_gpu_work &= category != _GAUDI
        label = self._labels.setdefault(Label(_text(event.name), kind), len(self._labels))
        known = label, kind >= Kind.KERNEL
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
    if not (np.abs(microseconds) < _MAX_MICROSECONDS).all():
        raise DamagedFileError("an event's time is missing or impossible")
    return np.rint(microseconds * 1000).astype(np.int64)


def _text(name: str) -> str:
    return name[: limits.MAX_NAME_LENGTH].encode(errors="backslashreplace").decode()
