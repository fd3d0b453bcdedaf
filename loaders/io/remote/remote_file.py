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
MAX_PLANNED_BYTES = REQUESTS_AT_ONCE * REQUEST_BYTES
"""The bytes that may be fetched and not yet read. A thread that outruns the plan adds one request of its own."""

MAX_WINDOW_BYTES = 2**26
"""The size of the cache for reads that no plan foresaw."""

_FREE_GAP_BYTES = 2**12  # such as the header between two members of a zip
_MIN_REQUEST_COST = 2**18  # so that tiny requests do not queue without end
_FIRST_WINDOW_BYTES = 2**14
_STRIDE_BYTES = 2**16  # a read this close after a window continues it, as the rows of a transposed matrix do
_MAX_WINDOWS = 256

Extent = tuple[Source, int, int]
"""A source, and the start and the stop of some of its bytes."""


class RemoteFile(Struct, frozen=True, cache_hash=True):
    """One version of an object. It holds no connection, and so is its own stream."""

    path: str
    entry: Entry
    secret: Secret
    """The credentials, which travel with the file to another process. Their repr shows nothing."""
    command_id: bytes
    """A token that differs from one command to the next.

    A worker outlives commands, and must not answer from what it cached for an earlier one: the object may since have
    been refused, or changed on a server that gives no version.
    """
    sequential: bool = False

    @property
    def size(self) -> int:
        return self.entry.size

    def open(self) -> Stream:
        return self

    def close(self) -> None:
        pass

    def read_into(self, offset: int, out: Bytes) -> None:
        stop = offset + len(out)
        unfilled = out.data
        if stop > self.size and len(out):
            raise TfdebugError(f"{self.path}: the file ends before byte {stop:,}")
        while offset < stop:
            data = bytes_from(self, offset, stop)
            unfilled[: len(data)] = data
            unfilled, offset = unfilled[len(data) :], offset + len(data)

    def fetch(self, start: int, stop: int) -> bytes:
        """Requests a byte range from the store, with retries and without the cache."""

        def request() -> bytes:
            data = store_of(self.path, self.secret).read(self.path, self.secret, self.entry, start, stop)
            if len(data) != stop - start:
                raise retries.dropped(self.path)
            return data

        return retries.with_retries(request, self.path)

    def check_unchanged(self) -> None:
        """Raises an error if the object has changed. Every read checks the version, so one byte is enough."""
        if self.size:
            self.fetch(0, 1)


class _Request:
    """One ranged request of a plan, which may serve several steps."""

    __slots__ = ("answer", "file", "first_step", "last_step", "start", "stop", "unread")

    def __init__(self, file: RemoteFile, start: int, step: int) -> None:
        self.file = file
        self.start = self.stop = start
        self.unread = 0
        self.first_step = self.last_step = step
        self.answer: Future[bytes] | None = None

    @property
    def cost(self) -> int:
        return max(self.stop - self.start, _MIN_REQUEST_COST)


class Plan:
    """Prefetches the extents that each of a series of steps will read. A wrong plan costs time, and changes no byte."""

    def __init__(self, steps: Iterable[Iterable[Extent]]) -> None:
        self._cells: dict[tuple[RemoteFile, int], list[_Request]] = defaultdict(list)  # none crosses a cell's edge
        self._waiting: deque[_Request] = deque()
        self._begun: set[_Request] = set()
        self._held_bytes = self._steps_done = self._planned_bytes = 0
        self._planned_before: list[int] = []
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(REQUESTS_AT_ONCE)
        for step, extents in enumerate(steps):
            self._planned_before.append(self._planned_bytes)
            for source, start, stop in extents:
                if isinstance(source, RemoteFile):
                    self._add(source, max(start, 0), min(stop, source.size), step)

    def __enter__(self) -> Self:
        _plans.append(self)
        with self._lock:
            self._start_waiting_requests()
        return self

    def __exit__(self, *_: object) -> None:
        _plans.remove(self)
        with self._lock:
            self._cells.clear()
            self._waiting.clear()
            self._begun.clear()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def finish_step(self) -> None:
        """Ends a step, and frees what was fetched for the steps so far but never read."""
        with self._lock:
            self._steps_done += 1
            for request in [each for each in self._begun if each.last_step < self._steps_done]:
                self._drop(request)
            self._start_waiting_requests()

    def take(self, file: RemoteFile, start: int, stop: int) -> memoryview | None:
        """Returns the first part of this byte range if it is planned, and else None."""
        with self._lock:
            cell = self._cells.get((file, start // REQUEST_BYTES), ())
            request = next((each for each in cell if each.start <= start < each.stop), None)
            if request is None:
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
                self._start_waiting_requests()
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
            self._planned_bytes += end - start
            start = end

    def _can_extend(self, request: _Request, start: int) -> bool:
        """Whether a request can also cover the bytes from `start`.

        It cannot if it would be held for long, between its first reader and this one.
        """
        is_recent = self._planned_bytes - self._planned_before[request.first_step] <= MAX_PLANNED_BYTES // 2
        return is_recent and request.start <= start <= request.stop + _FREE_GAP_BYTES

    def _start_waiting_requests(self) -> None:
        while self._waiting and self._held_bytes < MAX_PLANNED_BYTES:
            request = self._waiting.popleft()
            if request.answer is None and request.unread > 0 and request.last_step >= self._steps_done:
                self._begin(request)

    def _begin(self, request: _Request) -> Future[bytes]:
        request.answer = self._threads.submit(request.file.fetch, request.start, request.stop)
        self._begun.add(request)
        self._held_bytes += request.cost
        return request.answer

    def _drop(self, request: _Request) -> None:
        self._begun.remove(request)
        self._cells[request.file, request.start // REQUEST_BYTES].remove(request)
        self._held_bytes -= request.cost
        request.answer, request.unread = None, 0


class _Window(NamedTuple):
    """Cached bytes from a read that no plan foresaw."""

    file: RemoteFile
    start: int
    stop: int
    data: bytes


_plans: list[Plan] = []
_windows: deque[_Window] = deque()  # the newest first
_windows_lock = threading.Lock()


def bytes_from(file: RemoteFile, start: int, stop: int) -> memoryview:
    """Returns at least one byte of the range from `start` to `stop`, from a plan, the cache or a new request."""
    for plan in _plans[::-1]:
        if (data := plan.take(file, start, stop)) is not None:
            return data
    with _windows_lock:
        near = [each for each in _windows if each.start <= start < each.stop + _STRIDE_BYTES and each.file == file]
    window = next((each for each in near if start < each.stop), None)
    if window is None:
        grown = 2 * max((len(each.data) for each in near), default=0)
        size = min(max(stop - start, grown, _FIRST_WINDOW_BYTES), 2 * REQUEST_BYTES)
        end = min(start + size, file.size)
        window = _Window(file, start, end, file.fetch(start, end))
        _keep(window)
    return memoryview(window.data)[start - window.start : stop - window.start]


def _keep(window: _Window) -> None:
    with _windows_lock:
        _windows.appendleft(window)
        while len(_windows) > _MAX_WINDOWS or sum(len(each.data) for each in _windows) > MAX_WINDOW_BYTES:
            _windows.pop()


def forget() -> None:
    """Empties the cache."""
    with _windows_lock:
        _windows.clear()
