"""Runs jobs within a limit on their memory."""

from collections.abc import Sequence

from tfdebug.analyzers.commands.spectrum.report import Spectrum
from tfdebug.analyzers.commands.spectrum.tasks import Job
from tfdebug.analyzers.compute.blas import one_blas_thread
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.compute.tasks import Attempt
from tfdebug.loaders.io.sources import UnreadableDataError


def run_within(jobs: Sequence[Job], limit: int, pool: Pool) -> list[Spectrum | UnreadableDataError]:
    """Runs the jobs in batches that fit the limit together, so that memory does not grow with the threads."""
    needs = [job.working_bytes for job in jobs]
    batches: list[list[int]] = []
    room = 0
    for index in sorted(range(len(jobs)), key=lambda index: (-needs[index], -jobs[index].nbytes)):
        if needs[index] > room or not batches:
            batches.append([])
            room = limit
        batches[-1].append(index)
        room -= needs[index]
    pool.expect(sum(job.nbytes for job in jobs))
    results: dict[int, Spectrum | UnreadableDataError] = {}
    with one_blas_thread():
        for batch in batches:
            results.update(zip(batch, pool.map(Attempt(jobs[index]) for index in batch), strict=True))
    return [results[index] for index in range(len(jobs))]
