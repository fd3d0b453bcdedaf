"""Runs tasks that multiply matrices, with BLAS held to one thread, and records the tensors that could not be read."""

from collections.abc import Sequence

from tfdebug.analyzers.compute.blas import one_blas_thread
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.compute.tasks import Attempt, R, Task
from tfdebug.analyzers.core.inputs import Inputs
from tfdebug.loaders.io.sources import UnreadableDataError
from tfdebug.loaders.tensors.tensor import Tensor


def attempt_all(tasks: Sequence[Task[R]], pool: Pool) -> list[R | UnreadableDataError]:
    """Runs every task, and returns each one's result, or its error if its data could not be read."""
    pool.expect(sum(task.nbytes for task in tasks))
    with one_blas_thread():
        return list(pool.map(map(Attempt, tasks)))


def run_readable(work: Sequence[tuple[Task[R], Sequence[Tensor]]], inputs: Inputs, pool: Pool) -> dict[int, R]:
    """Runs each task whose tensors can be read, and returns the results by their place in `work`."""
    unread = [tensor for _, tensors in work for tensor in tensors if tensor.unreadable]
    places = [place for place, (_, tensors) in enumerate(work) if not any(each.unreadable for each in tensors)]
    results: dict[int, R] = {}
    failures: dict[int, UnreadableDataError] = {}
    for place, outcome in zip(places, attempt_all([work[place][0] for place in places], pool), strict=True):
        if isinstance(outcome, UnreadableDataError):
            failures[len(unread)] = outcome
            _, tensors = work[place]
            unread.append(next((each for each in tensors if each.path == outcome.path), tensors[0]))
        else:
            results[place] = outcome
    inputs.record_failures(unread, failures)
    inputs.mark_tensors_unread(unread)
    return results
