"""Runs tasks on threads, and hands back their results in order."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Protocol, Self, TypeVar

import numpy as np

from tfdebug.analyzers.kernels.jit import Array
from tfdebug.analyzers.kernels.records import SCRATCH
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.reader import CACHED_BLOCK_BYTES, Reader

R_co = TypeVar("R_co", covariant=True)
R = TypeVar("R")

MAX_DEFAULT_THREADS = 32
"""More threads than this wait on memory, and their buffers would break the memory bound."""

_TASKS_AHEAD = 4  # for each thread; bounds the results that wait for a slow predecessor
_LARGEST_BLOCK_BYTES = 2**21

Progress = Callable[[int, int], None]
"""Told the bytes read so far, and the bytes planned so far."""


class Workspace:
    """What one thread reuses from task to task."""

    def __init__(self, block_bytes: int) -> None:
        self.reader = Reader(block_bytes)
        self.second_reader = Reader(block_bytes)

    @cached_property
    def scratch(self) -> Array:
        return np.zeros(1, SCRATCH)

    def close(self) -> None:
        self.reader.close()
        self.second_reader.close()


class Task(Protocol[R_co]):
    """Picklable work whose result is plain data, so that where it runs makes no difference."""

    @property
    def nbytes(self) -> int: ...

    def run(self, workspace: Workspace) -> R_co: ...


class Pool:
    def __init__(self, threads: int | None = None, progress: Progress | None = None) -> None:
        if threads is not None and threads < 1:
            raise TfdebugError(f"threads must be at least 1, not {threads}")
        self._threads = threads or min(_usable_cores(), MAX_DEFAULT_THREADS)
        # Each call into a kernel takes the GIL for a moment, so many threads need fewer, larger calls.
        self._block_bytes = CACHED_BLOCK_BYTES if self._threads <= 4 else _LARGEST_BLOCK_BYTES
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
            self._workspaces[thread] = Workspace(self._block_bytes)
        return self._workspaces[thread]

    def expect(self, nbytes: int) -> None:
        """Adds to the total that progress is shown against."""
        self._planned_bytes += nbytes

    def map(self, tasks: Iterable[Task[R]]) -> Iterator[R]:
        pending: deque[tuple[Future[R], int]] = deque()
        for task in tasks:
            pending.append((self._executor.submit(self._run, task), task.nbytes))
            if len(pending) >= self._threads * _TASKS_AHEAD:
                yield self._collect(*pending.popleft())
        while pending:
            yield self._collect(*pending.popleft())

    def _run(self, task: Task[R]) -> R:
        return task.run(self.workspace)

    def _collect(self, future: Future[R], nbytes: int) -> R:
        result = future.result()
        self._done_bytes += nbytes
        if self._progress:
            self._progress(self._done_bytes, max(self._planned_bytes, self._done_bytes))
        return result


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
