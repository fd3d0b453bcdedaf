"""Runs tasks on a cluster. They are sized for threads, so they go in bundles that are worth a scheduler's overhead."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from tfdebug.analyzers.compute.cluster.connection import Connection
from tfdebug.analyzers.compute.cluster.serialize import pack
from tfdebug.analyzers.compute.tasks import Executor, ResultBytes, Task

R = TypeVar("R")

_BUNDLES_AHEAD = 4  # for each thread of the cluster; their results wait on the workers

_MIN_BUNDLE_BYTES = 2**22
"""The least that a bundle reads. That takes about as long as Dask takes to place a task."""

_MAX_BUNDLE_BYTES = 2**29
"""The most that a bundle reads: under a second's work, which a killed worker's thread loses.

It is also the step of the progress bar.
"""

_MAX_TASKS = 256
_MAX_RESULT_BYTES = 2**23
"""The limit on a bundle's results, which the client holds for one bundle at a time."""


class ClusterExecutor:
    """An executor that sends bundles of tasks to Dask workers, and yields their results in order."""

    def __init__(self, connection: Connection, local: Executor) -> None:
        """`local` runs the tasks that read this process's memory, and so cannot be sent."""
        self._connection, self._local = connection, local

    def share(self, nbytes: int) -> int:
        """Returns how many bytes one bundle should read, out of `nbytes` in all."""
        even = nbytes // (_BUNDLES_AHEAD * self._connection.count_threads())
        return min(max(even, _MIN_BUNDLE_BYTES), _MAX_BUNDLE_BYTES)

    def run(self, tasks: Iterable[Task[R]], result_bytes: ResultBytes) -> Iterator[tuple[Task[R], R]]:
        pending: deque[tuple[list[Task[R]], Any]] = deque()
        for bundle in self._bundles(list(tasks), result_bytes):
            payload = pack(bundle)
            future = None if payload is None else self._connection.send(payload)
            pending.append((bundle, future))
            while len(pending) >= _BUNDLES_AHEAD * self._connection.count_threads():
                yield from self._collect(*pending.popleft(), result_bytes)
        while pending:
            yield from self._collect(*pending.popleft(), result_bytes)

    def _bundles(self, tasks: Sequence[Task[R]], result_bytes: ResultBytes) -> Iterator[list[Task[R]]]:
        total = sum(task.nbytes for task in tasks)
        begin = read = returned = 0
        for end, task in enumerate(tasks, start=1):
            read += task.nbytes
            returned += result_bytes(task)
            is_full = read >= self.share(total) or returned >= _MAX_RESULT_BYTES or end - begin == _MAX_TASKS
            if is_full or end == len(tasks):
                yield list(tasks[begin:end])
                begin, read, returned = end, 0, 0

    def _collect(self, bundle: list[Task[R]], future: Any, result_bytes: ResultBytes) -> Iterator[tuple[Task[R], R]]:
        if future is None:
            return self._local.run(bundle, result_bytes)
        return zip(bundle, self._connection.receive(future), strict=True)
