"""A remote file, and the read-ahead that turns its many small reads into few large requests in bounded memory."""

import threading
from collections import defaultdict, deque
from collections.abc import Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import NamedTuple, Self

from msgspec import Struct

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io.remote import retries
from tfdebug.loaders.io.remote.retries import REQUESTS_AT_ONCE
from tfdebug.loaders.io.remote.store import Entry, store_of
from tfdebug.loaders.io.sources import Bytes, Source, Stream
from tfdebug.loaders.io.urls import Secret

REQUEST_BYTES = 2**22
MOST_PLANNED_BYTES = REQUESTS_AT_ONCE * REQUEST_BYTES
"""Fetched and not yet read. A thread that outruns the plan adds one request of its own."""

MOST_WINDOW_BYTES = 2**26

_FREE_GAP_BYTES = 2**12  # such as the header between two members of a zip
_LEAST_CHARGE = 2**18  # so that tiny requests do not queue without end
_FIRST_WINDOW_BYTES = 2**14
_STRIDE_BYTES = 2**16  # a read this close after a window continues it, as the rows of a transposed matrix do
_MOST_WINDOWS = 256

Extent = tuple[Source, int, int]
"""A source, and the start and the stop of some of its bytes."""


class RemoteFile(Struct, frozen=True, cache_hash=True):
    """One version of an object. It holds no connection, and so is its own stream."""

    path: str
    entry: Entry
    secret: Secret
    """Travels with it to another process. Its repr shows nothing."""
    visit: bytes
    """Differs from one command to the next. A worker outlives them, and must not answer from what it kept of an
    earlier one: the object may since have been refused, or changed on a server that gives no version."""
    sequential: bool = False

    @property
    def size(self) -> int:
        return self.entry.size

    def open(self) -> Stream:
        return self

    def close(self) -> None:
        pass

    def read_into(self, offset: int, out: Bytes) -> None:
        stop, unfilled = offset + len(out), out.data
        if stop > self.size and len(out):
            raise TfdebugError(f"{self.path}: the file ends before byte {stop:,}")
        while offset < stop:
            data = bytes_from(self, offset, stop)
            unfilled[: len(data)] = data
            unfilled, offset = unfilled[len(data) :], offset + len(data)

    def fetch(self, start: int, stop: int) -> bytes:
        def request() -> bytes:
            data = store_of(self.path, self.secret).read(self.path, self.secret, self.entry, start, stop)
            if len(data) != stop - start:
                raise retries.dropped(self.path)
            return data

        return retries.with_retries(request)

    def check_unchanged(self) -> None:
        """Every read checks the version, so one more tells."""
        if self.size:
            self.fetch(0, 1)


class _Request:
    __slots__ = ("answer", "file", "first_step", "last_step", "start", "stop", "unread")

    def __init__(self, file: RemoteFile, start: int, step: int) -> None:
        self.file, self.start, self.stop, self.unread = file, start, start, 0
        self.first_step = self.last_step = step
        self.answer: Future[bytes] | None = None

    @property
    def charge(self) -> int:
        return max(self.stop - self.start, _LEAST_CHARGE)


