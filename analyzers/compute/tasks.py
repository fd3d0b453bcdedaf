"""The unit of work that threads and Dask workers both run, and what each keeps between tasks."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from tfdebug.analyzers.compute.kernels.records import SCRATCH
from tfdebug.analyzers.compute.read_ahead import Reads
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io import posix
from tfdebug.loaders.io.sources import UnreadableDataError
from tfdebug.loaders.tensors.dtypes import Array
from tfdebug.loaders.tensors.reader import CACHED_BLOCK_BYTES, Reader
from tfdebug.loaders.tensors.tensor import Tensor

R_co = TypeVar("R_co", covariant=True)
R = TypeVar("R")

_MAX_THREADS = 1024
"""Each thread has buffers of its own, so a mistyped count must not start any number of them."""
MAX_DEFAULT_THREADS = 32
"""The cap on the default number of threads.

More would wait on memory, and their buffers would break the memory bound.
"""
_ALL_GATHERED_BYTES = 2**24  # shared among the threads

ResultBytes = Callable[[Any], int]
"""Gives the size of a task's result, where that can be large."""


class Workspace:
    """The readers and buffers that one thread reuses from task to task."""

    def __init__(self, threads: int) -> None:
        gathered = max(_ALL_GATHERED_BYTES >> max(threads - 1, 1).bit_length(), CACHED_BLOCK_BYTES)
        self.reader, self.second_reader, self.third_reader = (Reader(CACHED_BLOCK_BYTES, gathered) for _ in range(3))

    @cached_property
    def scratch(self) -> Array:
        return np.frombuffer(posix.sparse_memory(SCRATCH.itemsize), SCRATCH)

    def paired_blocks(
        self, a: Tensor, b: Tensor, start: int = 0, stop: int | None = None
    ) -> Iterator[tuple[int, Array, Array]]:
        """Yields the same blocks of two tensors, after the flat index at which they start."""
        counts = self.reader.block_count(a), self.reader.block_count(b)
        step = min(counts) if a.plain_box and b.plain_box else max(counts) // 2
        both = self.reader.blocks(a, start, stop, step), self.second_reader.blocks(b, start, stop, step)
        for (at, block_a), (_, block_b) in zip(*both, strict=False):
            yield at, block_a, block_b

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
    """A failure of the cluster.

    It becomes a `TfdebugError` only as the pool closes, so that no analysis takes it for a defect of one checkpoint and
    goes on.
    """


class Executor(Protocol):
    """Runs tasks, on threads or on a cluster."""

    def share(self, nbytes: int) -> int:
        """Returns how many of `nbytes` one task may read without leaving others idle. 0 asks for the smallest tasks."""

    def run(self, tasks: Iterable[Task[R]], result_bytes: ResultBytes) -> Iterator[tuple[Task[R], R]]:
        """Yields each task with its result, in order."""


def thread_count(asked: int | None) -> int:
    """Returns the number of threads that was asked for, up to a limit, or else one for each core."""
    if asked is not None and asked < 1:
        raise TfdebugError(f"threads must be at least 1, not {asked}")
    return min(asked, _MAX_THREADS) if asked else min(posix.usable_cores(), MAX_DEFAULT_THREADS)
