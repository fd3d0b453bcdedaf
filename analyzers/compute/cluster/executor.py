"""Bundles tasks, which are sized for threads, into what is worth a scheduler's while."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from tfdebug.analyzers.compute.cluster.connection import Connection
from tfdebug.analyzers.compute.cluster.serialize import pack
from tfdebug.analyzers.compute.tasks import Executor, ResultBytes, Task

R = TypeVar("R")

_BUNDLES_AHEAD = 4  # for each thread of the cluster; their results wait on the workers

_SMALLEST_BUNDLE_BYTES = 2**22
"""Reading this much takes about as long as Dask takes to place a task."""

_LARGEST_BUNDLE_BYTES = 2**29
"""Under a second's work, which is what a killed worker's thread loses, and the step of the progress bar."""

_MOST_TASKS = 256
_MOST_RESULT_BYTES = 2**23
"""The client holds the results of one bundle at a time."""


class ClusterExecutor:
    def __init__(self, connection: Connection, here: Executor) -> None:
        """`here` runs the tasks that cannot travel."""
        self._connection, self._here = connection, here

    def share(self, nbytes: int) -> int:
        even = nbytes // (_BUNDLES_AHEAD * self._connection.count_threads())
        return min(max(even, _SMALLEST_BUNDLE_BYTES), _LARGEST_BUNDLE_BYTES)

    def run(self, tasks: Iterable[Task[R]], result_bytes: ResultBytes) -> Iterator[tuple[Task[R], R]]:
        pending: deque[tuple[list[Task[R]], Any]] = deque()
        for bundle in self._bundles(list(tasks), result_bytes):
            parcel = pack(bundle)
            pending.append((bundle, parcel and self._connection.send(parcel)))
            while len(pending) >= _BUNDLES_AHEAD * self._connection.count_threads():
                yield from self._collect(*pending.popleft(), result_bytes)
        while pending:
            yield from self._collect(*pending.popleft(), result_bytes)

    def _bundles(self, tasks: Sequence[Task[R]], result_bytes: ResultBytes) -> Iterator[list[Task[R]]]:
        total, begin, read, returned = sum(task.nbytes for task in tasks), 0, 0, 0
        for end, task in enumerate(tasks, start=1):
            read, returned = read + task.nbytes, returned + result_bytes(task)
            is_full = read >= self.share(total) or returned >= _MOST_RESULT_BYTES or end - begin == _MOST_TASKS
            if is_full or end == len(tasks):
                yield list(tasks[begin:end])
                begin, read, returned = end, 0, 0

    def _collect(self, bundle: list[Task[R]], future: Any, result_bytes: ResultBytes) -> Iterator[tuple[Task[R], R]]:
        if future is None:
            return self._here.run(bundle, result_bytes)
        return zip(bundle, self._connection.receive(future), strict=True)
