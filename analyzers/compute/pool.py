"""Runs tasks on threads or on a cluster, and hands back their results in order."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import TYPE_CHECKING, Self

from tfdebug.analyzers.compute.read_ahead import reading_ahead
from tfdebug.analyzers.compute.tasks import ClusterError, Executor, R, ResultBytes, Task, Workspace, thread_count
from tfdebug.loaders.errors import TfdebugError

if TYPE_CHECKING:
    from tfdebug.analyzers.compute.cluster.connection import Connection


_TASKS_AHEAD = 4  # for each thread; bounds the results that wait for a slow predecessor
_MAX_WAITING_BYTES = 2**26

Progress = Callable[[int, int], None]
"""A callback that is given the bytes read so far, and the bytes planned so far."""


class _Threads:
    """The executor that runs tasks on this process's threads, each with its own workspace."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._executor = ThreadPoolExecutor(count)
        self._workspaces: dict[int, Workspace] = {}

    def close(self, *, wait: bool) -> None:
        self._executor.shutdown(wait=wait, cancel_futures=True)
        if wait:
            for workspace in self._workspaces.values():
                workspace.close()

    @property
    def workspace(self) -> Workspace:
        thread = threading.get_ident()
        if thread not in self._workspaces:
            self._workspaces[thread] = Workspace(self._count)
        return self._workspaces[thread]

    def share(self, nbytes: int) -> int:
        return 0

    def run(self, tasks: Iterable[Task[R]], result_bytes: ResultBytes) -> Iterator[tuple[Task[R], R]]:
        return reading_ahead(tasks, lambda each: self._in_order(each, result_bytes))

    def _in_order(self, tasks: Iterable[Task[R]], result_bytes: ResultBytes) -> Iterator[tuple[Task[R], R]]:
        """Yields results in the order of the tasks, and bounds the number and the size of those that wait."""
        pending: deque[tuple[Task[R], Future[R]]] = deque()
        waiting_bytes = 0
        for task in tasks:
            pending.append((task, self._executor.submit(self._run, task)))
            waiting_bytes += result_bytes(task)
            while len(pending) >= self._count * _TASKS_AHEAD or (
                waiting_bytes > _MAX_WAITING_BYTES and len(pending) > 1
            ):
                first, future = pending.popleft()
                waiting_bytes -= result_bytes(first)
                yield first, future.result()
        while pending:
            first, future = pending.popleft()
            yield first, future.result()

    def _run(self, task: Task[R]) -> R:
        return task.run(self.workspace)


class Pool:
    """Runs tasks in parallel and tracks their progress. Use it as a context manager."""

    def __init__(
        self, threads: int | None = None, progress: Progress | None = None, cluster: "str | Connection | None" = None
    ) -> None:
        """Creates the pool. `cluster` is a scheduler's address, `local`, or a connection that outlives the pool."""
        self._threads = _Threads(thread_count(threads))
        self._executor: Executor = self._threads
        self._progress = progress
        self._done_bytes = self._planned_bytes = 0
        self._owned = ExitStack()
        if cluster is not None:
            from tfdebug.analyzers.compute.cluster.connection import Connection, connect
            from tfdebug.analyzers.compute.cluster.executor import ClusterExecutor

            if not isinstance(cluster, Connection):
                cluster = self._owned.enter_context(connect(cluster, threads))
            self._executor = ClusterExecutor(cluster, self._threads)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        with self._owned:
            self._threads.close(wait=not isinstance(error, KeyboardInterrupt))  # a thread may be compiling
        if isinstance(error, ClusterError):
            raise TfdebugError(str(error)) from error

    @property
    def workspace(self) -> Workspace:
        """The calling thread's workspace. It reads in this process even on a cluster, so use it for short reads."""
        return self._threads.workspace

    def expect(self, nbytes: int) -> None:
        """Adds to the total that progress is shown against."""
        self._planned_bytes += nbytes
        if nbytes:
            self.advance(0)

    def advance(self, nbytes: int) -> None:
        """Counts bytes as read. `map` does so for its tasks."""
        self._done_bytes += nbytes
        if self._progress:
            self._progress(self._done_bytes, max(self._planned_bytes, self._done_bytes))

    def share(self, nbytes: int) -> int:
        """Returns how many of `nbytes` one task may read; see `Executor.share`. No statistic may depend on it."""
        return self._executor.share(nbytes)

    def map(self, tasks: Iterable[Task[R]], result_bytes: ResultBytes = lambda _: 0) -> Iterator[R]:
        """Yields the tasks' results in order. `result_bytes` gives a result's size, to bound those that wait."""
        for task, result in self._executor.run(tasks, result_bytes):
            self.advance(task.nbytes)
            yield result
