"""Tells a remote store what a series of tasks will read, so that the bytes are there when each task starts."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from tfdebug.loaders.tensors.tensor import Tensor

T = TypeVar("T")
R = TypeVar("R")

Reads = list[tuple[Tensor, int, int]]
"""What a task lists in its optional `reads`: each tensor that it reads through once, with a start and a stop."""


def whole_reads(tensors: Iterable[Tensor | None]) -> Reads:
    """Returns the reads that cover each of these tensors in full."""
    return [(tensor, 0, tensor.count) for tensor in tensors if tensor]


def reading_ahead(tasks: Iterable[T], run: Callable[[Iterable[T]], Iterator[R]]) -> Iterator[R]:
    """Returns `run(tasks)`, while remote bytes are fetched ahead of the tasks.

    `run` must give a result for each task, in order, and read in this process.
    """
    if "tfdebug.loaders.io.remote.remote_file" not in sys.modules:  # then no tensor is remote
        return run(tasks)
    return _with_plan(list(tasks), run)


def _with_plan(tasks: list[T], run: Callable[[Iterable[T]], Iterator[R]]) -> Iterator[R]:
    from tfdebug.loaders.io.remote.remote_file import Plan
    from tfdebug.loaders.tensors.extents import extents_of

    steps = ([extent for read in getattr(task, "reads", ()) for extent in extents_of(*read)] for task in tasks)
    with Plan(steps) as plan:
        for result in run(tasks):
            plan.finish_step()
            yield result
