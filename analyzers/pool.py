"""Runs tasks on threads, and hands back their results in order."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any, Generic, Protocol, Self, TypeVar

import numpy as np

from tfdebug.analyzers.kernels.jit import Array
from tfdebug.analyzers.kernels.records import SCRATCH
from tfdebug.analyzers.read_ahead import Reads, reading_ahead
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.reader import CACHED_BLOCK_BYTES, Reader
from tfdebug.loaders.sources import UnreadableDataError
from tfdebug.loaders.tensor import Tensor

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


class Pool:
    def __init__(self, threads: int | None = None, progress: Progress | None = None) -> None:
        if threads is not None and threads < 1:
            raise TfdebugError(f"threads must be at least 1, not {threads}")
        self._threads = threads or min(_usable_cores(), MAX_DEFAULT_THREADS)
        self._progress = progress
        self._done_bytes = self._planned_bytes = 0
        self._executor = ThreadPoolExecutor(self._threads)
        self._workspaces: dict[int, Workspace] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        interrupted = error_type is KeyboardInterrupt  # a thread may be compiling, which takes seconds
        self._executor.shutdown(wait=not interrupted, cancel_futures=True)
        if not interrupted:
            for workspace in self._workspaces.values():
                workspace.close()

    @property
    def workspace(self) -> Workspace:
        """The calling thread's."""
        thread = threading.get_ident()
        if thread not in self._workspaces:
            self._workspaces[thread] = Workspace(self._threads)
        return self._workspaces[thread]

    def expect(self, nbytes: int) -> None:
        """Adds to the total that progress is shown against."""
        self._planned_bytes += nbytes

    def map(self, tasks: Iterable[Task[R]], result_bytes: Callable[[Any], int] = lambda _: 0) -> Iterator[R]:
        """`result_bytes` gives the size of a task's result, where that can be large."""
        return reading_ahead(tasks, lambda each: self._map(each, result_bytes))

    def _map(self, tasks: Iterable[Task[R]], result_bytes: Callable[[Any], int]) -> Iterator[R]:
        pending: deque[tuple[Future[R], Task[R]]] = deque()
        held = 0
        for task in tasks:
            pending.append((self._executor.submit(self._run, task), task))
            held += result_bytes(task)
            while len(pending) >= self._threads * _TASKS_AHEAD or (held > _MOST_WAITING_BYTES and len(pending) > 1):
                held -= result_bytes(pending[0][1])
                yield self._collect(*pending.popleft())
        while pending:
            yield self._collect(*pending.popleft())

    def _run(self, task: Task[R]) -> R:
        return task.run(self.workspace)

    def _collect(self, future: Future[R], task: Task[R]) -> R:
        result = future.result()
        self._done_bytes += task.nbytes
        if self._progress:
            self._progress(self._done_bytes, max(self._planned_bytes, self._done_bytes))
        return result


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