class Plan:
    """The extents that each of a series of steps will read. A wrong plan costs time, and changes no byte."""

    def __init__(self, steps: Iterable[Iterable[Extent]]) -> None:
        self._cells: dict[tuple[RemoteFile, int], list[_Request]] = defaultdict(list)  # none crosses a cell's edge
        self._waiting: deque[_Request] = deque()
        self._begun: set[_Request] = set()
        self._held = self._steps_done = self._planned = 0
        self._planned_before: list[int] = []
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(REQUESTS_AT_ONCE)
        for step, extents in enumerate(steps):
            self._planned_before.append(self._planned)
            for source, start, stop in extents:
                if isinstance(source, RemoteFile):
                    self._add(source, max(start, 0), min(stop, source.size), step)

    def __enter__(self) -> Self:
        _plans.append(self)
        with self._lock:
            self._top_up()
        return self

    def __exit__(self, *_: object) -> None:
        _plans.remove(self)
        with self._lock:
            self._cells.clear()
            self._waiting.clear()
            self._begun.clear()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def finish_step(self) -> None:
        """Lets go of what the steps so far did not read after all."""
        with self._lock:
            self._steps_done += 1
            for request in [each for each in self._begun if each.last_step < self._steps_done]:
                self._drop(request)
            self._top_up()

    def take(self, file: RemoteFile, start: int, stop: int) -> memoryview | None:
        """The first of these bytes, if they are planned."""
        with self._lock:
            cell = self._cells.get((file, start // REQUEST_BYTES), ())
            if (request := next((each for each in cell if each.start <= start < each.stop), None)) is None:
                return None
            answer = request.answer or self._begin(request)
        try:
            data = memoryview(answer.result())[start - request.start : stop - request.start]
        except CancelledError:  # the plan was another thread's, as on a worker, and has ended
            return None
        with self._lock:
            request.unread -= len(data)
            if request.unread <= 0 and request in self._begun:
                self._drop(request)
                self._top_up()
        return data

    def _add(self, file: RemoteFile, start: int, stop: int, step: int) -> None:
        while start < stop:
            cell = self._cells[file, start // REQUEST_BYTES]
            end = min(stop, (start // REQUEST_BYTES + 1) * REQUEST_BYTES)
            if not cell or not self._can_extend(cell[-1], start):
                cell.append(_Request(file, start, step))
                self._waiting.append(cell[-1])
            request = cell[-1]
            request.stop, request.last_step = max(request.stop, end), step
            request.unread += end - start
            self._planned += end - start
            start = end

    def _can_extend(self, request: _Request, start: int) -> bool:
        """Not if it would be held for long, between its first reader and this one."""
        is_recent = self._planned - self._planned_before[request.first_step] <= MOST_PLANNED_BYTES // 2
        return is_recent and request.start <= start <= request.stop + _FREE_GAP_BYTES

    def _top_up(self) -> None:
        while self._waiting and self._held < MOST_PLANNED_BYTES:
            request = self._waiting.popleft()
            if request.answer is None and request.unread > 0 and request.last_step >= self._steps_done:
                self._begin(request)

    def _begin(self, request: _Request) -> Future[bytes]:
        request.answer = self._threads.submit(request.file.fetch, request.start, request.stop)
        self._begun.add(request)
        self._held += request.charge
        return request.answer

    def _drop(self, request: _Request) -> None:
        self._begun.remove(request)
        self._cells[request.file, request.start // REQUEST_BYTES].remove(request)
        self._held -= request.charge
        request.answer, request.unread = None, 0


class _Window(NamedTuple):
    file: RemoteFile
    start: int
    stop: int
    data: bytes


_plans: list[Plan] = []
_windows: deque[_Window] = deque()  # the newest first
_windows_lock = threading.Lock()


def bytes_from(file: RemoteFile, start: int, stop: int) -> memoryview:
    """At least one byte from `start`, and none from `stop`."""
    for plan in _plans[::-1]:
        if (data := plan.take(file, start, stop)) is not None:
            return data
    with _windows_lock:
        near = [each for each in _windows if each.start <= start < each.stop + _STRIDE_BYTES and each.file == file]
    window = next((each for each in near if start < each.stop), None)
    if window is None:
        grown = 2 * max((len(each.data) for each in near), default=0)
        end = min(start + min(max(stop - start, grown, _FIRST_WINDOW_BYTES), 2 * REQUEST_BYTES), file.size)
        _keep(window := _Window(file, start, end, file.fetch(start, end)))
    return memoryview(window.data)[start - window.start : stop - window.start]


def _keep(window: _Window) -> None:
    with _windows_lock:
        _windows.appendleft(window)
        while len(_windows) > _MOST_WINDOWS or sum(len(each.data) for each in _windows) > MOST_WINDOW_BYTES:
            _windows.pop()


def forget() -> None:
    with _windows_lock:
        _windows.clear()
