"""Runs tasks on threads or on a cluster, and hands back their results in order."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Protocol, Self, TypeVar

import numpy as np

from tfdebug.analyzers.kernels.jit import Array
from tfdebug.analyzers.kernels.records import SCRATCH
from tfdebug.analyzers.read_ahead import Reads, reading_ahead
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.reader import CACHED_BLOCK_BYTES, Reader
from tfdebug.loaders.sources import UnreadableDataError
from tfdebug.loaders.tensor import Tensor

if TYPE_CHECKING:
    from tfdebug.analyzers.cluster.connection import Connection

R_co = TypeVar("R_co", covariant=True)
R = TypeVar("R")

MAX_DEFAULT_THREADS = 32
"""More threads than this wait on memory, and their buffers would break the memory bound."""

_TASKS_AHEAD = 4  # for each thread; bounds the results that wait for a slow predecessor
_MOST_WAITING_BYTES = 2**26
_LARGEST_BLOCK_BYTES = 2**20
_ALL_GATHERED_BYTES = 2**24  # shared among the threads

Progress = Callable[[int, int], None]
"""Told the bytes read so far, and the bytes planned so far."""

ResultBytes = Callable[[Any], int]
"""Gives the size of a task's result, where that can be large."""


class Workspace:
    """What one thread reuses from task to task."""

    def __init__(self, threads: int) -> None:
        # Each call into a kernel takes the GIL for a moment, so many threads need fewer, larger calls.
        plain = CACHED_BLOCK_BYTES if threads <= 4 else _LARGEST_BLOCK_BYTES
        gathered = max(_ALL_GATHERED_BYTES >> max(threads - 1, 1).bit_length(), plain)
        self.reader, self.second_reader, self.third_reader = (Reader(plain, gathered) for _ in range(3))

    @cached_property
    def scratch(self) -> Array:
        return np.zeros(1, SCRATCH)

    def paired_blocks(
        self, a: Tensor, b: Tensor, start: int = 0, stop: int | None = None
    ) -> Iterator[tuple[int, Array, Array]]:
        """The same ranges of two tensors, each with its first flat index."""
        stop = a.count if stop is None else stop
        counts = self.reader.block_count(a), self.reader.block_count(b)
        step = min(counts) // 2 if a.plain_box and b.plain_box else max(counts) // 2  # both share the cache
        for at in range(start, stop, step):
            end = min(at + step, stop)
            yield at, self.reader.read(a, at, end), self.second_reader.read(b, at, end)

    def close(self) -> None:
        for reader in (self.reader, self.second_reader, self.third_reader):
            reader.close()


class Task(Protocol[R_co]):
    """Picklable work whose result is plain data, so that where it runs makes no difference."""

    @property
    def nbytes(self) -> int: ...

    def run(self, workspace: Workspace) -> R_co: ...


class Attempt(Generic[R]):
    """A task whose result is the error if its data turns out to be damaged, so that the others go on."""

    def __init__(self, task: Task[R]) -> None:
        self.task, self.nbytes = task, task.nbytes

    @property
    def reads(self) -> Reads:
        return getattr(self.task, "reads", [])

    def run(self, workspace: Workspace) -> R | UnreadableDataError:
        try:
            return self.task.run(workspace)
        except UnreadableDataError as error:
            workspace.close()  # a decompressor that failed is in no state to be used again
            return error


class ClusterError(Exception):
    """A fault of the cluster. It becomes a `TfdebugError` only as the pool closes, so that no analysis takes it for a
    fault of one checkpoint and goes on."""


class Executor(Protocol):
    """Where tasks run."""

    def share(self, nbytes: int) -> int:
        """How much of this much work one task may read, without leaving others idle. 0 asks for the smallest tasks."""

    def run(self, tasks: Iterable[Task[R]], result_bytes: ResultBytes) -> Iterator[tuple[Task[R], R]]:
        """Each task with its result, in order."""


class _Threads:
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
        pending: deque[tuple[Task[R], Future[R]]] = deque()
        held = 0
        for task in tasks:
            pending.append((task, self._executor.submit(self._run, task)))
            held += result_bytes(task)
            while len(pending) >= self._count * _TASKS_AHEAD or (held > _MOST_WAITING_BYTES and len(pending) > 1):
                first, future = pending.popleft()
                held -= result_bytes(first)
                yield first, future.result()
        while pending:
            first, future = pending.popleft()
            yield first, future.result()

    def _run(self, task: Task[R]) -> R:
        return task.run(self.workspace)


class Pool:
    def __init__(
        self, threads: int | None = None, progress: Progress | None = None, cluster: "str | Connection | None" = None
    ) -> None:
        """`cluster` is a scheduler's address, `local`, or a connection that outlives the pool."""
        self._threads = _Threads(thread_count(threads))
        self._executor: Executor = self._threads
        self._progress = progress
        self._done_bytes = self._planned_bytes = 0
        self._owned = ExitStack()
        if cluster is not None:
            from tfdebug.analyzers.cluster.connection import Connection, connect
            from tfdebug.analyzers.cluster.executor import ClusterExecutor

            if not isinstance(cluster, Connection):
                cluster = self._owned.enter_context(connect(cluster, threads))
            self._executor = ClusterExecutor(cluster, self._threads)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        with self._owned:
            self._threads.close(wait=not isinstance(error, KeyboardInterrupt))  # compiling takes a thread seconds
        if isinstance(error, ClusterError):
            raise TfdebugError(str(error)) from error

    @property
    def workspace(self) -> Workspace:
        """The calling thread's. It reads in this process even on a cluster, so it is for short second looks."""
        return self._threads.workspace

    def expect(self, nbytes: int) -> None:
        """Adds to the total that progress is shown against."""
        self._planned_bytes += nbytes

    def advance(self, nbytes: int) -> None:
        """Counts bytes as read. `map` does so for its tasks."""
        self._done_bytes += nbytes
        if self._progress:
            self._progress(self._done_bytes, max(self._planned_bytes, self._done_bytes))

    def share(self, nbytes: int) -> int:
        """See `Executor.share`. No figure may depend on it."""
        return self._executor.share(nbytes)

    def map(self, tasks: Iterable[Task[R]], result_bytes: ResultBytes = lambda _: 0) -> Iterator[R]:
        for task, result in self._executor.run(tasks, result_bytes):
            self.advance(task.nbytes)
            yield result


def thread_count(asked: int | None) -> int:
    if asked is not None and asked < 1:
        raise TfdebugError(f"threads must be at least 1, not {asked}")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return asked or min(cores, MAX_DEFAULT_THREADS)
